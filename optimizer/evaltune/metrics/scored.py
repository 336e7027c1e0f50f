"""One candidate's result on one case."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Annotated, Any, NamedTuple

from pydantic import GetPydanticSchema

from evaltune.agents.answer import Answer, Step
from evaltune.models.calls import FREE, Bill, Failure
from evaltune.spec.cases import Case

# What a failed answer counts as in confusion counts and macro-F1.
NO_LABEL = "(failed)"


@dataclass(slots=True)
class Scored:
    """Turns and repeats are averaged inside it: they never count as more cases."""

    # Left out where a score is stored.
    case: Annotated[Case, GetPydanticSchema(lambda _, handler: handler(Any))]
    # With repeats, those of the worst one.
    answers: tuple[Answer, ...]
    # A metric is missing if the case does not have it, or if its judge failed.
    metrics: dict[str, float]
    parts: Mapping[str, float] = field(default_factory=dict)
    reasons: Mapping[str, str] = field(default_factory=dict)
    # By metric: (expected, predicted) for each turn and repeat.
    labels: Mapping[str, tuple[tuple[str, str], ...]] = field(default_factory=dict)
    # By `<metric>/<turn>`, for a case of several turns.
    turn_scores: Mapping[str, float] = field(default_factory=dict)
    # By kind: the share of repeats that failed so.
    failures: Mapping[str, float] = field(default_factory=dict)
    failure: Failure | None = None
    tripped: float = 0.0
    ungraded: tuple[str, ...] = ()
    # What one answer takes in production: list price and time of the agent's own calls.
    usd: float = 0.0
    seconds: float = 0.0
    agent_bill: Bill = FREE
    # All calls behind this result, judges and repeats included, whether paid now or earlier.
    bill: Bill = FREE
    # Ledger keys of the replies that made it fail.
    failed_replies: tuple[str, ...] = ()

    @property
    def failed(self) -> float:
        return min(1.0, sum(self.failures.values()))


class Pair(NamedTuple):
    """Two candidates on one case. `before` is the one to beat."""

    before: Scored
    after: Scored


def steps_of(scored: Scored) -> list[Step]:
    return [step for answer in scored.answers for step in answer.steps]


def means(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each key's mean over the rows that have it."""
    values: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            values[key].append(value)
    return {key: sum(found) / len(found) for key, found in values.items()}


def total(bills: Iterable[Bill]) -> Bill:
    return reduce(Bill.plus, bills, FREE)


def average(repeats: Sequence[Scored]) -> Scored:
    if len(repeats) == 1:
        return repeats[0]
    count = len(repeats)
    worst = min(repeats, key=lambda repeat: sum(repeat.metrics.values()))
    metrics = means(repeat.metrics for repeat in repeats)
    kinds = sorted({kind for repeat in repeats for kind in repeat.failures})
    labelled = sorted({key for repeat in repeats for key in repeat.labels})
    return Scored(
        worst.case,
        worst.answers,
        metrics,
        parts=means(repeat.parts for repeat in repeats),
        reasons=worst.reasons,
        labels={key: tuple(pair for r in repeats for pair in r.labels.get(key, ())) for key in labelled},
        turn_scores=means(repeat.turn_scores for repeat in repeats),
        failures={kind: sum(repeat.failures.get(kind, 0) for repeat in repeats) / count for kind in kinds},
        failure=next((repeat.failure for repeat in repeats if repeat.failure), None),
        tripped=sum(repeat.tripped for repeat in repeats) / count,
        ungraded=tuple(sorted({key for repeat in repeats for key in repeat.ungraded} - metrics.keys())),
        usd=sum(repeat.usd for repeat in repeats) / count,
        seconds=sum(repeat.seconds for repeat in repeats) / count,
        agent_bill=worst.agent_bill,
        bill=total(repeat.bill for repeat in repeats),
        failed_replies=tuple(key for repeat in repeats for key in repeat.failed_replies),
    )
