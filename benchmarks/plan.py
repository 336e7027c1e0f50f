"""`plan --pilot` against the bills of simulated runs: python -m benchmarks.plan"""

import argparse
import tempfile
from dataclasses import replace
from statistics import median

import evaltune
from benchmarks.scripted import agent_in, model_of, serving
from benchmarks.simulated.world import REPORTED, World

# World, knobs, cases, characters that a rewrite adds, and search settings.
SETTINGS = {
    "max_calls 1,000": ("typical", 1, 600, 100, {"budget": {"max_calls": 1000}}),
    "max_usd 0.60": ("large effects", 1, 400, 300, {"budget": {"max_usd": 0.6}}),
    "no cap, 150 cases": ("typical", 0, 150, 150, {}),
    "no cap, one cycle": ("small effects", 1, 400, 50, {"max_cycles": 1}),
    "no cap, mostly harmful": ("mostly harmful", 0, 300, 300, {}),
}


def measure(setting, seed):
    kind, knobs, cases, growth, search = setting
    world = World(replace(REPORTED[kind], knobs=knobs), cases, seed)
    agent = agent_in(world, "agent", **search)
    with tempfile.TemporaryDirectory() as folder, serving(model_of({"agent": world}, growth)) as meter:
        plan = evaltune.plan(agent, pilot=True, workers=0, output_dir=folder)
        calls, usd = meter.calls, meter.usd
        evaltune.optimize(agent, workers=0, output_dir=folder)
    billed = {"calls": meter.calls - calls, "usd": meter.usd - usd}
    exceeded = any(plan.at_most[unit] is not None and billed[unit] > plan.at_most[unit] for unit in billed)
    return plan.typical["usd"], billed["usd"], exceeded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    for name, setting in SETTINGS.items():
        planned, billed, exceeded = zip(*(measure(setting, seed) for seed in range(repeats)), strict=True)
        errors = [estimate / median(billed) - 1 for estimate in planned]
        print(
            f"{name}: median bill ${median(billed):.2f} (${min(billed):.2f} to ${max(billed):.2f}); "
            f"plans are off by {median(errors):+.0%} ({min(errors):+.0%} to {max(errors):+.0%}); "
            f"bound exceeded in {sum(exceeded)} of {repeats}",
            flush=True,
        )


if __name__ == "__main__":
    main()
