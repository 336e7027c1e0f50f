"""How often a knob with no effect ships beside a change that helps, in a simulated world of 300 cases.

python -m benchmarks.smallest_change [--runs 200]
"""

import argparse
from dataclasses import replace

from benchmarks.simulated import search
from benchmarks.simulated.figures import Seeds, mean, share, table
from benchmarks.simulated.world import KNOB, REPORTED, World

_TWO_KNOBS = replace(REPORTED["typical"], knobs=2, idle_knobs=1)
_STRONG = replace(_TWO_KNOBS, trivial=0, hopeless=0, knob_cost=0.4)
# The world, and whether its text is tuned too.
ROWS = {
    "a knob worth 22 points": (_STRONG, False),
    "the same, and the agent has no noise": (replace(_STRONG, sticky=1), False),
    "a knob worth 10 points": (replace(_TWO_KNOBS, knob_cost=0.3), False),
    "a knob worth 22 points, and a text": (_STRONG, True),
    "a text alone": (replace(_TWO_KNOBS, knobs=1), True),
}


def ships(rules, with_text, calls, seed):
    world = World(rules, 300, seed)
    axes = {kind: each for kind, each in search.search_block(world)["axes"].items() if with_text or kind == "numeric"}
    outcome = search.optimize(world, axes=axes, budget={"max_calls": calls})
    return KNOB.format(rules.knobs - 1) in outcome.finding.best.patch, outcome.shipped


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--calls", type=int, default=1500)
    arguments, seeds = parser.parse_args(), Seeds(1)
    results = {name: seeds(arguments.runs, ships, *row, arguments.calls, first=1000).T for name, row in ROWS.items()}
    rows = [[name, share(idle), mean(gains)] for name, (idle, gains) in results.items()]
    table(["beside", "the idle knob ships", "true gain that ships"], rows)


if __name__ == "__main__":
    main()
