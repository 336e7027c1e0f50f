"""Divides a sweep's cap among its runs, round after round.

Each run works under a grant, which is a cap like any other, and the grants never add up to more than
the sweep has left. A run pauses where its grant ends. Replay is free, so it can then go on with more,
or be closed with just what its verdict needs.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

from evaltune.gateway.budget import NOTHING, Budget, CapReachedError, Nesting, Spend
from evaltune.run.session import PausedError

# Of the sweep's caps and of each run's own. The rest is for comparing the runs at the end.
RUNS_SHARE = 0.95
# The final needs a few calls' time however short the sweep is: this many minutes, or this share of them all.
_FINAL_MINUTES, _MOST_FINAL_SHARE = 0.5, 0.3
_SMALLEST_SLICE = 0.25
_FUNDED_IN_A_ROUND = 0.5
# What the last round counts for, in the next.
_MEMORY = 0.7
# A few trials say little, so a run's pace is pulled toward that of all, as if by this many even shares.
_OTHERS_WEIGHT = 0.3


class Grant(Budget):
    def __init__(
        self, caps: Mapping[str, float], paid: Spend, keep: Spend, pausing: Iterable[str], overtime: float
    ) -> None:
        """The search leaves `keep` untouched. The caps named in `pausing` may yet be raised.

        Calls under way may take `overtime` minutes more, because only the sweep's time is a true limit.
        """
        self._keep, self._pausing, self._overtime = keep, set(pausing), overtime
        self.for_verdict = self.wanted = NOTHING
        super().__init__(caps, paid)

    @property
    def set_aside(self) -> Spend:
        return self.for_verdict.at_least(self._keep) if any(self.for_verdict) else NOTHING

    @set_aside.setter
    def set_aside(self, amount: Spend) -> None:
        if any(self.for_verdict) and not any(amount):
            # The gate has begun, and it is what the money was kept for.
            self._keep = NOTHING
        self.for_verdict = amount

    @property
    def minutes_left(self) -> float:
        return super().minutes_left + self._overtime

    def require(self, amount: Spend) -> None:
        try:
            super().require(amount)
        except CapReachedError as reached:
            raise self._or_pause(reached, amount) from None

    async def reserve(self, worst: Spend, *, at_risk: bool = False, nesting: Nesting = None) -> None:
        try:
            await super().reserve(worst, at_risk=at_risk, nesting=nesting)
        except CapReachedError as reached:
            raise self._or_pause(reached, worst) from None

    def _or_pause(self, reached: CapReachedError, wanted: Spend) -> Exception:
        self.wanted = self.wanted.at_least(wanted)
        return PausedError() if reached.cap in self._pausing else reached


@dataclass
class RunAccount:
    """One run's money. Amounts are 0 in the units that the sweep does not cap."""

    # Like `used`, it counts reused answers, so that who paid for one never changes a run's course.
    grant: Spend
    # `stopped` is a failure that the same command tries again.
    state: Literal["due", "paused", "finished", "stopped", "failed"] = "due"
    last_grant: bool = False
    error: str | None = None
    verdict: Spend = NOTHING
    wanted: Spend = NOTHING
    # At the last pause.
    standing: float = 0.0
    headroom: float = 1.0
    shares_used: float = 0.0
    recent_gain: float = 0.0
    recent_cost: float = 0.0
    # From the run's ledger, in every unit.
    paid: Spend = NOTHING
    reused: Spend = NOTHING

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "RunAccount":
        fields: dict[str, Any] = {key: Spend(*v) if isinstance(v, list) else v for key, v in data.items()}
        return cls(**fields)

    def as_json(self) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, Spend) else value for key, value in vars(self).items()}

    @property
    def used(self) -> Spend:
        return self.paid.plus(self.reused)

    def expected_gain(self, usual_pace: float) -> float:
        """What an even share is expected to gain: the headroom, times the pace at which that has shrunk."""
        pace = (self.recent_gain + _OTHERS_WEIGHT * usual_pace) / (self.recent_cost + _OTHERS_WEIGHT)
        return self.headroom * pace


class BudgetAllocator:
    def __init__(self, caps: Mapping[str, float], run_ids: list[str], parallel_runs: int, carried: Spend) -> None:
        """`parallel_runs` runs work at a time, so each minute of the sweep is worth that many of a run's.

        `carried` is what earlier sweeps have spent under the same cap.
        """
        self.carried = carried
        self.caps, self.parallel_runs = caps, min(parallel_runs, len(run_ids))
        self._whole = Spend(*(caps.get(f"max_{unit}", 0) for unit in Spend._fields))
        minutes = self._whole.minutes
        self._deadline = min(RUNS_SHARE * minutes, minutes - min(_FINAL_MINUTES, _MOST_FINAL_SHARE * minutes))
        for_runs = self._whole.times(RUNS_SHARE)._replace(minutes=self._deadline * self.parallel_runs)
        self.share = for_runs.times(1 / len(run_ids))
        # Each gets its whole share first: a few trials cannot tell a slow starter from a run with no hope.
        self.accounts = {name: RunAccount(self.share) for name in run_ids}

    def as_caps(self, amount: Spend) -> dict[str, float]:
        return {f"max_{unit}": value for unit, value in amount._asdict().items() if f"max_{unit}" in self.caps}

    def named(self, *states: str) -> list[str]:
        return [name for name, account in self.accounts.items() if account.state in states]

    @property
    def paid(self) -> Spend:
        return _sum(account.paid for account in self.accounts.values())

    def owed(self, *states: str) -> Spend:
        """What is granted to these runs, and not yet used."""
        return _sum(self._unused(self.accounts[name]) for name in self.named(*states))

    def next_round(self, own: Spend) -> list[str]:
        """The runs to work on now. `own` is what the sweep itself has spent, and how long it has taken."""
        left = self._left(own)
        if not self.named("due"):
            self._allocate(left.plus(self.owed("paused", "stopped"), -1).at_least(NOTHING))
        # After a cap was lowered, the grants that stand may be more than there is.
        owed = self.owed("due")
        for account in (self.accounts[name] for name in self.named("due")):
            excess = (
                unused * max(0.0, 1 - have / need) if need else 0.0
                for unused, have, need in zip(self._unused(account), left, owed, strict=True)
            )
            account.grant = account.grant.plus(Spend(*excess), -1)
        return self.named("due")

    def budget(self, name: str, own_caps: Mapping[str, float], minutes: float) -> Grant:
        """`minutes` is how long the sweep has taken."""
        account = self.accounts[name]
        deadline = account.paid.minutes + self._deadline - minutes
        granted = self.as_caps(account.grant._replace(minutes=min(account.grant.minutes, deadline)))
        caps = {key: RUNS_SHARE * cap for key, cap in own_caps.items()}
        binding = {key for key, cap in granted.items() if cap < caps.get(key, math.inf)}
        latest = min(deadline, caps.get("max_minutes", math.inf))
        overtime = latest - granted["max_minutes"] if "max_minutes" in binding else 0.0
        caps |= {key: granted[key] for key in binding}
        caps = {key: cap - getattr(account.reused, key.removeprefix("max_")) for key, cap in caps.items()}
        keep = Spend(*(kept * (f"max_{unit}" in binding) for unit, kept in account.verdict._asdict().items()))
        return Grant(caps, account.paid, keep, () if account.last_grant else binding, overtime)

    def pause(self, name: str, budget: Grant, standing: float, headroom: float) -> None:
        """`standing` is what the race believes that the lead has gained, and `headroom` what is left."""
        account = self.accounts[name]
        account.state = "paused"
        account.verdict = account.verdict.at_least(self._capped(budget.for_verdict))
        account.wanted = self._capped(budget.wanted)
        account.grant = self._capped(account.used.plus(budget.held)).plus(account.verdict)
        shares = max(used / share for used, share in zip(account.used, self.share, strict=True) if share)
        gain = max(0.0, standing - account.standing)
        account.recent_gain = _MEMORY * account.recent_gain + (gain and gain / (gain + headroom))
        account.recent_cost = _MEMORY * account.recent_cost + shares - account.shares_used
        account.standing, account.headroom, account.shares_used = standing, headroom, shares

    def _allocate(self, pool: Spend) -> None:
        waiting = [self.accounts[name] for name in self.named("paused")]
        usual = sum(a.recent_gain for a in waiting) / (sum(a.recent_cost for a in waiting) or 1)
        waiting.sort(key=lambda account: (-account.expected_gain(usual), account.shares_used))
        if len(waiting) == 1:
            waiting[0].grant = waiting[0].grant.plus(pool)
        else:
            favoured = waiting[: math.ceil(len(waiting) * _FUNDED_IN_A_ROUND)]
            even = pool.times(_SMALLEST_SLICE / max(1, len(favoured)))
            for account in favoured:
                more = self.share.times(_SMALLEST_SLICE).at_least(even).at_least(account.wanted.times(2))
                if pool.holds(more) >= 1:
                    account.grant, account.state = account.grant.plus(more), "due"
                    pool = pool.plus(more, -1)
        if not self.named("due"):
            # A run that has found nothing needs no verdict, so closing the weaker half frees money.
            for account in waiting[len(waiting) // 2 :]:
                account.state, account.last_grant = "due", True

    def _left(self, own: Spend) -> Spend:
        for_runs = Spend(*map(min, self._whole.times(RUNS_SHARE), self._whole.plus(own, -1)))
        minutes = (self._deadline - own.minutes) * self.parallel_runs
        return self._capped(for_runs.plus(self.paid.plus(self.carried), -1)._replace(minutes=minutes)).at_least(NOTHING)

    def _unused(self, account: RunAccount) -> Spend:
        return account.grant.plus(self._capped(account.used), -1).at_least(NOTHING)

    def _capped(self, amount: Spend) -> Spend:
        return Spend(*(value if whole else 0 for value, whole in zip(amount, self._whole, strict=True)))


def _sum(amounts: Iterable[Spend]) -> Spend:
    return reduce(Spend.plus, amounts, NOTHING)
