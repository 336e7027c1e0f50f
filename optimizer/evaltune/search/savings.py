"""`goal: cost` and `goal: latency`: the race for the cheapest agent that stays within the tolerance.

A trial is worth its saving times its chance to pass the gate. So a deep cut at the edge of the tolerance
does not displace a smaller one that would ship.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, stdev
from typing import NamedTuple

from evaltune.metrics.scored import Pair, Scored
from evaltune.search.belief import Experience
from evaltune.search.guards import check_guards
from evaltune.search.lane import Lane
from evaltune.search.race import Race
from evaltune.spec.candidate import ORIGINAL, Candidate
from evaltune.spec.cases import Case
from evaltune.spec.schema.search import SearchSpec
from evaltune.stats.power import clusters_to_prove

SMALLEST_SAVING = 0.01
# In standard errors: a race goes on while being this far off would change its outcome.
_DOUBT = 2.0
# The most of the search's money that one trial may take.
_LONGEST_SHARE = 0.25
_NORMAL = NormalDist()


def expense(scored: Scored, spec: SearchSpec) -> float:
    return scored.seconds if spec.goal == "latency" else scored.usd


def saving(pairs: Sequence[Pair], spec: SearchSpec) -> float:
    """The share of the expense that `after` saves."""
    before = sum(expense(pair.before, spec) for pair in pairs)
    return 1 - sum(expense(pair.after, spec) for pair in pairs) / before if before else 0.0


def _saving_error(pairs: Sequence[Pair], spec: SearchSpec) -> float:
    before, kept = sum(expense(pair.before, spec) for pair in pairs), 1 - saving(pairs, spec)
    misses = [expense(pair.after, spec) - kept * expense(pair.before, spec) for pair in pairs]
    return stdev(misses) * math.sqrt(len(pairs)) / before if before and len(pairs) > 1 else 0.0


class _Prospect(NamedTuple):
    """A trial against the original."""

    saving: float
    saving_error: float
    # How far its quality is above the least that the tolerance allows.
    slack: float
    error: float
    gate_error: float
    # The slack that the gate must see.
    needed: float

    def chance(self, shift: float = 0.0) -> float:
        """To pass the gate, if its quality were `shift` errors better than it looks."""
        doubt = math.hypot(self.gate_error, self.error)
        return _NORMAL.cdf((self.slack + shift * self.error - self.needed) / doubt)

    def worth(self, shift: float = 0.0) -> float:
        # A saving within the noise of the clock is none.
        return (self.saving + (shift - 1) * self.saving_error) * self.chance(shift)


class SavingsRace(Race):
    """Every trial races the original, so that small losses cannot add up from lead to lead."""

    @property
    def _reference(self) -> Candidate:
        return ORIGINAL

    @property
    def _longest(self) -> int:
        spec = self._context.spec
        needed = clusters_to_prove(spec.tolerance or 1, spec.acceptance.alpha)
        return int(max(self._stretch, min(needed, self._context.allowance.room * _LONGEST_SHARE)))

    async def _extend(self, count: int, phase: str) -> None:
        if self.lead.candidate is ORIGINAL:
            await super()._extend(count, phase)

    def _prospect(self, lane: Lane) -> _Prospect:
        assert lane.measured
        spec, pairs = self._context.spec, lane.pairs
        gain, error = lane.measured.gain, lane.measured.error
        if lane.finished_stretch:
            contrast = self._context.loss.contrast(pairs)
            gain, error = contrast.gain, contrast.estimate.error
        gate_error = error * math.sqrt(len(pairs) / max(1, self._context.allowance.samples.gate))
        needed = _NORMAL.inv_cdf(1 - spec.acceptance.alpha) * gate_error
        slack = gain + (spec.tolerance or 0)
        return _Prospect(saving(pairs, spec), _saving_error(pairs, spec), slack, error, gate_error, needed)

    def _standing(self, lane: Lane) -> float:
        prospect = self._prospect(lane)
        # Outside the tolerance, less quality is worse however much it saves, which shows the sampler the way.
        return prospect.slack if prospect.slack < 0 else prospect.worth()

    def _is_worth(self, batch: Sequence[Case], lane: Lane, rivals: Sequence[Lane], experience: Experience) -> bool:
        prospect = self._prospect(lane)
        others = [other for other in rivals if other is not lane and self._wins(other)]
        bar = max([self.lead.standing, *(other.entrant.standing or 0 for other in others)])
        if prospect.slack < -_DOUBT * prospect.error or not self._clears(prospect, bar, _DOUBT):
            return False
        sure = prospect.slack > _DOUBT * prospect.error and self._clears(prospect, bar, -_DOUBT / 2)
        return not (sure and lane.finished_stretch)

    def _wins(self, lane: Lane) -> bool:
        if not lane.eligible or not lane.finished_stretch:
            return False
        prospect, context = self._prospect(lane), self._context
        if prospect.slack <= 0 or not self._clears(prospect, self.lead.standing, 0):
            return False
        # A cut often shows first as a new kind of failure, and the gate would reject it for that.
        return not any(guard.red for guard in check_guards(lane.pairs, context.spec, context.loss))

    @staticmethod
    def _clears(prospect: _Prospect, bar: float, shift: float) -> bool:
        return prospect.worth(shift) > bar + SMALLEST_SAVING * prospect.chance(shift)

    def _promote(self, lane: Lane) -> None:
        entrant = lane.entrant
        entrant.outcome = "lead"
        self._set_lead(entrant.candidate, list(entrant.scores.values()), entrant.standing or 0.0)
        self._context.allowance.reprice(self.lead.scores)
