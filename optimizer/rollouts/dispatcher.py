"""The one path that every call takes: look up, reserve, send, record. Retries live only here."""

import asyncio
import random
import time
from collections import defaultdict
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

from optimizer.errors import RunStoppedError
from optimizer.events import Events
from optimizer.models.calls import FREE, Bill, Call, Failure, Fault, Reply, Service
from optimizer.rollouts.blame import Health, is_suspect
from optimizer.rollouts.budget import NOTHING, Budget, Spend
from optimizer.rollouts.fleet import Fleet
from optimizer.rollouts.ledger import Ledger, Purpose
from optimizer.rollouts.stage import Stage
from optimizer.rollouts.worker import Outcome
from optimizer.spec.cases import Case
from optimizer.spec.identity import digest

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 15.0
# How long an interrupted run waits for answers that it is already paying for.
_GRACE_SECONDS = 10.0
# No answer arrived, and the provider may have billed the call all the same.
_MAYBE_BILLED = (Fault.TIMEOUT, Fault.CUT, Fault.CRASH, Fault.INTERRUPTED)


@dataclass(frozen=True, slots=True)
class Scope:
    """Why a call is made. Only `salt` is part of its key."""

    phase: str
    trial_id: int | None = None
    # The trial's id in the Optuna storage.
    study_trial: int | None = None
    case: Case | None = None
    # Names the rollout in events.
    rollout: int | None = None
    # Keeps apart identical requests that must each be asked: repeats, and the pairs of a gate.
    salt: object = None


class Dispatcher:
    def __init__(self, fleet: Fleet, ledger: Ledger, budget: Budget, events: Events, lineage: str) -> None:
        """Answers from the user's own code and servers are shared only by runs of one `lineage`."""
        self.fleet, self.ledger, self.budget, self.events = fleet, ledger, budget, events
        self._lineage = lineage
        self._pending: dict[str, asyncio.Task[Reply]] = {}
        self._sending: set[asyncio.Task[object] | None] = set()
        self._health: dict[Service, Health] = defaultdict(Health)
        self._dearest: dict[Service, Spend] = {}
        self._warming: dict[str, asyncio.Event] = {}
        self._stage = Stage(fleet)
        self._stopped: BaseException | None = None

    async def call(self, call: Call, scope: Scope) -> Reply:
        service = call.service
        origin = None if service.portable else self._lineage
        scope = Scope(scope.phase) if call.shared else scope
        salt = None if service.deterministic else scope.salt
        key = digest(service.identity, origin, call.payload, call.variant, salt)
        if task := self._pending.get(key):
            return await asyncio.shield(task)
        if reply := self.ledger.reply(key) or self._reuse(key, call, scope):
            if not reply.failure:
                self._health[service].witness = call
            return reply
        self._pending[key] = task = asyncio.create_task(self._obtain(key, call, scope))
        task.add_done_callback(lambda _: self._forget(key))
        # Shielded, so that an answer on its way is recorded even if nobody waits for it any more.
        return await asyncio.shield(task)

    async def settled(self) -> None:
        await asyncio.gather(*self._pending.values(), return_exceptions=True)

    async def aclose(self) -> None:
        self._stopped = self._stopped or RunStoppedError("The run has ended.")
        try:
            for task in set(self._pending.values()) - self._sending:
                task.cancel()
            if self._pending:
                await asyncio.wait(self._pending.values(), timeout=_GRACE_SECONDS)
        finally:
            for task in self._pending.values():
                task.cancel()
            await self.settled()
            await self._stage.restore()

    def _forget(self, key: str) -> None:
        task = self._pending.pop(key)
        # Callers that were cancelled never read the error, and asyncio would print it.
        if not task.cancelled():
            task.exception()

    def _reuse(self, key: str, call: Call, scope: Scope) -> Reply | None:
        if (earlier := self.ledger.earlier_reply(key)) is None:
            return None
        # At today's prices, which the user may have changed.
        reply = Reply(earlier.value, None, call.service.bill(earlier.value), earlier.seconds)
        self.ledger.store(key, reply)
        if call.service.billed:
            self.ledger.charge("reused", _purpose(call, scope), reply.bill)
            self.budget.count_reused(Spend.of(reply.bill))
        return reply

    async def _obtain(self, key: str, call: Call, scope: Scope) -> Reply:
        await self.fleet.ready()
        health = self._health[call.service]
        prefix = call.service.cached_prefix(call.payload)
        if prefix in self._warming:
            await self._warming[prefix].wait()
        elif prefix:
            self._warming[prefix] = asyncio.Event()
        health.pending += 1
        try:
            async with self._deployed(call):
                return await self._answer(key, call, scope, health)
        finally:
            health.pending -= 1
            if prefix:
                self._warming[prefix].set()

    def _deployed(self, call: Call) -> AbstractAsyncContextManager[None]:
        deployment = call.service.deployment(call.payload)
        return self._stage.holding(call.service, deployment) if deployment else nullcontext()

    async def _answer(self, key: str, call: Call, scope: Scope, health: Health) -> Reply:
        health.untroubled += 1
        try:
            outcome, reply = await self._attempt(key, call, scope, 0)
        finally:
            health.untroubled -= 1
        strikes, backoff, vouched, since = 0, _FIRST_BACKOFF, False, time.monotonic()
        while reply is None:
            assert outcome.fault
            failed_at = time.monotonic()
            strikes += is_suspect(outcome.fault)
            strikes_left = health.strikes_needed(outcome.fault) - strikes
            if strikes_left <= 0 and vouched:
                reply = Reply({}, Failure(outcome.fault.value, outcome.message))
                self.ledger.store(key, reply)
                await self.ledger.committed()
                break
            self._give_up_if_hopeless(call, outcome, health, strikes, since)
            patience_left = since + self.fleet.execution.max_outage - failed_at
            await asyncio.sleep(
                min(patience_left, max(outcome.retry_after or 0, backoff * random.uniform(0.5, 1)))
            )
            backoff = min(_LONGEST_BACKOFF, 2 * backoff)
            if strikes_left <= 1:
                await self._seek_witness(scope, health, failed_at)
            vouched = health.good_since > failed_at
            outcome, reply = await self._attempt(key, call, scope, strikes)
        return reply

    def _give_up_if_hopeless(
        self, call: Call, outcome: Outcome, health: Health, strikes: int, since: float
    ) -> None:
        name, waited = call.service.name, time.monotonic() - since
        patience = self.fleet.execution.max_outage
        if (
            outcome.fault == Fault.CRASH
            and health.witness is None
            and strikes == health.strikes_needed(Fault.CRASH)
        ):
            health.struck_out += 1
            if health.struck_out >= health.pending:
                self._stop(f"{name} fails on every case that it was given: {outcome.message}")
        if waited + (outcome.retry_after or 0) > patience:
            self._stop(
                f"{name} has failed for {waited:.0f} s, and execution.max_outage is {patience:g} s: {outcome.message}"
            )

    async def _seek_witness(self, scope: Scope, health: Health, since: float) -> None:
        """Waits for another call to succeed. If the failing ones are alone, repeats one that worked."""
        checks = health.checks
        async with health.checking:
            while health.untroubled and health.good_since <= since:
                await asyncio.sleep(_FIRST_BACKOFF)
            if health.witness and health.good_since <= since and checks == health.checks:
                await self._attempt(None, health.witness, Scope(scope.phase), 0)
                health.checks += 1

    async def _attempt(
        self, key: str | None, call: Call, scope: Scope, strikes: int
    ) -> tuple[Outcome, Reply | None]:
        """One try. Its reply is on disk when this returns, and there is none if it should be tried again."""
        send = self._send_billed if call.service.billed else self._send_free
        try:
            outcome, bill = await send(call, scope, strikes)
            reply = None
            if outcome.fault in (None, Fault.REJECTED):
                failure = outcome.fault and Failure(outcome.fault.value, outcome.message)
                reply = Reply(outcome.value, failure, bill, outcome.seconds)
                if key:
                    self.ledger.store(key, reply)
            self.events.emit(
                "call", call=call, scope=scope, outcome=outcome, bill=bill, workers=self.fleet.size
            )
            if outcome.fault == Fault.FATAL:
                self._stop(f"{call.service.name}: {outcome.message}")
            await self.ledger.committed()
        finally:
            self._sending.discard(asyncio.current_task())
        if self._stopped and not reply:
            raise self._stopped
        return outcome, reply

    async def _send_free(self, call: Call, scope: Scope, strikes: int) -> tuple[Outcome, Bill]:
        async with self.fleet.free_slots:
            return await self._send(call, scope, strikes), FREE

    async def _send_billed(self, call: Call, scope: Scope, strikes: int) -> tuple[Outcome, Bill]:
        service = call.service
        worst = service.worst_case(call.payload)
        permit = await self.fleet.limiter.acquire(service.name, worst.tokens // 4)
        outcome, bill = None, FREE
        try:
            # A server that has billed more than the worst case once is expected to do so again.
            reserved = Spend.of(worst).at_least(self._dearest.get(service, NOTHING))
            await self.budget.reserve(reserved)
            try:
                charge = self.ledger.charge("open", _purpose(call, scope), worst)
                try:
                    await self.ledger.committed()
                    self._raise_if_stopped()
                except BaseException:
                    self.ledger.settle(charge, FREE)
                    raise
                bill = worst
                outcome = await self._send(call, scope, strikes)
                if outcome.fault not in _MAYBE_BILLED:
                    bill = _real_bill(service, outcome)
                    self.ledger.settle(charge, bill)
                if bill.usd > worst.usd or bill.tokens > worst.tokens:
                    self._dearest[service] = reserved.at_least(Spend.of(bill))
            finally:
                self.budget.settle(reserved, Spend.of(bill))
        finally:
            permit.release(_verdict(outcome), tokens=bill.tokens, retry_after=outcome and outcome.retry_after)
        return outcome, bill

    async def _send(self, call: Call, scope: Scope, strikes: int) -> Outcome:
        self._raise_if_stopped()
        self._sending.add(asyncio.current_task())
        started = time.monotonic()
        outcome = await self.fleet.run(call, strikes, scope.study_trial)
        if not outcome.fault:
            self._health[call.service].succeeded(call, started, strikes)
        return outcome

    def _raise_if_stopped(self) -> None:
        if self._stopped:
            raise self._stopped

    def _stop(self, reason: str) -> None:
        self._stopped = self._stopped or RunStoppedError(reason)
        raise self._stopped


class Tab:
    """The `Caller` of one rollout or proposal, which adds up what its calls cost."""

    def __init__(self, dispatcher: Dispatcher, scope: Scope) -> None:
        self._dispatcher, self._scope = dispatcher, scope
        self.bill, self.seconds = FREE, 0.0

    async def call(self, call: Call) -> Reply:
        reply = await self._dispatcher.call(call, self._scope)
        if not call.shared:
            self.bill = reply.bill if self.bill is FREE else self.bill.plus(reply.bill)
            self.seconds += reply.seconds
        return reply


def _purpose(call: Call, scope: Scope) -> Purpose:
    return Purpose(call.role, call.service.name, scope.phase, scope.case.tags if scope.case else ())


def _real_bill(service: Service, outcome: Outcome) -> Bill:
    if outcome.fault is None:
        return service.bill(outcome.value)
    # A rejection costs no money, but it is a call: a candidate that only gets 400s must still run out.
    return Bill(calls=1) if outcome.fault == Fault.REJECTED else FREE


def _verdict(outcome: Outcome | None) -> Literal["ok", "throttled", "failed", "unused"]:
    if outcome is None:
        return "unused"
    if outcome.fault == Fault.THROTTLED:
        return "throttled"
    return "ok" if outcome.fault in (None, Fault.REJECTED, Fault.CRASH, Fault.INTERRUPTED) else "failed"
