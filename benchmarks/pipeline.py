"""Dollars to reach the same true gain on a simulated pipeline with one faulty step.

python -m benchmarks.pipeline RELEASED_CHECKOUT

Today's evaltune tunes the unchanged program, 123408f has the prompts moved into `params`, and GEPA has an adapter.
Both versions call a server on loopback, and the dollars are its bill. To save CPU, GEPA calls the same server's code
without HTTP. evaltune's gain counts only once it is proven, and its gate and test are on the bill. GEPA's gain counts
whatever it would return.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.simulated import pipeline_app, pipeline_gepa
from benchmarks.simulated.figures import mean, stored, table
from benchmarks.simulated.pipeline import PRICES, PROPOSER, STEPS, Pipeline
from benchmarks.simulated.pipeline_gepa import Settings
from tests.support.server import ModelServer, Say

GAINS = (0.15, 0.2, 0.25)
CAPS = {"evaltune": (0.5, 0.8, 1.3), "123408f": (1, 1.7, 2.8)}
GEPA_CAPS = tuple(np.geomspace(0.3, 5, 9))
# The second and third are the best of `--tune-gepa`.
GEPA = {
    "GEPA": Settings(3, 200, blames=False),
    "GEPA, tuned": Settings(12, 25, blames=False),
    "GEPA, tuned, with a blame call": Settings(12, 25, blames=True),
}
# Seeds below this one were used to develop the search and to tune GEPA.
FIRST_SEED = 1000
# One process makes all runs of a version, because importing it takes longer than a run. Nobody reads the reports.
_RUNS = """
import importlib, json, sys
from unittest import mock
package = importlib.import_module(sys.argv[1])
with mock.patch(sys.argv[2] + ".write_reports"):
    for path in sys.stdin:
        result = package.optimize(path.strip(), workers=0, output_dir=path.strip() + ".out")
        print(json.dumps(dict(result.patch)), flush=True)
"""


def agent(pipeline, url, cap, *, released):
    prices = {name: {"input": fresh, "output": output} for name, (fresh, output) in PRICES.items()}
    paths = [f"params.{name}" if released else f"steps.{name}.instructions" for name in STEPS]
    search = {
        "axes": {"textual": [{"path": path} for path in paths]},
        "proposer": {"provider": "anthropic", "name": PROPOSER, "endpoint": url, "api_key": "none"},
        "budget": {"max_usd": cap, "prices": prices},
        "seed": pipeline.seed,
    }
    if released:
        own = {"target": {"python": "app.py:answer_with_params", "cost_max": 0.003}, "params": pipeline_app.PROMPTS}
    else:
        steps = {name: {"instructions": text} for name, text in pipeline_app.PROMPTS.items()}
        own = {"target": {"python": "app.py:answer"}, "steps": steps}
    evaluations = {"metrics": [{"type": "standard", "metric": "equality"}], "optimizer": search}
    return {"name": "pipeline", **own, "test_cases_file": "cases.jsonl", "evaluations": evaluations}


def served(server, seed):
    """A new pipeline, which the server now answers for."""
    pipeline = Pipeline(seed)

    def respond(request):
        reply, usage = pipeline.ask(request.system, request.input, request.model)
        return Say(reply, usage=(usage["input_tokens"], 0, 0, usage["output_tokens"]))

    server.handler, server.requests = respond, []
    return pipeline


@contextmanager
def version(server, checkout):
    """A function from a seed and a cap to the true gain and the bill. With no checkout, it is today's evaltune."""
    python = checkout / ".venv/bin/python" if checkout else sys.executable
    modules = ("optimizer", "optimizer.commands.run") if checkout else ("evaltune", "evaltune.run.optimize")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([python, "-B", "-c", _RUNS, *modules], cwd=folder, **pipes) as process,
    ):
        shutil.copy(pipeline_app.__file__, Path(folder, "app.py"))
        Path(folder, "cases.jsonl").write_text("\n".join(map(json.dumps, Pipeline(0).rows())))

        def run(seed, cap):
            pipeline, path = served(server, seed), Path(folder, f"{seed}-{cap}.yaml")
            path.write_text(json.dumps(agent(pipeline, server.url, cap, released=bool(checkout))))
            print(path, file=process.stdin, flush=True)
            patch = json.loads(process.stdout.readline())
            return pipeline.gain({key.split(".")[1]: text for key, text in patch.items()}), pipeline.usd

        yield run


def dollars(points, gain):
    """The mean bill at which the mean gain reaches `gain`. `points` has a gain and a bill for each seed and cap."""
    gains, bills = np.vstack([[0, 0], points.mean(axis=0)]).T
    return np.interp(gain, np.maximum.accumulate(gains), bills, right=np.inf)


def share_of(ours, theirs, gain):
    """Our dollars over theirs, with a 90% bootstrap interval over the seeds."""

    def ratio(rows):
        # A peer that never gets there is taken to get there with its last dollar, so the share is an upper bound.
        return dollars(ours[rows], gain) / min(dollars(theirs[rows], gain), theirs[rows, -1, 1].mean())

    draws = np.random.default_rng(0).integers(0, len(ours), (1000, len(ours)))
    low, high = np.quantile(list(map(ratio, draws)), [0.05, 0.95], method="nearest")
    bound = "at most " * bool(np.isinf(dollars(theirs, gain)))
    return f"{bound}{ratio(slice(None)):.2f} ({low:.2f}–{high:.2f})"


def report(results):
    rows = [
        [name, *(f"{mean(points[:, n, 0])} for ${points[:, n, 1].mean():.2f}" for n in (0, points.shape[1] // 2, -1))]
        for name, points in results.items()
    ]
    table(["true gain in points", "lowest cap", "middle cap", "highest cap"], rows)
    rows = []
    for name, points in results.items():
        shares = [f", {share_of(results['evaltune'], points, gain)}" * (name != "evaltune") for gain in GAINS]
        rows.append(
            [name, *(f"${dollars(points, gain):.2f}{share}" for gain, share in zip(GAINS, shares, strict=True))]
        )
    table(["dollars, and evaltune's share of them", *(f"to gain {100 * gain:.0f} points" for gain in GAINS)], rows)


def run_version(name, checkout, seeds):
    with ModelServer() as server:
        os.environ["ANTHROPIC_BASE_URL"] = server.url
        with version(server, checkout) as run:
            return np.array([[run(seed, cap) for cap in CAPS[name]] for seed in seeds])


def run_gepa(settings, seeds):
    return np.array([pipeline_gepa.optimize(Pipeline(seed), settings, GEPA_CAPS) for seed in seeds])


def tune_gepa(runs):
    rows = []
    for settings in itertools.starmap(Settings, itertools.product((6, 12, 24), (12, 25, 50, 100), (False, True))):
        points = run_gepa(settings, range(runs))
        rows.append([settings, *(f"${dollars(points, gain):.2f}" for gain in GAINS)])
    table(["settings", *GAINS], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("released", type=Path, help="a checkout of 123408f, with its .venv")
    parser.add_argument("--runs", type=int, default=24, help="seeds; a multiple of 3 makes each step as often faulty")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--peers", type=Path, help="a folder that keeps the peers' results for the next time")
    parser.add_argument("--tune-gepa", action="store_true")
    arguments = parser.parse_args()
    if arguments.tune_gepa:
        return tune_gepa(arguments.runs)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    methods = {"123408f": partial(run_version, "123408f", arguments.released.absolute(), seeds)}
    methods |= {name: partial(run_gepa, settings, seeds) for name, settings in GEPA.items()}
    peers = {name: stored(arguments.peers, f"pipeline {name} {seeds}", method) for name, method in methods.items()}
    return report({"evaltune": run_version("evaltune", None, seeds)} | peers)


if __name__ == "__main__":
    main()
