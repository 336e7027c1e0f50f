"""Every call passes through the gateway, which answers it from the ledger if it can.

Any other goes `Gateway.submit` -> `Retries.answer` -> `Sender.attempt` -> `Fleet.send` -> `Connections.send` on a
worker. The sender waits for the `Limiter`, reserves the price with `Accounts`, and reports to the `CircuitBreaker`.
"""

import asyncio
import math
from collections.abc import Hashable, Mapping
from functools import cache, partial
from typing import Any

from evaltune.errors import EvaltuneError, InputError, RunStoppedError, counted
from evaltune.events import Events
from evaltune.gateway.accounts import Accounts
from evaltune.gateway.batches import Batches
from evaltune.gateway.budget import Budget, CapReachedError
from evaltune.gateway.code_log import CodeLog
from evaltune.gateway.deployment import DeploymentLock
from evaltune.gateway.fleet import Fleet
from evaltune.gateway.ledger import Ledger, reply_hash
from evaltune.gateway.pending import PendingCall, Scope
from evaltune.gateway.proxy.nested_calls import NestedCalls
from evaltune.gateway.retries import Retries
from evaltune.gateway.sender import Sender
from evaltune.models.calls import Call, MeteredCaller, Reply
from evaltune.spec.identity import digest

__all__ = ["Gateway", "GatewayCaller", "Scope"]

# How long an interrupted run waits for calls that are not billed. A billed one is awaited until its own time-out.
_GRACE_SECONDS = 10.0
# How often the time that has passed is put on disk, which is the most that a kill can lose of it.
_TICK_SECONDS = 1.0
# The share of the time set aside for the gate that the search's last calls may take to finish.
_OVERTIME = 0.25


class Gateway:
    def __init__(
        self, fleet: Fleet, ledger: Ledger, budget: Budget, events: Events, dependencies: CodeLog | None = None
    ) -> None:
        """With no `dependencies`, only the models' answers are taken from earlier runs."""
        self.fleet, self.ledger, self.budget, self.events = fleet, ledger, budget, events
        self.dependencies = dependencies
        if dependencies:
            fleet.report_to(dependencies)
        self._accounts = Accounts(ledger, budget)
        self._sender = sender = Sender(fleet, self._accounts, events, NestedCalls(fleet, self._submit_call, budget))
        # Gives each service's own.
        self._retries = cache(lambda each: Retries(each, sender, self._accounts, events, fleet.execution.max_outage))
        self._batches = Batches(fleet, self._accounts, sender, events)
        self.deployments = DeploymentLock(fleet, ledger, budget.clock)
        self._pending: dict[str | None, PendingCall] = {}
        # Also those of calls that nobody waits for any more.
        self._tasks: dict[asyncio.Task[None], PendingCall] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._stopped: EvaltuneError | None = None

    def key(self, call: Call, scope: Scope) -> str:
        service = call.service
        origin = None if service.portable else self.fleet.place(service)
        salt = None if service.deterministic or call.shared else scope.salt
        return digest(service.identity, origin, service.identifying(call.payload), call.variant, salt)

    def submit(
        self, key: str, call: Call, scope: Scope, worker: Hashable = None
    ) -> "asyncio.Future[tuple[Reply, str]]":
        """The reply, with its key. The world's failures are retried and never returned."""
        waiter: asyncio.Future[tuple[Reply, str]] = asyncio.get_running_loop().create_future()
        if not (pending := self._pending.get(key)):
            pending = PendingCall(key, call, Scope(scope.phase) if call.shared else scope, worker)
            if reply := self.ledger.reply(key) or self._reuse(pending):
                if not reply.failure:
                    self._retries(call.service).breaker.worked(call)
                    call.service.answered(reply.value)
                waiter.set_result((reply, key))
                return waiter
            self._start(pending)
        elif call.service.is_nested:
            # Only a worker whose program waits for it has its key, and the first may have been lost.
            pending.worker = worker
        pending.waiters.append(waiter)
        waiter.add_done_callback(partial(self._left, pending))
        return waiter

    def stored_scores(self, key: str, scope: Scope) -> bytes | None:
        """A rollout's scores, from this run or an earlier one, if every answer behind them still holds."""
        if not (found := self.ledger.scores(key)):
            sources = self.dependencies.unchanged if self.dependencies else ()
            if not (found := self.ledger.earlier_scores(key, sources)):
                return None
        scores, calls = found
        for call_key, name, role, scored_reply in calls:
            if not (service := self.fleet.named.get(name)):
                return None
            reply = self.ledger.reply(call_key) or self._reuse(PendingCall(call_key, Call(service, {}, role), scope))
            # The same call may have been made again since, with another reply.
            if not reply or reply_hash(reply) != scored_reply:
                return None
            if not (service.portable or reply.failure):
                service.answered(reply.value)
        if key not in self.ledger:
            self.ledger.store_scores(key, scores, calls)
        return scores

    def store_scores(self, key: str, scores: bytes, calls: Mapping[str, Call], replies: Mapping[str, str]) -> None:
        """`calls` and the hashes of their `replies` are by key."""
        names = self.fleet.names
        behind = [(own, names[call.service], call.role, replies[own]) for own, call in calls.items() if own in replies]
        self.ledger.store_scores(key, scores, behind)

    async def settled(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def aclose(self) -> None:
        self._stop(RunStoppedError("The run has ended."))
        try:
            if paid_for := [task for task, each in self._tasks.items() if each.sending and each.call.service.billed]:
                self.events.notice(
                    f"Waiting for {counted(len(paid_for), 'call')} in flight, so that no answer is lost. "
                    f"To leave at once, press Ctrl-C. A resume then pays again.{self._sender.job_advice()}",
                    warning=True,
                )
                await asyncio.wait(paid_for)
            if under_way := self._tasks.keys() | self._batches.submissions:
                await asyncio.wait(under_way, timeout=_GRACE_SECONDS)
        finally:
            if self._timer:
                self._timer.cancel()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, *self._batches.abandon(), return_exceptions=True)
            await self.deployments.restore()

    def _submit_call(self, call: Call, scope: Scope, worker: Hashable) -> "asyncio.Future[tuple[Reply, str]]":
        return self.submit(self.key(call, scope), call, scope, worker)

    def _reuse(self, pending: PendingCall) -> Reply | None:
        service = pending.call.service
        if service.portable:
            return self._accounts.reuse(pending, None)
        return self._accounts.reuse(pending, self.dependencies.sources(service) if self.dependencies else ())

    def _start(self, pending: PendingCall) -> None:
        if self._stopped:
            raise self._stopped
        if self._timer is None:
            self._tick()
        self._pending[pending.key] = pending
        pending.task = task = asyncio.create_task(self._run(pending))
        self._tasks[task] = pending

    async def _run(self, pending: PendingCall) -> None:
        try:
            self._end(pending, await self._obtain(pending))
        except (RunStoppedError, InputError) as stopped:
            self._stop(stopped)
        except Exception as error:
            self._end(pending, error)
        finally:
            assert pending.task
            del self._tasks[pending.task]
            self._end(pending, None)

    async def _obtain(self, pending: PendingCall) -> Reply | None:
        await self.fleet.ready()
        call = pending.call
        if reply := await self._batches.answer(pending):
            if not reply.failure:
                self._retries(call.service).breaker.worked(call)
            return reply
        if deployment := call.service.deployment(call.payload):
            async with self.deployments.holding(deployment):
                return await self._retries(call.service).answer(pending)
        return await self._retries(call.service).answer(pending)

    def _end(self, pending: PendingCall, result: Reply | Exception | None) -> None:
        if self._pending.get(pending.key) is pending:
            del self._pending[pending.key]
        for waiter in pending.waiters:
            if waiter.done():
                continue
            if isinstance(result, Reply):
                waiter.set_result((result, pending.key or ""))
            elif result:
                waiter.set_exception(result)
            else:
                waiter.cancel()

    def _left(self, pending: PendingCall, waiter: "asyncio.Future[Any]") -> None:
        # An answer on its way is recorded even if nobody waits for it any more.
        if waiter.cancelled() and not (pending.wanted or pending.sending):
            self._abandon(pending)

    def _abandon(self, pending: PendingCall, error: Exception | None = None) -> None:
        assert pending.task
        self._end(pending, error)
        pending.task.cancel()
        # A task that is cancelled before its first step never runs its `finally`.
        pending.task.add_done_callback(lambda task: self._tasks.pop(task, None))

    def _stop(self, reason: EvaltuneError) -> None:
        """Starts no more calls, and lets those in flight finish."""
        self._stopped = self._stopped or reason
        for pending in list(self._pending.values()):
            (self._end if pending.sending else self._abandon)(pending, self._stopped)

    def _tick(self) -> None:
        """Holds `max_minutes` against calls that hang, wait for a turn, or wait to be tried again."""
        seconds_left = math.inf
        if math.isfinite(self.budget.caps.minutes):
            seconds_left = 60 * (self.budget.minutes_left - (1 - _OVERTIME) * self.budget.set_aside.minutes)
        if seconds_left <= 0:
            for pending in list(self._pending.values()):
                self._abandon(pending, CapReachedError("max_minutes"))
            self._batches.abandon()
        self.ledger.save_soon()
        pause = min(_TICK_SECONDS, max(seconds_left, _TICK_SECONDS / 10))
        self._timer = self.budget.clock.call_later(pause, self._tick)


class GatewayCaller(MeteredCaller):
    """The `Caller` of work that runs on the driver, such as a proposal."""

    def __init__(self, gateway: Gateway, scope: Scope) -> None:
        super().__init__()
        self._gateway, self._scope = gateway, scope

    def key(self, call: Call) -> str:
        return self._gateway.key(call, self._scope)

    async def _reply(self, call: Call) -> Reply:
        return (await self._gateway.submit(self.key(call), call, self._scope))[0]
