"""The race's Bayesian estimates: a trial's true gain, and whether more cases are worth their price.

The gains of one phase's trials are taken as draws from a normal distribution, whose mean and spread
are learned from the trials so far. That sets how far a result is trusted and how long a race runs,
so no constant has to suit every suite.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from evaltune.stats.power import TYPICAL_VARIANCE

_NORMAL = NormalDist()
# Before any trial: changes help as often as they hurt, by about this much.
_FIRST_SPREAD = 0.06
# The standard deviations of the hyperprior, for the mean and for the logarithm of the spread.
_MEAN_SD, _SPREAD_SD = 0.02, 0.5
# Gains shrink as the agent improves, so older trials count for less.
_MEMORY = 0.95
_PRIOR_CASES = 8
_MEANS, _SPREADS = np.meshgrid(np.linspace(-0.12, 0.08, 21), np.geomspace(0.008, 0.4, 18))


@dataclass(frozen=True)
class GainDistribution:
    """A normal distribution over a true gain. `spread` is its standard deviation."""

    mean: float
    spread: float

    def posterior(self, gain: float, error: float) -> "GainDistribution":
        weight = self.spread**2 / (self.spread**2 + error**2)
        return GainDistribution(self.mean + weight * (gain - self.mean), self.spread * math.sqrt(1 - weight))

    def value_of_information(self, error: float) -> float:
        """The gain to expect from choosing after one more measurement, over choosing now."""
        swing = self.spread**2 / math.sqrt(self.spread**2 + error**2)
        if not swing:
            return 0.0
        z = abs(self.mean) / swing
        return swing * (_NORMAL.pdf(z) - z * _NORMAL.cdf(-z))


class SelectionBias:
    """By how much the lead's stored results overstate it: the winner's curse.

    It took the lead partly by chance. Were that ignored, a lucky score would become the bar, and on a
    small suite, where no fresh cases can replace it, the search would stall there. As in a Kalman filter,
    a race's residual is split between the trial's true gain, the trial's noise and the lead's noise.
    """

    def __init__(self) -> None:
        self._mean = 0.0
        # The share of its variance that the trials so far have removed.
        self._known = 0.0
        self._cases: Collection[str] = ()

    def on(self, cases: Collection[str]) -> float:
        """The bias on these cases. Those that the lead was not selected on have none."""
        return self._mean * self._overlap(cases)

    def update(self, cases: Collection[str], residual: float, weight: float, *, new_lead: bool) -> None:
        """`weight` is the share of the residual's variance that one side's noise accounts for."""
        if new_lead:
            self._mean, self._known = residual * weight, weight
        else:
            unknown = 1 - self._known * self._overlap(cases) ** 2
            self._mean = self.on(cases) - residual * weight * unknown
            self._known = 1 - unknown * (1 - unknown * weight)
        self._cases = cases

    def _overlap(self, cases: Collection[str]) -> float:
        return sum(case in self._cases for case in cases) / len(cases)


class PhaseHistory:
    """What one phase's trials have shown so far."""

    def __init__(self) -> None:
        self._log_likelihood = np.zeros_like(_MEANS)
        self._spread_sum, self._cases = TYPICAL_VARIANCE * _PRIOR_CASES, float(_PRIOR_CASES)
        self.prior = self._fit()

    @property
    def variance(self) -> float:
        """Of one case's difference between two candidates."""
        return self._spread_sum / self._cases

    def record(self, gain: float, error: float, variance: float, cases: int) -> None:
        total_variance = _SPREADS**2 + error**2
        self._log_likelihood *= _MEMORY
        self._log_likelihood -= 0.5 * ((gain - _MEANS) ** 2 / total_variance + np.log(total_variance))
        self._spread_sum = _MEMORY * self._spread_sum + variance * cases
        self._cases = _MEMORY * self._cases + cases
        self.prior = self._fit()

    def gain_of_trial(self, cases: float) -> float:
        """What a new trial of this length is expected to add to the lead."""
        return self.prior.value_of_information(math.sqrt(self.variance / cases)) + max(0.0, self.prior.mean)

    def _fit(self) -> GainDistribution:
        penalty = (_MEANS / _MEAN_SD) ** 2 + (np.log(_SPREADS / _FIRST_SPREAD) / _SPREAD_SD) ** 2
        log_weights = self._log_likelihood - penalty / 2
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.sum()
        mean = float((weights * _MEANS).sum())
        return GainDistribution(mean, math.sqrt((weights * (_SPREADS**2 + (_MEANS - mean) ** 2)).sum()))
