"""What can reject a candidate whatever its gain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from evaltune.metrics.loss import Loss, p_increase
from evaltune.metrics.scored import Pair, Scored
from evaltune.search.ceilings import readings
from evaltune.spec.schema.search import SearchSpec


@dataclass(frozen=True)
class Guard:
    name: str
    red: bool
    before: float
    after: float
    ceiling: float | None = None


def check_guards(pairs: Sequence[Pair], spec: SearchSpec, loss: Loss) -> list[Guard]:
    before, after = [pair.before for pair in pairs], [pair.after for pair in pairs]

    def rise(name: str, measure: Callable[[Scored], float]) -> Guard:
        rates = (sum(map(measure, side)) / len(side) for side in (before, after))
        return Guard(name, p_increase(pairs, measure) <= spec.acceptance.alpha, *rates)

    # A kind of failure can rise while another falls, and the total would hide it.
    kinds = sorted({kind for scored in after for kind in scored.failures})
    guards = [rise("failed_cases", lambda scored: scored.failed)]
    guards += [rise(f"failure:{kind}", _failure_rate(kind)) for kind in kinds]
    if any(scored.tripped for scored in before + after):
        guards.append(rise("grounding", lambda scored: scored.tripped))
    ceilings = zip(readings(before, spec.budget, loss), readings(after, spec.budget, loss), strict=True)
    return guards + [Guard(new.name, new.over, old.value, new.value, new.ceiling) for old, new in ceilings]


def _failure_rate(kind: str) -> Callable[[Scored], float]:
    return lambda scored: scored.failures.get(kind, 0.0)
