"""Calibrates a run's judges before the search, and measures their drift during it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from evaltune.errors import JudgeRejectedError, RunStoppedError, counted
from evaltune.events import Calibrated, JudgeDrift
from evaltune.gateway.budget import NOTHING, CapReachedError, Spend
from evaltune.gateway.gateway import Gateway
from evaltune.metrics.judges.calibration import Findings
from evaltune.metrics.judges.probes import Probe
from evaltune.run.full_pass import FullPassRunner
from evaltune.run.judges.calibrator import CalibrationPlan, JudgeCalibrator, enlarged, plan_calibration
from evaltune.run.project import Project
from evaltune.search.evidence import written_min_delta
from evaltune.search.planner import FIRST_BATCH, held_out_samples, least_answers
from evaltune.spec.splits import Splits, count_clusters, distinct
from evaltune.stats.reliability import noise_floor
from evaltune.tasks import together

REMEDY = "Use a stronger judge or clearer criteria, or change the limits under evaluations.calibration."
# Drift is worth a warning from one point in ten, if it is also well beyond the judge's noise.
_NOTABLE_DRIFT, _NOTABLE_ERRORS = 0.1, 3
# Dollars and tokens vary from call to call, and the last reservation is at its worst case.
_HOLD_MARGIN = Spend(calls=1, tokens=1.5, usd=1.5)


def calibration_calls(project: Project, splits: Splits) -> int:
    """The judge calls of `JudgeMonitor.start` and `JudgeMonitor.finish`. The agent's are the baseline's."""
    return _calls(_planned(project, splits))


class JudgeMonitor:
    def __init__(self, project: Project, splits: Splits, runner: FullPassRunner, gateway: Gateway) -> None:
        self._runner = runner
        self._project, self._splits, self._gateway = project, splits, gateway
        self._calibrator: JudgeCalibrator | None = None
        self._findings: dict[str, Findings] = {}
        self._anchors: dict[str, list[Probe]] = {}
        self._drifts: dict[str, list[float]] = {}
        self._warned: set[str] = set()
        self._check_price = NOTHING

    async def start(self) -> float:
        """Before the search spends anything. Gives the `min_delta` that the gate must use."""
        project, ledger = self._project, self._gateway.ledger
        if not (planned := _planned(project, self._splits)):
            return written_min_delta(project.search)
        sizes = ledger.decide("calibration/sizes", lambda: {plan.key: plan.size for plan in planned})
        planned = [replace(plan, size=sizes[plan.key]) for plan in planned]
        self._calibrator = calibrator = JudgeCalibrator(project, self._runner, self._gateway, before_search=True)
        try:
            found = await together([calibrator.measure(plan) for plan in planned])
        except CapReachedError as reached:
            flag = reached.cap.replace("_", "-")
            raise RunStoppedError(
                f"{reached.cap} was reached while the judges were calibrated. Raise it with --{flag}."
            ) from None
        self._findings = {plan.key: findings for plan, findings in zip(planned, found, strict=True)}
        passed = not any(findings.problems for findings in found)
        calibrator.finish(passed=passed)
        if not passed:
            raise JudgeRejectedError(rejection(self.as_json() or {}))
        min_delta = self._min_delta(calibrator)
        for plan in planned:
            probes = self._findings[plan.key].probes
            self._anchors[plan.key] = [probe for probe in probes if probe.retest][: plan.anchors]
        self._check_price = calibrator.judge_call_price.times(sum(map(_anchor_calls, planned)))
        self._gateway.budget.held = Spend(*(a * b for a, b in zip(self._check_price, _HOLD_MARGIN, strict=True)))
        self._gateway.events.emit(Calibrated(judges=self.as_json(), min_delta=min_delta))
        for key, findings in self._findings.items():
            for warning in findings.warnings:
                self._gateway.events.notice(f"Judge of '{key}': {warning}", warning=True)
        return min_delta

    async def after_cycle(self, cycle: int) -> None:
        if cycle + 1 != self._project.search.max_cycles:
            await self._check_drift(cycle, "search")

    async def finish(self, cycles: int) -> None:
        """Once the gate and the test are done, with money that was held back for it."""
        self._gateway.budget.held = self._gateway.budget.set_aside = NOTHING
        await self._check_drift(max(0, cycles - 1), "end")

    def as_json(self) -> dict[str, Any] | None:
        """By metric. `drift` is the largest of `drift_checks`."""
        return {
            key: findings.as_json()
            | {
                "drift": max(self._drifts.get(key, []), key=abs, default=None),
                "drift_checks": self._drifts.get(key, []),
            }
            for key, findings in self._findings.items()
        } or None

    def _min_delta(self, calibrator: JudgeCalibrator) -> float:
        spec = self._project.search
        cases = self._gateway.ledger.decide("calibration/gate_cases", lambda: self._gate_cases(calibrator))
        floor = min_delta_floor(self._project, self._findings, cases)
        if not isinstance(spec.min_delta, float):
            return max(floor, written_min_delta(spec))
        if spec.min_delta < floor:
            self._gateway.events.notice(
                f"min_delta is {spec.min_delta:g}, and judge noise alone can make a gain of {floor:.3f} "
                f"on {counted(cases, 'case')}. Raise it, or set `min_delta: auto`.",
                warning=True,
            )
        return spec.min_delta

    def _gate_cases(self, calibrator: JudgeCalibrator) -> int:
        """As the planner will size the gate, from what calibration has shown of the prices."""
        spec, splits = self._project.search, self._splits
        if spec.acceptance.rule == "raw":
            return count_clusters(splits.train)
        price = calibrator.answer_price.plus(calibrator.judge_call_price, _judge_calls(self._project, splits))
        affordable = self._gateway.budget.caps.holds(price.times(spec.acceptance.repeats))
        return min(held_out_samples(affordable, splits, spec).gate, count_clusters(splits.validation))

    async def _check_drift(self, cycle: int, phase: str) -> None:
        """It decides nothing, so it is skipped when money is short."""
        calibrator, events = self._calibrator, self._gateway.events
        if not calibrator:
            return
        name = f"drift/{calibrator.id}/{cycle}/{phase}"
        if not (number := self._gateway.ledger.decide(name, lambda: self._check_number(name))):
            return
        anchors = self._anchors
        try:
            found = await together(
                [calibrator.drift(probes, f"{cycle}/{phase}/{number}") for probes in anchors.values()]
            )
        except CapReachedError:
            return
        drifts = {key: drift for key, drift in zip(anchors, found, strict=True) if drift is not None}
        events.emit(JudgeDrift(cycle=cycle, phase=phase, drift=drifts))
        for key, drift in drifts.items():
            self._drifts.setdefault(key, []).append(drift)
            error = (self._findings[key].noise or 0) * math.sqrt(1.5 / len(anchors[key]))
            if key not in self._warned and abs(drift) > max(_NOTABLE_DRIFT, _NOTABLE_ERRORS * error):
                self._warned.add(key)
                effect = (
                    "Under `acceptance.rule: raw` that counts as a gain or a loss."
                    if self._project.search.acceptance.rule == "raw"
                    else "Gains are graded in pairs and hold; losses from different times do not compare."
                )
                events.notice(f"The judge of '{key}' has drifted by {drift:+.2f}. {effect}", warning=True)

    def _check_number(self, name: str) -> int:
        """Tells this check from other runs' at the same point of their search. 0 skips it."""
        ledger = self._gateway.ledger
        graded_anew = any(purpose.role == "judge" for purpose in ledger.totals_by_purpose("paid"))
        if not graded_anew and (earlier := ledger.recall_earlier(name)):
            # Every grade so far is an earlier run's, so that run's check is the one that applies to them.
            return int(max(earlier))
        try:
            self._gateway.budget.require(self._check_price)
        except CapReachedError:
            return 0
        return ledger.total("paid", "reused").calls


def min_delta_floor(project: Project, findings: Mapping[str, Findings], cases: int) -> float:
    """What the judges' noise alone can add to a mean gain in the loss."""
    weights = project.scorecard.loss.weights
    shares = [weights.get(key, 0) * (found.noise or 0) for key, found in findings.items()]
    return noise_floor(math.hypot(*shares) / sum(weights.values()), cases)


def rejection(judges: Mapping[str, Mapping[str, Any]]) -> str:
    lines = [f"  {key} ({found['judge']}): {problem}" for key, found in judges.items() for problem in found["problems"]]
    return "\n".join(["A judge failed calibration, so the search was not started.", *lines, REMEDY])


def _planned(project: Project, splits: Splits) -> list[CalibrationPlan]:
    if not (project.scorecard.judged and project.spec.evaluations.calibration.enabled):
        return []
    spec, smallest = project.search, plan_calibration(project, splits.train, deciding=True)
    turns = fmean(len(case.turns) for case in splits.train[:FIRST_BATCH])
    search = least_answers(splits, spec) * spec.acceptance.repeats * (turns + _judge_calls(project, splits))
    return enlarged(smallest, project, (spec.budget.max_calls or math.inf) - search - _calls(smallest))


def _judge_calls(project: Project, splits: Splits) -> float:
    """For one case."""
    cases = distinct(splits.train[:FIRST_BATCH])
    return fmean(sum(e.metric.calls_per_grade for _, e in project.scorecard.plan(case)) for case in cases)


def _calls(planned: Sequence[CalibrationPlan]) -> int:
    return sum(plan.calls + _anchor_calls(plan) for plan in planned)


def _anchor_calls(plan: CalibrationPlan) -> int:
    return plan.anchors * plan.metric.calls_per_grade
