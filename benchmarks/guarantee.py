"""How often evaltune ships noise, how often its test interval is right, and what it can prove.

python -m benchmarks.guarantee [false-ships] [timeouts] [coverage] [power] [--runs 1000]
    [--worlds near-copies graded] [--sizes 60 300] [--exact-only] [--processes 2]
"""

import argparse
import itertools
from dataclasses import replace

import numpy as np
from scipy.stats import binomtest

from benchmarks import scripted
from benchmarks.simulated import search, served
from benchmarks.simulated.figures import Seeds, share, table
from benchmarks.simulated.world import REPORTED, Edit, Rules, World

SIZES = (20, 60, 300, 3000)
BARREN = REPORTED["typical"].barren(knobs=0)
NULL_WORLDS = {
    "nothing helps": (BARREN, {}),
    "rewrites only memorise": (replace(BARREN, memorises=True), {}),
    "graded scores": (replace(BARREN, graded=True), {"min_delta": 0.0}),
    "3 repeats": (BARREN, {"acceptance": {"repeats": 3}, "budget": {"max_calls": 900}}),
    "macro-F1": (BARREN, {"f1": True}),
    "each case 3 times": (replace(BARREN, copies=3), {}),
    "groups of 4 that share their luck": (replace(BARREN, siblings=4), {}),
    "near-copies in tens, rewrites only memorise": (replace(BARREN, siblings=10, near_copies=True, memorises=True), {}),
    "near-copies in threes, rewrites only memorise": (
        replace(BARREN, siblings=3, near_copies=True, memorises=True),
        {},
    ),
    "wide steps, and two knobs with no effect": (
        replace(BARREN, knobs=2),
        {"textual_phase": {"width": 3}, "budget": {"max_calls": 700}},
    ),
    "a large budget, where a lucky lead shrinks the gate": (
        replace(BARREN, memorises=True),
        {"textual_phase": {"width": 4}, "budget": {"max_calls": 5000}},
    ),
    "a look after each phase": (
        BARREN,
        {"plateau": 3, "textual_phase": {"max_trials": 3}, "budget": {"max_calls": 600}},
    ),
}


def ships(rules, settings, size, seed):
    outcome = search.optimize(World(rules, size, seed), **{"budget": {"max_calls": 400}} | settings)
    return bool(outcome.finding.best.patch), bool(outcome.finding.looks)


def ships_through_a_spell(size, seed):
    """The whole product but for HTTP, with 12 calls in a row timing out somewhere in the run."""
    world = World(BARREN, size, seed)
    answer, numbers, start = served.handler(world), itertools.count(), 10 + seed % 100

    def provider(request):
        if 0 <= next(numbers) - start < 12:
            raise TimeoutError
        return answer(request)

    with scripted.serving(provider):
        summary, _ = served.optimize(world, scripted.MODEL, execution={}, budget={"max_calls": 150})
    sides = [summary["validation"][who] for who in ("original", "lead")] if summary["validation"] else []
    assert not any(side["failed"] for side in sides), "a time-out was scored"
    return summary["verdict"] == "improved", bool(sides)


def false_ships(seeds, runs, sizes, cells):
    rows, worst = [], 1.0
    for name, (function, *arguments) in cells.items():
        results = [seeds(runs, function, *arguments, size, first=size * runs) for size in sizes]
        worst = min(worst, *(binomtest(r[:, 0].sum(), runs, 0.05, "greater").pvalue for r in results))
        gated = np.mean([result[:, 1] for result in results])
        rows.append([name, *(share(result[:, 0]) for result in results), f"{gated:.0%}"])
    table(["world", *(f"{size:,} cases" for size in sizes), "reached the gate"], rows)
    count = len(cells) * len(sizes)
    print(f"Smallest p-value for a rate above 5%: {worst:.3f}. With {count} cells, {0.05 / count:.4f} would count.\n")


def covers(rules, settings, size, seed):
    outcome = search.optimize(World(rules, size, seed), budget={"max_calls": 600}, **settings)
    test = outcome.finding.test
    if not outcome.finding.best.patch:
        return False, False, False
    low, high = test.contrast.interval
    return True, low <= outcome.shipped <= high, np.ptp(test.contrast.differences) < 1e-9


def coverage(seeds, runs, sizes, wanted):
    strong = REPORTED["large effects"].text_only()
    worlds = {
        "large effects": strong,
        "graded": REPORTED["graded"].text_only(),
        "one rewrite mends nearly all": Rules(
            kinds=1, trivial=0, hopeless=0, easy=0.05, unskilled=0.02, skilled=0.97, mends=1, knobs=0
        ),
        "groups of 4": replace(strong, siblings=4),
    }
    rows, alike = [], []
    for name, rules in chosen(worlds, wanted).items():
        results = [seeds(runs // 2, covers, rules, {}, size).astype(bool) for size in sizes]
        shipped = [result[result[:, 0]] for result in results]
        alike += [covered for result in shipped for covered in result[result[:, 2], 1]]
        rows.append([name, *(f"{share(result[:, 1])} of {len(result)}" for result in shipped)])
    table(["world", *(f"{size:,} cases" for size in sizes)], rows)
    print(f"Where all test differences were equal: {share(alike)} of {len(alike)} runs.\n")


def proves(gain, size, repeats, seed):
    """One rewrite gains exactly `gain`, and the search is given it: this is the gate's power alone."""
    rules = replace(BARREN, kinds=1, easy=0.5, unskilled=0.3, trivial=0, hopeless=0)
    world, edit = World(rules, size, seed), Edit({(0, 0): 2 * gain / (rules.skilled - rules.unskilled)})
    return search.gate_alone(world, world.edited("draft 0", edit), acceptance={"repeats": repeats})


def power(seeds, runs, sizes):
    gains = (0.05, 0.1, 0.2, 0.3)
    rows = [
        [size, repeats, *(share(seeds(runs, proves, gain, size, repeats)) for gain in gains)]
        for size, repeats in [(20, 1), (150, 1), (150, 3), (1000, 1)]
        if not sizes or size in sizes
    ]
    table(["cases", "repeats", *(f"{100 * gain:.0f} points" for gain in gains)], rows)


def chosen(worlds, wanted):
    return {name: world for name, world in worlds.items() if not wanted or any(part in name for part in wanted)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["false-ships", "timeouts", "coverage", "power"])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--worlds", nargs="+", help="only the worlds whose name holds one of these")
    parser.add_argument("--sizes", nargs="+", type=int, help="only these numbers of cases")
    parser.add_argument("--exact-only", action="store_true", help="count near-copies as separate cases")
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    seeds, runs, sizes = Seeds(arguments.processes), arguments.runs, arguments.sizes or SIZES
    if "false-ships" in arguments.parts:
        worlds, extra = chosen(NULL_WORLDS, arguments.worlds), {"exact_only": arguments.exact_only}
        cells = {name: (ships, rules, settings | extra) for name, (rules, settings) in worlds.items()}
        if not cells:
            parser.error(f"--worlds matches none of: {'; '.join(NULL_WORLDS)}")
        false_ships(seeds, runs, sizes, cells)
    if "timeouts" in arguments.parts:
        # These runs mostly wait out their back-off.
        false_ships(Seeds(arguments.processes or 12), runs, sizes, {"a spell of time-outs": (ships_through_a_spell,)})
    if "coverage" in arguments.parts:
        coverage(seeds, runs, sizes, arguments.worlds)
    if "power" in arguments.parts:
        power(seeds, runs, arguments.sizes)


if __name__ == "__main__":
    main()
