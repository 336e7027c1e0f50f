"""Divides a sweep's cap among its runs, round after round.

Each run works under a grant, and the grants never add up to more than the sweep has left. A run starts with part of
an even share. Each round adds to the grants of the runs that gain most. A run that gets no more is closed: it ends its
search, and has its gate and test with the money that it has set aside.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import reduce
from typing import Any, Literal

from evaltune.gateway.budget import NOTHING, Budget, Spend
from evaltune.spec.schema.search import SearchSpec
from evaltune.workflows.sweep.grant import Grant, Terms
from evaltune.workflows.sweep.priority import TrainRecord

# Of the sweep's caps and of each run's own. The rest is for comparing the runs at the end.
RUNS_SHARE = 0.95
# The final needs a few calls' time however short the sweep is: this many minutes, or this share of them all.
_FINAL_MINUTES, _MOST_FINAL_SHARE = 0.5, 0.3
# In even shares: a run's first grant, the least addition that is worth a replay, and the least for a dear verdict.
_FIRST_GRANT, _LEAST_ADDITION, _LEAST_TOP_UP = 0.6, 0.1, 0.25
# A round hands out this part of the free money, and at least the least addition for each run.
_PART_OF_A_ROUND = 1 / 3


@dataclass
class RunAccount:
    """One run's money. Amounts are 0 in the units that the sweep does not cap."""

    # Like `used`, it counts reused answers, so that who paid for one never changes a run's course.
    grant: Spend
    # `stopped` is a failure that the same command tries again.
    state: Literal["due", "paused", "finished", "stopped", "failed"] = "due"
    error: str | None = None
    # For a gate and test that cost more than was planned. Unlike the grant, it does not make them larger.
    top_up: Spend = NOTHING
    is_closing: bool = False
    last_grant: bool = False
    # At the last pause.
    is_searching: bool = True
    short_of: str | None = None
    verdict_minutes: float = 0.0
    train: TrainRecord = field(default_factory=TrainRecord)
    # From the run's ledger, in every unit.
    paid: Spend = NOTHING
    reused: Spend = NOTHING
    # What it paid in a folder that has since been removed. The answers are reused from the sweep's ledger.
    lost: Spend = NOTHING
    # What it paid in earlier sweeps under a lower cap. That part of its grant can only be spent on reusing answers.
    carried: Spend = NOTHING

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "RunAccount":
        """Older releases stored other fields."""
        known = {each.name: data[each.name] for each in fields(cls) if each.name in data}
        known |= {key: Spend(*value) for key, value in known.items() if isinstance(value, list)}
        known["train"] = TrainRecord(**data.get("train", {}))
        return cls(**known)

    def as_json(self) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, Spend) else value for key, value in vars(self).items()}

    @property
    def spent(self) -> Spend:
        return self.paid.plus(self.lost)

    @property
    def used(self) -> Spend:
        return self.paid.plus(self.reused.at_least(self.carried))


class BudgetAllocator:
    def __init__(
        self, caps: Mapping[str, float], searches: Mapping[str, SearchSpec], parallel_runs: int, carried: Spend
    ) -> None:
        """`searches` are by run id. `carried` is what earlier sweeps have spent under the same cap."""
        self.carried = carried
        self.caps, self.parallel_runs = caps, min(parallel_runs, len(searches))
        self._whole = _amount(caps)
        minutes = self._whole.minutes
        self._deadline = min(RUNS_SHARE * minutes, minutes - min(_FINAL_MINUTES, _MOST_FINAL_SHARE * minutes))
        # Money can move from run to run. Time is divided anew in each round, because the runs spend it side by side.
        self._money = _money(self._whole).times(RUNS_SHARE / len(searches))
        self.share = self._money._replace(minutes=self._each(self._deadline, len(searches)))
        self._first_grants = {name: _first_grant(spec) for name, spec in searches.items()}
        self.accounts = {
            name: RunAccount(self.share.plus(self._money, first - 1)) for name, first in self._first_grants.items()
        }

    def carry(self, name: str, spent: Spend) -> None:
        """Lets the run replay what it has done in earlier sweeps, whatever its share of the new money."""
        account = self.accounts[name]
        account.carried = spent
        account.grant = account.grant.at_least(self._capped(spent))

    def follow_caps(self, earlier: Mapping[str, float]) -> None:
        """The accounts were kept under the `earlier` caps. Each unfinished run keeps its part of the new ones."""
        if earlier == self.caps:
            return
        even_share = _money(_amount(earlier)).times(RUNS_SHARE / len(self.accounts))
        is_raised = any(self.caps.get(key, math.inf) > cap for key, cap in earlier.items())
        for name in self.named("due", "paused"):
            account = self.accounts[name]
            shares = max(self._first_grants[name], account.grant.holds(even_share) if any(even_share) else 0.0)
            account.grant = self._capped(
                self.share.plus(self._money, shares - 1).plus(Spend(minutes=account.used.minutes))
            )
            # A replay is free, and shows what its gate and test need now.
            account.state, account.top_up, account.last_grant = "due", NOTHING, False
            account.is_closing = account.is_closing and not is_raised

    def as_caps(self, amount: Spend) -> dict[str, float]:
        return {f"max_{unit}": value for unit, value in amount._asdict().items() if f"max_{unit}" in self.caps}

    def named(self, *states: str) -> list[str]:
        return [name for name, account in self.accounts.items() if account.state in states]

    @property
    def paid(self) -> Spend:
        return _sum(account.spent for account in self.accounts.values())

    def owed(self, *states: str) -> Spend:
        """The money that is granted to these runs, and not yet used."""
        return _sum(map(self._unused, self._in_state(*states)))

    def next_round(self, own: Spend) -> list[str]:
        """The runs to work on now. `own` is what the sweep itself has spent, and how long it has taken."""
        if not self.named("due"):
            if short := [account for account in self._in_state("paused") if not account.is_searching]:
                self._top_up(short, own)
            else:
                self._allocate(own)
            self._divide_time(own)
        # After a cap was lowered, the grants that stand may be more than there is.
        due, owed = self._in_state("due"), self.owed("due")
        left = self._left(own, 1.0 if any(account.last_grant for account in due) else RUNS_SHARE)
        for account in due:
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
        grant = account.grant._replace(minutes=min(account.grant.minutes, deadline))
        granted = self.as_caps(grant.plus(account.top_up))
        own = {key: RUNS_SHARE * cap for key, cap in own_caps.items()}
        binding = {key for key, cap in granted.items() if cap < own.get(key, math.inf)}
        latest = min(deadline, own.get("max_minutes", math.inf))
        overtime = latest - granted["max_minutes"] if "max_minutes" in binding else 0.0
        caps = own | {key: granted[key] for key in binding}
        caps = {key: cap - getattr(account.reused, key.removeprefix("max_")) for key, cap in caps.items()}

        def within_own(amount: Spend) -> Spend:
            return Spend(*map(min, Budget(self.as_caps(amount)).caps, Budget(own).caps))

        raisable = set() if account.last_grant else binding
        terms = Terms(
            granted=within_own(account.grant._replace(minutes=self.share.minutes)),
            even_share=within_own(self.share),
            pauses_search=() if account.is_closing else raisable,
            pauses_verdict=raisable if overtime else raisable - {"max_minutes"},
            is_closing=account.is_closing,
            verdict_minutes=account.verdict_minutes,
            overtime=overtime,
        )
        return Grant(caps, account.paid, account.carried.plus(account.reused, -1).at_least(NOTHING), terms)

    def pause(self, name: str, grant: Grant, train: TrainRecord) -> None:
        account = self.accounts[name]
        account.state, account.train = "paused", train
        account.is_searching, account.short_of = grant.is_searching, grant.short_of
        account.verdict_minutes = max(account.verdict_minutes, self._capped(grant.set_aside).minutes)
        # A dearer lead makes the gate and the test dearer.
        needed = _money(self._capped(account.used.plus(grant.held).plus(grant.set_aside)))
        account.top_up = needed.plus(account.grant, -1).at_least(NOTHING)

    def _top_up(self, short: Sequence[RunAccount], own: Spend) -> None:
        """A gate and a test come before more search, and before the final. What they do not use comes back."""
        free = self._free(own, 1.0)
        # If there is little, they take turns with it.
        first = short[: max(1, int(min(len(short), free.holds(self._money) / _LEAST_TOP_UP)))]
        each = Spend(*map(min, self._money, free.times(1 / len(first))))
        for account in first:
            account.top_up, account.state, account.last_grant = account.top_up.plus(each), "due", True

    def _allocate(self, own: Spend) -> None:
        waiting = self._in_state("paused")
        free = self._free(own, RUNS_SHARE).holds(self._money) if any(self._money) else 0.0
        # Nothing speaks against a run that was stopped, or that could not yet pay for a trial.
        for account in self._in_state("stopped") + [account for account in waiting if not account.train.trials]:
            if (missing := min(free, 1 - self._shares(account))) > 1e-9:
                self._add(account, missing)
                free -= missing
        spare_time = self._each(self._deadline - own.minutes - self._verdict_minutes(waiting), len(waiting))
        out_of_time = self._deadline > 0 and spare_time < _LEAST_ADDITION * self.share.minutes
        amount = max(_PART_OF_A_ROUND * free, _LEAST_ADDITION * len(self.accounts))
        is_last = free < 1.5 * amount
        for account, more in self._additions(waiting, free if is_last else amount):
            self._add(account, more)
        for account in waiting:
            if account.short_of == "max_minutes":
                account.state = "due"
            if out_of_time or (is_last and account.state == "paused"):
                account.state, account.is_closing = "due", True

    def _additions(self, waiting: Sequence[RunAccount], amount: float) -> list[tuple[RunAccount, float]]:
        """In even shares. They bring the grants into proportion with the weights, as far as `amount` goes."""
        candidates = [(each, self._shares(each), each.train.weight(self._shares(each))) for each in waiting]
        while candidates:
            level = (amount + sum(shares for _, shares, _ in candidates)) / sum(weight for *_, weight in candidates)
            more = [level * weight - shares for _, shares, weight in candidates]
            if min(more) >= _LEAST_ADDITION - 1e-9:
                return [(account, each) for (account, *_), each in zip(candidates, more, strict=True)]
            del candidates[more.index(min(more))]
        return []

    def _add(self, account: RunAccount, shares: float) -> None:
        account.grant = account.grant.plus(self._money, shares)
        if account.state == "paused":
            account.state = "due"

    def _divide_time(self, own: Spend) -> None:
        due = self._in_state("due")
        minutes = self._deadline - own.minutes - self._verdict_minutes(self._in_state("paused"))
        for account in due:
            account.grant = self._capped(
                account.grant._replace(minutes=account.used.minutes + self._each(minutes, len(due)))
            )

    def _verdict_minutes(self, accounts: Sequence[RunAccount]) -> float:
        """How long the sweep needs for the gates and tests of these runs."""
        minutes = [account.verdict_minutes for account in accounts]
        return max([sum(minutes) / self.parallel_runs, *minutes])

    def _each(self, minutes: float, runs: int) -> float:
        """A run's part of `minutes`, when `runs` take turns."""
        return max(0.0, minutes) / max(1, math.ceil(runs / self.parallel_runs))

    def _shares(self, account: RunAccount) -> float:
        return account.grant.holds(self._money) if any(self._money) else 0.0

    def _free(self, own: Spend, part: float) -> Spend:
        return self._left(own, part).plus(self.owed("paused", "stopped"), -1).at_least(NOTHING)

    def _left(self, own: Spend, part: float) -> Spend:
        """The money that the runs have left, if `part` of the caps is theirs."""
        for_runs = Spend(*map(min, self._whole.times(part), self._whole.plus(own, -1)))
        return _money(self._capped(for_runs.plus(self.paid.plus(self.carried), -1))).at_least(NOTHING)

    def _unused(self, account: RunAccount) -> Spend:
        return _money(account.grant.plus(account.top_up).plus(self._capped(account.used), -1)).at_least(NOTHING)

    def _in_state(self, *states: str) -> list[RunAccount]:
        return [self.accounts[name] for name in self.named(*states)]

    def _capped(self, amount: Spend) -> Spend:
        return Spend(*(value if whole else 0 for value, whole in zip(amount, self._whole, strict=True)))


def _first_grant(spec: SearchSpec) -> float:
    """These other searches show nothing early, or need their whole gate for anything to ship."""
    is_gradual = spec.goal == "quality" and spec.acceptance.rule == "proven"
    return _FIRST_GRANT if is_gradual and not (spec.candidates or spec.looks_after_phases) else 1.0


def _amount(caps: Mapping[str, float]) -> Spend:
    return Spend(*(caps.get(f"max_{unit}", 0) for unit in Spend._fields))


def _money(amount: Spend) -> Spend:
    return amount._replace(minutes=0)


def _sum(amounts: Iterable[Spend]) -> Spend:
    return reduce(Spend.plus, amounts, NOTHING)
