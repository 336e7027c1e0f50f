"""evaltune's own search, proposers, budget and gate on a simulated world. Only the calls are replaced."""

import asyncio
import json
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import optuna

from benchmarks.limiter import in_virtual_time
from benchmarks.simulated.world import KNOB, LABELS, TEXT, Rules, World, case_number, respond_as_proposer
from evaltune.agents.answer import Answer
from evaltune.events import Events
from evaltune.gateway.budget import Budget, CapReachedError, Spend
from evaltune.gateway.gateway import Scope
from evaltune.gateway.ledger import Ledger
from evaltune.metrics.loss import Loss
from evaltune.metrics.scored import Pair, Scored, average
from evaltune.models.calls import Bill
from evaltune.models.chat import Completion
from evaltune.rollouts.runner import CutShortError
from evaltune.search.context import Context
from evaltune.search.evidence import written_min_delta
from evaltune.search.gate import Gate
from evaltune.search.loop import Search, SearchResult
from evaltune.search.planner import BudgetPlanner
from evaltune.search.proposal import Lead
from evaltune.search.proposers.listed import ListedProposer
from evaltune.search.proposers.numeric import NumericProposer
from evaltune.search.proposers.textual import TextualProposer
from evaltune.spec.candidate import ORIGINAL, Candidate
from evaltune.spec.case_files.rows import parse_cases
from evaltune.spec.schema.search import SearchSpec
from evaltune.spec.splits import clustered, exact_clusters
from evaltune.spec.suite import Suite

ONE_CALL, _ANSWERS = Bill(calls=1), (Answer("an answer"),)
optuna.logging.set_verbosity(optuna.logging.ERROR)


@dataclass
class Outcome:
    finding: SearchResult
    # True gains: of what ships, and of the lead whether proven or not.
    shipped: float
    lead: float
    calls: int
    test_calls: int
    # How long the run takes if each call takes 1. Only with `in_flight`.
    round_trips: int


def search_block(world, **settings):
    numeric = [{"path": KNOB.format(i), "type": "float", "range": [0, 1]} for i in range(world.rules.knobs)]
    return {"axes": {"numeric": numeric, "textual": [{"path": TEXT}]}, "seed": world.seed} | settings


class SimulatedCalls:
    def __init__(self, world, budget, repeats, f1, in_flight):
        self._world, self._budget, self._repeats, self._f1 = world, budget, repeats, f1
        self._stored, self._in_flight = {}, in_flight
        # The calls that are sent in each round trip, and those that have yet to be given one.
        self.sent, self._unsent = Counter(), 0
        self.by_role = {"test": 0, "proposer": 0}

    async def score(self, candidate, cases, scope):
        return await self._each(cases, self._scorer(candidate, scope))

    async def duel(self, before, after, cases, scope):
        old, new = self._scorer(before, scope), self._scorer(after, scope)
        return await self._each(cases, lambda case: Pair(old(case), new(case)))

    async def complete(self, prompt, chars, variant):
        self._pay("proposer", 1)
        reply = respond_as_proposer(self._world, prompt.system, prompt.messages[0].text)
        await self._wait()
        return Completion(json.dumps(reply), bill=ONE_CALL)

    async def _each(self, cases, result):
        finished = []
        try:
            finished.extend(map(result, cases))
        except CapReachedError as reached:
            raise CutShortError(reached.cap, finished) from None
        await self._wait()
        return finished

    async def _wait(self):
        """Until the calls just made have their answers. Each takes one second of virtual time."""
        if not self._in_flight:
            return
        now = end = round(asyncio.get_running_loop().time())
        while self._unsent:
            sent = min(self._unsent, self._in_flight - self.sent[end])
            self.sent[end], self._unsent, end = self.sent[end] + sent, self._unsent - sent, end + 1
        await asyncio.sleep(end - now)

    def _scorer(self, candidate, scope):
        score = self._world.scorer(self._world.original | dict(candidate.patch))
        stored = self._stored.setdefault((candidate.id, scope.salt), {})

        def result(case):
            if case.id not in stored:
                call = self._pay(scope.phase, self._repeats)
                number = case_number(case.input)
                repeats = [self._scored(case, score(number, call - i), call) for i in range(self._repeats)]
                stored[case.id] = average(repeats)
            return stored[case.id]

        return result

    def _scored(self, case, score, call):
        if not self._f1:
            return Scored(case, _ANSWERS, {"score": score}, bill=ONE_CALL)
        label = case.label if score else f"L{(int(case.label[1]) + 1 + call % (LABELS - 1)) % LABELS}"
        return Scored(case, (Answer(label),), {"score": score}, labels={"score": ((case.label, label),)}, bill=ONE_CALL)

    def _pay(self, role, calls):
        self.by_role[role] = self.by_role.get(role, 0) + calls
        paid = sum(self.by_role.values())
        if paid > self._budget.caps.calls:
            self.by_role[role] -= calls
            raise CapReachedError("max_calls")
        self._budget.charge(Spend(calls=calls))
        self._unsent += calls
        return paid


class NoStudies:
    async def new_study(self, name, objective):
        return 0

    async def add_trial(self, study, trial):
        return 0

    async def update(self, trial, attributes, *, end):
        pass


async def do_nothing(*_):
    pass


@lru_cache(maxsize=4)
def _cases(size, copies, siblings, near_copies, exact_only):
    """Cases differ between worlds only in their hidden kinds."""
    rows = World(Rules(copies=copies, siblings=siblings, near_copies=near_copies), size, 0).rows()
    cases = parse_cases(rows, "world", base=Path())
    if exact_only:
        return [replace(case, group=key) for case, key in zip(cases, exact_clusters(cases), strict=True)]
    return clustered(cases)


def splits_of(world, exact_only=False, **settings):
    rules, spec = world.rules, SearchSpec.model_validate(search_block(world, **settings))
    return Suite("world", _cases(world.size, rules.copies, rules.siblings, rules.near_copies, exact_only)).split(spec)


def _context(world, f1, listeners, settings, exact_only=False, in_flight=None):
    spec, splits = SearchSpec.model_validate(search_block(world, **settings)), splits_of(world, exact_only, **settings)
    budget, ledger = Budget(spec.budget.caps), Ledger(None)
    calls = SimulatedCalls(world, budget, spec.acceptance.repeats, f1, in_flight)
    return Context(
        spec=spec,
        splits=splits,
        original=world.original,
        loss=Loss({"score": 1.0}, frozenset({"score"} if f1 else ())),
        min_delta=written_min_delta(spec),
        rollouts=calls,
        planner=BudgetPlanner(budget, ledger, splits, spec, in_flight or 16),
        ledger=ledger,
        events=Events(listeners),
        report_batch=do_nothing,
        after_cycle=do_nothing,
    )


def gate_alone(world, text, **settings):
    """Whether the gate passes a lead with this text."""
    context = _context(world, False, (), settings)
    gate, lead = Gate(context), Candidate({TEXT: text})

    async def look():
        scores = await context.rollouts.score(ORIGINAL, context.splits.train[:4], Scope("baseline"))
        context.planner.plan(scores)
        await gate.last_look(Lead(lead, lead.patch, scores, 0.0), scores)

    asyncio.run(look())
    return gate.best is not None


def optimize(world: World, *, f1=False, listeners=(), exact_only=False, in_flight=None, **settings) -> Outcome:
    """`settings` go under evaluations.optimizer. With `exact_only`, near-copies count as separate cases."""
    context = _context(world, f1, listeners, settings, exact_only, in_flight)
    spec, calls, ledger = context.spec, context.rollouts, context.ledger
    proposers = [ListedProposer(spec.candidates)] if spec.candidates else []
    if spec.axes.numeric:
        proposers.append(NumericProposer(spec, NoStudies(), ledger, "world"))
    if spec.axes.textual:
        proposers.append(TextualProposer(context, calls.complete))
    found = []

    async def run():
        # Not returned, because asyncio would take longer to print it than the search took.
        found.append(await Search(context, proposers).run())

    in_virtual_time(run())
    ledger.close()
    [finding], paid = found, calls.by_role
    gains = (world.gain(dict(candidate.patch)) for candidate in (finding.best, finding.lead.candidate))
    return Outcome(finding, *gains, sum(paid.values()), paid["test"], len(calls.sent))
