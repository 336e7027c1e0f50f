"""Rollouts: one candidate answering one case once, and the scoring of that answer."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from optimizer.agents.answer import Agent, Answer
from optimizer.metrics.metric import Order
from optimizer.metrics.scorecard import Scorecard
from optimizer.metrics.scored import Pair, Scored, average
from optimizer.rollouts.budget import CapReachedError
from optimizer.rollouts.dispatcher import Dispatcher, Scope, Tab
from optimizer.rollouts.judge_failures import JudgeFailures
from optimizer.spec.candidate import Candidate
from optimizer.spec.cases import Case
from optimizer.spec.schema.agent import Execution

T = TypeVar("T")

# Rollouts that are under way for each call in flight, so that retries and graders leave no slot idle.
_WINDOW = 3
# With `execution.batch`: the smallest pass that waits for batches, and how much of it waits at once.
_FEWEST_FOR_BATCHES, _BATCH_WINDOW = 100, 20_000
# Replay never waits, so without a pause it would be deaf to Ctrl-C.
_ROLLOUTS_BETWEEN_PAUSES = 64


class CutShortError(CapReachedError):
    """A cap ended a pass. `finished` holds the results of its first cases, up to the first gap."""

    def __init__(self, cap: str, finished: list[Any]) -> None:
        super().__init__(cap)
        self.finished = finished


class Rollouts(Protocol):
    """All that the search knows of agents, metrics and workers."""

    async def score(self, candidate: Candidate, cases: Sequence[Case], scope: Scope) -> list[Scored]: ...

    async def duel(self, before: Candidate, after: Candidate, cases: Sequence[Case], scope: Scope) -> list[Pair]:
        """Both on the same cases. A scope with a salt decides something: its answers are its own, asked
        side by side, and judged in both orders."""
        ...


@dataclass(slots=True)
class _Answered:
    answers: tuple[Answer, ...]
    tab: Tab


class Runner:
    def __init__(
        self, agent_for: Callable[[Candidate], Agent], scorecard: Scorecard, dispatcher: Dispatcher, repeats: int
    ) -> None:
        self._agent_for, self._scorecard, self._dispatcher = agent_for, scorecard, dispatcher
        self._repeats = repeats
        self._numbers = itertools.count(1)
        self._judge_failures = JudgeFailures(dispatcher.ledger, scorecard.loss.weights)

    async def score(self, candidate: Candidate, cases: Sequence[Case], scope: Scope) -> list[Scored]:
        agent = self._agent_for(candidate)

        async def once(index: int, inner: Scope) -> Scored:
            answered, judges = await self._answer(agent, inner), Tab(self._dispatcher, inner)
            scored = await self._scorecard.score(cases[index], answered.answers, docket(judges))
            self._judge_failures.note(scored)
            return _priced(scored, answered, judges)

        with self._judge_failures.watching() as docket:
            scores = await self._each(cases, scope, once, average)
            self._judge_failures.count(scores)
        return scores

    async def duel(self, before: Candidate, after: Candidate, cases: Sequence[Case], scope: Scope) -> list[Pair]:
        agents = self._agent_for(before), self._agent_for(after)

        async def once(index: int, inner: Scope) -> Pair:
            # Going first helps with a drifting provider and a biased judge, so the sides take turns. Not simply by
            # odd and even: a race alternates the lead's bad and good cases, and each kind needs both orders.
            swapped = index.bit_count() % 2
            step = -1 if swapped else 1
            sides = await together([self._answer(agent, inner) for agent in agents[::step]])
            old, new = sides[::step]
            order: Order = "both" if scope.salt else "backward" if swapped else "forward"
            judges = Tab(self._dispatcher, inner)
            pair = await self._scorecard.score_pair(cases[index], old.answers, new.answers, docket(judges), order)
            self._judge_failures.note(pair.after)
            return Pair(_priced(pair.before, old, None), _priced(pair.after, new, judges))

        with self._judge_failures.watching() as docket:
            pairs = await self._each(cases, scope, once, _average_pair)
            self._judge_failures.count([pair.after for pair in pairs])
        return pairs

    async def _answer(self, agent: Agent, scope: Scope) -> _Answered:
        assert scope.case
        tab = Tab(self._dispatcher, scope)
        return _Answered(await agent.answer(scope.case, tab), tab)

    async def _each(
        self,
        cases: Sequence[Case],
        scope: Scope,
        once: Callable[[int, Scope], Awaitable[T]],
        combine: Callable[[Sequence[T]], T],
    ) -> list[T]:
        """Runs a moving window of rollouts, so that memory and slow cases bound nothing but themselves."""
        repeats = self._repeats
        results: list[T | None] = [None] * (len(cases) * repeats)
        waiting = iter(range(len(results)))
        caps: list[str] = []
        done = itertools.count(1)
        execution = self._dispatcher.fleet.execution
        bulk = goes_in_batches(execution, len(results))
        window = _BATCH_WINDOW if bulk else _WINDOW * execution.parallel_test_cases

        async def work() -> None:
            for slot in itertools.takewhile(lambda _: not caps, waiting):
                index, repeat = divmod(slot, repeats)
                number, started = next(self._numbers), time.time()
                salt = (scope.salt, repeat)
                inner = Scope(scope.phase, scope.trial_id, scope.study_trial, cases[index], number, salt, bulk)
                try:
                    results[slot] = await once(index, inner)
                except CapReachedError as reached:
                    caps.append(reached.cap)
                    return
                self._dispatcher.events.emit("rollout", scope=inner, started=started, done=next(done), of=len(results))
                if number % _ROLLOUTS_BETWEEN_PAUSES == 0:
                    await asyncio.sleep(0)

        await together([work() for _ in range(min(len(results), window))])
        finished = [result for result in itertools.takewhile(lambda r: r is not None, results) if result is not None]
        combined = [combine(finished[i : i + repeats]) for i in range(0, len(finished) - repeats + 1, repeats)]
        if caps:
            await self._dispatcher.settled()
            raise CutShortError(caps[0], combined)
        return combined


def goes_in_batches(execution: Execution, rollouts: int) -> bool:
    return execution.batch and rollouts >= _FEWEST_FOR_BATCHES


async def together(work: Sequence[Awaitable[T]]) -> list[T]:
    """Like `gather`, but an error ends the rest first. Unlike a task group, it raises that error itself."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


def _priced(scored: Scored, answered: _Answered, judges: Tab | None) -> Scored:
    own = answered.tab
    scored.usd, scored.seconds, scored.agent_bill = own.bill.list_usd, own.seconds, own.bill
    scored.bill = own.bill.plus(judges.bill) if judges and judges.bill.calls else own.bill
    if any(answer.failure for answer in answered.answers):
        scored.failed_replies = tuple(map(own.key, own.calls[-1:]))
    elif scored.failure and judges:
        scored.failed_replies = tuple(judges.key(call) for call in judges.calls if call.role == "grader")
    return scored


def _average_pair(repeats: Sequence[Pair]) -> Pair:
    return Pair(average([pair.before for pair in repeats]), average([pair.after for pair in repeats]))
