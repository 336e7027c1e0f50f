"""The budget of a sweep's run for one turn, and how the run divides it.

A grant is a cap that may yet be raised. So a run that reaches it pauses, and replays for free once it has more.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from evaltune.gateway.budget import NOTHING, Budget, CapReachedError, Nesting, Spend
from evaltune.metrics.scored import Scored
from evaltune.run.supervisor import PausedError
from evaltune.search.planner import BudgetPlanner, held_out_samples

# Tokens and dollars vary from case to case, and the number of calls mostly does not.
_PRICE_MARGIN = Spend(calls=1.0, tokens=1.1, usd=1.1, minutes=1.0)


def with_margin(price: Spend) -> Spend:
    return Spend(*(amount * margin for amount, margin in zip(price, _PRICE_MARGIN, strict=True)))


@dataclass(frozen=True)
class Terms:
    """What a run may count on, beside the caps of its turn."""

    # What the sweep has granted it so far, and what an even split would have.
    granted: Spend
    even_share: Spend
    # The caps that may yet be raised for the search, and for the verdict: the gate and the test.
    pauses_search: Collection[str]
    pauses_verdict: Collection[str]
    # The sweep gives the search no more money.
    is_closing: bool
    # What earlier turns have measured. A replay takes no time, so it cannot measure that again.
    verdict_minutes: float
    # How much longer calls under way may take, because only the sweep's time is a true limit.
    overtime: float


class Grant(Budget):
    def __init__(self, caps: Mapping[str, float], paid: Spend, carried: Spend, terms: Terms) -> None:
        super().__init__(caps, paid, carried=carried)
        self.terms, self.pausing = terms, terms.pauses_search
        self.is_searching, self.is_gating = True, False
        # The cap at which the run paused.
        self.short_of: str | None = None

    @property
    def whole(self) -> Spend:
        """A run sets its pace and its test for an even share, however little of that it has been granted."""
        return self.terms.granted.at_least(self.terms.even_share)

    @property
    def left(self) -> Spend:
        return self.caps.plus(self.paid, -1).plus(self._reused, -1).plus(self.held, -1)

    @property
    def minutes_left(self) -> float:
        return super().minutes_left + self.terms.overtime

    def needs_leaner(self, worst: Spend) -> bool:
        """A shorter answer may be cut off, so waiting for more money is better."""
        return super().needs_leaner(worst) and not {"max_usd", "max_tokens"} & set(self.pausing)

    def require(self, amount: Spend) -> None:
        try:
            super().require(amount)
        except CapReachedError as reached:
            raise self._or_pause(reached) from None

    async def reserve(self, worst: Spend, *, at_risk: bool = False, nesting: Nesting = None) -> None:
        try:
            await super().reserve(worst, at_risk=at_risk, nesting=nesting)
        except CapReachedError as reached:
            raise self._or_pause(reached) from None
        # A call's worst case may reach into what is set aside, but call after call must not use it up.
        # The gate leaves one worst case more, without which the test's last calls could not be sent.
        needed = self.set_aside.plus(worst, self.is_gating)
        for unit in ("tokens", "usd"):
            if getattr(self.set_aside, unit) and getattr(self.left, unit) < getattr(needed, unit):
                self.settle(worst, NOTHING, nesting)
                raise self._or_pause(CapReachedError(f"max_{unit}"))

    def _or_pause(self, reached: CapReachedError) -> Exception:
        if reached.cap not in self.pausing:
            return reached
        self.short_of = self.short_of or reached.cap
        return PausedError()


class SweepPlanner(BudgetPlanner):
    """Sizes the gate by the run's grant, and pauses for more money rather than cut the gate or the test."""

    _budget: Grant
    _full_gate = 0

    def plan(self, baseline: Sequence[Scored]) -> None:
        super().plan(baseline)
        self._full_gate = self.samples.gate
        if not self._spec.looks_after_phases:
            answers = self._budget.terms.granted.holds(self._original)
            gate = min(self._full_gate, held_out_samples(answers, self._splits, self._spec).gate)
            self.samples = self.samples._replace(gate=gate)
            self._set_aside()

    def end_search(self) -> None:
        self._budget.is_searching = False
        # A search that ended by itself has not lost its money to other runs.
        if not self._budget.terms.is_closing:
            self.samples = self.samples._replace(gate=self._full_gate)
        super().end_search()

    def release(self, sample: str) -> int:
        grant, (gate, test) = self._budget, self.samples
        grant.pausing, grant.set_aside = grant.terms.pauses_verdict, NOTHING
        cases = test + gate * (sample == "gate")
        funded = self._ledger.decide(f"{sample}/funded", lambda: self._affords(cases))
        size = super().release(sample)
        grant.is_gating = funded and sample == "gate"
        if grant.is_gating:
            grant.set_aside = with_margin(self._pair).times(test)
        return size

    def _affords(self, cases: int) -> bool:
        try:
            self._budget.require(self._pair.times(cases))
        except CapReachedError:
            return False
        return True

    def _set_aside(self) -> None:
        super()._set_aside()
        if (grant := self._budget).is_searching:
            grant.set_aside = grant.set_aside.at_least(Spend(minutes=grant.terms.verdict_minutes))
