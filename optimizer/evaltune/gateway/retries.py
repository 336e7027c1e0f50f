"""Tries a call until it is answered, or until the circuit breaker blames its case or stops the run.

A crash or time-out is the candidate's only if it recurs while other calls succeed. Scoring an outage
as zeros would fake a gain or a loss; never scoring a hang would let a candidate stall the run.
"""

import random

from evaltune.events import Events
from evaltune.gateway.accounts import Accounts, CallAttempt, nested_bill
from evaltune.gateway.breaker import FAILURES_TO_BLAME, CircuitBreaker
from evaltune.gateway.budget import CapReachedError
from evaltune.gateway.connections import LOST, Outcome
from evaltune.gateway.crashes import BrokenCandidateError, Streak, alike
from evaltune.gateway.pending import PendingCall, Scope
from evaltune.gateway.sender import HeldBackError, Sender
from evaltune.models.calls import Failure, Fault, Reply, Service

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 15.0


class Retries:
    """Of one service."""

    def __init__(self, service: Service, sender: Sender, accounts: Accounts, events: Events, max_outage: float) -> None:
        self.breaker = CircuitBreaker(service.name, accounts.budget, max_outage)
        self._billed, self._sender, self._events, self._max_outage = service.billed, sender, events, max_outage
        self._ledger, self._clock = accounts.ledger, accounts.budget.clock

    async def answer(self, pending: PendingCall) -> Reply | None:
        """None if it failed and nobody waits for it any more."""
        breaker = self.breaker
        breaker.under_way[pending] = self._clock.now()
        breaker.first_attempts += 1
        try:
            try:
                attempt = await self._attempt(pending)
            finally:
                breaker.first_attempts -= 1
            return attempt.reply or await self._retry(pending, attempt.outcome)
        except BrokenCandidateError as broken:
            return await self._store_failure(pending, broken.outcome)
        finally:
            breaker.finished(pending)

    async def _attempt(self, pending: PendingCall, *, urgent: bool = False) -> CallAttempt:
        """An `urgent` one goes even while the breaker is open."""
        breaker = self.breaker
        while True:
            if (
                not urgent
                and (streak := breaker.long_streak(pending))
                and (last := await self._confirm(pending, streak))
            ):
                return last
            try:
                attempt = await self._sender.attempt(pending, breaker, urgent=urgent)
            except HeldBackError:
                continue
            except CapReachedError:
                # A cap that is reached ends the run for good, with a verdict that the outage would have decided.
                breaker.stop_if_too_much_is_lost()
                raise
            # Nothing more is sent for a call that nobody waits for. A health check has no key, and no waiter.
            if pending.costly_probe and breaker.costly_probes and (pending.wanted or not pending.key):
                if breaker.costly_probes == 1:
                    # All the calls that wait may be one candidate's, and fail on their own.
                    await self._health_check(pending)
                breaker.stop_if_too_much_is_lost()
            return attempt

    async def _retry(self, pending: PendingCall, outcome: Outcome) -> Reply | None:
        # `waited` leaves out time in the limiter's queue, which says nothing about the service.
        breaker, failures, lost, waited, backoff = self.breaker, 0, 0, 0.0, _FIRST_BACKOFF
        began = pending.returned_at - outcome.seconds
        service_works = out_of_time = False
        while pending.wanted:
            assert outcome.fault
            failed_at, suspect = self._clock.now(), outcome.fault in FAILURES_TO_BLAME
            pending.suspect_failures += suspect
            failures, lost = failures + suspect, lost + (outcome is LOST)
            failures_left = breaker.failures_to_blame(outcome.fault) - failures
            if service_works and suspect and (failures_left <= 0 or out_of_time):
                breaker.blame(pending, outcome.fault, began)
                return await self._store_failure(pending, outcome)
            if outcome.fault == Fault.CRASH and failures_left <= 0:
                breaker.crashed.add(pending)
            if outcome.fault == Fault.TIMEOUT and self._billed and breaker.would_stop_for_max_minutes:
                # Time-outs may be one candidate's, and then `max_minutes` cuts them off with time left for a verdict.
                async with breaker.checking_time_outs:
                    if breaker.would_stop_for_max_minutes:
                        await self._health_check(pending)
            if notice := breaker.stop_if_hopeless(outcome, 0 if suspect else waited, billed=self._billed):
                self._events.notice(notice, warning=True)
            pause = max(outcome.retry_after or 0, min(backoff * random.uniform(0.5, 1), self._max_outage / 4))
            await self._clock.sleep(pause)
            # Another time-out as long as this one would pass for an outage.
            out_of_time = outcome.fault == Fault.TIMEOUT and waited + outcome.seconds > self._max_outage
            service_works = breaker.good_since > failed_at
            if failures_left <= 1 or out_of_time:
                service_works = await self._service_works(pending, outcome.fault, began, failed_at)
            if breaker.check_failed_at > failed_at and not service_works:
                failures = 0
            if not (suspect and service_works):
                backoff = min(_LONGEST_BACKOFF, 2 * backoff)
            outcome, _, reply = await self._attempt(pending)
            if reply:
                # A worker that died under it says nothing about the service.
                breaker.passing_faults += max(0, failures - lost)
                return reply
            waited += pause + outcome.seconds
        return None

    async def _service_works(self, pending: PendingCall, fault: Fault, began: float, since: float) -> bool:
        """Waits for another call to succeed, and as a last resort makes a health check."""
        breaker = self.breaker
        async with breaker.checking:
            while breaker.first_attempts and breaker.good_since <= since:
                await self._clock.sleep(_FIRST_BACKOFF)
            if breaker.fails_alone(pending, fault, began):
                return True
            if max(breaker.good_since, breaker.checked_at) <= since and (
                check := await self._health_check(pending, urgent=False)
            ):
                breaker.checked_at = self._clock.now()
                if check.outcome.fault:
                    breaker.check_failed_at = breaker.checked_at
        return breaker.good_since > since

    async def _health_check(self, pending: PendingCall, *, urgent: bool = True) -> CallAttempt | None:
        """Never of a tool, which may have side effects. Its answer is dropped."""
        if (call := self.breaker.known_good) and call.role != "tool":
            return await self._attempt(PendingCall(None, call, Scope(pending.scope.phase)), urgent=urgent)
        return None

    async def _confirm(self, pending: PendingCall, streak: Streak) -> CallAttempt | None:
        """Raises `BrokenCandidateError` if the candidate crashes in the same way before and after another's answer."""
        breaker = self.breaker
        async with streak.checking:
            if breaker.long_streak(pending) is not streak:
                return None
            if not streak.confirmed:
                while breaker.good_since <= streak.began and any(other.sending for other in breaker.under_way):
                    await self._clock.sleep(_FIRST_BACKOFF)
                if breaker.good_since <= streak.began:
                    await self._health_check(pending)
                if breaker.good_since <= streak.began:
                    streak.inputs.clear()
                    streak.began = streak.doubted_at = self._clock.now()
                    return None
                attempt = await self._attempt(pending, urgent=True)
                if breaker.crashes.streak(pending) is not streak or not alike(streak.outcome, attempt.outcome):
                    streak.inputs.clear()
                    return attempt
                streak.confirmed = True
        raise BrokenCandidateError(streak.outcome)

    async def _store_failure(self, pending: PendingCall, outcome: Outcome) -> Reply:
        assert pending.key and outcome.fault
        # The calls that led to it are kept, for the Critic and for its cost.
        value = outcome.value if pending.call.service.has_nested_calls else {}
        reply = Reply(value, Failure(outcome.fault.value, outcome.message), nested_bill(pending.call.service, value))
        self._ledger.store(pending.key, reply)
        await self._ledger.committed()
        return reply
