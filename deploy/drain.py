#!/usr/bin/env python
"""For the image only: lets the runs in a container keep their calls in flight before Ray stops.

A container's SIGTERM reaches only `ray start`, which ends the driver and the workers at once. With no arguments,
this is a hook to run before that signal. With a command, it runs the command and holds the signal back from it.
"""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def running(name: str) -> list[psutil.Process]:
    """A script's name follows its interpreter's, and Ray renames a worker's process after the actor."""
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if any(Path(word).name.split(".")[0] == name for word in (p.info["cmdline"] or [])[:2])]


def drain() -> None:
    # evaltune-job hears first, so that it does not take this for a stop that a user asked for.
    for process in running("evaltune-job") + running("evaltune"):
        with suppress(psutil.Error):
            process.terminate()
    # Workers end with their driver, which may be in another container. The container's grace period limits the wait.
    while running("evaltune") or running("ray::EvaltuneWorker"):
        time.sleep(0.2)


def supervise(command: list[str]) -> int:
    child = subprocess.Popen(command)

    def stop(*_: object) -> None:
        drain()
        child.terminate()

    signal.signal(signal.SIGTERM, stop)
    return child.wait()


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(supervise(sys.argv[1:]))
    drain()
