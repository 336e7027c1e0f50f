"""A sweep of 12 simulated agents against an even split of the same cap: python -m benchmarks.sweep"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

import evaltune
from benchmarks.scripted import agent_in, model_of, serving, true_gain
from benchmarks.simulated.world import REPORTED, World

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
}


def worlds_for(mix, seed):
    rules = [replace(kind, knobs=0) for kind in MIXES[mix]]
    return {f"agent{n}": World(rules[n % len(rules)], CASES, seed * RUNS + n) for n in range(RUNS)}


def swept(mix, seed, cap, folder):
    worlds = worlds_for(mix, seed)
    for name, world in worlds.items():
        file = agent_in(world, name, prompt_chars=40)
        (folder / f"{name}.json").write_text(json.dumps(file.pop("test_cases")))
        (folder / f"{name}.yaml").write_text(json.dumps(file | {"test_cases_file": f"{name}.json"}))
    sweep = {"agents": [str(folder / f"{name}.yaml") for name in worlds], "budget": {"max_calls": cap}}
    with serving(model_of(worlds)) as meter:
        result = evaltune.sweep(sweep, workers=0, output_dir=folder / "swept")
    patches = [
        json.loads((result.folder / run["run_id"] / "summary.json").read_text())["patch"]
        for run in result.summary["runs"]
    ]
    return fmean(map(true_gain, worlds.values(), patches)), meter.calls


def split_evenly(mix, seed, cap, folder):
    worlds = worlds_for(mix, seed)
    with serving(model_of(worlds)) as meter:
        patches = [
            evaltune.optimize(
                agent_in(world, name, prompt_chars=40), workers=0, output_dir=folder / name, max_calls=cap // RUNS
            ).patch
            for name, world in worlds.items()
        ]
    return fmean(map(true_gain, worlds.values(), patches)), meter.calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=6)
    parser.add_argument("--mix", choices=MIXES, default="half finish early")
    parser.add_argument("--cap", type=int, default=7200)
    arguments = parser.parse_args()
    rows = []
    for seed in range(100, 100 + arguments.repeats):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(
                [
                    *swept(arguments.mix, seed, arguments.cap, Path(folder)),
                    *split_evenly(arguments.mix, seed, arguments.cap, Path(folder)),
                ]
            )
        print("sweep {:+.3f} in {:,} calls, even split {:+.3f} in {:,}".format(*rows[-1]), flush=True)
    ours, calls, even, _ = zip(*rows, strict=True)
    ahead = [a - b for a, b in zip(ours, even, strict=True)]
    print(f"True gain shipped, points a run: sweep {100 * fmean(ours):.1f}, even split {100 * fmean(even):.1f}")
    print(f"Difference {100 * fmean(ahead):+.1f}, standard error {100 * stdev(ahead) / len(ahead) ** 0.5:.1f}")
    print(f"Most calls of a sweep: {max(calls):,} under a cap of {arguments.cap:,}")


if __name__ == "__main__":
    main()
