"""The train cases that races run on, and the lead's results on them."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from evaltune.metrics.loss import Loss
from evaltune.metrics.scored import Scored
from evaltune.search.belief import Experience
from evaltune.spec.cases import Case

# How many cases' weight the phase's usual variance has beside a trial's own.
_USUAL_VARIANCE_CASES = 4


class Measured(NamedTuple):
    gain: float
    error: float
    # Of one case's difference.
    variance: float


class Track:
    """The lead's results are always a fair sample of train: a stretch of a ring that moves on."""

    def __init__(self, train: Sequence[Case], loss: Loss) -> None:
        self._train, self._loss = train, loss
        self._next = 0
        self.known: dict[str, Scored] = {}

    def __len__(self) -> int:
        return len(self._train)

    def fresh(self, count: int, barred: Collection[str | None] = ()) -> list[Case]:
        """The next cases along the ring that the lead has not answered."""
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

    def hand_over(self, scores: Mapping[str, Scored]) -> None:
        """To a new lead, whose cases keep their age."""
        self.known = {key: scores[key] for key in self.known if key in scores}

    def course(self, stretch: int, longest: int, barred: Collection[str | None], turn: int) -> list[Case]:
        """The order of a race: the lead's newest `stretch` cases, its older ones, then fresh ones.

        The stretch alternates cases that the lead got wrong and right. A gain can only show on the
        former and harm only on the latter, so a first batch tells most with half of each.
        """
        newest = [scored for scored in reversed(self.known.values()) if scored.case.group not in barred]
        strata = [_rotated(stratum, turn) for stratum in self._strata(newest[:stretch])]
        known = [scored.case for scored in chain(*zip_longest(*strata), newest[stretch:]) if scored]
        return (known + self.fresh(max(0, longest - len(known)), barred))[:longest]

    def measure(self, gains: Mapping[str, float], sample: Sequence[Case], experience: Experience) -> Measured:
        """The mean gain over `sample`, from a part of it that holds more than its share of failures."""
        low, high = self._strata([self.known[case.id] for case in sample])
        strata = [
            (len(stratum), found)
            for stratum in (low, high)
            if (found := [gains[scored.case.id] for scored in stratum if scored.case.id in gains])
        ]
        # A gain of the usual size, made of whole cases flipping, varies this much. So a few cases that
        # all tie do not show that there is none.
        flip = self._quality(high) - self._quality(low) if low else 1 - self._quality(high)
        usual = max(experience.variance, experience.prior.spread * flip)
        if not (whole := sum(size for size, _ in strata)):
            return Measured(0.0, math.sqrt(usual), usual)
        gain = sum(size * sum(found) / len(found) for size, found in strata) / whole
        variance = sum(size * _scatter(found, gain) / len(found) for size, found in strata) / whole
        doubt = _steadied(variance * len(gains), len(gains), usual) / whole
        # Beside the error of the sample itself, each stratum has that of its cases not yet run.
        for size, found in strata:
            within = _steadied(_scatter(found, sum(found) / len(found)), len(found) - 1, usual)
            doubt += (size / whole) ** 2 * within * (1 / len(found) - 1 / size)
        return Measured(gain, math.sqrt(doubt), variance)

    def _quality(self, scores: Sequence[Scored]) -> float:
        return sum(self._loss.quality(scored) or 0.0 for scored in scores) / len(scores)

    def _strata(self, scores: Sequence[Scored]) -> tuple[list[Scored], list[Scored]]:
        qualities = [self._loss.quality(scored) or 0.0 for scored in scores]
        middle = sum(qualities) / len(qualities) - 1e-9 if scores else 0.0
        low = [scored for scored, quality in zip(scores, qualities, strict=True) if quality < middle]
        return low, [scored for scored, quality in zip(scores, qualities, strict=True) if quality >= middle]


def _steadied(scatter: float, cases: int, usual: float) -> float:
    return (scatter + usual * _USUAL_VARIANCE_CASES) / (cases + _USUAL_VARIANCE_CASES)


def _scatter(values: Sequence[float], centre: float) -> float:
    return sum((value - centre) ** 2 for value in values)


def _rotated(scores: list[Scored], turn: int) -> list[Scored]:
    start = turn * 7 % len(scores) if scores else 0
    return scores[start:] + scores[:start]
