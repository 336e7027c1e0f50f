"""The user's ceilings on what one case may cost and take."""

from collections.abc import Sequence
from typing import NamedTuple

from optimizer.metrics.loss import Loss
from optimizer.metrics.scored import Scored
from optimizer.spec.schema.search import BudgetSpec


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
