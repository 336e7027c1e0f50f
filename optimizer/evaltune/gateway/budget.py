"""The caps, and what has been spent against them."""

import asyncio
import math
from collections import deque
from collections.abc import Mapping
from typing import Literal, NamedTuple

from evaltune.gateway.clock import Clock, default_clock
from evaltune.models.calls import Bill


class Spend(NamedTuple):
    """An amount in each unit that can be capped."""

    calls: float = 0
    tokens: float = 0
    usd: float = 0.0
    minutes: float = 0.0

    @classmethod
    def of(cls, bill: Bill) -> "Spend":
        return cls(bill.calls, bill.tokens, bill.usd)

    def plus(self, other: "Spend", times: float = 1) -> "Spend":
        return Spend(
            self.calls + times * other.calls,
            self.tokens + times * other.tokens,
            self.usd + times * other.usd,
            self.minutes + times * other.minutes,
        )

    def times(self, factor: float) -> "Spend":
        return NOTHING.plus(self, factor)

    def at_least(self, other: "Spend") -> "Spend":
        return Spend(*map(max, self, other))

    def holds(self, unit: "Spend") -> float:
        """How many of `unit` fit into this amount."""
        return max(0.0, min((have / need for have, need in zip(self, unit, strict=True) if need), default=math.inf))


NOTHING = Spend()
# A call of the user's program is `outer`, and the model calls that it makes are `inner`.
Nesting = Literal["outer", "inner"] | None
# Sums of prices carry rounding errors, which must not cost the last call that fits exactly.
_SLACK = 1e-12
# The share of a cap that calls in flight may hold. One cut connection or kill can lose them all.
_MOST_AT_RISK = 0.5


class CapReachedError(Exception):
    def __init__(self, cap: str) -> None:
        super().__init__(cap)
        self.cap = cap


class _InFlight:
    def __init__(self) -> None:
        self.calls, self.reserved = 0, NOTHING
        self.waiting: deque[asyncio.Future[None]] = deque()

    def wake_next(self) -> None:
        while self.waiting:
            if not (waiter := self.waiting.popleft()).done():
                waiter.set_result(None)
                return


class Budget:
    def __init__(
        self,
        caps: Mapping[str, float],
        paid: Spend = NOTHING,
        reused: Spend = NOTHING,
        carried: Spend = NOTHING,
        clock: Clock | None = None,
    ) -> None:
        """`carried` is what earlier runs have spent under the same cap."""
        self.caps = Spend(*(caps.get(f"max_{unit}", math.inf) for unit in Spend._fields))
        # What the search must leave for its gate and test.
        self.set_aside = NOTHING
        # What even they must leave, for a last look at the judges.
        self.held = NOTHING
        self._paid, self._reused = paid, reused
        self.carried = carried
        # The second leaves out the calls that have nested ones. A nested call that waited for those would never go.
        self._all, self._innermost = _InFlight(), _InFlight()
        self.clock = clock or default_clock()
        self._started = self.clock.minutes()

    @property
    def capped(self) -> bool:
        return any(map(math.isfinite, self.caps))

    @property
    def paid(self) -> Spend:
        """Over all of the run's processes. A call that was lost in flight counts at its worst case."""
        return self._paid.plus(Spend(minutes=self.clock.minutes() - self._started))

    @property
    def whole(self) -> Spend:
        """What the whole run has to plan with. While it mostly replays earlier runs, their spending is its own."""
        return self.caps if self._reused.calls >= self._paid.calls else self.caps.plus(self._not_reused, -1)

    @property
    def left(self) -> Spend:
        """What there is to plan with. Reused answers count, so that a replay stops where the first time did."""
        return self.whole.plus(self.paid, -1).plus(self._reused, -1).plus(self.held, -1)

    @property
    def minutes_left(self) -> float:
        """Until nothing may be sent any more."""
        return self.left.minutes

    def affords(self, amount: Spend) -> bool:
        return not _first_short(self._spendable, amount)

    def needs_leaner(self, worst: Spend) -> bool:
        """Whether a call should ask for a shorter answer, so that its worst case fits."""
        return not self.affords(worst)

    def require(self, amount: Spend) -> None:
        """Raises unless `amount` can be spent without touching what is set aside."""
        if cap := _first_short(self.left.plus(self.set_aside, -1), amount):
            raise CapReachedError(cap)

    async def reserve(self, worst: Spend, *, at_risk: bool = False, nesting: Nesting = None) -> None:
        """Waits while the calls in flight may yet leave room: they mostly cost less than their worst case.

        `at_risk` is for a call whose answer is lost with its connection, which a batch's is not.
        """
        others = self._innermost if nesting == "inner" else self._all
        try:
            while self.capped and not self._has_room(worst, others, at_risk=at_risk):
                if not others.calls:
                    # A single call may borrow from what is set aside, but never from beyond the cap.
                    cap = _first_short(self._spendable, Spend(calls=worst.calls))
                    if cap := cap or _first_short(self.caps.plus(self.paid, -1).plus(self.carried, -1), worst):
                        raise CapReachedError(cap)
                    break
                others.waiting.append(asyncio.get_running_loop().create_future())
                await others.waiting[-1]
            for group in self._groups(nesting):
                group.calls, group.reserved = group.calls + 1, group.reserved.plus(worst)
        finally:
            others.wake_next()

    def settle(self, worst: Spend, actual: Spend, nesting: Nesting = None) -> None:
        self.charge(actual)
        for group in self._groups(nesting):
            group.calls -= 1
            group.reserved = group.reserved.plus(worst, -1) if group.calls else NOTHING
            group.wake_next()

    def charge(self, actual: Spend) -> None:
        self._paid = self._paid.plus(actual)

    def count_reused(self, price: Spend) -> None:
        self._reused = self._reused.plus(price)

    @property
    def _not_reused(self) -> Spend:
        return self.carried.plus(self._reused, -1).at_least(NOTHING)

    @property
    def _spendable(self) -> Spend:
        units = zip(self.caps, self.paid, map(max, self._reused, self.carried), self.held, self.set_aside, strict=True)
        return Spend._make([cap - (paid + earlier + held + aside) for cap, paid, earlier, held, aside in units])

    def _groups(self, nesting: Nesting) -> tuple[_InFlight, ...]:
        return (self._all,) if nesting == "outer" else (self._innermost, self._all)

    def _has_room(self, worst: Spend, others: _InFlight, *, at_risk: bool) -> bool:
        wanted = others.reserved.plus(worst)
        if at_risk and others.calls and _first_short(self.caps.times(_MOST_AT_RISK), wanted):
            return False
        return self.affords(wanted)


def _first_short(available: Spend, needed: Spend) -> str | None:
    for unit, have, need in zip(Spend._fields, available, needed, strict=True):
        if need > have + _SLACK:
            return f"max_{unit}"
    return None
