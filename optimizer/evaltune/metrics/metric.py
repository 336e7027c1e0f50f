"""What the scorecard needs of a metric. A user's own `Metric` is run by `CodeMetric`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from evaltune.agents.answer import Answer
from evaltune.models.calls import Caller, Failure
from evaltune.spec.cases import Case, Turn
from evaltune.spec.media import Media

# How a judge sees a pair. The race takes each of the first two on half of its cases; a decision takes both.
Order = Literal["forward", "backward", "both"]


@dataclass(frozen=True, slots=True)
class Attempt:
    """One answer to one turn. A failed answer never gets here: it scores 0 unseen."""

    case: Case
    turn_index: int
    # Narrowed to the metric's `response_path`, if it has one.
    answer: Answer
    # This rollout's answers to the earlier turns.
    earlier: tuple[Answer, ...] = ()

    @property
    def turn(self) -> Turn:
        return self.case.turns[self.turn_index]

    @property
    def media(self) -> tuple[Media, ...]:
        """All that the agent had been shown."""
        return tuple(each for turn in self.case.turns[: self.turn_index + 1] for each in turn.all_media)


@dataclass(frozen=True, slots=True)
class Grade:
    # From 0 to 1. None is the judge's own failure, which `reason` then explains.
    score: float | None
    reason: str = ""
    # Parts of the score, such as a panel's dimensions. Reported as `<metric>.<part>`.
    parts: Mapping[str, float] = field(default_factory=dict)
    # Whether a grounding gate capped the score.
    tripped: bool = False
    # (expected, predicted), for metrics over the whole suite and for confusion counts.
    labels: tuple[str, str] | None = None
    # Set when the score is 0 because the answer could not be scored at all.
    failure: Failure | None = None


class BaseMetric:
    # Whether a model decides the score, so that grades drift and must be compared in pairs.
    judged = False
    # Whether the metric is the macro-F1 of its grades' labels, and not the mean of their scores.
    macro_f1 = False
    # The billed calls that one `grade` makes, for estimates.
    calls_per_grade = 0
    # Whether it reads a ground truth as a model answer, and not as a pattern or a note about one.
    truth_is_an_answer = True

    def applies(self, turn: Turn) -> bool:
        """Whether the turn has what this metric needs."""
        return True

    def check(self, turn: Turn) -> str | None:
        """Why the turn cannot be scored, with the fix. Asked of every turn before any spending."""
        return None

    def observe(self, turn: Turn) -> None:
        """Shows the metric each turn that it will score, before the first grade."""

    def label(self, turn: Turn) -> str | None:
        """The expected label, for metrics that compare labels."""
        return None

    def parts_of_a_failure(self, turn: Turn) -> Mapping[str, float]:
        """The parts that an answer scores 0 on if it fails."""
        return {}

    async def grade(self, attempt: Attempt, caller: Caller) -> Grade:
        raise NotImplementedError

    async def grade_pair(self, first: Attempt, second: Attempt, caller: Caller, order: Order) -> tuple[Grade, Grade]:
        """Two candidates' answers to one turn, graded so that their difference can be trusted."""
        return await self.grade(first, caller), await self.grade(second, caller)
