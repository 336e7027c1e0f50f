"""Text-only searches with SmolLM3-3B as agent and proposer: evaltune beside the gepa package.

    python -m benchmarks.real_model serve DATA OUT &
    python -m benchmarks.real_model gepa DATA OUT --task trec --calls 400
    python -m benchmarks.real_model evaltune DATA OUT --task trec --calls 400
    python -m benchmarks.real_model report DATA OUT --task trec --calls 400

It needs `--extra local --group bench`, and hours of CPU. OUT keeps every answer, so a second run is free.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.real_model import tasks
from benchmarks.real_model.optimizers import run_evaltune, run_gepa
from benchmarks.real_model.report import report
from benchmarks.real_model.server import Client, serve


def search(arguments, seed):
    out, task = arguments.out, tasks.load(arguments.data, arguments.task, seed)
    client, results = Client(out, task, f"{arguments.action}-{task.name}"), {}

    def record(calls, found):
        results[calls] = found
        (out / f"gepa-{task.name}-{seed}.json").write_text(json.dumps(results, indent=1))

    if arguments.action == "gepa":
        return run_gepa(task, client, max(arguments.calls), record)
    for calls in arguments.calls:
        found = run_evaltune(task, client, calls, out / "runs")
        (out / f"evaltune-{task.name}-{seed}-{calls}.json").write_text(json.dumps(found, indent=1))
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["serve", "gepa", "evaltune", "report"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--task", choices=tasks.TASKS, default="trec")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--calls", type=int, nargs="+", default=[400])
    arguments = parser.parse_args()
    if arguments.action == "serve":
        serve(arguments.out)
    elif arguments.action == "report":
        report(arguments.data, arguments.out, arguments.task, arguments.seeds, arguments.calls)
    else:
        with ProcessPoolExecutor(len(arguments.seeds)) as pool:
            list(pool.map(partial(search, arguments), arguments.seeds))
