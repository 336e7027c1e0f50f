"""What a case will cost, found without making a call, and whether the budget can pay for a job at all."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from evaltune.agents.answer import Answer
from evaltune.errors import InputError
from evaltune.gateway.budget import NOTHING, Spend
from evaltune.metrics.scored import Scored, total
from evaltune.models.api import ModelApi, media_in
from evaltune.models.calls import BATCH_PRICE, NOT_SENT, Bill, Call, Reply, Usage
from evaltune.run.project import Project
from evaltune.spec.candidate import ORIGINAL, Candidate
from evaltune.spec.cases import Case

CHARS_PER_TOKEN = 4
_CASES_SAMPLED = 16
# Guesses, until a pilot has measured them.
_ANSWER_TOKENS, _THINKING_TOKENS, _VERDICT_TOKENS = 250, 300, 100
_SECONDS_PER_CALL, _TOKENS_PER_SECOND = 0.7, 70


class _DryRun:
    """Notes the billed calls of a rollout, and fails them."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        # Those that are made once for all rollouts, such as an index's.
        self.shared: list[Call] = []

    async def call(self, call: Call) -> Reply:
        if call.service.billed:
            (self.shared if call.shared else self.calls).append(call)
        return Reply({}, NOT_SENT)


async def least_budget(project: Project, cases: Sequence[Case], answers: int, extra: Spend = NOTHING) -> Spend:
    """The calls that `answers` scored answers take, and the tokens and dollars to reserve for one call.

    `extra` says the same of the job's other calls.
    """
    calls, worst, sample = 0, extra, cases[:_CASES_SAMPLED]
    for case in sample:
        dry_run = await _dry_answer(project, ORIGINAL, case)
        for call in dry_run.calls[:1]:
            worst = worst.at_least(Spend.of(call.service.worst_case(call.payload)))
        calls += len(case.turns) + _judge_calls(project, case)
    per_answer = project.search.acceptance.repeats * calls / len(sample)
    return worst._replace(calls=math.ceil(answers * per_answer) + extra.calls + len(dry_run.shared))


async def require_budget(
    project: Project, cases: Sequence[Case], answers: int, job: str, extra: Spend = NOTHING
) -> None:
    """Refuses caps that are sure to be too low for `answers` scored answers, with the least that would do."""
    if not (caps := project.search.budget.caps):
        return
    for unit, amount in (await least_budget(project, cases, answers, extra))._asdict().items():
        if caps.get(f"max_{unit}", math.inf) < amount:
            raise InputError(
                f"{project.file.source}: the cap max_{unit} is {caps[f'max_{unit}']:g}, "
                f"and {job if unit == 'calls' else 'a single call'} needs at least {amount:g}. Raise it with "
                f"--max-{unit}, or under `evaluations.optimizer.budget`. `evaltune plan` estimates a whole run."
            )


@dataclass(frozen=True)
class CasePrice:
    """What one answer of the original and its grading take, on average."""

    agent: Spend
    judges: Spend
    output_tokens: float
    seconds: float
    # Paid once, such as an index's embeddings.
    once: Spend = NOTHING
    # What a token more in the prompt costs, as a share of a fresh one. The cache makes it less than 1.
    prompt_discount: float = 1.0
    # The share of each price that is paid in a pass that goes through batches.
    agent_in_batches: float = 1.0
    judges_in_batches: float = 1.0

    @classmethod
    async def guess(cls, project: Project, cases: Sequence[Case]) -> "CasePrice":
        """From the requests that would be sent. The lengths of the answers are guessed."""
        sample, model = cases[:_CASES_SAMPLED], project.spec.model
        agent = judges = NOTHING
        thinking = _THINKING_TOKENS if model and (model.effort or model.likely_thinks) else 0
        for case in sample:
            short = case.label and project.scorecard.truth_is_an_answer and not project.scorecard.judged
            tokens = len(case.label or "") // CHARS_PER_TOKEN + 2 if short else _ANSWER_TOKENS
            dry_run, grading = await _dry_answer(project, ORIGINAL, case), _DryRun()
            # An agent with tools is taken to use one round of them.
            rounds = len(case.turns) * (1 + bool(project.spec.tools))
            first = _likely(dry_run.calls[0], tokens + thinking) if dry_run.calls else Bill(calls=1)
            agent = agent.plus(Spend.of(first), rounds)
            answers = (Answer("word" * tokens),) * len(case.turns)
            for index, entry in project.scorecard.plan(case):
                if entry.metric.calls_per_grade:
                    await entry.grade(entry.attempt(case, index, answers), grading)
            verdicts = Spend.of(total(_likely(call, _VERDICT_TOKENS) for call in grading.calls))
            judges = judges.plus(verdicts, _judge_calls(project, case) / max(1, len(grading.calls)))
        agent, output = agent.times(1 / len(sample)), first.usage.output
        seconds = agent.calls * (_SECONDS_PER_CALL + output / _TOKENS_PER_SECOND)
        once = Spend.of(total(_likely(call, 0) for call in dry_run.shared))
        shares = (_share_in_batches(calls) for calls in (dry_run.calls, grading.calls))
        return cls(agent, judges.times(1 / len(sample)), output * agent.calls, seconds, once, 1.0, *shares)

    def measured(self, scores: Sequence[Scored], repeats: int) -> "CasePrice":
        own = total(scored.agent_bill for scored in scores)
        agent = Spend.of(own).times(1 / len(scores))
        whole = Spend.of(total(scored.bill for scored in scores)).times(1 / len(scores) / repeats)
        prompt = own.tokens - own.usage.output
        return replace(
            self,
            agent=agent,
            judges=whole.plus(agent, -1).at_least(NOTHING) if self.judges.calls else NOTHING,
            output_tokens=own.usage.output / len(scores),
            seconds=fmean(scored.seconds for scored in scores),
            prompt_discount=own.usd / own.list_usd if own.list_usd and prompt else 1.0,
        )

    async def of(self, project: Project, candidate: Candidate, case: Case) -> Spend:
        """A candidate's answer: the original's, with its own prompt at its own model's price."""
        old, new = [(await _dry_answer(project, each, case)).calls[:1] for each in (ORIGINAL, candidate)]
        if not (old and new and isinstance(api := new[0].service, ModelApi) and self.agent.tokens):
            return self.agent
        growth = self.agent.calls * (_prompt_tokens(new[0].payload) - _prompt_tokens(old[0].payload))
        prompt = max(1, round(self.agent.tokens - self.output_tokens + growth))
        bill = api.tariff.bill(Usage(input=prompt, output=round(self.output_tokens)))
        return Spend(self.agent.calls, bill.tokens, bill.usd * self.prompt_discount)


async def _dry_answer(project: Project, candidate: Candidate, case: Case) -> _DryRun:
    dry_run = _DryRun()
    await project.agent_for(candidate).answer(case, dry_run)
    return dry_run


def _judge_calls(project: Project, case: Case) -> int:
    return sum(entry.metric.calls_per_grade for _, entry in project.scorecard.plan(case))


def _share_in_batches(calls: Sequence[Call]) -> float:
    return BATCH_PRICE if calls and calls[0].service.takes_batches else 1.0


def _likely(call: Call, output_tokens: int) -> Bill:
    worst = call.service.worst_case(call.payload)
    if not isinstance(call.service, ModelApi):
        return worst
    return call.service.tariff.bill(
        Usage(input=_prompt_tokens(call.payload), output=min(output_tokens, worst.usage.output))
    )


def _prompt_tokens(payload: Mapping[str, Any]) -> int:
    def chars(value: Any) -> int:
        if isinstance(value, Mapping):
            return sum(map(chars, value.values()))
        return sum(map(chars, value)) if isinstance(value, list | tuple) else len(str(value))

    # An image mostly costs about half of its worst case.
    return chars(payload) // CHARS_PER_TOKEN + sum(each["tokens"] for each in media_in(payload)) // 2
