"""The user's ceilings on what one case may cost and take."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from evaltune.metrics.loss import Loss
from evaltune.metrics.scored import Scored
from evaltune.spec.schema.search import BudgetSpec

# In standard errors.
_SURE = 2


class Reading(NamedTuple):
    name: str
    value: float
    ceiling: float

    @property
    def over(self) -> bool:
        # The mean of costs that all equal the ceiling can round to just above it.
        return self.value > self.ceiling * (1 + 1e-9)


def mean_usd(scores: Sequence[Scored]) -> float:
    return sum(scored.usd for scored in scores) / len(scores)


def mean_latency_ms(scores: Sequence[Scored]) -> float:
    return 1000 * sum(scored.seconds for scored in scores) / len(scores)


def readings(scores: Sequence[Scored], budget: BudgetSpec, loss: Loss) -> list[Reading]:
    """One for each ceiling that is set."""
    found = []
    if budget.cost_max:
        found.append(Reading("cost_max", mean_usd(scores), budget.cost_max))
    if budget.latency_max_ms:
        found.append(Reading("latency_max_ms", mean_latency_ms(scores), budget.latency_max_ms))
    if budget.cost_per_correct_max:
        per_correct = mean_usd(scores) / max(1e-9, 1 - loss.of(scores))
        found.append(Reading("cost_per_correct_max", per_correct, budget.cost_per_correct_max))
    return found


def surely_over(scores: Sequence[Scored], budget: BudgetSpec) -> bool:
    """For a race's first cases, which are few and hold more than their share of failures."""
    usd, milliseconds = [scored.usd for scored in scores], [1000 * scored.seconds for scored in scores]
    limits = (usd, budget.cost_max), (usd, budget.cost_per_correct_max), (milliseconds, budget.latency_max_ms)
    return len(scores) > 1 and any(
        ceiling and fmean(values) - _SURE * stdev(values) / math.sqrt(len(values)) > ceiling
        for values, ceiling in limits
    )
