"""Admission of calls, for the whole fleet. Each model is a lane with limits of its own."""

from __future__ import annotations

import asyncio
import math
import random
import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from evaltune.gateway.limiter.outage import Outage
from evaltune.gateway.limiter.pace import Call, Pace, Spacing

Outcome = Literal["ok", "throttled", "failed", "unused"]

_MINUTE = 60.0
_PROBE_CHOICES = 16


@dataclass(frozen=True)
class Limits:
    in_flight: int | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None


class Permit:
    """Leave to make one call. Release it once; later releases do nothing."""

    def __init__(self, limiter: Limiter, lane: _Lane, waiter: _Waiter, now: float) -> None:
        self._limiter, self._lane, self._caller = limiter, lane, waiter.caller
        self._released = False
        self._charge = lane.tokens.charge(now, waiter.tokens)
        self._call = Call(now, lane.in_flight, retry=waiter.strikes > 0)
        lane.in_flight += 1
        lane.requests.take(now, lane.requests_per_second)
        lane.pace.sent(self._call)
        lane.outage.sent(self._call)

    def release(self, outcome: Outcome, *, tokens: int | None = None, retry_after: float | None = None) -> None:
        """Say how the call went.

        `throttled` is a 429 or 529; `failed` is a network error, another 5xx or a time-out; `unused` means
        that nothing was sent. `tokens` replaces the estimate that was given to `acquire`.
        """
        if self._released:
            return
        self._released = True
        lane, now = self._lane, self._limiter._now()
        lane.in_flight -= 1
        lane.released_at = now
        if tokens is not None or outcome in ("throttled", "unused"):
            lane.tokens.correct(self._charge, tokens or 0)
        if outcome == "unused":
            lane.requests.give_back(lane.requests_per_second)
            lane.outage.unused(self._call)
        elif outcome == "ok":
            lane.pace.accepted(self._call)
            lane.outage.succeeded(self._call)
            lane.strikes.pop(self._caller, None)
        else:
            if outcome == "throttled":
                lane.pace.refused(self._call, now)
            lane.outage.failed(self._call, now, retry_after)
            lane.strikes[self._caller] = lane.strikes.get(self._caller, 0) + 1
        if not lane.in_flight and not lane.waiters:
            lane.pace.rest(now)
        self._limiter._free += 1
        self._limiter._admit()


class Limiter:
    """Lives on the driver's event loop. A call that is retried should acquire again from the same task."""

    def __init__(self, in_flight: int, limits: Mapping[str, Limits]) -> None:
        self._free = in_flight
        self._limits = limits
        self._lanes: dict[str, _Lane] = {}
        self._turns: deque[_Lane] = deque()
        self._timer: asyncio.TimerHandle | None = None

    async def acquire(self, lane: str, tokens: int = 0) -> Permit:
        """Wait for a turn: first come, first served within a lane, and lanes in rotation."""
        loop = asyncio.get_running_loop()
        queue, caller = self._lane(lane), asyncio.current_task()
        assert caller
        permit: asyncio.Future[Permit] = loop.create_future()
        queue.waiters.append(_Waiter(permit, tokens, caller, queue.strikes.get(caller, 0)))
        self._admit()
        try:
            return await permit
        except asyncio.CancelledError:
            if permit.cancelled():
                self._admit()  # It may have held up smaller calls behind it.
            else:
                permit.result().release("unused")
            raise

    def set_share(self, lane: str, share: float) -> None:
        """From now on, use only this share of the lane's stated requests and tokens a minute."""
        if not 0 < share <= 1:
            raise ValueError(f"A share of a rate limit must be above 0 and at most 1, not {share}.")
        self._lane(lane).set_share(share, self._now())
        self._admit()

    def is_active(self, lane: str, seconds: float) -> bool:
        """Whether a call of the lane is waiting, is in flight, or ended within the last `seconds`."""
        queue = self._lane(lane)
        return bool(queue.waiters or queue.in_flight) or self._now() - queue.released_at <= seconds

    def _now(self) -> float:
        return asyncio.get_running_loop().time()

    def _lane(self, name: str) -> _Lane:
        if name not in self._lanes:
            self._lanes[name] = _Lane(self._limits.get(name, Limits()))
            self._turns.appendleft(self._lanes[name])
        return self._lanes[name]

    def _admit(self) -> None:
        now, soonest, passed = self._now(), math.inf, 0
        while self._free and passed < len(self._turns):
            lane = self._turns[0]
            self._turns.rotate(-1)
            opens = lane.opens_at(now)
            if opens <= now:
                waiter = lane.next_waiter()
                self._free -= 1
                waiter.permit.set_result(Permit(self, lane, waiter, now))
                passed = 0
            else:
                soonest, passed = min(soonest, opens), passed + 1
        if soonest < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_at(soonest, self._wake)

    def _wake(self) -> None:
        self._timer = None
        self._admit()


class _Waiter(NamedTuple):
    permit: asyncio.Future[Permit]
    tokens: int
    caller: asyncio.Task[object]
    strikes: int


class _Lane:
    def __init__(self, limits: Limits) -> None:
        self.waiters: deque[_Waiter] = deque()
        self.in_flight = 0
        self.released_at = -math.inf
        self._limits, self._share = limits, 1.0
        self.most_in_flight = limits.in_flight or math.inf
        self.requests = Spacing()
        self.requests_per_second = (limits.requests_per_minute or math.inf) / _MINUTE
        self.tokens = _TokenWindow(limits.tokens_per_minute or math.inf)
        self.pace = Pace()
        self.outage = Outage()
        self.strikes: weakref.WeakKeyDictionary[asyncio.Task[object], int] = weakref.WeakKeyDictionary()
        self._random = random.Random(0)

    def set_share(self, share: float, now: float) -> None:
        if self.requests.opens_at > now:
            self.requests.opens_at = now + (self.requests.opens_at - now) * self._share / share
        self._share = share
        self.requests_per_second = share * (self._limits.requests_per_minute or math.inf) / _MINUTE
        self.tokens.limit = share * (self._limits.tokens_per_minute or math.inf)

    def opens_at(self, now: float) -> float:
        """When the next waiter may go; infinity if that takes a release or a new waiter."""
        while self.waiters and self.waiters[0].permit.cancelled():
            self.waiters.popleft()
        if not self.waiters or self.in_flight >= min(self.most_in_flight, self.pace.width.calls):
            return math.inf
        tokens = self.tokens.opens_at(now, self.waiters[0].tokens)
        return max(tokens, self.requests.opens_at, self.pace.opens_at, self.outage.opens_at)

    def next_waiter(self) -> _Waiter:
        if not self.outage.active:
            return self.waiters.popleft()
        # The head of the queue may be all calls that fail for reasons of their own, so probe more widely.
        places = self._random.sample(range(len(self.waiters)), min(len(self.waiters), _PROBE_CHOICES))
        fitting = [
            place
            for place in (*places, 0)
            if not self.waiters[place].permit.cancelled() and self.tokens.fits(self.waiters[place].tokens)
        ]
        place = min(fitting, key=lambda place: self.waiters[place].strikes, default=0)
        waiter = self.waiters[place]
        del self.waiters[place]
        return waiter


@dataclass(slots=True)
class _Charge:
    expires: float
    tokens: int


class _TokenWindow:
    """Keeps the tokens of any 60 seconds within the limit. A call above the limit goes alone."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._charges: deque[_Charge] = deque()
        self._total = 0

    def fits(self, tokens: int) -> bool:
        return not self._total or self._total + tokens <= self.limit

    def opens_at(self, now: float, tokens: int) -> float:
        while self._charges and self._charges[0].expires <= now:
            self._total -= self._charges.popleft().tokens
        return now if self.fits(tokens) else self._charges[0].expires

    def charge(self, now: float, tokens: int) -> _Charge:
        charge = _Charge(now + _MINUTE, tokens)
        if self.limit < math.inf:
            self._charges.append(charge)
            self._total += tokens
        return charge

    def correct(self, charge: _Charge, tokens: int) -> None:
        if self._charges and charge.expires >= self._charges[0].expires:
            self._total += tokens - charge.tokens
            charge.tokens = tokens
