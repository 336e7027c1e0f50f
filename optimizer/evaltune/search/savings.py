"""`goal: cost` and `goal: latency`: the race for the cheapest agent that stays within the tolerance.

A trial is worth its saving times its chance to pass the gate. So a deep cut at the edge of the tolerance
does not displace a smaller one that would ship.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, stdev
from typing import NamedTuple

from evaltune.metrics.scored import Pair
from evaltune.search.expense import SMALLEST_SAVING, expense, saving
from evaltune.search.guards import check_guards
from evaltune.search.race import Race
from evaltune.search.racer import Racer
from evaltune.spec.candidate import ORIGINAL, Candidate
from evaltune.spec.cases import Case
from evaltune.spec.schema.search import SearchSpec
from evaltune.stats.power import clusters_to_prove

# In standard errors: a race goes on while an error this large would change its outcome.
_MARGIN = 2.0
# The most of the search's money that one trial may take.
_LONGEST_SHARE = 0.25
_NORMAL = NormalDist()


def _saving_error(pairs: Sequence[Pair], spec: SearchSpec) -> float:
    before, kept = sum(expense(pair.before, spec) for pair in pairs), 1 - saving(pairs, spec)
    misses = [expense(pair.after, spec) - kept * expense(pair.before, spec) for pair in pairs]
    return stdev(misses) * math.sqrt(len(pairs)) / before if before and len(pairs) > 1 else 0.0


class Tradeoff(NamedTuple):
    """What a trial saves and loses, compared with the original."""

    saving: float
    saving_error: float
    # How far its quality is above the least that the tolerance allows.
    slack: float
    error: float
    gate_error: float
    # The slack that the gate must see.
    needed: float

    def chance(self, shift: float = 0.0) -> float:
        """The chance to pass the gate, if its quality were `shift` standard errors better than measured."""
        total_error = math.hypot(self.gate_error, self.error)
        return _NORMAL.cdf((self.slack + shift * self.error - self.needed) / total_error)

    def worth(self, shift: float = 0.0) -> float:
        # One standard error is taken off the saving, so that timing noise does not count as one.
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
        return int(max(self._min_sample, min(needed, self._context.planner.answer_budget * _LONGEST_SHARE)))

    async def _extend(self, count: int, phase: str) -> None:
        if self.lead.candidate is ORIGINAL:
            await super()._extend(count, phase)

    def _tradeoff(self, racer: Racer) -> Tradeoff:
        assert racer.measured
        spec, pairs = self._context.spec, racer.pairs
        gain, error = racer.measured.gain, racer.measured.error
        if racer.has_min_sample:
            contrast = self._context.loss.contrast(pairs)
            gain, error = contrast.gain, contrast.estimate.error
        gate_error = error * math.sqrt(len(pairs) / max(1, self._context.planner.pace.gate_cases))
        needed = _NORMAL.inv_cdf(1 - spec.acceptance.alpha) * gate_error
        slack = gain + (spec.tolerance or 0)
        return Tradeoff(saving(pairs, spec), _saving_error(pairs, spec), slack, error, gate_error, needed)

    def _assess(self, racer: Racer) -> None:
        super()._assess(racer)
        racer.trial.saving = saving(racer.pairs, self._context.spec)

    def _rank(self, racer: Racer) -> float:
        return racer.trial.standing or 0.0

    def _standing(self, racer: Racer) -> float:
        tradeoff = self._tradeoff(racer)
        # Outside the tolerance, trials are ranked by quality alone, which steers the sampler back inside.
        return tradeoff.slack if tradeoff.slack < 0 else tradeoff.worth()

    def _is_worth(self, batch: Sequence[Case], racer: Racer, rivals: Sequence[Racer]) -> bool:
        tradeoff = self._tradeoff(racer)
        others = [other for other in rivals if other is not racer and self._wins(other)]
        bar = max([self.lead.standing, *(other.trial.standing or 0 for other in others)])
        if tradeoff.slack < -_MARGIN * tradeoff.error or not self._clears(tradeoff, bar, _MARGIN):
            return False
        sure = tradeoff.slack > _MARGIN * tradeoff.error and self._clears(tradeoff, bar, -_MARGIN / 2)
        return not (sure and racer.has_min_sample)

    def _wins(self, racer: Racer) -> bool:
        if not racer.eligible or not racer.has_min_sample:
            return False
        tradeoff, context = self._tradeoff(racer), self._context
        if tradeoff.slack <= 0 or not self._clears(tradeoff, self.lead.standing, 0):
            return False
        # A cut often shows first as a new kind of failure, and the gate would reject it for that.
        return not any(guard.red for guard in check_guards(racer.pairs, context.spec, context.loss))

    @staticmethod
    def _clears(tradeoff: Tradeoff, bar: float, shift: float) -> bool:
        return tradeoff.worth(shift) > bar + SMALLEST_SAVING * tradeoff.chance(shift)

    def _promote(self, racer: Racer) -> None:
        self._set_lead(racer.trial.candidate, racer.trial.scores, racer.trial.standing or 0.0)
