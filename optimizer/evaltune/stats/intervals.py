"""Intervals for means of bounded scores, which stay honest when a small sample shows no spread."""

import math
from dataclasses import dataclass, replace

import numpy as np

from evaltune.stats.sign_flip import Values

_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    mean: float
    # The mean and its standard error with the made-up extremes counted in.
    centre: float
    error: float
    freedom: int
    # By how much the squared error grows for each unit by which the true mean lies below `centre`.
    growth: float = 0.0
    # Set for a gain in which every cluster wins outright, ties or loses outright.
    pass_fail_clusters: int = 0

    def interval(self, lowest: float, highest: float) -> tuple[float, float]:
        from scipy.special import stdtrit

        reach = float(stdtrit(self.freedom, (1 + _CONFIDENCE) / 2)) * self.error
        low, high = min(self.mean, self.centre - reach), max(self.mean, self.centre + reach)
        return max(lowest, low), min(highest, high)

    def p_above(self, bound: float) -> float:
        """The p-value of "the true mean is above `bound`".

        It is a score test, with the error that the mean would have at `bound`. Where nearly all cases tie and the rest
        lose, a sample with few losses also shows too little spread, and its own error would let it pass too often.
        """
        from scipy.special import bdtr, stdtr

        distance = min(self.mean, self.centre) - bound
        error = math.sqrt(self.error**2 + max(0.0, self.growth) * max(0.0, distance))
        p_value, clusters = float(stdtr(self.freedom, -distance / error)), self.pass_fail_clusters
        if clusters and self.mean <= 0 and -1 < bound < 0:
            # Exact if no cluster can win, which is where few losses are too coarse for any approximation.
            return max(p_value, float(bdtr(round(-self.mean * clusters), clusters, -bound)))
        return p_value


def estimate_gain(sums: Values, sizes: Values) -> Estimate:
    """From each cluster's summed differences. Bonett and Price's interval, carried over to graded scores.

    One made-up win and one made-up loss stand for the rare large differences that a sample can miss.
    """
    changes = np.abs(sums / sizes)
    largest = float(changes.max(initial=0))
    extreme = min(1.0, max(0.5, 2 * largest)) if largest > 1e-9 else 1.0
    is_pass_fail = bool(np.all(np.minimum(changes, np.abs(changes - 1)) < 1e-9))
    return replace(_estimate(sums, sizes, [-extreme, extreme]), pass_fail_clusters=len(sums) * is_pass_fail)


def estimate_loss(sums: Values, sizes: Values) -> Estimate:
    """From each cluster's summed losses. Agresti and Coull's interval: two made-up cases at each end."""
    return _estimate(sums, sizes, [0.0, 0.0, 1.0, 1.0])


def estimate_mean(sums: Values, sizes: Values) -> Estimate:
    """From each cluster's sum of something unbounded, such as dollars. Student's interval."""
    found = _estimate(sums, sizes, [])
    return replace(found, error=found.error * math.sqrt(len(sums) / max(1, found.freedom)))


def _estimate(sums: Values, sizes: Values, made_up: list[float]) -> Estimate:
    typical = float(sizes.mean()) if len(sizes) else 1.0
    all_sums = np.append(sums, np.multiply(made_up, typical))
    all_sizes = np.append(sizes, [typical] * len(made_up))
    centre = float(all_sums.sum() / all_sizes.sum())
    residuals = (all_sums - centre * all_sizes) / all_sizes.sum()
    error = math.sqrt((residuals**2).sum())
    mean = float(sums.sum() / sizes.sum()) if len(sizes) else 0.0
    return Estimate(mean, centre, error, len(all_sums) - 1, -float((residuals**3).sum()) / (error**2 or 1))
