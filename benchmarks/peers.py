"""True gain against calls: evaltune, the raw rule and GEPA, on the same simulated worlds.

uv run --group bench python -m benchmarks.peers [gepa] [raw] [small] [--runs 40] [--peers FOLDER]
"""

import argparse
import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.simulated import gepa_peer, search
from benchmarks.simulated.figures import Seeds, mean, stored, table
from benchmarks.simulated.world import REPORTED, World

RAW = {"acceptance": {"rule": "raw"}}
CAPS = (350, 650, 1200, 2300, 4500)
GEPA_CALLS = {"default": 4200, "tuned": 2200}
GEPA_GRID = list(itertools.product((10, 20, 40), (30, 60, 100)))
SHIPPED, LEAD, CALLS, SEARCH_CALLS = range(4)


def ours(rules, size, settings, seed):
    o = search.optimize(World(rules, size, seed), **settings)
    return o.shipped, o.lead, o.calls, o.calls - o.test_calls


def gepa(rules, calls, tuning, seed):
    o = gepa_peer.optimize(World(rules, 300, seed), calls, *tuning)
    return o.shipped, o.shipped, o.calls, o.calls


def curve(seeds, runs, rules, size, target, caps=CAPS):
    """evaltune at growing caps, until it is past `target`."""
    points = []
    for cap in caps:
        points.append(seeds(runs, ours, rules, size, {"budget": {"max_calls": cap}}))
        if len(points) > 2 and points[-1][:, SHIPPED].mean() > 1.15 * target:
            break
    return np.array(points)


def to_match(points, peer, column):
    """`column` where the mean shipped gain reaches the peer's. Infinite if it never does."""
    means, target = points.mean(axis=1), peer[:, SHIPPED].mean()
    gains = np.maximum.accumulate(means[:, SHIPPED])
    return np.interp(target, gains, means[:, column], right=np.inf)


def fewer(points, peer, column):
    """The peer's calls over ours at equal gain, with a 90% bootstrap interval over the seeds."""

    def ratio(rows):
        return peer[rows, column].mean() / to_match(points[:, rows], peer[rows], column)

    count = len(peer)
    low, high = np.quantile(
        [ratio(rows) for rows in np.random.default_rng(0).integers(0, count, (400, count))], [0.05, 0.95]
    )
    whole = ratio(np.arange(count))
    return f"{whole:.1f}× ({low:.1f}–{high:.1f})" if whole else f"not matched in {points[-1][:, CALLS].mean():,.0f}"


def summary(peer):
    return f"{mean(peer[:, SHIPPED])} in {peer[:, CALLS].mean():,.0f}"


def against_raw(seeds, runs):
    rows, rules = [], REPORTED["typical"]
    for size, count in ((300, runs), (3000, runs // 3)):
        raw = seeds(count, ours, rules, size, RAW)
        tenth = seeds(count, ours, rules, size, {"budget": {"max_calls": int(raw[:, CALLS].mean() / 10)}})
        points = curve(seeds, count, rules, size, raw[:, SHIPPED].mean(), (*CAPS[2:], 9000))
        rows.append([f"{size:,}", summary(raw), mean(tenth[:, SHIPPED]), fewer(points, raw, CALLS)])
    table(["cases", "raw rule: points in calls", "evaltune, in a tenth", "fewer calls for the same gain"], rows)


def gepa_results(seeds, runs, rules):
    # Tuned for this very world, on other seeds.
    scores = {tuning: seeds(runs // 3, gepa, rules, GEPA_CALLS["tuned"], tuning, first=10**6) for tuning in GEPA_GRID}
    best = max(scores, key=lambda tuning: scores[tuning][:, SHIPPED].mean())
    return np.array(
        [seeds(runs, gepa, rules, GEPA_CALLS[name], tuning) for name, tuning in (("default", ()), ("tuned", best))]
    )


def against_gepa(seeds, runs, folder):
    rows = []
    for name, rules in REPORTED.items():
        rules = rules.text_only()
        default, tuned = stored(folder, f"gepa {name} {runs}", partial(gepa_results, seeds, runs, rules))
        points = curve(seeds, runs, rules, 300, max(default[:, SHIPPED].mean(), tuned[:, SHIPPED].mean()))
        half = points[CAPS.index(1200)]
        versus = [fewer(points, peer, SEARCH_CALLS) for peer in (default, tuned)]
        own = [mean(half[:, LEAD]), f"{mean(half[:, SHIPPED])} in {half[:, SEARCH_CALLS].mean():,.0f}"]
        rows.append([name, summary(default), summary(tuned), *own, *versus])
    table(["world", "GEPA", "tuned GEPA", "our lead", "we ship", "fewer calls than GEPA", "than tuned GEPA"], rows)


def small_suites(seeds, runs):
    rows = []
    for name, rules in REPORTED.items():
        rows.append([name])
        for size, graded in ((25, True), (60, False)):
            world = replace(rules, graded=graded)
            raw = seeds(runs, ours, world, size, RAW)
            half = seeds(runs, ours, world, size, {"budget": {"max_calls": int(raw[:, CALLS].mean() / 2)}})
            rows[-1] += [summary(raw), mean(half[:, LEAD] - raw[:, LEAD])]
    table(["world", "raw, 25 graded", "our lead, in half", "raw, 60 pass/fail", "our lead, in half"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["gepa", "raw", "small"])
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--peers", type=Path, help="a folder that keeps GEPA's results for the next time")
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    seeds = Seeds(arguments.processes)
    if "gepa" in arguments.parts:
        against_gepa(seeds, arguments.runs, arguments.peers)
    if "raw" in arguments.parts:
        against_raw(seeds, arguments.runs)
    if "small" in arguments.parts:
        small_suites(seeds, arguments.runs)


if __name__ == "__main__":
    main()
