"""One attempt at a call: wait for a turn, reserve, send, record."""

import asyncio
import math
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Literal

from optimizer.errors import RunStoppedError
from optimizer.events import Events
from optimizer.models.calls import FREE, UNMETERED, Fault
from optimizer.rollouts.accounts import Accounts, Attempt
from optimizer.rollouts.budget import Spend
from optimizer.rollouts.errand import Errand
from optimizer.rollouts.fleet import Fleet
from optimizer.rollouts.losses import HeldBackError
from optimizer.rollouts.worker import Outcome

# Calls do not wait longer than this for the first of their kind, which may hang.
_LONGEST_HEAD_START = 10.0
# A worst case counts a token for each byte. Rate limits are planned with the usual size.
_BYTES_PER_TOKEN = 4


class Sender:
    def __init__(self, fleet: Fleet, accounts: Accounts, events: Events) -> None:
        self._fleet, self._accounts, self._events = fleet, accounts, events
        self._ledger = accounts.ledger
        self._firsts = _Firsts()
        self._unmetered: set[str] = set()

    async def attempt(self, errand: Errand, hold_back: Callable[[], bool]) -> Attempt:
        """Its reply, if it has one, is on disk when this returns. `hold_back` is asked once all waits are over."""
        if not errand.call.service.billed:
            async with self._fleet.free_slots:
                attempt = Attempt(await self._send(errand), FREE)
        else:
            attempt = await self._send_in_turn(errand, hold_back)
        # Nothing was awaited since the slot became free, so no later call can be on disk before this answer.
        if errand.key and (reply := attempt.reply):
            self._ledger.store(errand.key, reply)
        self.announce(errand, attempt)
        if attempt.outcome.fault == Fault.FATAL:
            raise RunStoppedError(f"{errand.call.service.name}: {attempt.outcome.message}")
        await self._ledger.committed()
        return attempt

    def announce(self, errand: Errand, attempt: Attempt) -> None:
        call, (outcome, bill) = errand.call, attempt
        if not outcome.fault:
            self._accounts.itemize(errand, outcome)
        if call.service.portable and UNMETERED in outcome.value and call.service.name not in self._unmetered:
            self._unmetered.add(call.service.name)
            self._events.notice(
                f"{call.service.name} reports no token usage, so its calls count at their worst case.", warning=True
            )
        self._events.emit("call", call=call, scope=errand.scope, outcome=outcome, bill=bill, workers=self._fleet.size)

    async def _send_in_turn(self, errand: Errand, hold_back: Callable[[], bool]) -> Attempt:
        """One call goes ahead to fill a prompt cache, and to show that a server keeps to the worst case."""
        service, caps = errand.call.service, self._accounts.budget.caps
        metered = math.isfinite(caps.usd) or math.isfinite(caps.tokens)
        kind = service.cached_prefix(errand.call.payload) or (service.name if metered else None)
        if kind is None or not await self._firsts.leads(kind):
            return await self._send_billed(errand, hold_back)
        attempt = None
        try:
            attempt = await self._send_billed(errand, hold_back)
            return attempt
        finally:
            self._firsts.returned(kind, answered=bool(attempt and not attempt.outcome.fault))

    async def _send_billed(self, errand: Errand, hold_back: Callable[[], bool]) -> Attempt:
        service, accounts = errand.call.service, self._accounts
        worst = service.worst_case(errand.call.payload)
        while (leaner := errand.call.leaner) and not accounts.budget.affords(Spend.of(worst)):
            # The key stays, so a resume or a run with a higher cap finds this answer.
            errand.call = replace(errand.call, payload=leaner[0], leaner=leaner[1:])
            worst = service.worst_case(leaner[0])
        permit = await self._fleet.limiter.acquire(service.name, worst.tokens // _BYTES_PER_TOKEN)
        outcome, bill = None, FREE
        try:
            reservation = await accounts.reserve(errand, worst, at_risk=True)
            try:
                await self._ledger.committed()
                if hold_back():
                    raise HeldBackError
            except BaseException:
                accounts.release(reservation)
                raise
            try:
                outcome = await self._send(errand)
            finally:
                bill = accounts.settle(reservation, service, outcome)
        finally:
            retry_after = outcome.retry_after if outcome else None
            permit.release(_verdict(outcome), tokens=bill.tokens, retry_after=retry_after)
        return Attempt(outcome, bill)

    async def _send(self, errand: Errand) -> Outcome:
        errand.sending = True
        try:
            return await self._fleet.run(errand.call, errand.mishaps, errand.scope.study_trial, errand.thread)
        finally:
            errand.sending, errand.returned_at = False, time.monotonic()


class _Firsts:
    """Lets calls of a kind through one at a time, until one is answered."""

    def __init__(self) -> None:
        self._open: set[Hashable] = set()
        self._ahead: dict[Hashable, asyncio.Event | None] = {}

    async def leads(self, kind: Hashable) -> bool:
        """If so, the others wait for `returned`."""
        while kind not in self._open:
            if kind not in self._ahead:
                asyncio.get_running_loop().call_later(_LONGEST_HEAD_START, self.returned, kind, True)
            if not (ahead := self._ahead.get(kind)):
                self._ahead[kind] = asyncio.Event()
                return True
            await ahead.wait()
        return False

    def returned(self, kind: Hashable, answered: bool) -> None:
        if answered:
            self._open.add(kind)
        if ahead := self._ahead[kind]:
            self._ahead[kind] = None
            ahead.set()


def _verdict(outcome: Outcome | None) -> Literal["ok", "throttled", "failed", "unused"]:
    if outcome is None:
        return "unused"
    if outcome.fault == Fault.THROTTLED:
        return "throttled"
    return "ok" if outcome.fault in (None, Fault.REJECTED, Fault.CRASH, Fault.INTERRUPTED) else "failed"
