"""Tries a call until it is answered, and tells a call that always fails from a service that is failing.

A crash or time-out is the candidate's only if it recurs while other calls succeed. Scoring an outage
as zeros would fake a gain or a loss; never scoring a hang would let a candidate stall the run.
"""

import asyncio
import random
import time
from collections import defaultdict

from evaltune.errors import RunStoppedError, counted
from evaltune.events import Events
from evaltune.gateway.accounts import Accounts, Attempt
from evaltune.gateway.budget import CapReachedError
from evaltune.gateway.connections import LOST, Outcome
from evaltune.gateway.crashes import BrokenCandidateError, Streak, alike
from evaltune.gateway.health import FEWEST_STRIKES, Health, case_of
from evaltune.gateway.losses import HeldBackError, Losses
from evaltune.gateway.pending import PendingCall, Scope
from evaltune.gateway.sender import Sender
from evaltune.models.calls import Call, Failure, Fault, Reply, Service

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 15.0
_SECONDS_BEFORE_NOTICE = 3.0
# A shorter silence is no outage, however little of `max_minutes` is left.
_SHORTEST_OUTAGE = 10.0


def _too_much_lost(service: Service, losses: Losses) -> RunStoppedError:
    return RunStoppedError(
        f"{service.name} has an outage: it lost {counted(losses.count, 'call')} in a row ({losses.last_message}). "
        "Lost calls may be billed, so they count against the caps, and no more are risked."
    )


class Retries:
    def __init__(self, sender: Sender, accounts: Accounts, events: Events, patience: float) -> None:
        self._sender, self._events, self._patience = sender, events, patience
        self._ledger, self._budget = accounts.ledger, accounts.budget
        self._health: dict[Service, Health] = defaultdict(Health)

    def worked(self, call: Call) -> None:
        """Also for an answer that came from the ledger."""
        health = self._health[call.service]
        health.witness = call
        health.crashes.answered(call)

    async def answer(self, pending: PendingCall) -> Reply | None:
        """None if it failed and nobody waits for it any more."""
        health = self._health[pending.call.service]
        health.under_way[pending] = time.monotonic()
        health.untroubled += 1
        try:
            try:
                attempt = await self._attempt(pending, health)
            finally:
                health.untroubled -= 1
            return attempt.reply or await self._persist(pending, health, attempt.outcome)
        except BrokenCandidateError as broken:
            return await self._blame(pending, broken.outcome)
        finally:
            del health.under_way[pending]
            health.struck_out.discard(pending)
            if not health.under_way:
                health.failing_since = None

    async def _persist(self, pending: PendingCall, health: Health, outcome: Outcome) -> Reply | None:
        # `waited` leaves out time in the limiter's queue, which says nothing about the service.
        strikes, lost, waited, backoff = 0, 0, 0.0, _FIRST_BACKOFF
        began = pending.returned_at - outcome.seconds
        vouched = out_of_time = False
        while pending.wanted:
            assert outcome.fault
            failed_at, suspect = time.monotonic(), outcome.fault in FEWEST_STRIKES
            pending.mishaps, strikes = pending.mishaps + suspect, strikes + suspect
            lost += outcome is LOST
            strikes_left = health.strikes_needed(outcome.fault) - strikes
            if vouched and suspect and (strikes_left <= 0 or out_of_time):
                health.blamed += health.good_since < began
                if case := case_of(pending):
                    health.culprits[case] = outcome.fault
                return await self._blame(pending, outcome)
            if outcome.fault == Fault.CRASH and strikes_left <= 0:
                health.struck_out.add(pending)
            if outcome.fault == Fault.TIMEOUT:
                await self._check_before_time_runs_out(pending, health)
            self._stop_if_hopeless(pending.call.service, health, outcome, 0 if suspect else waited)
            pause = max(outcome.retry_after or 0, min(backoff * random.uniform(0.5, 1), self._patience / 4))
            await asyncio.sleep(pause)
            # Another time-out as long as this one would pass for an outage.
            out_of_time = outcome.fault == Fault.TIMEOUT and waited + outcome.seconds > self._patience
            vouched = health.good_since > failed_at
            if strikes_left <= 1 or out_of_time:
                vouched = await self._vouch(pending, health, outcome.fault, began, failed_at)
            if health.down_at > failed_at and not vouched:
                strikes = 0
            if not (suspect and vouched):
                backoff = min(_LONGEST_BACKOFF, 2 * backoff)
            attempt = await self._attempt(pending, health)
            if reply := attempt.reply:
                # A worker that died under it says nothing about the service.
                health.passing_faults += max(0, strikes - lost)
                return reply
            outcome = attempt.outcome
            waited += pause + outcome.seconds
        return None

    async def _attempt(self, pending: PendingCall, health: Health) -> Attempt:
        while True:
            if (streak := health.long_streak(pending)) and (attempt := await self._confirm(pending, health, streak)):
                return attempt
            try:
                return await self._send(pending, health)
            except HeldBackError:
                if health.long_streak(pending):
                    continue
                async with health.losses.probing:
                    if attempt := await self._probe(pending, health):
                        return attempt

    async def _confirm(self, pending: PendingCall, health: Health, streak: Streak) -> Attempt | None:
        """Raises `BrokenCandidateError` if the candidate crashes in the same way before and after another's answer."""
        async with streak.checking:
            if health.long_streak(pending) is not streak:
                return None
            if not streak.confirmed:
                while health.good_since <= streak.began and any(other.sending for other in health.under_way):
                    await asyncio.sleep(_FIRST_BACKOFF)
                if health.good_since <= streak.began:
                    await self._repeat_witness(pending, health)
                if health.good_since <= streak.began:
                    streak.inputs.clear()
                    streak.began = streak.doubted_at = time.monotonic()
                    return None
                attempt = await self._send(pending, health, probe=True)
                if health.crashes.streak(pending) is not streak or not alike(streak.outcome, attempt.outcome):
                    streak.inputs.clear()
                    return attempt
                streak.confirmed = True
        raise BrokenCandidateError(streak.outcome)

    async def _probe(self, pending: PendingCall, health: Health) -> Attempt | None:
        """Sends it alone, and ever more rarely, while each try costs money. None once the service has answered."""
        losses, budget = health.losses, self._budget
        while losses.are_dear(budget.caps) and any(other.sending for other in health.under_way):
            await asyncio.sleep(_FIRST_BACKOFF)
        if losses.probes == 1:
            # All the calls that wait may be one candidate's, and fail on their own.
            await self._repeat_witness(pending, health)
        if not losses.are_dear(budget.caps):
            return None
        if losses.probes:
            if losses.are_ruinous(budget.caps):
                raise _too_much_lost(pending.call.service, losses)
            await asyncio.sleep(min(max(1.0, 2 * health.down), self._limit(health)[0] - health.down))
        losses.probes += 1
        return await self._send(pending, health, probe=True)

    async def _send(self, pending: PendingCall, health: Health, *, probe: bool = False) -> Attempt:
        losses, budget = health.losses, self._budget

        def hold_back() -> bool:
            return not probe and (losses.are_dear(budget.caps) or health.long_streak(pending) is not None)

        try:
            attempt = await self._sender.attempt(pending, hold_back)
        except CapReachedError:
            # A cap that is reached ends the run for good, with a verdict that the outage would have decided.
            if losses.explain_a_reached_cap(budget.caps):
                raise _too_much_lost(pending.call.service, losses) from None
            raise
        losses.note(attempt)
        now, fault = pending.returned_at, attempt.outcome.fault
        if fault is None:
            health.successes, health.blamed, health.answered_at = health.successes + 1, 0, now
            health.recent.append(now - attempt.outcome.seconds)
            health.good_since = max(health.good_since, now - attempt.outcome.seconds)
            self.worked(pending.call)
        else:
            health.crashes.failed(pending, attempt.outcome)
        if fault in (None, Fault.REJECTED):
            health.failing_since, health.outage_noticed = None, False
        else:
            health.failing_since = health.failing_since or time.monotonic()
        return attempt

    async def _blame(self, pending: PendingCall, outcome: Outcome) -> Reply:
        assert pending.key and outcome.fault
        reply = Reply({}, Failure(outcome.fault.value, outcome.message))
        self._ledger.store(pending.key, reply)
        await self._ledger.committed()
        return reply

    async def _check_before_time_runs_out(self, pending: PendingCall, health: Health) -> None:
        """Time-outs may be one candidate's, and then `max_minutes` cuts them off with time left for a verdict."""

        def is_due() -> bool:
            return pending.call.service.billed and self._limit(health)[0] < min(health.down, self._patience)

        if is_due():
            async with health.losses.probing:
                if is_due():
                    await self._repeat_witness(pending, health)

    async def _repeat_witness(self, pending: PendingCall, health: Health) -> None:
        if health.witness:
            await self._send(PendingCall(None, health.witness, Scope(pending.scope.phase)), health, probe=True)

    def _limit(self, health: Health, *, timed: bool = True) -> tuple[float, str]:
        """How many seconds an outage may last, and why."""
        half = max(_SHORTEST_OUTAGE, (60 * self._budget.minutes_left + health.down) / 2)
        if timed and half < self._patience:
            return half, "an outage may take half of what max_minutes had left"
        return self._patience, f"execution.max_outage is {self._patience:g} s"

    def _stop_if_hopeless(self, service: Service, health: Health, outcome: Outcome, waited: float) -> None:
        if health.witness is None and len(health.struck_out) >= len(health.under_way):
            raise RunStoppedError(f"{service.name} fails on every case that it was given: {outcome.message}")
        down = health.down
        # Nothing can show whether a tool or a grader hangs for all candidates, or only for one.
        limit, patience = self._limit(health, timed=service.billed or outcome.fault != Fault.TIMEOUT)
        waited = max(waited, down)
        if waited + (outcome.retry_after or 0) > self._patience or down + (outcome.retry_after or 0) > limit:
            asks = f" and asks for {outcome.retry_after:.0f} s more" if outcome.retry_after else ""
            raise RunStoppedError(
                f"{service.name} has failed for {waited:.0f} s{asks}, and {patience}: {outcome.message}"
            )
        if down > _SECONDS_BEFORE_NOTICE and not health.outage_noticed and outcome.fault != Fault.CRASH:
            health.outage_noticed = True
            self._events.notice(f"Waiting for {service.name} ({patience}): {outcome.message}", warning=True)

    async def _vouch(self, pending: PendingCall, health: Health, fault: Fault, began: float, since: float) -> bool:
        """Whether the service works. Waits for another call to succeed, and as a last resort repeats one that did."""
        async with health.checking:
            while health.untroubled and health.good_since <= since:
                await asyncio.sleep(_FIRST_BACKOFF)
            if health.speaks_against(pending, fault, began):
                return True
            witness = health.witness
            if witness and witness.role != "tool" and max(health.good_since, health.checked_at) <= since:
                attempt = await self._attempt(PendingCall(None, witness, Scope(pending.scope.phase)), health)
                health.checked_at = time.monotonic()
                if attempt.outcome.fault:
                    health.down_at = health.checked_at
        return health.good_since > since
