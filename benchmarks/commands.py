"""Times each command on a small suite and on one 100 times larger, against a server that answers at once.

python -m benchmarks.commands
"""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path
from subprocess import run

from benchmarks.simulated.figures import table
from tests.support.command import EVALTUNE, run_folders
from tests.support.router import HEAT, TEXT, agent, router, tickets, write_project
from tests.support.server import ModelServer

SIZES = (100, 10_000)


def timings(size, server):
    described = agent(server.url, axes=TEXT | HEAT, budget={"max_calls": 1000})
    write_project(Path(), described | {"modle": 1}, size, "wrong.yaml")
    write_project(Path(), agent(server.url), size, "a.yaml")
    write_project(
        Path(), agent(server.url, top={"demos": [{"input": "about sales", "output": "sales"}]}), size, "b.yaml"
    )
    write_project(Path(), described, size)
    Path("sweep.yaml").write_text("{agents: [agent.yaml], matrix: {seed: [1, 2]}, budget: {max_calls: 1000}}")
    log = [
        row | {"cohort": ("control", "canary")[n // 6 % 2], "output": "billing"} for n, row in enumerate(tickets(size))
    ]
    Path("live.jsonl").write_text("\n".join(map(json.dumps, log)))
    seconds = {}

    def timed(name, *command, code=0):
        before, started = len(server.requests), time.time()
        finished = run(list(map(str, command)), capture_output=True, text=True)
        assert finished.returncode == code, finished.stderr
        seconds[name] = time.time() - started
        if name.startswith("run") and len(server.requests) > before:
            seconds[f"{name}, to its first call"] = server.requests[before].arrived - started

    timed("--help", EVALTUNE, "--help")
    timed("a mistake in the agent file", EVALTUNE, "run", "wrong.yaml", code=2)
    timed("plan", EVALTUNE, "plan", "agent.yaml")
    timed("run on Ray", EVALTUNE, "run", "-o", "on-ray")
    timed("run --workers 0", EVALTUNE, "run", "--workers", 0)
    timed("run, finished", EVALTUNE, "run")
    timed(
        "optimize() from Python",
        sys.executable,
        "-c",
        "import evaltune as o; o.optimize('agent.yaml', workers=0, output_dir='api')",
    )
    timed("eval", EVALTUNE, "eval", "a.yaml", "--workers", 0, "-o", "eval")
    timed("compare", EVALTUNE, "compare", "a.yaml", "b.yaml", "--workers", 0, "-o", "compare")
    timed("sweep of 2", EVALTUNE, "sweep", "sweep.yaml", "--workers", 0, "-o", "sweep")
    [folder] = run_folders()
    timed("report", EVALTUNE, "report", folder)
    timed("canary", EVALTUNE, "canary", folder, "live.jsonl", "--workers", 0)
    timed("apply", EVALTUNE, "apply", folder, "--yes")
    return seconds


def main():
    columns = []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), ModelServer(router) as server:
            columns.append(timings(size, server))
    rows = [[name, *(f"{column[name]:.2f}" for column in columns)] for name in columns[0]]
    table(["seconds", *(f"{size:,} cases" for size in SIZES)], rows)


if __name__ == "__main__":
    main()
