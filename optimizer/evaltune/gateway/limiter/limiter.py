"""Admission of calls, for the whole fleet. Each model is a lane with limits of its own."""

from __future__ import annotations

import asyncio
import itertools
import math
import random
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from evaltune.gateway.breaker import BreakerState, CircuitBreaker
from evaltune.gateway.clock import Clock, default_clock
from evaltune.gateway.limiter.pace import Pace, Spacing
from evaltune.gateway.pending import CallResult, Dispatch

_MINUTE = 60.0
_PROBE_CHOICES = 16


@dataclass(frozen=True)
class Limits:
    in_flight: int | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    # Such calls have slots of their own. Otherwise they could hold every slot that their nested calls need.
    has_nested_calls: bool = False


class Permit:
    """Permission to make one call. Release it once; later releases do nothing."""

    def __init__(self, limiter: Limiter, lane: _Lane, waiter: _Waiter, now: float) -> None:
        self._limiter, self._lane, self._breaker = limiter, lane, waiter.breaker
        self._released = False
        self._charge = lane.tokens.charge(now, waiter.tokens)
        self.call = Dispatch(now, lane.in_flight, waiter.failures > 0)
        lane.in_flight += 1
        lane.requests.take(now, lane.requests_per_second)
        lane.pace.sent(self.call)
        if self._breaker:
            self._breaker.sent(self.call, urgent=not waiter.place)

    def release(self, result: CallResult, *, tokens: int | None = None, retry_after: float | None = None) -> None:
        """`tokens` replaces the estimate that was given to `acquire`."""
        if self._released:
            return
        self._released = True
        lane, now = self._lane, self._limiter._clock.now()
        lane.in_flight -= 1
        lane.released_at = now
        if tokens is not None or result in ("throttled", "unused"):
            lane.tokens.correct(self._charge, tokens or 0)
        if result == "ok":
            lane.pace.accepted(self.call)
        elif result == "throttled":
            lane.pace.refused(self.call, now)
        elif result == "unused":
            lane.requests.give_back(lane.requests_per_second)
        if self._breaker:
            self._breaker.ended(self.call, result, now, retry_after)
        if not lane.in_flight and not lane.queues:
            lane.pace.rest(now)
        self._limiter._free[lane.slots] += 1
        self._limiter._admit()


class Limiter:
    """Lives on the driver's event loop."""

    def __init__(self, in_flight: int, limits: Mapping[str, Limits], clock: Clock | None = None) -> None:
        self._free, self._limits, self._clock = [in_flight, in_flight], limits, clock or default_clock()
        self._lanes: dict[str, _Lane] = {}
        self._turns: deque[_Lane] = deque()
        self._places = itertools.count(1)
        self._timer: asyncio.TimerHandle | None = None
        self._wakes_at = math.inf

    async def acquire(
        self,
        lane: str,
        tokens: int = 0,
        breaker: CircuitBreaker | None = None,
        *,
        failures: int = 0,
        urgent: bool = False,
    ) -> Permit:
        """Wait for a turn: first come, first served within a lane, and lanes in rotation.

        `failures` counts this call's failed attempts. Unless it is `urgent`, it also waits while its `breaker` is open.
        """
        permit: asyncio.Future[Permit] = asyncio.get_running_loop().create_future()
        waiter = _Waiter(0 if urgent else next(self._places), permit, tokens, breaker, failures)
        self._lane(lane).queues[None if urgent else breaker].append(waiter)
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
        self._lane(lane).set_share(share, self._clock.now())
        self._admit()

    def narrow(self, lane: str, in_flight: int) -> None:
        """To what its server was seen to work on at once. A stated limit stands."""
        if not self._limits.get(lane, Limits()).in_flight:
            self._lane(lane).most_in_flight = min(in_flight, self._lane(lane).most_in_flight)

    def token_use(self, lane: str) -> float:
        """The share of the lane's stated tokens that the last 60 seconds have used."""
        stated = self._limits.get(lane, Limits()).tokens_per_minute
        return self._lane(lane).tokens.used(self._clock.now()) / stated if stated else 0.0

    def is_active(self, lane: str, seconds: float) -> bool:
        """Whether a call of the lane is waiting, is in flight, or ended within the last `seconds`."""
        queue = self._lane(lane)
        return bool(queue.queues or queue.in_flight) or self._clock.now() - queue.released_at <= seconds

    def _lane(self, name: str) -> _Lane:
        if name not in self._lanes:
            self._lanes[name] = _Lane(self._limits.get(name, Limits()))
            self._turns.appendleft(self._lanes[name])
        return self._lanes[name]

    def _admit(self) -> None:
        now, soonest, passed = self._clock.now(), math.inf, 0
        while passed < len(self._turns) and any(self._free[lane.slots] for lane in self._turns):
            lane = self._turns[0]
            self._turns.rotate(-1)
            opens, breaker = lane.next_turn(now) if self._free[lane.slots] else (math.inf, None)
            if opens <= now:
                waiter = lane.take_waiter(breaker)
                self._free[lane.slots] -= 1
                waiter.permit.set_result(Permit(self, lane, waiter, now))
                passed = 0
            else:
                soonest, passed = min(soonest, opens), passed + 1
        if soonest < self._wakes_at:
            if self._timer:
                self._timer.cancel()
            self._wakes_at, self._timer = soonest, self._clock.call_later(soonest - now, self._wake)

    def _wake(self) -> None:
        self._wakes_at = math.inf
        self._admit()


class _Waiter(NamedTuple):
    # In the order of arrival, or 0 if it is urgent.
    place: int
    permit: asyncio.Future[Permit]
    tokens: int
    breaker: CircuitBreaker | None
    failures: int


class _Lane:
    def __init__(self, limits: Limits) -> None:
        # By the breaker that can hold them. A model at two addresses has two, and so has one in two runs.
        self.queues: defaultdict[CircuitBreaker | None, deque[_Waiter]] = defaultdict(deque)
        self.in_flight, self.slots = 0, int(limits.has_nested_calls)
        self.released_at = -math.inf
        self._limits, self._share = limits, 1.0
        self.most_in_flight = limits.in_flight or math.inf
        self.requests = Spacing()
        self.requests_per_second = (limits.requests_per_minute or math.inf) / _MINUTE
        self.tokens = _TokenWindow(limits.tokens_per_minute or math.inf)
        self.pace = Pace()
        self._random = random.Random(0)

    def set_share(self, share: float, now: float) -> None:
        if self.requests.opens_at > now:
            self.requests.opens_at = now + (self.requests.opens_at - now) * self._share / share
        self._share = share
        self.requests_per_second = share * (self._limits.requests_per_minute or math.inf) / _MINUTE
        self.tokens.limit = share * (self._limits.tokens_per_minute or math.inf)

    def next_turn(self, now: float) -> tuple[float, CircuitBreaker | None]:
        """When the next waiter may go, and from which queue. Infinity if that takes a release or a new waiter."""
        first, chosen = (math.inf, 0, 0), None
        for breaker, waiters in list(self.queues.items()):
            while waiters and waiters[0].permit.cancelled():
                waiters.popleft()
            if not waiters:
                del self.queues[breaker]
            elif (
                turn := (max(now, breaker.admits_at) if breaker else now, waiters[0].place, waiters[0].tokens)
            ) < first:
                first, chosen = turn, breaker
        admits_at, _, tokens = first
        if admits_at == math.inf or self.in_flight >= min(self.most_in_flight, self.pace.width.calls):
            return math.inf, None
        if admits_at > now:
            return admits_at, None
        return max(self.tokens.opens_at(now, tokens), self.requests.opens_at, self.pace.opens_at), chosen

    def take_waiter(self, breaker: CircuitBreaker | None) -> _Waiter:
        waiters, index = self.queues[breaker], 0
        if breaker and breaker.state is not BreakerState.CLOSED:
            # The head of the queue may be all calls that fail for reasons of their own, so probe more widely.
            sample = self._random.sample(range(len(waiters)), min(len(waiters), _PROBE_CHOICES))
            able = [
                i for i in (*sample, 0) if not waiters[i].permit.cancelled() and self.tokens.fits(waiters[i].tokens)
            ]
            index = min(able, key=lambda i: waiters[i].failures, default=0)
        waiter = waiters[index]
        del waiters[index]
        if not waiters:
            del self.queues[breaker]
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

    def used(self, now: float) -> int:
        while self._charges and self._charges[0].expires <= now:
            self._total -= self._charges.popleft().tokens
        return self._total

    def opens_at(self, now: float, tokens: int) -> float:
        return now if not self.used(now) or self.fits(tokens) else self._charges[0].expires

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
