"""A sweep of 12 simulated agents against an even split of the same cap: python -m benchmarks.sweep

By default only the sweep's allocator and the search are real, which is quick. `--whole` runs the whole product.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import evaltune
from benchmarks.limiter import in_virtual_time
from benchmarks.scripted import agent_in, model_of, serving, true_gain
from benchmarks.simulated import search
from benchmarks.simulated.world import REPORTED, World
from evaltune.events import Events
from evaltune.gateway.budget import NOTHING
from evaltune.run.supervisor import PausedError
from evaltune.search.loop import Search
from evaltune.search.proposers.textual import TextualProposer
from evaltune.workflows.sweep.allocator import BudgetAllocator
from evaltune.workflows.sweep.grant import SweepPlanner
from evaltune.workflows.sweep.priority import TrainRecord

RUNS, CASES = 12, 600
TYPICAL, BARREN = REPORTED["typical"], REPORTED["typical"].barren()
PERFECT = replace(BARREN, easy=1.0, skilled=1.0)
# The agents of a sweep take turns through one of these lists.
MIXES = {
    "half finish early": [TYPICAL, REPORTED["mostly helpful"], REPORTED["large effects"], *[PERFECT] * 3],
    "most can improve": [
        *(REPORTED[name] for name in ("typical", "large effects", "small effects", "mostly harmful")),
        REPORTED["near the ceiling"],
        BARREN,
    ],
    "all alike": [TYPICAL],
    "nothing helps": [BARREN],
}


class Shipped(NamedTuple):
    """Of each run: the true gain, whether it changed the agent, and the test cases of a run that had a lead."""

    gains: list[float]
    changed: list[bool]
    tests: list[int]
    calls: int


def worlds_for(mix, seed):
    rules = [replace(kind, knobs=0) for kind in MIXES[mix]]
    return {f"agent{n}": World(rules[n % len(rules)], CASES, seed * RUNS + n) for n in range(RUNS)}


class SimulatedRun:
    """Keeps its ledger and its answers from one turn to the next, as a run's folder does."""

    def __init__(self, world):
        self.world, self.context, self._replies = world, search._context(world, False, (), {}), {}
        self.result = None

    async def turn(self, grant, train):
        context = self.context
        context.rollouts._budget = grant
        planner = SweepPlanner(grant, context.ledger, context.splits, context.spec, 16)
        context = replace(context, planner=planner, events=Events([train]))
        self.result = await Search(context, [TextualProposer(context, self._complete)]).run()

    async def _complete(self, prompt, chars, variant):
        if variant not in self._replies:
            self._replies[variant] = await self.context.rollouts.complete(prompt, chars, variant)
        return self._replies[variant]


def allocated(worlds, cap):
    runs = {name: SimulatedRun(world) for name, world in worlds.items()}
    allocator = BudgetAllocator({"max_calls": cap}, {name: run.context.spec for name, run in runs.items()}, 4, NOTHING)

    async def rounds():
        while due := allocator.next_round(NOTHING):
            for name in due:
                grant, train = allocator.budget(name, {}, 0), TrainRecord()
                account = allocator.accounts[name]
                try:
                    await runs[name].turn(grant, train)
                    account.state = "finished"
                except PausedError:
                    pass
                account.paid = grant.paid._replace(minutes=0)
                if account.state == "due":
                    allocator.pause(name, grant, train)

    in_virtual_time(rounds())
    for run in runs.values():
        run.context.ledger.close()
    return _of_searches(worlds, [run.result for run in runs.values()], allocator.paid.calls)


def searched_alone(worlds, cap):
    found = [search.optimize(world, budget={"max_calls": cap // RUNS}) for world in worlds.values()]
    return _of_searches(worlds, [each.finding for each in found], sum(each.calls for each in found))


def _of_searches(worlds, results, calls):
    patches = [dict(result.best.patch) for result in results]
    tests = [len(result.test.pairs) if result.test else 0 for result in results if result.lead.candidate.patch]
    return Shipped(list(map(World.gain, worlds.values(), patches)), list(map(bool, patches)), tests, int(calls))


def swept(worlds, cap, folder):
    for name, world in worlds.items():
        file = agent_in(world, name, prompt_chars=40)
        (folder / f"{name}.json").write_text(json.dumps(file.pop("test_cases")))
        (folder / f"{name}.yaml").write_text(json.dumps(file | {"test_cases_file": f"{name}.json"}))
    sweep = {"agents": [str(folder / f"{name}.yaml") for name in worlds], "budget": {"max_calls": cap}}
    with serving(model_of(worlds)) as meter:
        result = evaltune.sweep(sweep, workers=0, output_dir=folder / "swept")
    paths = (result.folder / run["run_id"] / "summary.json" for run in result.summary["runs"])
    return _of_summaries(worlds, [json.loads(path.read_text()) for path in paths], meter.calls)


def run_alone(worlds, cap, folder):
    with serving(model_of(worlds)) as meter:
        summaries = [
            evaltune.optimize(
                agent_in(world, name, prompt_chars=40), workers=0, output_dir=folder / name, max_calls=cap // RUNS
            ).summary
            for name, world in worlds.items()
        ]
    return _of_summaries(worlds, summaries, meter.calls)


def _of_summaries(worlds, summaries, calls):
    patches = [summary["patch"] for summary in summaries]
    tests = [each["test"]["cases"] for each in summaries if each["patch"] or each["candidate_patch"]]
    return Shipped(list(map(true_gain, worlds.values(), patches)), list(map(bool, patches)), tests, calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--mix", choices=MIXES, default="half finish early")
    parser.add_argument("--cap", type=int, default=7200)
    parser.add_argument("--whole", action="store_true")
    arguments = parser.parse_args()
    found = {"sweep": [], "even split": []}
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.repeats):
        with tempfile.TemporaryDirectory() as folder:
            whole = [partial(way, folder=Path(folder)) for way in (swept, run_alone)]
            for results, way in zip(
                found.values(), whole if arguments.whole else [allocated, searched_alone], strict=True
            ):
                results.append(way(worlds_for(arguments.mix, seed), arguments.cap))
        ours, even = (100 * fmean(results[-1].gains) for results in found.values())
        print(f"seed {seed}: sweep {ours:.2f}, even split {even:.2f}", flush=True)
    for name, results in found.items():
        gains, changed, tests = ([each for result in results for each in result[part]] for part in range(3))
        print(
            f"{name}: {100 * fmean(gains):.2f} points a run, {fmean(changed):.1%} of {len(changed):,} runs shipped, "
            f"smallest test {min(tests, default=0)}, at most {max(result.calls for result in results):,} calls"
        )
    ahead = [fmean(ours.gains) - fmean(even.gains) for ours, even in zip(*found.values(), strict=True)]
    print(f"Difference {100 * fmean(ahead):+.2f}, standard error {100 * stdev(ahead) / len(ahead) ** 0.5:.2f}")


if __name__ == "__main__":
    main()
