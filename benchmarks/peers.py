"""True gain against calls: evaltune, the raw rule and GEPA, on the same simulated worlds.

uv run --group bench python -m benchmarks.peers [raw] [gepa] [small] [wall-time] [--runs 60] [--plot FILE]
"""

import argparse
import itertools
import time
from dataclasses import replace

import numpy as np

from benchmarks.simulated import gepa_peer, search, served
from benchmarks.simulated.figures import Seeds, mean, table
from benchmarks.simulated.world import REPORTED, World
from tests.support.server import ModelServer

RAW = {"acceptance": {"rule": "raw"}}
CAPS = (200, 300, 450, 700, 1000, 1500, 2200, 3300, 5000)
GEPA_CALLS = {"default": 4200, "tuned": 2200}
GEPA_GRID = list(itertools.product((5, 10, 20, 40), (30, 60, 100)))
SHIPPED, LEAD, CALLS, SEARCH_CALLS, PROPOSER_CALLS = range(5)


def ours(rules, size, settings, seed):
    o = search.optimize(World(rules, size, seed), **settings)
    return o.shipped, o.lead, o.calls, o.calls - o.test_calls, o.proposer_calls


def gepa(rules, calls, tuning, seed):
    o = gepa_peer.optimize(World(rules, 300, seed), calls, *tuning)
    return o.shipped, o.shipped, o.calls, o.calls, o.proposer_calls


def curve(seeds, runs, rules, size, target):
    """evaltune at growing caps, until it is clearly past `target`."""
    points = []
    for cap in CAPS:
        points.append(seeds(runs, ours, rules, size, {"budget": {"max_calls": cap}}))
        if len(points) > 1 and points[-2][:, SHIPPED].mean() > target:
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
    return f"{whole:.1f}× ({low:.1f}–{high:.1f})" if whole else f"not matched in {CAPS[-1]:,}"


def summary(peer):
    return f"{mean(peer[:, SHIPPED])} in {peer[:, CALLS].mean():,.0f}"


def against_raw(seeds, runs, plotted):
    rows = []
    for name, rules in REPORTED.items():
        rows.append([name])
        for size, count in ((300, runs), (3000, runs // 3)):
            raw = seeds(count, ours, rules, size, RAW)
            points = curve(seeds, count, rules, size, raw[:, SHIPPED].mean())
            rows[-1] += [summary(raw), fewer(points, raw, CALLS)]
            if size == 300:
                plotted[name] |= {"evaltune": points, "raw rule": raw[None]}
    table(["world", "raw, 300 cases: points in calls", "fewer calls", "raw, 3,000 cases", "fewer calls"], rows)


def against_gepa(seeds, runs, plotted):
    rows = []
    for name, rules in REPORTED.items():
        rules = rules.text_only()
        # Tuned for this very world, on other seeds.
        scores = {
            tuning: seeds(runs // 2, gepa, rules, GEPA_CALLS["tuned"], tuning, first=10**6) for tuning in GEPA_GRID
        }
        best = max(scores, key=lambda tuning: scores[tuning][:, SHIPPED].mean())
        default = seeds(runs, gepa, rules, GEPA_CALLS["default"], ())
        tuned = seeds(runs, gepa, rules, GEPA_CALLS["tuned"], best)
        points = curve(seeds, runs, rules, 300, max(default[:, SHIPPED].mean(), tuned[:, SHIPPED].mean()))
        proposer_calls = f"{to_match(points, tuned, PROPOSER_CALLS):.0f} / {tuned[:, PROPOSER_CALLS].mean():.0f}"
        versus = [
            summary(default),
            fewer(points, default, SEARCH_CALLS),
            summary(tuned),
            fewer(points, tuned, SEARCH_CALLS),
        ]
        rows.append([name, *versus, proposer_calls])
        plotted[name] |= {"evaltune, text alone": points, "GEPA": default[None], "GEPA, tuned": tuned[None]}
    header = [
        "world",
        "GEPA: points in calls",
        "fewer calls",
        "tuned GEPA",
        "fewer calls",
        "proposer calls, ours / tuned",
    ]
    table(header, rows)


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


def timed(settings, in_flight, seed):
    """Through the whole product, with calls that take 250 ms each."""
    world = World(REPORTED["typical"], 300, seed)
    with ModelServer(served.handler(world, delay=0.25)) as server:
        model = {"provider": "openai", "name": "simulated", "endpoint": f"{server.url}/v1"}
        started = time.perf_counter()
        found, gain = served.optimize(world, model, execution={"parallel_test_cases": in_flight}, **settings)
    return time.perf_counter() - started, gain, found["calls"]


def wall_time(runs, cap):
    # These runs mostly wait.
    rows, seeds = [], Seeds(6)
    rules = {"raw rule": RAW, f"evaltune, max_calls {cap}": {"budget": {"max_calls": cap}}}
    for in_flight, (name, settings) in itertools.product((32, 16), rules.items()):
        seconds, gains, calls = seeds(runs, timed, settings, in_flight).T
        rows.append([in_flight, name, mean(seconds, 1), mean(gains), f"{np.mean(calls):,.0f}"])
    table(["in flight", "rule", "seconds", "true gain", "calls"], rows)


def plot(plotted, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(2, 4, figsize=(13, 6), sharex=True, layout="constrained")
    for panel, (name, series) in zip(axes.flat, plotted.items(), strict=False):
        for label, points in series.items():
            gains = 100 * points[:, :, SHIPPED]
            error = gains.std(axis=1, ddof=1) / np.sqrt(gains.shape[1])
            panel.errorbar(points[:, :, CALLS].mean(axis=1), gains.mean(axis=1), error, marker="o", ms=4, label=label)
        panel.set(title=name, xscale="log", ylim=(0, None))
    axes.flat[-1].axis("off")
    axes.flat[-1].legend(*axes.flat[0].get_legend_handles_labels(), loc="center", frameon=False)
    figure.supxlabel("calls (simulated, 300 cases)")
    figure.supylabel("true gain of what ships, in points")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["raw", "gepa", "small"])
    parser.add_argument("--runs", type=int, default=60)
    parser.add_argument("--cap", type=int, default=1750, help="evaltune's max_calls in wall-time")
    parser.add_argument("--plot")
    arguments, seeds, plotted = parser.parse_args(), Seeds(), {name: {} for name in REPORTED}
    if "raw" in arguments.parts:
        against_raw(seeds, arguments.runs, plotted)
    if "gepa" in arguments.parts:
        against_gepa(seeds, arguments.runs, plotted)
    if "small" in arguments.parts:
        small_suites(seeds, arguments.runs)
    if "wall-time" in arguments.parts:
        wall_time(arguments.runs, arguments.cap)
    if arguments.plot:
        plot(plotted, arguments.plot)


if __name__ == "__main__":
    main()
