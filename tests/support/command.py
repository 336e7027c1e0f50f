"""Runs the installed `evaltune` command, and reads what it leaves."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support import fork_server

EVALTUNE = str(Path(sys.executable).with_name("evaltune"))


def _interpreter_settings(environment):
    """The variables that Python reads only as it starts."""
    # Ray leaves PYTHONBREAKPOINT set, which is not one of them.
    names = {name for name in environment if name.startswith(("PYTHON", "LANG", "LC_", "TZ"))} - {"PYTHONBREAKPOINT"}
    return {name: environment[name] for name in names}


_USUAL_SETTINGS = _interpreter_settings(os.environ)


def cli(*arguments, input=None, timeout=None, **options):
    """Takes the options of `start`, and gives what `subprocess.run` would."""
    with start(*arguments, **({} if input is None else {"stdin": subprocess.PIPE}) | options) as process:
        try:
            output, errors = process.communicate(input, timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def start(*arguments, cold=False, **options):
    """In a process group of its own, as a terminal would start it.

    It is a fork of a process that has made its imports. Where the start is the point, `cold` gives a new
    interpreter, with a hash seed and a command line of its own.
    """
    command = [EVALTUNE, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    settings = _interpreter_settings(options.get("env") or os.environ)
    if cold or "preexec_fn" in options or settings != _USUAL_SETTINGS or fork_server.ADDRESS not in os.environ:
        return subprocess.Popen(command, start_new_session=True, **options)
    return fork_server.Forked(command, **options)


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
