"""The canary's verdicts when it is checked again and again: python -m benchmarks.canary"""

from collections import Counter
from statistics import median

import numpy as np

from evaltune.stats.sequential import running_interval
from evaltune.workflows.canary import verdict_for

RUNS, PAIRS, CHECK_EVERY, CONTROL, MARGIN, ALPHA = 200, 5000, 250, 0.8, 0.02, 0.05


def first_verdict(differences):
    for size in range(CHECK_EVERY, PAIRS + 1, CHECK_EVERY):
        if (verdict := verdict_for(running_interval(differences[:size], ALPHA), None, MARGIN)) != "wait":
            break
    return verdict, size


def main():
    random = np.random.default_rng(0)
    for gain in (-0.1, -0.021, 0.0, 0.05, 0.1):
        draws = random.random((RUNS, 2, PAIRS))
        ends = [first_verdict((a < CONTROL + gain) - (b < CONTROL).astype(float)) for a, b in draws]
        counts = dict(Counter(verdict for verdict, _ in ends))
        print(f"true gain {gain:+}: {counts} of {RUNS}, after {median(size for _, size in ends):,.0f} pairs")


if __name__ == "__main__":
    main()
