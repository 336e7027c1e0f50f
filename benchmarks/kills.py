"""Kills `evaltune run` at random points, and compares the run that it ends with to an undisturbed one.

python -m benchmarks.kills [--kills 20] [--workers 2]
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import evaltune
from tests.support.command import cli, outcome_of, run_folders, start, wait_until
from tests.support.router import DEMOS, HEAT, TEXT, agent, router, write_project
from tests.support.server import ModelServer, Say

IN_FLIGHT = 16


class Result(NamedTuple):
    same: bool
    kills: int
    calls: int
    # Requests that the server got more often than in the undisturbed run.
    repeated: int
    # Calls that the summary reports as lost in flight.
    unconfirmed: int


def _slowly(request):
    reply = router(request)
    return Say(reply if isinstance(reply, str) else json.dumps(reply), delay=0.02)


def measure(folder: Path, kills: int, workers: int, cases: int = 240, seed: int = 0, longest_wait: float = 4) -> Result:
    dice = random.Random(seed)
    with ModelServer(_slowly) as server:
        top = {"execution": {"parallel_test_cases": IN_FLIGHT}}
        search = {"axes": TEXT | HEAT | DEMOS, "max_cycles": 2, "textual_phase": {"width": 2}}
        path = write_project(folder, agent(server.url, top=top, **search), cases)
        calm = evaltune.optimize(path, workers=0, output_dir=folder / "calm")
        needed, server.requests = Counter(request.key for request in server.requests), []
        command, killed = ["run", path, "--workers", workers, "-o", folder / "killed"], 0
        for point in sorted(dice.sample(range(needed.total()), kills)):
            with start(*command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                wait_until(lambda: len(server.requests) >= point or process.poll() is not None)  # noqa: B023
                # Into what follows the call, or into start-up and replay if the point has been passed.
                time.sleep(dice.random() * (0.05 if server.in_flight else longest_wait))
                killed += process.poll() is None
                process.kill()
        last = cli(*command)
        assert last.returncode == 0, last.stderr
        repeated = (Counter(request.key for request in server.requests) - needed).total()
    [resumed] = run_folders(folder / "killed")
    unconfirmed = json.loads((resumed / "summary.json").read_text())["unconfirmed"]["calls"]
    same = bool(calm.patch) and outcome_of(resumed) == outcome_of(calm.folder)
    return Result(same, killed, needed.total(), repeated, unconfirmed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        result = measure(Path(folder), arguments.kills, arguments.workers)
    print(f"{result.kills} kills in a run of {result.calls:,} calls, with {IN_FLIGHT} in flight")
    print(f"same best.yaml, trials and test figures as the undisturbed run: {result.same}")
    print(f"asked again: {result.repeated}; in flight at the kills, by the ledger: {result.unconfirmed}")


if __name__ == "__main__":
    main()
