"""What a case will cost, found without making a call, and whether the budget can pay for a job at all."""

import math
from collections.abc import Mapping, Sequence

from optimizer.commands.project import Project
from optimizer.errors import InputError
from optimizer.models.calls import FREE, NOT_SENT, Call, Reply
from optimizer.rollouts.budget import NOTHING, Spend
from optimizer.spec.candidate import ORIGINAL
from optimizer.spec.cases import Case

_CASES_SAMPLED = 16


class _DryRun:
    """Notes the first billed call of a rollout, and fails it."""

    def __init__(self) -> None:
        self.worst = FREE
        # Billed calls that are made once for all rollouts, such as an index's.
        self.shared_calls = 0

    async def call(self, call: Call) -> Reply:
        if call.shared:
            self.shared_calls += call.service.billed
        else:
            self.worst = max(self.worst, call.service.worst_case(call.payload), key=lambda bill: bill.calls)
        return Reply({}, NOT_SENT)


async def require_budget(
    project: Project,
    cases: Sequence[Case],
    answers: int,
    job: str,
    extra_calls: int = 0,
    caps: Mapping[str, float] | None = None,
) -> None:
    """Refuses caps that are sure to be too low for `answers` scored answers, with the least that would do."""
    caps = caps or project.search.budget.caps
    if not caps:
        return
    sample = cases[:_CASES_SAMPLED]
    calls, worst = 0, NOTHING
    for case in sample:
        dry_run = _DryRun()
        await project.agent_for(ORIGINAL).answer(case, dry_run)
        worst = worst.at_least(Spend.of(dry_run.worst))
        calls += len(case.turns) + sum(
            entry.metric.calls_per_grade for _, entry in project.scorecard.plan(case)
        )
    extra_calls += dry_run.shared_calls
    least = worst._replace(
        calls=math.ceil(answers * project.search.acceptance.repeats * calls / len(sample)) + extra_calls
    )
    for unit, amount in least._asdict().items():
        if caps.get(f"max_{unit}", math.inf) < amount:
            raise InputError(
                f"{project.file.source}: evaluations.optimizer.budget.max_{unit} is {caps[f'max_{unit}']:g}, "
                f"and {job if unit == 'calls' else 'a single call'} needs at least {amount:g}. Raise it."
            )
