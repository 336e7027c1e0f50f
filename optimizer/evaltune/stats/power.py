"""How many cases it takes to prove a gain."""

import math
from statistics import NormalDist

POWER = 0.8
# The variance of a paired difference when two pass/fail candidates disagree on a fifth of the cases.
TYPICAL_VARIANCE = 0.2


def fewest_clusters(alpha: float) -> int:
    """Below this, not even winning on every cluster is significant."""
    return math.ceil(-math.log2(alpha))


def smallest_provable_gain(clusters: int, alpha: float, variance: float = TYPICAL_VARIANCE) -> float | None:
    """The true gain that passes the gate in four runs of five. None if no gain can pass."""
    if clusters < fewest_clusters(alpha):
        return None
    return min(1.0, _distance(alpha) * math.sqrt(variance / clusters))


def clusters_to_prove(gain: float, alpha: float, variance: float = TYPICAL_VARIANCE) -> int:
    return max(fewest_clusters(alpha), math.ceil(variance * (_distance(alpha) / gain) ** 2))


def _distance(alpha: float) -> float:
    return NormalDist().inv_cdf(1 - alpha) + NormalDist().inv_cdf(POWER)
