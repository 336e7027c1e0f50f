"""The race and the gate on real prompts' recorded scores, against successive halving and a full pass.

python -m benchmarks.recorded DATA [calibration] [race] [--runs 40] [--tuning]

DATA holds pools.npz and streams.npz: tables of prompts by 300 cases, 1 where the answer was right. They are the
results of CAPO (Zehle, Schlager, Heiß and Feurer, 2025; github.com/finitearth/capo, Apache-2.0).

A run draws 25 prompts and 200 cases from a table. One of the six worst prompts is the original, and the others are
its `candidates`. The other 100 cases are the truth. Tables of seed 42 were used to develop the search, and the others
are reported.
"""

import argparse
import math
import random
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.simulated import search
from benchmarks.simulated.figures import mean, table
from benchmarks.simulated.world import REPORTED, TEXT, Rules, World, case_number
from evaltune.stats.sign_flip import p_positive

PROMPTS, SUITE, CALLS, ALPHA = 25, 200, 600, 0.05
_WEAK_PROMPTS = 6


class Recorded:
    """Stands in for a `World`. Row 0 of `scores` is the original."""

    rules, size, original = Rules(knobs=0), SUITE, {TEXT: "0"}

    def __init__(self, scores, seed):
        chance = np.random.default_rng(seed)
        drawn = scores[chance.permutation(len(scores))[:PROMPTS]][:, chance.permutation(scores.shape[1])]
        # Ranked on the suite alone, so that the truth plays no part in any choice.
        first = np.argsort(drawn[:, :SUITE].sum(axis=1), kind="stable")[chance.integers(_WEAK_PROMPTS)]
        self.scores, self.seed = np.vstack([drawn[first], np.delete(drawn, first, axis=0)]), seed

    def scorer(self, values):
        row = self.scores[int(values[TEXT])].tolist()
        return lambda case, call: row[case]

    def gain(self, patch):
        return float(np.mean(self.scores[int(patch.get(TEXT, 0)), SUITE:] - self.scores[0, SUITE:]))


def ours(world, calls):
    candidates = [{TEXT: str(row)} for row in range(1, PROMPTS)]
    outcome = search.optimize(world, axes={}, candidates=candidates, budget={"max_calls": calls})
    return outcome.lead, outcome.shipped, outcome.calls


def halving(train, calls):
    """Karnin, Koren and Somekh's (2013). Each round gets an equal part of the calls, and earlier results are kept."""
    alive, cases, left = np.arange(1, len(train)), 0, calls
    for rounds_left in range(math.ceil(math.log2(len(alive))), 0, -1):
        more = min(train.shape[1] - cases, max(1, left // rounds_left // len(alive)))
        cases, left = cases + more, left - more * len(alive)
        alive = alive[np.argsort(-train[alive, :cases].sum(axis=1), kind="stable")][: math.ceil(len(alive) / 2)]
    return alive[0], calls - left


def even_pass(train, calls):
    """Every candidate answers the same cases, as many as the calls pay for."""
    cases = int(min(train.shape[1], calls / (len(train) - 1)))
    return 1 + np.argmax(train[1:, :cases].sum(axis=1)), cases * (len(train) - 1)


def peer(choose, shares, world, calls):
    """Its choice goes through the gate's test. It pays for a test sample too, as evaltune does."""
    splits = search.splits_of(world, **shares)
    train, validation = ([case_number(case.input) for case in part] for part in (splits.train, splits.validation))
    held_out = 2 * (len(validation) + len(splits.test))
    row, paid = choose(world.scores[:, train], calls - held_out)
    gain = world.gain({TEXT: row})
    proven = p_positive(world.scores[row, validation] - world.scores[0, validation]) <= ALPHA
    return gain, gain * proven, paid + held_out


_USUAL = {"split": {"train": 0.5, "validation": 0.3, "test": 0.2}}
METHODS = {
    "evaltune": ours,
    "halving, split 50/30/20": partial(peer, halving, _USUAL),
    "halving, evaltune's split": partial(peer, halving, {}),
    "an even pass, split 50/30/20": partial(peer, even_pass, _USUAL),
    "a full pass with no cap, split 50/30/20": lambda world, calls: peer(even_pass, _USUAL, world, math.inf),
}


def race(tables, runs, calls):
    worlds = [Recorded(scores, 1000 * n + seed) for n, scores in enumerate(tables.values()) for seed in range(runs)]
    found = {name: np.array([method(world, calls) for world in worlds]) for name, method in METHODS.items()}
    rows = []
    for name, results in found.items():
        ahead = [mean(each) for each in (found["evaltune"] - results).T[:2]] if name != "evaltune" else ["", ""]
        rows.append([name, *map(mean, results.T[:2]), f"{results[:, 2].mean():,.0f}", *ahead])
    print(f"{len(tables)} tables, {runs} runs each. True gains in points, with the standard error over runs.\n")
    table(["", "lead", "ships", "calls", "our lead, minus its", "what we ship, minus its"], rows)
    tasks = np.repeat([name.split("-")[0] for name in tables], runs)
    rows = [[task, *(mean(results[tasks == task, 1]) for results in found.values())] for task in sorted(set(tasks))]
    table(["what ships", *found], rows)


def hardness(scores):
    first, second = np.triu_indices(len(scores), 1)
    means, alike = scores.mean(axis=1), (scores == np.median(scores, axis=0)).mean(axis=0)
    return (
        np.median(abs(means[first] - means[second])),
        np.mean(scores[first] != scores[second]),
        np.mean(alike >= 0.95),
    )


def rewrites(rules, seed):
    """The scores of 25 rewrites, each of the best text before it, as an optimizer would make them."""
    world, chance, rows = World(rules.text_only(), 300, seed), random.Random(seed), []
    best = world.original
    for _ in range(PROMPTS):
        score = world.scorer(best)
        new = {TEXT: world.rewrite(best[TEXT], [case for case in chance.sample(range(300), 32) if score(case, 0) < 1])}
        rows.append(list(map(world.scorer(new), range(300), range(300))))
        best = max(best, new, key=world.quality)
    return np.array(rows)


def calibration(tables):
    recorded = [hardness(Recorded(scores, 0).scores) for scores in tables.values()]
    low, middle, high = 100 * np.quantile(recorded, (0.1, 0.5, 0.9), axis=0)
    rows = [["recorded: median (10% to 90%)", *map("{:.0f} ({:.0f} to {:.0f})".format, middle, low, high)]]
    for name, rules in REPORTED.items():
        if not rules.graded:
            figures = np.mean([hardness(rewrites(rules, seed)) for seed in range(10)], axis=0)
            rows.append([name, *(f"{100 * figure:.0f}" for figure in figures)])
    header = ["", "points between two prompts", "% of cases on which they differ", "% on which 24 of 25 agree"]
    table(header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=["calibration", "race"])
    parser.add_argument("--runs", type=int, default=40, help="for each table")
    parser.add_argument("--calls", type=int, default=CALLS)
    parser.add_argument("--tuning", action="store_true", help="the tables that the search was developed on")
    arguments = parser.parse_args()
    stored = {**np.load(arguments.data / "pools.npz"), **np.load(arguments.data / "streams.npz")}
    tables = {name: scores.astype(float) for name, scores in stored.items() if len(scores) >= PROMPTS}
    if "calibration" in arguments.parts:
        calibration(tables)
    if "race" in arguments.parts:
        chosen = {name: scores for name, scores in tables.items() if name.endswith("seed42") == arguments.tuning}
        race(chosen, arguments.runs, arguments.calls)


if __name__ == "__main__":
    main()
