"""Passes of rollouts. A rollout is one candidate answering one case once, and the scoring of that answer."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from evaltune.agents.answer import Agent
from evaltune.gateway.budget import CapReachedError
from evaltune.gateway.events import RolloutCompleted
from evaltune.gateway.gateway import Gateway, Scope
from evaltune.metrics.metric import Order
from evaltune.metrics.scorecard import Scorecard
from evaltune.metrics.scored import Pair, Scored, average
from evaltune.models.calls import Fault
from evaltune.rollouts.jobs import RESULT, Result
from evaltune.rollouts.judge_failures import JudgeFailures
from evaltune.rollouts.remote import Progress, RemoteRollouts
from evaltune.spec.candidate import Candidate
from evaltune.spec.cases import Case
from evaltune.spec.identity import digest
from evaltune.spec.schema.agent import Execution
from evaltune.tasks import together

if TYPE_CHECKING:
    from evaltune_cluster.studies import StudyStorage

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


class Runner:
    """Takes each rollout's scores from the ledger if it can, and otherwise has a worker run it."""

    def __init__(
        self,
        agent_for: Callable[[Candidate], Agent],
        scorecard: Scorecard,
        gateway: Gateway,
        repeats: int,
        identity: str,
        study: "StudyStorage | None" = None,
    ) -> None:
        """`identity` covers all that a score depends on, beside the candidate, the case and the user's code."""
        self._agent_for, self._scorecard, self._gateway = agent_for, scorecard, gateway
        self._repeats, self._identity = repeats, identity
        self._remote = RemoteRollouts(agent_for, scorecard, gateway, study)
        self.report = self._remote.report
        self._numbers = itertools.count(1)
        self._judge_failures = JudgeFailures(gateway.ledger, scorecard.loss.weights, self._remote.under_way)
        # The last rollout that was replayed without a failure.
        self._replayed: tuple[tuple[Candidate, ...], Scope, Order | None] | None = None
        self._has_run = False

    async def answer(self, candidate: Candidate, case: Case, phase: str) -> Scored:
        """Unscored. These are the answers that a first pass over the case then reuses."""
        self._prepare(candidate)
        return (await self._roll_out((candidate,), Scope(phase, case=case, salt=(None, 0)), None, set()))[0]

    async def score(self, candidate: Candidate, cases: Sequence[Case], scope: Scope) -> list[Scored]:
        self._prepare(candidate)

        async def once(index: int, inner: Scope) -> Scored:
            (scored,) = await self._roll_out((candidate,), inner, "forward", undecided)
            self._judge_failures.note(scored)
            return scored

        with self._judge_failures.watching() as undecided:
            scores = await self._each(cases, scope, once, average)
            self._judge_failures.count(scores)
        return scores

    async def duel(self, before: Candidate, after: Candidate, cases: Sequence[Case], scope: Scope) -> list[Pair]:
        self._prepare(before, after)

        async def once(index: int, inner: Scope) -> Pair:
            # Not simply by odd and even: a race alternates the lead's bad and good cases, and each needs both orders.
            swapped = bool(index.bit_count() % 2)
            order: Order = "both" if scope.salt else "backward" if swapped else "forward"
            if scope.salt or self._scorecard.has_judges:
                pair = Pair(*await self._roll_out((before, after), inner, order, undecided, swapped=swapped))
            else:
                # The lead has mostly been scored on this case already.
                sides = (before, replace(inner, study_trial=None)), (after, inner)
                old, new = await together([self._roll_out((side,), own, "forward", undecided) for side, own in sides])
                pair = Pair(*old, *new)
            self._judge_failures.note(pair.after)
            return pair

        with self._judge_failures.watching() as undecided:
            pairs = await self._each(cases, scope, once, _average_pair)
            self._judge_failures.count([pair.after for pair in pairs])
        return pairs

    def _prepare(self, *candidates: Candidate) -> None:
        """A candidate that makes no valid agent is refused here, and not on a worker."""
        for candidate in candidates:
            self._agent_for(candidate)
        self._gateway.fleet.number_services()

    async def _roll_out(
        self,
        sides: tuple[Candidate, ...],
        scope: Scope,
        order: Order | None,
        undecided: set[str],
        *,
        swapped: bool = False,
    ) -> list[Scored]:
        case = scope.case
        assert case
        key = digest(self._identity, [side.id for side in sides], case.id, case.name, scope.salt, order)
        if stored := self._gateway.stored_scores(key, scope):
            result = RESULT.validate_json(stored)
            if not any(scored.failure for scored in result.scores):
                self._replayed = sides, scope, order
        else:
            await self._show_calls_that_work()
            stored, replies = await self._remote.run(sides, progress := Progress(scope), order, swapped=swapped)
            result = RESULT.validate_json(stored)
            if self._rests_on_own_calls(result, progress):
                self._gateway.store_scores(key, stored, progress.calls, replies)
        undecided.update(result.undecided)
        for scored in result.scores:
            scored.case = case
        return result.scores

    def _rests_on_own_calls(self, result: Result, progress: Progress) -> bool:
        """Not so if a call that rollouts share has failed, as for an index. That call may be made again."""
        if not any(scored.failure and scored.failure.kind in {*Fault} for scored in result.scores):
            return True
        return any(reply and reply.failure for reply in map(self._gateway.ledger.reply, progress.calls))

    async def _show_calls_that_work(self) -> None:
        """To tell a case that fails from an outage, the gateway needs a call that works. Stored scores show it none."""
        first, self._has_run = not self._has_run, True
        if first and self._replayed:
            sides, scope, order = self._replayed
            await self._remote.run(sides, Progress(replace(scope, study_trial=None)), order)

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
        execution = self._gateway.fleet.execution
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
                self._gateway.events.emit(
                    RolloutCompleted(scope=inner, started=started, done=next(done), of=len(results))
                )
                if number % _ROLLOUTS_BETWEEN_PAUSES == 0:
                    await asyncio.sleep(0)

        await together([work() for _ in range(min(len(results), window))])
        finished = [result for result in itertools.takewhile(lambda r: r is not None, results) if result is not None]
        combined = [combine(finished[i : i + repeats]) for i in range(0, len(finished) - repeats + 1, repeats)]
        if caps:
            await self._gateway.settled()
            raise CutShortError(caps[0], combined)
        return combined


def goes_in_batches(execution: Execution, rollouts: int) -> bool:
    return execution.batch and rollouts >= _FEWEST_FOR_BATCHES


def _average_pair(repeats: Sequence[Pair]) -> Pair:
    return Pair(average([pair.before for pair in repeats]), average([pair.after for pair in repeats]))
