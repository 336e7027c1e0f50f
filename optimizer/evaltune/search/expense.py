"""What a goal of cost or latency counts, and how much of it one candidate saves over another."""

from collections.abc import Sequence

from evaltune.metrics.scored import Pair, Scored
from evaltune.spec.schema.search import SearchSpec

SMALLEST_SAVING = 0.01


def expense(scored: Scored, spec: SearchSpec) -> float:
    return scored.seconds if spec.goal == "latency" else scored.usd


def saving(pairs: Sequence[Pair], spec: SearchSpec) -> float:
    """The share of the expense that `after` saves."""
    before = sum(expense(pair.before, spec) for pair in pairs)
    return 1 - sum(expense(pair.after, spec) for pair in pairs) / before if before else 0.0
