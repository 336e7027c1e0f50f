"""Runs the installed `evaltune` command, and reads what it leaves."""

import json
import subprocess
import sys
from pathlib import Path

EVALTUNE = str(Path(sys.executable).with_name("evaltune"))


def evaltune(*arguments, **options):
    return subprocess.run([EVALTUNE, *map(str, arguments)], capture_output=True, text=True, **options)


def start(*arguments, **options):
    """In a process group of its own, as a terminal would start it."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([EVALTUNE, *map(str, arguments)], start_new_session=True, **pipes | options)


def run_folders(output="results/optimizer"):
    return sorted(path.parent for path in Path(output).glob("*/run.json"))


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
