"""Runs the installed `evaltune` command, and reads what it leaves."""

import json
import subprocess
import sys
import time
from pathlib import Path

EVALTUNE = str(Path(sys.executable).with_name("evaltune"))


def cli(*arguments, **options):
    return subprocess.run([EVALTUNE, *map(str, arguments)], capture_output=True, text=True, **options)


def start(*arguments, **options):
    """In a process group of its own, as a terminal would start it."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([EVALTUNE, *map(str, arguments)], start_new_session=True, **pipes | options)


def run_folders(output="results/optimizer"):
    return sorted(path.parent for path in Path(output).glob("*/run.json"))


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def outcome_of(folder):
    """All that two runs must share to count as the same."""
    summary = json.loads((folder / "summary.json").read_text())
    found = {key: summary[key] for key in ("verdict", "stop_reason", "patch", "losses", "test")}
    keys = ("trial_id", "patch", "outcome", "loss", "cases")
    trials = [[row[key] for key in keys] for row in rows(folder / "trials.jsonl")]
    return _without_costs(found) | {"trials": trials, "best": (folder / "best.yaml").read_text()}


def _without_costs(found):
    return found | {"test": {key: found["test"][key] for key in ("cases", "gain", "low", "high")}}
