"""Times each command, and the same from Python, on a small input and on one 100 times larger.

python -m benchmarks.commands

The model server answers at once. Each time is that of a new process, so it includes Python's start and the imports.
"""

import contextlib
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from subprocess import run

from benchmarks.simulated.figures import table
from tests.support import judges
from tests.support.command import EVALTUNE, run_folders
from tests.support.router import HEAT, TEXT, agent, router, tickets, write_project
from tests.support.server import ModelServer

SIZES = (100, 10_000)
CASES_A_STORED_RUN = 10


def write_files(size, url, judge_url):
    judged = judges.agent(judge_url) | {"test_cases": None, "test_cases_file": "cases.jsonl"}
    write_project(Path("judged"), judged, judges.questions(size))
    described = agent(url, axes=TEXT | HEAT, budget={"max_calls": 1000})
    write_project(Path(), described | {"modle": 1}, size, "wrong.yaml")
    write_project(Path(), agent(url), size, "a.yaml")
    write_project(Path(), agent(url, top={"demos": [{"input": "about sales", "output": "sales"}]}), size, "b.yaml")
    write_project(Path(), described, size)
    Path("sweep.yaml").write_text("{agents: [agent.yaml], matrix: {seed: [1, 2]}, budget: {max_calls: 1000}}")
    log = [
        row | {"cohort": ("control", "canary")[n // 6 % 2], "output": "billing"} for n, row in enumerate(tickets(size))
    ]
    Path("live.jsonl").write_text("\n".join(map(json.dumps, log)))


def store_copies(folder, output, count):
    for number in range(count):
        shutil.copytree(folder, f"{output}/{number:012x}", copy_function=lambda old, new: Path(new).hardlink_to(old))


def timings(size, servers, *, from_python):
    seconds = {}

    def timed(name, command, call=None, code=0):
        if from_python and not call:
            return
        words = (
            [sys.executable, "-c", f"import evaltune; evaltune.{call}"] if from_python else [EVALTUNE, *command.split()]
        )
        before, started = len(servers[0].requests), time.time()
        finished = run(words, capture_output=True, text=True)
        assert finished.returncode == code, finished.stderr
        seconds[name] = time.time() - started
        if name in ("run", "run on Ray"):
            seconds[f"{name}, to its first call"] = servers[0].requests[before].arrived - started

    def paid(name, command, function, *files, output=None):
        output, arguments = output or name.replace(" ", "-"), ", ".join(map(repr, files))
        call = f"{function}({arguments}, workers=0, output_dir={output!r})"
        timed(name, f"{command} {' '.join(files)} --workers 0 -o {output}", call)

    write_files(size, *(server.url for server in servers))
    timed("--help", "--help")
    timed("schema", "schema")
    timed("init --cases", "init new --cases cases.jsonl", "init('new', cases='cases.jsonl')")
    timed("a mistake in the agent file", "run wrong.yaml", code=2)
    timed("plan", "plan", "plan('agent.yaml')")
    timed("run on Ray", "run -o on-ray", "optimize('agent.yaml', output_dir='on-ray')")
    paid("run", "run", "optimize", "agent.yaml", output="results/optimizer")
    timed("run, finished", "run", "optimize('agent.yaml')")
    paid("eval", "eval", "evaluate", "a.yaml")
    paid("compare", "compare", "compare", "a.yaml", "b.yaml")
    paid("calibrate", "calibrate", "calibrate", "judged/agent.yaml")
    paid("sweep of 2", "sweep", "sweep", "sweep.yaml")
    [folder], [sweep] = map(str, run_folders()), map(str, Path("sweep-of-2").glob("sweep-*"))
    timed("report", f"report {folder}", f"build_report({folder!r})")
    timed("report of the sweep", f"report {sweep}", f"build_report({sweep!r})")
    store_copies(folder, "many", size // CASES_A_STORED_RUN)
    timed("runs", "runs -o many", "runs('many')")
    last = f"{size // CASES_A_STORED_RUN - 1:012x}"
    timed("watch, finished", f"watch {last} -o many", f"watch({last!r}, output_dir='many')")
    timed("stop, finished", f"stop {last} -o many", f"stop({last!r}, output_dir='many')")
    paid("run beside those runs", "run", "optimize", "a.yaml", output="many")
    paid("eval beside those runs", "eval", "evaluate", "b.yaml", output="many")
    paid("canary", "canary", "canary", folder, "live.jsonl")
    timed("apply", f"apply {folder} --yes", f"apply({folder!r})")
    return seconds


def main():
    columns = {}
    for way in ("command", "Python"):
        for size in SIZES:
            with (
                tempfile.TemporaryDirectory() as folder,
                contextlib.chdir(folder),
                ModelServer(router) as server,
                ModelServer(judges.serving(judges.Judge())) as judge,
            ):
                columns[f"{way}, {size:,}"] = timings(size, (server, judge), from_python=way == "Python")
    names = next(iter(columns.values()))
    rows = [[name, *(f"{column[name]:.1f}" if name in column else "" for column in columns.values())] for name in names]
    table(["seconds", *columns], rows)


if __name__ == "__main__":
    main()
