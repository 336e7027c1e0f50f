"""All of an agent's metrics, applied to the answers of a case."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from evaltune.agents.answer import Answer
from evaltune.errors import InputError, suggest
from evaltune.metrics.judges import missing
from evaltune.metrics.judges.judged import JudgedMetric
from evaltune.metrics.loss import Loss
from evaltune.metrics.metric import Attempt, BaseMetric, Grade, Order
from evaltune.metrics.registry import build_metric
from evaltune.metrics.response_path import ResponsePath
from evaltune.metrics.scored import NO_LABEL, Pair, Scored, means
from evaltune.models.calls import Caller
from evaltune.models.catalog import Catalog
from evaltune.models.schemas import is_object
from evaltune.spec.cases import Case, Turn
from evaltune.spec.identity import digest
from evaltune.spec.schema.agent import Evaluations
from evaltune.spec.schema.base import validate
from evaltune.spec.schema.metric_base import MetricBase

T = TypeVar("T")


@dataclass(frozen=True)
class NamedMetric:
    key: str
    metric: BaseMetric
    path: ResponsePath | None

    def turn(self, turn: Turn) -> Turn:
        return self.path.of_turn(turn) if self.path else turn

    def attempt(self, case: Case, index: int, answers: tuple[Answer, ...]) -> Attempt:
        if not self.path:
            return Attempt(case, index, answers[index], answers[:index])
        narrowed = replace(case, turns=tuple(map(self.turn, case.turns)))
        return Attempt(narrowed, index, self.path.of_answer(answers[index], case.turns[index]), answers[:index])

    async def grade(self, attempt: Attempt, caller: Caller) -> Grade:
        if not (failure := attempt.answer.failure):
            return await (self._grade_any_of if self._tries_each(attempt) else self.metric.grade)(attempt, caller)
        label, parts = self.metric.label(attempt.turn), self.metric.parts_of_a_failure(attempt.turn)
        return Grade(0.0, failure.message, parts, labels=None if label is None else (label, NO_LABEL), failure=failure)

    def _tries_each(self, attempt: Attempt) -> bool:
        """A metric that pays for a judge is shown all right answers at once."""
        return len(attempt.turn.any_of) > 1 and not self.metric.calls_per_grade

    async def _grade_any_of(self, attempt: Attempt, caller: Caller) -> Grade:
        grades, case, index = [], attempt.case, attempt.turn_index
        for turn in attempt.turn.alternatives():
            turns = (*case.turns[:index], turn, *case.turns[index + 1 :])
            grades.append(await self.metric.grade(replace(attempt, case=replace(case, turns=turns)), caller))
            if grades[-1].score == 1:
                # The case keeps one label, whichever answer was given.
                first = grades[0].labels
                return replace(grades[-1], labels=first and (first[0], first[0]))
        return max(grades, key=lambda grade: grade.score or 0)

    async def grade_alone(self, attempt: Attempt, caller: Caller) -> Grade:
        """Like `grade`, but a verdict that is missing because of the answer counts against it."""
        grade = await self.grade(attempt, caller)
        if grade.score is None and isinstance(self.metric, JudgedMetric):
            return await missing.resolve(self.metric, attempt, grade, caller)
        return grade

    async def grade_pair(self, a: Attempt, b: Attempt, caller: Caller, order: Order) -> tuple[Grade, Grade]:
        if a.answer.failure or b.answer.failure or self._tries_each(a):
            grades = await self.grade_alone(a, caller), await self.grade_alone(b, caller)
        else:
            grades = await self.metric.grade_pair(a, b, caller, order)
            lacking = next((grade for grade in grades if grade.score is None), None)
            if lacking and isinstance(self.metric, JudgedMetric):
                grades = await missing.resolve_pair(self.metric, (a, b), lacking, caller)
        # A judge's own failure must favour neither side.
        return next(((grade, grade) for grade in grades if grade.score is None), grades)


class Scorecard:
    def __init__(self, catalog: Catalog, cases: Sequence[Case]) -> None:
        self._catalog = catalog
        self._source = catalog.file.source
        evaluations = catalog.file.spec.evaluations
        self._default = self._entries(evaluations.metrics, "evaluations.metrics")
        self._by_blocks: dict[str, list[NamedMetric]] = {}
        self.metrics: dict[str, BaseMetric] = {}
        self._paths: dict[str, ResponsePath] = {}
        for case in cases:
            self._check(case)
        self.has_judges = any(metric.judged for metric in self.metrics.values())
        weights = evaluations.optimizer.loss or dict.fromkeys(sorted(self.metrics), 1.0)
        self.loss = Loss(
            weights,
            frozenset(key for key, metric in self.metrics.items() if metric.macro_f1),
            any(metric.judged for key, metric in self.metrics.items() if key in weights),
            self._paths,
        )
        self._check_loss()
        schema = catalog.file.spec.response_format
        partial = isinstance(schema, dict) and is_object(schema) and any(entry.path for entry in self._default)
        # Whether a ground truth could stand as the agent's whole answer, as in a demo.
        self.truth_is_an_answer = not partial and any(metric.truth_is_an_answer for metric in self.metrics.values())

    def __getstate__(self) -> dict[str, Any]:
        """Every case's metrics are built by now, so a worker needs no catalog."""
        return vars(self) | {"_catalog": None}

    @property
    def judged(self) -> bool:
        """Whether a judge has a say in the loss."""
        return self.loss.judged

    def plan(self, case: Case) -> Iterator[tuple[int, NamedMetric]]:
        """Each turn's number with each metric that scores it."""
        for index, turn in enumerate(case.turns):
            for entry in self._default if turn.evaluations is None else self._own_entries(case, turn):
                if entry.metric.applies(turn):
                    yield index, entry

    async def score(self, case: Case, answers: tuple[Answer, ...], caller: Caller) -> Scored:
        plan = list(self.plan(case))
        grades = await self._all([entry.grade_alone(entry.attempt(case, i, answers), caller) for i, entry in plan])
        return _summed(case, answers, plan, grades)

    async def score_pair(
        self, case: Case, before: tuple[Answer, ...], after: tuple[Answer, ...], caller: Caller, order: Order
    ) -> Pair:
        plan = list(self.plan(case))
        grades = await self._all(
            [e.grade_pair(e.attempt(case, i, before), e.attempt(case, i, after), caller, order) for i, e in plan]
        )
        return Pair(
            _summed(case, before, plan, [pair[0] for pair in grades]),
            _summed(case, after, plan, [pair[1] for pair in grades]),
        )

    async def _all(self, grades: list[Awaitable[T]]) -> list[T]:
        # Tasks cost more than the metrics that need no judge do.
        return await asyncio.gather(*grades) if self.has_judges else [await grade for grade in grades]

    def _own_entries(self, case: Case, turn: Turn) -> list[NamedMetric]:
        key = digest(turn.evaluations)
        if key not in self._by_blocks:
            where = f"case '{case.name}': evaluations"
            blocks = validate(Evaluations, {"metrics": turn.evaluations}, f"{self._source}: {where}")
            self._by_blocks[key] = self._entries(blocks.metrics, where)
        return self._by_blocks[key]

    def _entries(self, specs: Sequence[MetricBase], where: str) -> list[NamedMetric]:
        entries: dict[str, NamedMetric] = {}
        for spec in (spec for spec in specs if spec.enabled):
            if spec.key in entries:
                raise InputError(f"{self._source}: {where}: two metrics are called '{spec.key}'. Give one a `name`.")
            path = ResponsePath(spec.response_path, self._source) if spec.response_path else None
            entries[spec.key] = NamedMetric(spec.key, build_metric(spec, self._catalog), path)
        return list(entries.values())

    def _check(self, case: Case) -> None:
        for index, entry in self.plan(case):
            self.metrics.setdefault(entry.key, entry.metric)
            if entry.path:
                self._paths.setdefault(entry.key, entry.path)
            turn = entry.turn(case.turns[index])
            for each in turn.alternatives() if turn.any_of else (turn,):
                if problem := entry.metric.check(each):
                    raise InputError(f"{self._source}: metric '{entry.key}': case '{case.name}' {problem}.")
            entry.metric.observe(turn)

    def _check_loss(self) -> None:
        if not self.metrics:
            raise InputError(
                f"{self._source}: evaluations.metrics: no metric scores any case. Add one, such as\n"
                "  evaluations:\n    metrics: [{type: standard, metric: equality}]"
            )
        for key in self.loss.weights:
            if key not in self.metrics:
                raise InputError(
                    f"{self._source}: evaluations.optimizer.loss: no case is scored by a metric called '{key}'. "
                    + suggest(key, self.metrics)
                )


def _summed(
    case: Case, answers: tuple[Answer, ...], plan: list[tuple[int, NamedMetric]], grades: list[Grade]
) -> Scored:
    graded = [(entry.key, grade) for (_, entry), grade in zip(plan, grades, strict=True)]
    metrics = means({key: grade.score} for key, grade in graded if grade.score is not None)
    labels: dict[str, tuple[tuple[str, str], ...]] = defaultdict(tuple)
    reasons: dict[str, str] = {}
    # The worst turn's reason is the one that stays.
    for key, grade in sorted(graded, key=lambda item: -(item[1].score or 0)):
        if grade.labels:
            labels[key] += (grade.labels,)
        if grade.reason:
            reasons[key] = grade.reason
    failure = next(filter(None, [answer.failure for answer in answers] + [g.failure for g in grades]), None)
    turns = zip(plan, grades, strict=True) if len(case.turns) > 1 else ()
    return Scored(
        case,
        answers,
        metrics,
        parts=means({f"{key}.{part}": v for part, v in grade.parts.items()} for key, grade in graded),
        reasons=reasons,
        labels=dict(labels),
        turn_scores={f"{entry.key}/{i}": grade.score for (i, entry), grade in turns if grade.score is not None},
        failures={failure.kind: 1.0} if failure else {},
        failure=failure,
        tripped=float(any(grade.tripped for grade in grades)),
        ungraded=tuple(dict.fromkeys(key for key, _ in graded if key not in metrics)),
    )
