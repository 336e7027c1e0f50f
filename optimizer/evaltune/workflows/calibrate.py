"""`calibrate`: measures an agent's judges, with no search."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Unpack

from evaltune.errors import InputError, counted
from evaltune.events import Calibrated
from evaltune.gateway.budget import Spend
from evaltune.report.wording import cost_sentence
from evaltune.run.api import AgentOptions, AnyAgent, prepare
from evaltune.run.blocking import finish
from evaltune.run.checks.estimate import require_budget
from evaltune.run.full_pass import checked_runner
from evaltune.run.judges.calibrator import JudgeCalibrator, enlarged, plan_calibration
from evaltune.run.judges.monitor import REMEDY
from evaltune.run.options import Options
from evaltune.run.paid import Paid, paid_by
from evaltune.run.project import Project
from evaltune.run.session import one_off
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.splits import count_clusters
from evaltune.tasks import together


@dataclass(frozen=True)
class Calibration(Paid):
    passed: bool
    # By metric: noise, position_bias, caught, verdicts, agreement, passed, problems and warnings.
    judges: dict[str, dict[str, Any]]

    def __str__(self) -> str:
        lines = [line for key, found in self.judges.items() for line in _describe(key, found)]
        return "\n".join([*lines, *[REMEDY] * (not self.passed), cost_sentence(vars(self))])


def calibrate(agent: AnyAgent, **keywords: Unpack[AgentOptions]) -> Calibration:
    """Measures each judge anew: its noise, its position bias, what it catches, and its agreement with you."""
    (file,), options = prepare([agent], keywords)
    return finish(_calibrate(file, options))


async def _calibrate(file: AgentFile, options: Options) -> Calibration:
    project = Project(file)
    cases = project.suite.cases
    # One cluster cannot be split, and then no run could hold anything out.
    train = project.suite.split(project.search).train if count_clusters(cases) > 1 else cases
    if not (smallest := plan_calibration(project, train, deciding=False)):
        raise InputError(
            f"{file.source}: no train case has a judged metric, so there is nothing to calibrate. "
            "Judged metrics are geval, rag, panel, groundedness, relevance, coherence and fluency."
        )
    answered = {judged.case.id: judged.case for plan in smallest for judged in plan.turns[: plan.size]}
    least = sum(plan.calls for plan in smallest) + sum(len(case.turns) for case in answered.values())
    await require_budget(project, train, 0, "calibration", Spend(calls=least))
    planned = enlarged(smallest, project, (project.search.budget.max_calls or float("inf")) - least)
    async with one_off("calibrate", [project], options) as gateway:
        calibrator = JudgeCalibrator(project, checked_runner(project, gateway), gateway)
        found = await together([calibrator.measure(plan) for plan in planned])
        judges = {plan.key: findings.as_json() for plan, findings in zip(planned, found, strict=True)}
        gateway.events.emit(Calibrated(judges=judges))
        paid = paid_by(gateway, project)
    return Calibration(**paid, passed=all(judge["passed"] for judge in judges.values()), judges=judges)


def _describe(key: str, found: dict[str, Any]) -> Iterator[str]:
    verdict = "passed" if found["passed"] else "failed"
    yield f"{key} ({found['judge']}): {verdict} on {counted(found['cases'], 'answer')}"
    figures = {
        "noise": "noise {:.3f}",
        "position_bias": "position bias {:+.3f}",
        "caught": "caught {:.0%} of broken answers",
        "verdicts": "usable verdicts {:.0%}",
        "agreement": "agreement {:.2f} on " + counted(found["labels"] or 0, "label"),
    }
    yield "  " + ", ".join(text.format(found[name]) for name, text in figures.items() if found[name] is not None)
    yield from (f"  Problem: {problem}" for problem in found["problems"])
    yield from (f"  Warning: {warning}" for warning in found["warnings"])
