"""How far a rater's scores can be relied on."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean


def retest_noise(repeats: Sequence[tuple[float, float]]) -> float | None:
    """The standard deviation of one score, from two scores of each answer."""
    return math.sqrt(fmean((a - b) ** 2 for a, b in repeats) / 2) if repeats else None


def concordance(scores: Sequence[tuple[float, float]]) -> float | None:
    """Of the pairs of answers that the first rater ranks apart, the share that the second ranks alike.

    A tie counts half, so guessing gets 0.5. Neither rater's scale or leniency matters.
    """
    signs = [(a[0] - b[0]) * (a[1] - b[1]) for a, b in combinations(scores, 2) if a[0] != b[0]]
    return fmean(0.5 if sign == 0 else float(sign > 0) for sign in signs) if signs else None


def noise_floor(noise: float, cases: int) -> float:
    """2σ/√n, where σ is that of the difference between two scores that each have this noise."""
    return 2 * math.sqrt(2) * noise / math.sqrt(cases)
