"""The train cases that races run on, and the lead's results on them."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from evaltune.metrics.loss import Loss
from evaltune.metrics.scored import Scored
from evaltune.search.estimates import PhaseHistory
from evaltune.spec.cases import Case

# A trial's variance is shrunk toward the phase's usual one, which counts as this many cases.
_USUAL_VARIANCE_CASES = 4


class MeasuredGain(NamedTuple):
    gain: float
    error: float
    # Of one case's difference.
    variance: float


class CaseWindow:
    """A window that slides over train and wraps around, so that the lead's results are always a fair sample."""

    def __init__(self, train: Sequence[Case], loss: Loss) -> None:
        self._train, self._loss = train, loss
        self._next = 0
        self.known: dict[str, Scored] = {}

    def __len__(self) -> int:
        return len(self._train)

    def fresh(self, count: int, barred: Collection[str | None] = ()) -> list[Case]:
        """The next cases that the lead has not answered."""
        size = len(self._train)
        ring = (self._train[(self._next + step) % size] for step in range(size))
        return list(islice((c for c in ring if c.id not in self.known and c.group not in barred), count))

    def learn(self, scores: Iterable[Scored]) -> None:
        for scored in scores:
            self.known.setdefault(scored.case.id, scored)
        for _ in range(len(self._train)):
            if self._train[self._next].id not in self.known:
                break
            self._next = (self._next + 1) % len(self._train)

    def replace_lead(self, scores: Iterable[Scored]) -> None:
        """Swaps in a new lead's results, and keeps the order of the cases."""
        new = {scored.case.id: scored for scored in scores}
        self.known = {key: new[key] for key in self.known if key in new}

    def order(self, min_sample: int, longest: int, barred: Collection[str | None], turn: int) -> list[Case]:
        """The order of a race: the lead's newest `min_sample` cases, its older ones, then fresh ones.

        The first of these groups alternates cases that the lead got wrong and right. A gain can only show on the
        former and harm only on the latter, so a first batch tells most with half of each.
        """
        newest = [scored for scored in reversed(self.known.values()) if scored.case.group not in barred]
        strata = [_rotated(stratum, turn) for stratum in self._strata(newest[:min_sample])]
        known = [scored.case for scored in chain(*zip_longest(*strata), newest[min_sample:]) if scored]
        return (known + self.fresh(max(0, longest - len(known)), barred))[:longest]

    def measure(self, gains: Mapping[str, float], sample: Sequence[Case], history: PhaseHistory) -> MeasuredGain:
        """The mean gain over `sample`, by stratified sampling: `gains` may cover any part of each stratum."""
        low, high = self._strata([self.known[case.id] for case in sample])
        strata = [
            (len(stratum), found)
            for stratum in (low, high)
            if (found := [gains[scored.case.id] for scored in stratum if scored.case.id in gains])
        ]
        # A floor on the variance, so that a few cases that all tie do not pass for proof of no gain.
        # It is the variance of a typical gain that comes from whole cases flipping between wrong and right.
        flip = self._quality(high) - self._quality(low) if low else 1 - self._quality(high)
        usual = max(history.variance, history.prior.spread * flip)
        if not (whole := sum(size for size, _ in strata)):
            return MeasuredGain(0.0, math.sqrt(usual), usual)
        gain = sum(size * sum(found) / len(found) for size, found in strata) / whole
        variance = sum(size * _sum_of_squares(found, gain) / len(found) for size, found in strata) / whole
        error_squared = _shrunk(variance * len(gains), len(gains), usual) / whole
        # To the sampling error of `sample` itself, each stratum adds the error from its cases not yet run.
        for size, found in strata:
            within = _shrunk(_sum_of_squares(found, sum(found) / len(found)), len(found) - 1, usual)
            error_squared += (size / whole) ** 2 * within * (1 / len(found) - 1 / size)
        return MeasuredGain(gain, math.sqrt(error_squared), variance)

    def _quality(self, scores: Sequence[Scored]) -> float:
        return sum(self._loss.quality(scored) or 0.0 for scored in scores) / len(scores)

    def _strata(self, scores: Sequence[Scored]) -> tuple[list[Scored], list[Scored]]:
        qualities = [self._loss.quality(scored) or 0.0 for scored in scores]
        middle = sum(qualities) / len(qualities) - 1e-9 if scores else 0.0
        low = [scored for scored, quality in zip(scores, qualities, strict=True) if quality < middle]
        return low, [scored for scored, quality in zip(scores, qualities, strict=True) if quality >= middle]


def _shrunk(scatter: float, cases: int, usual: float) -> float:
    return (scatter + usual * _USUAL_VARIANCE_CASES) / (cases + _USUAL_VARIANCE_CASES)


def _sum_of_squares(values: Sequence[float], centre: float) -> float:
    return sum((value - centre) ** 2 for value in values)


def _rotated(scores: list[Scored], turn: int) -> list[Scored]:
    start = turn * 7 % len(scores) if scores else 0
    return scores[start:] + scores[:start]
