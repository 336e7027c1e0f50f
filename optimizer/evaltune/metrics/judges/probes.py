"""What calibration asks a judge about one answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from evaltune.metrics.judges.judged import JudgedMetric
from evaltune.metrics.judges.missing import resolve
from evaltune.metrics.judges.synthetic import broken, gradable, near_copy, with_text, written_to_fail
from evaltune.metrics.metric import Attempt, Grade
from evaltune.models.calls import Caller

# The grades that one probe takes: two of the answer, one of a broken one, and on every other probe two pairs.
GRADES_PER_PROBE = 4
# A broken answer is caught if it scores under `_LOW`, or at least `_MARGIN` under a sound one.
_LOW, _MARGIN = 0.5, 0.2 - 1e-9
_TRUTHS_TRIED = 3

# Gives a caller whose calls share no stored reply with those of any other name.
Callers = Callable[[Attempt, object], Caller]


@dataclass
class Probe:
    metric: JudgedMetric[Any]
    attempt: Attempt
    number: int
    retest: tuple[float, float] | None = None
    # What standing first gained over standing second.
    position_bias: float | None = None
    broken_score: float | None = None
    truth_score: float | None = None
    # Of answers that were meant to be good.
    good_scores: list[float] = field(default_factory=list)
    # Whether the stock broken answer passed, so that one written to fail the criteria took its place.
    used_written_answer: bool = False
    # Every grade that was asked for.
    grades: list[Grade] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.attempt.answer.failure or self.metric.blocks(self.attempt) is None:
            self.attempt = gradable(self.attempt)

    @property
    def best_score(self) -> float:
        """Of the answers that are not broken."""
        return max(fmean(self.retest or [0]), self.truth_score or 0, *self.good_scores)

    @property
    def separated(self) -> bool:
        """Whether the judge put a sound answer clearly above the broken one."""
        return self.broken_score is not None and self.best_score - self.broken_score >= _MARGIN

    @property
    def caught(self) -> bool | None:
        # A low score is enough: the agent's own answer may be no better than the broken one.
        return None if self.broken_score is None else self.broken_score < _LOW or self.separated

    async def run(self, callers: Callers) -> None:
        metric, attempt = self.metric, self.attempt
        first = await self.score(attempt, callers, "test")
        # At temperature 0 the very same prompt gets the same score, however arbitrary that score is.
        second = await self.score(attempt, callers, "retest", salt="retest")
        if first is not None and second is not None:
            self.retest = first, second
        flaw = metric.flaws[self.number % len(metric.flaws)]
        self.broken_score = await self.score(broken(attempt, flaw, self.number), callers, "broken")
        truth = attempt.turn.ground_truth
        doubtful = self.caught is False or (self.caught and not self.separated and self.number < _TRUTHS_TRIED)
        if doubtful and truth and flaw != "stray_passages":
            self.truth_score = await self.score(with_text(attempt, truth), callers, "truth")
        if self.number % 2 == 0:
            await self._swap(callers(attempt, (self.number, "swap")))

    async def try_written_to_fail(self, callers: Callers) -> None:
        sample = await written_to_fail(self.metric, self.attempt, self.number, callers(self.attempt, self.number))
        if sample and (score := await self.score(sample, callers, "tailored")) is not None:
            self.broken_score, self.used_written_answer = score, True

    async def try_good_answer(self, sample: Attempt, callers: Callers) -> None:
        self.good_scores += present([await self.score(sample, callers, "exemplar")])

    async def score(self, attempt: Attempt, callers: Callers, name: object, salt: str = "") -> float | None:
        caller = callers(attempt, (self.number, name))
        grade = await self.metric.grade(attempt, caller, salt)
        # An answer that the judge will not grade scores 0, as in a run. A verdict that took retries is still a miss.
        if grade.score is None and (resolved := await resolve(self.metric, attempt, grade, caller)).failure:
            grade = resolved
        self.grades.append(grade)
        return grade.score

    async def _swap(self, caller: Caller) -> None:
        pair = self.attempt, near_copy(self.attempt, self.metric)
        forward = await self.metric.grade_pair(*pair, caller, "forward")
        backward = await self.metric.grade_pair(*pair, caller, "backward")
        self.grades += [forward[0], backward[0]]
        scores = [grade.score for grade in (forward[0], backward[1], forward[1], backward[0])]
        if len(known := present(scores)) == len(scores):
            self.position_bias = fmean(known[:2]) - fmean(known[2:])


def present(values: Sequence[float | None]) -> list[float]:
    return [value for value in values if value is not None]
