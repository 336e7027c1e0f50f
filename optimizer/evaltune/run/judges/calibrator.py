"""Calibrates a project's judges on the original agent's answers to train cases."""

import math
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from statistics import fmean
from typing import Any, NamedTuple
from uuid import uuid4

from evaltune.agents.answer import Answer
from evaltune.errors import InputError, suggest
from evaltune.gateway.budget import NOTHING, CapReachedError, Spend
from evaltune.gateway.gateway import Gateway, GatewayCaller, Scope
from evaltune.metrics.judges.calibration import Findings
from evaltune.metrics.judges.judge import ModelJudge
from evaltune.metrics.judges.judged import JudgedMetric
from evaltune.metrics.judges.labels import read_labels
from evaltune.metrics.judges.probes import GRADES_PER_PROBE, Probe
from evaltune.metrics.judges.synthetic import plain_fact, written_to_pass
from evaltune.metrics.metric import Attempt
from evaltune.metrics.scorecard import NamedMetric
from evaltune.metrics.scored import total
from evaltune.models.calls import Bill
from evaltune.run.full_pass import FullPassRunner
from evaltune.run.project import Project
from evaltune.spec.candidate import ORIGINAL, Candidate
from evaltune.spec.cases import Case
from evaltune.spec.identity import digest
from evaltune.spec.splits import distinct
from evaltune.tasks import together

PHASE = "calibration"
# The key under which run folders hold it.
_CALIBRATION_ID = "calibration/sitting"
# The fewest and the usual number of probes. A panel's grade is already the consensus of many calls.
_PROBES, _PANEL_PROBES = (6, 12), (3, 4)
_MOST_ANCHORS = 12
# Good answers that the judge is asked to write, and that the listed candidates are asked for.
_GOOD_ANSWERS = 3
# The share of a tight budget's spare calls that buys probes beyond the fewest.
_SPARE_SHARE = 0.25


class JudgedTurn(NamedTuple):
    """A turn that a judged metric scores."""

    case: Case
    turn: int
    entry: NamedMetric


@dataclass(frozen=True)
class CalibrationPlan:
    """A judged metric, with the turns and labels that it is calibrated on."""

    key: str
    metric: JudgedMetric[Any]
    turns: Sequence[JudgedTurn]
    labelled: Sequence[tuple[Attempt, float]]
    size: int

    @property
    def usual_size(self) -> int:
        return min(_sizes(self.metric)[1], max(len(self.turns), _sizes(self.metric)[0]))

    @property
    def anchors(self) -> int:
        """How many of its answers are graded again to measure drift."""
        return min(_MOST_ANCHORS, math.ceil(self.size / 2))

    @property
    def calls(self) -> int:
        """Without retries, and without the further probes that follow a near miss."""
        grades = GRADES_PER_PROBE * self.size + self.size % 2 + len(self.labelled)
        return grades * self.metric.calls_per_grade


def plan_calibration(project: Project, train: Sequence[Case], *, deciding: bool) -> list[CalibrationPlan]:
    """Each at its smallest size. Raises `InputError` for labels that cannot be used."""
    scorecard, written = project.scorecard, project.spec.evaluations.calibration.cases
    judged = {key: m for key, m in scorecard.metrics.items() if isinstance(m, JudgedMetric)}
    sources = _label_sources(project, list(judged))
    found = []
    for key, metric in judged.items():
        if deciding and key not in scorecard.loss.weights:
            continue
        last_turns = (
            [JudgedTurn(case, turn, entry) for turn, entry in scorecard.plan(case) if entry.key == key][-1:]
            for case in distinct(train)
        )
        wanted = 2 * (written or _sizes(metric)[1])
        if turns := list(islice((judged for last in last_turns for judged in last), wanted)):
            labelled = _labelled(project, turns[0].entry, sources[key], train) if key in sources else []
            found.append(CalibrationPlan(key, metric, turns, labelled, written or _sizes(metric)[0]))
    return found


def enlarged(
    smallest: Sequence[CalibrationPlan], project: Project, spare_calls: float = math.inf
) -> list[CalibrationPlan]:
    """Up to the usual size, as far as the budget allows. A size that the user wrote stays."""
    if project.spec.evaluations.calibration.cases or not smallest:
        return list(smallest)
    price = GRADES_PER_PROBE * sum(plan.metric.calls_per_grade for plan in smallest)
    more = max(0.0, _SPARE_SHARE * spare_calls / price)
    return [replace(plan, size=int(min(plan.usual_size, plan.size + more))) for plan in smallest]


class JudgeCalibrator:
    def __init__(
        self, project: Project, runner: FullPassRunner, gateway: Gateway, *, before_search: bool = False
    ) -> None:
        self._project, self._runner, self._gateway = project, runner, gateway
        self._passed = f"calibration/passed/{digest(project.parts())}"
        # Grades are stored under the calibration's id, because the judge behind a name may change. A run whose
        # cap was raised takes the id of the calibration that it passed, and so pays for none of them again.
        passed = gateway.ledger.recall_earlier(self._passed) if before_search else []
        self.id = gateway.ledger.decide(_CALIBRATION_ID, lambda: passed[0] if passed else uuid4().hex)
        self._agent_bills: list[Bill] = []
        self._judge_callers: list[GatewayCaller] = []

    @property
    def answer_price(self) -> Spend:
        return Spend.of(total(self._agent_bills)).times(1 / len(self._agent_bills))

    @property
    def judge_call_price(self) -> Spend:
        spent = Spend.of(total(caller.bill for caller in self._judge_callers))
        return spent.times(1 / spent.calls) if spent.calls else NOTHING

    def finish(self, *, passed: bool) -> None:
        """After a failure, the next calibration on this ledger gets a new id, and so asks everything again."""
        if passed:
            self._gateway.ledger.remember(self._passed, self.id)
        else:
            self._gateway.ledger.remember(_CALIBRATION_ID, uuid4().hex)

    async def measure(self, plan: CalibrationPlan) -> Findings:
        limits = self._project.spec.evaluations.calibration
        probes = await self._probe(plan, 0)
        grades = await together(
            [plan.metric.grade(attempt, self.caller(attempt, "label")) for attempt, _ in plan.labelled]
        )
        scored = zip(plan.labelled, grades, strict=True)
        labelled = [(own, grade.score) for (_, own), grade in scored if grade.score is not None]
        findings = Findings(probes, labelled, limits)
        if findings.near_miss:
            with suppress(CapReachedError):
                findings = replace(findings, probes=[*probes, *await self._probe(plan, plan.size)])
        if not findings.faults and (findings.flat or not any(probe.separated for probe in findings.probes)):
            async for probe, sample in self._good_answers(plan, probes):
                if sample and not sample.answer.failure:
                    await probe.try_good_answer(sample, self.caller)
                    if not findings.flat:
                        break
        return findings

    async def drift(self, anchors: Sequence[Probe], check: str) -> float | None:
        """How much higher the anchors score now than they did in calibration."""
        # Each check has prompts of its own. A gateway that caches replies would hide any drift behind the old ones.
        grades = await together(
            [p.metric.grade(p.attempt, self.caller(p.attempt, (p.number, "drift")), check) for p in anchors]
        )
        pairs = zip(anchors, grades, strict=True)
        moves = [now.score - fmean(then.retest) for then, now in pairs if then.retest and now.score is not None]
        return fmean(moves) if moves else None

    def caller(self, attempt: Attempt, name: object) -> GatewayCaller:
        caller = GatewayCaller(self._gateway, Scope(PHASE, case=attempt.case, salt=(self.id, name)))
        self._judge_callers.append(caller)
        return caller

    async def _probe(self, plan: CalibrationPlan, start: int) -> list[Probe]:
        # A suite with few cases has them probed more than once.
        turns = list(islice(cycle(plan.turns), start, start + plan.size))
        answers = await together([self._answer(judged.case) for judged in turns])
        self._runner.check_ungraded([judged.case for judged in turns], answers)
        probes = [
            Probe(_judged(judged.entry), judged.entry.attempt(judged.case, judged.turn, answered), number)
            for number, (judged, answered) in enumerate(zip(turns, answers, strict=True), start)
        ]
        await together([probe.run(self.caller) for probe in probes])
        missed = [probe for probe in probes if probe.caught is False and probe.metric.flaws == ("ruined",)]
        limits = self._project.spec.evaluations.calibration
        if missed and (Findings(probes, [], limits).caught or 0) < limits.min_caught:
            await missed[0].try_written_to_fail(self.caller)
            if missed[0].caught:
                await together([probe.try_written_to_fail(self.caller) for probe in missed[1:]])
        return probes

    async def _good_answers(
        self, plan: CalibrationPlan, probes: Sequence[Probe]
    ) -> AsyncIterator[tuple[Probe, Attempt | None]]:
        """Answers that should be good, from all who can give one. They tell a bad agent from a blind judge."""
        project, first = self._project, probes[0]
        for probe in probes[:_GOOD_ANSWERS]:
            caller = self.caller(probe.attempt, probe.number)
            if not (sample := await written_to_pass(probe.metric.judge, probe.metric, probe.attempt, caller)):
                break
            yield probe, sample
        yield first, plain_fact(first.metric, first.attempt)
        if (model := project.spec.model) and not project.spec.target:
            # Some judges can only grade. The agent's model writes one, without the agent's own max_tokens.
            unbounded = model.model_validate(model.model_dump(exclude_unset=True, exclude={"max_tokens"}))
            writer = ModelJudge(project.catalog.model(unbounded), may_judge_itself=True)
            yield (
                first,
                await written_to_pass(writer, first.metric, first.attempt, self.caller(first.attempt, "writer")),
            )
        # Measuring a judge is no reason to deploy anything.
        if not (project.spec.target and project.spec.target.deploy):
            for probe, judged, listed in zip(
                probes[:_GOOD_ANSWERS], plan.turns, cycle(project.search.candidates), strict=False
            ):
                answered = await self._answer(judged.case, Candidate(listed.patch))
                yield probe, judged.entry.attempt(judged.case, judged.turn, answered)

    async def _answer(self, case: Case, candidate: Candidate = ORIGINAL) -> tuple[Answer, ...]:
        answered = await self._runner.answer(candidate, case, PHASE)
        self._agent_bills.append(answered.bill)
        return answered.answers


def _sizes(metric: JudgedMetric[Any]) -> tuple[int, int]:
    return _PROBES if metric.calls_per_grade == 1 else _PANEL_PROBES


def _judged(entry: NamedMetric) -> JudgedMetric[Any]:
    if not isinstance(entry.metric, JudgedMetric):
        raise InputError(f"'{entry.key}' names both a judged metric and one of another kind. Rename one.")
    return entry.metric


def _label_sources(project: Project, keys: list[str]) -> dict[str, Any]:
    labels = project.spec.evaluations.calibration.labels
    where = f"{project.file.source}: evaluations.calibration.labels"
    if labels is None or not keys:
        return {}
    if not isinstance(labels, dict):
        if len(keys) > 1:
            raise InputError(f"{where}: say which metric these score, as in `labels: {{{keys[0]}: FILE}}`.")
        return {keys[0]: labels}
    if unknown := labels.keys() - set(keys):
        raise InputError(f"{where}: no judged metric is called '{min(unknown)}'. {suggest(min(unknown), keys)}")
    return labels


def _labelled(project: Project, entry: NamedMetric, source: Any, train: Sequence[Case]) -> list[tuple[Attempt, float]]:
    found = []
    for case, text, score in read_labels(source, project.file, project.suite.cases, train):
        attempt = entry.attempt(case, 0, (Answer(text, retrieved=case.turns[0].retrieval_context),))
        usable = entry.metric.applies(attempt.turn) and _judged(entry).blocks(attempt)
        if (failure := attempt.answer.failure) or not usable:
            cause = failure.message if failure else "it lacks a `ground_truth` or `retrieval_context`"
            raise InputError(
                f"{project.file.source}: evaluations.calibration.labels: '{entry.key}' cannot score the "
                f"label for {case.input[:60]!r}: {cause}. Complete it, or remove it."
            )
        found.append((attempt, score))
    return found
