"""Simulates a run: the real search, race and budget, against a made-up agent that costs nothing.

So an estimate follows whatever the search does. What is made up is only how much each change helps.
"""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from evaltune.agents.answer import Answer
from evaltune.errors import EvaltuneError
from evaltune.events import Events
from evaltune.gateway.budget import NOTHING, Budget, Spend
from evaltune.gateway.gateway import Scope
from evaltune.gateway.ledger import Ledger
from evaltune.metrics.loss import Loss
from evaltune.metrics.scored import Pair, Scored
from evaltune.models.calls import Bill, Usage
from evaltune.models.chat import Completion, Prompt
from evaltune.rollouts.runner import goes_in_batches
from evaltune.run.checks.estimate import CHARS_PER_TOKEN, CasePrice
from evaltune.run.judges.monitor import calibration_calls
from evaltune.run.optimize import Run
from evaltune.run.proposers import proposer_model
from evaltune.search.context import Context
from evaltune.search.estimates import PhaseHistory
from evaltune.search.evidence import written_min_delta
from evaltune.search.loop import Search
from evaltune.search.planner import BudgetPlanner
from evaltune.search.proposal import Lead, PhaseProposer, Proposal
from evaltune.search.proposers.demos import DemosProposer
from evaltune.search.proposers.listed import ListedProposer
from evaltune.search.proposers.placeholders import placeholders
from evaltune.search.proposers.textual import TextualProposer
from evaltune.spec.candidate import ORIGINAL, Candidate
from evaltune.spec.cases import Case
from evaltune.spec.schema.search import NumericAxis

_QUALITY = "quality"
# Gains shrink once less than this is left to gain.
_AMPLE_HEADROOM = 0.3
# The share of cases on which a changed agent does well or badly afresh.
_LEAST_CHURN = 0.15
_GRADIENT_CHARS, _CHARS_ADDED, _SHARE_KEPT_TO_SAVE = 600, 200, 0.9
# A judge reads both answers of a pair in one call, and gives two verdicts.
_PAIR_OVER_SINGLE = 1.4
# What a change makes of a cost or latency that its prompt does not reveal, such as a tool's.
_UNSEEN_EXPENSE = (0.6, 1.2)
_SECONDS_PER_PROPOSER_TOKEN = 1 / 70


@dataclass(frozen=True)
class Outlook:
    """What is known or guessed of the original."""

    price: CasePrice
    quality: float
    # The variance of the difference between two of its answers to one case.
    noise: float
    answer: str


class Simulated(NamedTuple):
    spent: Spend
    trials: int
    gate_cases: int
    answers: int


async def simulate(run: Run, outlook: Outlook, seed: int) -> Simulated:
    project, spec = run.project, run.project.search
    budget, loss = Budget(spec.budget.caps), Loss({_QUALITY: 1.0})
    world = _World(run, outlook, budget, random.Random(seed))
    judges = outlook.price.judges
    budget.charge(outlook.price.once.plus(judges, calibration_calls(project, run.splits) / (judges.calls or 1)))

    async def nothing(*_: Any) -> None:
        pass

    with closing(Ledger(None)) as ledger:
        planner = BudgetPlanner(budget, ledger, run.splits, spec, project.spec.execution.parallel_test_cases)
        context = Context(
            spec=spec,
            splits=run.splits,
            original=run.space.original,
            loss=loss,
            min_delta=written_min_delta(spec),
            rollouts=world,
            planner=planner,
            ledger=ledger,
            events=Events(),
            report_batch=nothing,
            after_cycle=nothing,
        )
        proposers: list[PhaseProposer] = [ListedProposer(spec.candidates)] if spec.candidates else []
        if spec.axes.numeric:
            proposers.append(_RandomPoints(spec.axes.numeric, world.chance))
        if spec.axes.textual:
            proposers.append(TextualProposer(context, world.rewrite))
        if demos := spec.axes.demos:
            truth = project.scorecard.truth_is_an_answer
            proposers.append(DemosProposer(run.splits.train, demos.max, loss, seed, show_truth=truth))
        try:
            trials = (await Search(context, proposers).run()).trials
        except EvaltuneError:
            # It scored no trial, and the plan says so.
            trials = 0
    return Simulated(world.spent_in_all(), trials, planner.samples.gate, len(world.scores))


class _World:
    """Stands in for the agent, its judges and the proposer's model, and charges what they would."""

    def __init__(self, run: Run, outlook: Outlook, budget: Budget, chance: random.Random) -> None:
        self._project, self._outlook, self._budget, self.chance = run.project, outlook, budget, chance
        self._typical_case, self._proposer = run.splits.train[0], proposer_model(run.project)
        self._repeats = run.project.search.acceptance.repeats
        limits = (axis.limit(run.space.original[axis.path]) for axis in run.project.search.axes.textual)
        self._max_chars = min(limits, default=0)
        self._changes = PhaseHistory().prior
        spread = 2 * outlook.quality * (1 - outlook.quality)
        self._churn = min(1.0, max(_LEAST_CHURN, outlook.noise / (2 * spread) if spread else 0))
        self._qualities, self._prices = {ORIGINAL: outlook.quality}, {ORIGINAL: outlook.price.agent}
        self._expenses: dict[Candidate, float] = {}
        self._difficulties: dict[str, float] = {}
        self.scores: dict[tuple[str, str, object], Scored] = {}
        self._minutes = 0.0

    def spent_in_all(self) -> Spend:
        return Spend(*map(min, self._budget.paid._replace(minutes=self._minutes), self._budget.caps))

    async def score(self, candidate: Candidate, cases: Sequence[Case], scope: Scope) -> list[Scored]:
        await self._meet(candidate, max(self._qualities.values()))
        return self._answer(candidate, cases, scope, self._outlook.price.judges)

    async def duel(self, before: Candidate, after: Candidate, cases: Sequence[Case], scope: Scope) -> list[Pair]:
        await self._meet(after, self._qualities[before])
        once = self._outlook.price.judges
        judges = Spend(once.calls, once.tokens * _PAIR_OVER_SINGLE, once.usd * _PAIR_OVER_SINGLE)
        old = self._answer(before, cases, scope, NOTHING)
        return list(map(Pair, old, self._answer(after, cases, scope, judges.times(2 if scope.salt else 1))))

    async def rewrite(self, prompt: Prompt, chars: int, variant: Any) -> Completion:
        assert self._proposer and prompt.schema
        request = prompt.messages[0].text
        text = request.partition("<text>\n")[2].rpartition("\n</text>")[0]
        reply: dict[str, Any] = {"gradient": "x" * _GRADIENT_CHARS, "done": False}
        if "gradient" not in prompt.schema["properties"]:
            grows = self._project.search.goal == "quality"
            size = min(self._max_chars, len(text) + _CHARS_ADDED) if grows else int(len(text) * _SHARE_KEPT_TO_SAVE)
            reply = {"new_text": _resized(text, size, f" {self.chance.random():.6f}"), "summary": ""}
        content = orjson.dumps(reply).decode()
        # Edits quote what they change, and leave out the rest of the text.
        written = 3 * _CHARS_ADDED if "edits" in prompt.schema["properties"] else len(content)
        usage = Usage(len(prompt.system + request) // CHARS_PER_TOKEN, output=written // CHARS_PER_TOKEN)
        bill = self._proposer.api.tariff.bill(usage)
        self._charge(Spend.of(bill), usage.output * _SECONDS_PER_PROPOSER_TOKEN)
        return Completion(content, bill=bill)

    async def _meet(self, candidate: Candidate, parent: float) -> None:
        if candidate not in self._qualities:
            change = self.chance.gauss(self._changes.mean, self._changes.spread)
            change *= min(1.0, (1 - parent) / _AMPLE_HEADROOM) if change > 0 else 1
            self._qualities[candidate] = min(1.0, max(0.0, parent + change))
            self._prices[candidate] = await self._outlook.price.of(self._project, candidate, self._typical_case)
            if await self._saving_is_unseen(candidate):
                self._expenses[candidate] = self.chance.uniform(*_UNSEEN_EXPENSE)

    async def _saving_is_unseen(self, candidate: Candidate) -> bool:
        if (goal := self._project.search.goal) != "cost":
            return goal == "latency"
        return self._prices[candidate] == await self._outlook.price.of(self._project, ORIGINAL, self._typical_case)

    def _answer(self, candidate: Candidate, cases: Sequence[Case], scope: Scope, judges: Spend) -> list[Scored]:
        price, own = self._outlook.price, self._prices[candidate]
        seconds, each, share = price.seconds, own.plus(judges), self._expenses.get(candidate, 1.0)
        if goes_in_batches(self._project.spec.execution, len(cases) * self._repeats):
            each = each._replace(usd=own.usd * price.agent_in_batches + judges.usd * price.judges_in_batches)
        each = each.times(self._repeats)
        # Only planning reads a bill, and it needs no whole numbers.
        bill = Bill(each.calls, Usage(each.tokens), each.usd)  # type: ignore[arg-type]
        keys = [(candidate.id, case.id, scope.salt) for case in cases]
        new = [(key, case) for key, case in zip(keys, cases, strict=True) if key not in self.scores]
        for key, case in new:
            difficulty = self._difficulties.setdefault(case.id, self.chance.random())
            afresh = self.chance.random() < self._churn
            right = (self.chance.random() if afresh else difficulty) < self._qualities[candidate]
            answers = (Answer(self._outlook.answer),) * len(case.turns)
            quality = {_QUALITY: float(right)}
            self.scores[key] = Scored(case, answers, quality, usd=own.usd * share, seconds=seconds * share, bill=bill)
        waves = math.ceil(len(new) * self._repeats / self._project.spec.execution.parallel_test_cases)
        self._charge(each.times(len(new)), waves * seconds * (1 + bool(judges.calls)))
        return [self.scores[key] for key in keys]

    def _charge(self, amount: Spend, seconds: float) -> None:
        self._minutes += seconds / 60
        self._budget.charge(amount._replace(minutes=seconds / 60))


def _resized(text: str, size: int, mark: str) -> str:
    """A new text that passes for a rewrite: it has the same placeholders, and no words of another language."""
    for placeholder in (kept := placeholders(text)):
        text = text.replace(placeholder, " ", 1)
    end = "".join(f" {placeholder}" for placeholder in kept) + mark
    return text.ljust(size, "0")[: max(1, size - len(end))] + end


class _RandomPoints(PhaseProposer):
    """Where Optuna looks changes what a run finds, and hardly what it costs."""

    phase = "numeric"

    def __init__(self, axes: Sequence[NumericAxis], chance: random.Random) -> None:
        self._axes, self._chance = axes, chance
        self._tried: list[Mapping[str, Any]] = []

    async def begin(self, lead: Lead, cycle: int, trials: int) -> None:
        self._tried.append(lead.values)

    async def ask(self, lead: Lead, most: int) -> list[Proposal]:
        found: list[Proposal] = []
        for _ in range(8 * most):
            point = {axis.path: self._value(axis) for axis in self._axes}
            if len(found) < most and (values := {**lead.values, **point}) not in self._tried:
                self._tried.append(values)
                found.append(Proposal(point))
        return found

    def _value(self, axis: NumericAxis) -> Any:
        if axis.type == "categorical":
            return self._chance.choice(axis.range)
        (low, high), kind = axis.range, _KINDS[axis.type]
        if step := axis.step or axis.type == "int":
            return kind(low + step * self._chance.randint(0, int((high - low) / step)))
        return self._chance.uniform(low, high)


_KINDS: Mapping[str, Callable[[float], float]] = {"int": int, "float": float}
