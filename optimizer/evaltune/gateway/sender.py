"""One attempt at a call: wait for a turn, reserve, send, record."""

import asyncio
import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from evaltune.errors import RunStoppedError, counted
from evaltune.events import Events
from evaltune.gateway.accounts import Accounts, CallAttempt, nested_bill
from evaltune.gateway.breaker import CircuitBreaker
from evaltune.gateway.budget import Spend
from evaltune.gateway.clock import Clock
from evaltune.gateway.connections import Outcome
from evaltune.gateway.crashes import EXCEPTIONS
from evaltune.gateway.events import CallAttempted
from evaltune.gateway.fleet import Fleet
from evaltune.gateway.pending import CallResult, PendingCall
from evaltune.gateway.proxy.nested_calls import NestedCalls
from evaltune.models.calls import FREE, SLOTS, Call, CallError, Fault
from evaltune_cluster.jobs import STOP_WAIT, stop_wait_seconds

# Calls do not wait longer than this for the first of their kind, which may hang.
_LONGEST_HEAD_START = 10.0
# A worst case counts a token for each byte. Rate limits are planned with the usual size.
_BYTES_PER_TOKEN = 4
# Beyond a call's time-out, for its answer to be written and the run to close.
_SECONDS_TO_CLOSE = 30


class HeldBackError(Exception):
    """The call was not sent, because the circuit breaker no longer allows it."""


class Sender:
    def __init__(self, fleet: Fleet, accounts: Accounts, events: Events, nested: NestedCalls) -> None:
        self._fleet, self._accounts, self._events, self._nested = fleet, accounts, events, nested
        self._ledger, self._clock = accounts.ledger, accounts.budget.clock
        self._first_calls = _FirstCalls(self._clock)
        self._answered: set[str] = set()

    async def attempt(self, pending: PendingCall, breaker: CircuitBreaker, *, urgent: bool) -> CallAttempt:
        """Its reply, if it has one, is on disk when this returns."""
        if lost := self._accounts.lost_before:
            self._accounts.lost_before = 0
            self._events.notice(
                f"{counted(lost, 'call was', 'calls were')} in flight when this run last stopped. Such a call "
                f"counts at its worst-case price, and is sent again if it is still needed.{self.job_advice()}",
                warning=True,
            )
        if not pending.call.service.billed:
            async with self._fleet.free_slots:
                breaker.record(pending, attempt := CallAttempt.of(await self._send(pending), FREE))
        elif (kind := self._unproven_kind(pending.call)) is None:
            attempt = await self._send_billed(pending, breaker, urgent)
        else:
            attempt = await self._send_one_first(kind, pending, breaker, urgent)
        # Nothing was awaited since the slot became free, so no later call can be on disk before this answer.
        if pending.key and (reply := attempt.reply):
            self._ledger.store(pending.key, reply)
        self.announce(pending, attempt)
        if attempt.outcome.fault == Fault.FATAL:
            raise RunStoppedError(f"{pending.call.service.name}: {attempt.outcome.message}")
        if pending.key and not attempt.outcome.fault:
            # If it shows that the run must stop, no other call goes first.
            pending.call.service.answered(attempt.outcome.value)
        await self._ledger.committed()
        return attempt

    def announce(self, pending: PendingCall, attempt: CallAttempt) -> None:
        call, (outcome, bill, _) = pending.call, attempt
        if not outcome.fault:
            self._accounts.itemize(pending, outcome, bill)
            if warning := call.service.billing_warning(outcome.value):
                self._accounts.warn(f"estimate/{call.service.name}", warning)
            for topic, warning in call.service.warnings(call.payload, outcome.value).items():
                self._accounts.warn(f"{topic}/{call.service.name}", warning)
        for warning in self._accounts.take_warnings():
            self._events.notice(warning, warning=True)
        self._events.emit(
            CallAttempted(call=call, scope=pending.scope, outcome=outcome, bill=bill, workers=self._fleet.size)
        )

    def job_advice(self) -> str:
        timeouts = [file.spec.target.timeout or 0 for c in self._fleet.catalogs if (file := c.file).spec.target]
        longest, seconds = max([self._fleet.execution.llm_timeout, *timeouts]), stop_wait_seconds()
        if seconds is None or seconds >= longest:
            return ""
        return (
            f" `ray job stop` kills this job after {seconds} s. To keep slower calls, submit it with "
            f"{STOP_WAIT}={longest + _SECONDS_TO_CLOSE:.0f} under env_vars in its runtime environment."
        )

    def _unproven_kind(self, call: Call) -> Hashable:
        """One call goes ahead: to fill a prompt cache, to show that the worst case holds, or to try new settings."""
        kind: Hashable = call.service.cached_prefix(call.payload)
        if kind is None and (self._is_price_unproven(call) or (call.settings and call.service.name in self._answered)):
            kind = call.service.name, call.settings
        return None if kind in self._first_calls.proven else kind

    @property
    def _metered(self) -> bool:
        caps = self._accounts.budget.caps
        return math.isfinite(caps.usd) or math.isfinite(caps.tokens)

    def _is_price_unproven(self, call: Call) -> bool:
        return self._metered and (call.settings is not None or call.service.name not in self._answered)

    async def _send_one_first(
        self, kind: Hashable, pending: PendingCall, breaker: CircuitBreaker, urgent: bool
    ) -> CallAttempt:
        if not await self._first_calls.leads(kind, patient=self._is_price_unproven(pending.call)):
            return await self._send_billed(pending, breaker, urgent)
        attempt = None
        try:
            return (attempt := await self._send_billed(pending, breaker, urgent))
        finally:
            # Settings that only fail in some other way, such as by hanging, gain nothing from going one by one.
            enough = (None,) if self._metered or not pending.call.settings else (None, *(set(Fault) - set(EXCEPTIONS)))
            answered = attempt is not None and attempt.outcome.fault in enough
            bounded = attempt is not None and pending.call.service.is_bounded(attempt.outcome.value)
            self._first_calls.returned(kind, answered=answered and bounded)

    async def _send_billed(self, pending: PendingCall, breaker: CircuitBreaker, urgent: bool) -> CallAttempt:
        service, accounts = pending.call.service, self._accounts
        worst = service.worst_case(pending.call.payload)
        while (leaner := pending.call.leaner) and accounts.budget.needs_leaner(Spend.of(worst)):
            # The key stays, so a resume or a run with a higher cap finds this answer.
            pending.call = replace(pending.call, payload=leaner[0], leaner=leaner[1:])
            worst = service.worst_case(leaner[0])
        permit = await self._fleet.limiter.acquire(
            service.name, worst.tokens // _BYTES_PER_TOKEN, breaker, failures=pending.failures, urgent=urgent
        )
        outcome, bill, pending.costly_probe = None, FREE, permit.call.costly_probe
        try:
            reservation = await accounts.reserve(pending, worst, at_risk=True)
            try:
                await self._ledger.committed()
                if not urgent and breaker.holds_back(pending):
                    raise HeldBackError
            except BaseException:
                accounts.release(reservation)
                raise
            try:
                outcome = _checked(pending, await self._send(pending))
            finally:
                bill = accounts.settle(reservation, service, outcome)
            if slots := outcome.value.get(SLOTS):
                self._fleet.limiter.narrow(service.name, slots)
            attempt = CallAttempt.of(outcome, bill, nested_bill(service, outcome.value))
            if pending.interruption:
                self.announce(pending, attempt)
                raise pending.interruption
            breaker.record(pending, attempt)
        finally:
            result = _result(outcome)
            permit.release(result, tokens=bill.tokens, retry_after=outcome.retry_after if outcome else None)
        pending.failures = 0 if result == "ok" else pending.failures + 1
        if not outcome.fault:
            self._answered.add(service.name)
        return attempt

    async def _send(self, pending: PendingCall) -> Outcome:
        pending.sending = True
        nested = partial(self._nested.serve, pending) if pending.call.service.has_nested_calls else None
        try:
            return await self._fleet.send(pending.call, pending.suspect_failures, pending.worker, nested)
        finally:
            pending.sending, pending.returned_at = False, self._clock.now()


class _FirstCalls:
    """Lets calls of a kind through one at a time, until one is answered."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.proven: set[Hashable] = set()
        self._ahead: dict[Hashable, asyncio.Event] = {}

    async def leads(self, kind: Hashable, *, patient: bool) -> bool:
        """If so, the others wait for `returned`. If it is slow they all follow, or only one if they are `patient`."""
        while kind not in self.proven:
            if not (ahead := self._ahead.get(kind)):
                self._ahead[kind] = ahead = asyncio.Event()
                self._clock.call_later(_LONGEST_HEAD_START, partial(self._overdue, kind, ahead, patient))
                return True
            await ahead.wait()
        return False

    def returned(self, kind: Hashable, answered: bool) -> None:
        if answered:
            self.proven.add(kind)
        if ahead := self._ahead.pop(kind, None):
            ahead.set()

    def _overdue(self, kind: Hashable, ahead: asyncio.Event, patient: bool) -> None:
        if not ahead.is_set():
            self.returned(kind, answered=not patient)


def _checked(pending: PendingCall, outcome: Outcome) -> Outcome:
    """A reply that is no answer becomes a fault. It keeps its value only if that shows what it cost."""
    try:
        if not outcome.fault:
            pending.call.service.check(pending.call.payload, outcome.value, pending.scope.case)
    except CallError as error:
        shows_cost = any(map(outcome.value.get, ("tokens", "calls"))) or outcome.value.get("usd") is not None
        value = outcome.value if shows_cost else {}
        return outcome._replace(value=value, fault=error.fault, message=error.message)
    return outcome


def _result(outcome: Outcome | None) -> CallResult:
    if outcome is None:
        return "unused"
    if outcome.fault == Fault.THROTTLED:
        return "throttled"
    return "ok" if outcome.fault in (None, Fault.REJECTED, Fault.CRASH, Fault.INTERRUPTED) else "failed"
