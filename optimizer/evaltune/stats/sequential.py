"""A confidence sequence: an interval that may be looked at after every new value."""

import numpy as np

from evaltune.stats.sign_flip import Values

# The shares of their wealth that the bettors stake. Bold ones find large effects soon, and timid ones small.
_STAKES = np.geomspace(0.01, 0.9, 10)[:, None]
_BISECTIONS = 24


def running_interval(differences: Values, alpha: float) -> tuple[float, float]:
    """For the mean of values from -1 to 1. The chance that it ever misses, at any length, is at most alpha.

    Bettors stake on each value being above some number. If the mean is not, their average wealth is a
    supermartingale, and by Ville's inequality it reaches 2 / alpha with a chance of at most alpha / 2.
    """
    return _lower_bound(differences, alpha / 2), -_lower_bound(-differences, alpha / 2)


def _lower_bound(differences: Values, alpha: float) -> float:
    values, counts = np.unique(differences, return_counts=True)
    refuted, possible = -1.0, 1.0
    for _ in range(_BISECTIONS):
        mean = (refuted + possible) / 2
        log_wealth = np.log1p(_STAKES * (values - mean) / (1 + mean)) @ counts
        if np.logaddexp.reduce(log_wealth) >= np.log(len(_STAKES) / alpha):
            refuted = mean
        else:
            possible = mean
    return refuted
