"""`goal: cost` and `goal: latency`: the race for the cheapest agent that stays within the tolerance."""

from collections.abc import Sequence

from optimizer.metrics.scored import Pair, Scored
from optimizer.search.belief import Experience
from optimizer.search.race import Lane, Race
from optimizer.spec.candidate import ORIGINAL, Candidate
from optimizer.spec.cases import Case
from optimizer.spec.schema.search import SearchSpec
from optimizer.stats.power import clusters_to_prove

# The gate must show that less than the tolerance was lost, so the lead has to stay well inside it.
_USABLE_TOLERANCE = 0.6
_SURE = 2.5
SMALLEST_SAVING = 0.01


def expense(scored: Scored, spec: SearchSpec) -> float:
    return scored.seconds if spec.goal == "latency" else scored.usd


def saving(pairs: Sequence[Pair], spec: SearchSpec) -> float:
    """The share of the expense that `after` saves."""
    before = sum(expense(pair.before, spec) for pair in pairs)
    return 1 - sum(expense(pair.after, spec) for pair in pairs) / before if before else 0.0


class SavingsRace(Race):
    """Every trial races the original, so that small losses cannot add up from lead to lead."""

    @property
    def _reference(self) -> Candidate:
        return ORIGINAL

    @property
    def _floor(self) -> float:
        return -_USABLE_TOLERANCE * (self._context.spec.tolerance or 0)

    @property
    def _longest(self) -> int:
        spec = self._context.spec
        needed = 2 * clusters_to_prove(spec.tolerance or 1, spec.acceptance.alpha)
        return int(max(self._stretch, min(needed, self._context.allowance.room / 4)))

    async def _extend(self, count: int, phase: str) -> None:
        if self.lead.candidate is ORIGINAL:
            await super()._extend(count, phase)

    def _standing(self, lane: Lane) -> float:
        assert lane.measured
        gain, error, _ = lane.measured
        # Below the floor, less is worse however much it saves. That tells the sampler which way to go.
        return saving(lane.pairs, self._context.spec) if gain >= self._floor else gain - self._floor - error

    def _is_worth(
        self, batch: Sequence[Case], lane: Lane, rivals: Sequence[Lane], experience: Experience
    ) -> bool:
        assert lane.measured
        gain, error, _ = lane.measured
        if saving(lane.pairs, self._context.spec) < self.lead.standing + SMALLEST_SAVING:
            return False
        if gain < self._floor - _SURE * error:
            return False
        return not lane.finished_stretch or gain < self._floor + _SURE * error

    def _wins(self, lane: Lane) -> bool:
        cheaper = (lane.entrant.standing or 0) >= self.lead.standing + SMALLEST_SAVING
        return cheaper and lane.entrant.outcome == "dropped" and lane.finished_stretch

    def _promote(self, lane: Lane) -> None:
        entrant = lane.entrant
        entrant.outcome = "lead"
        self._set_lead(entrant.candidate, list(entrant.scores.values()), entrant.standing or 0.0)
        self._context.allowance.reprice(self.lead.scores)
