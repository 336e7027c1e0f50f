"""The loss, and what a sample of cases says about it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from evaltune.metrics.response_path import ResponsePath
from evaltune.metrics.scored import Pair, Scored, means
from evaltune.stats import macro_f1
from evaltune.stats.intervals import Estimate, estimate_gain, estimate_loss
from evaltune.stats.sign_flip import Values, p_positive, p_resampled

# Macro-F1 keeps a table for each unit, so beyond this many, clusters share units.
_MOST_F1_UNITS = 500


@dataclass(frozen=True)
class Loss:
    """1 minus the weighted mean of the metrics that decide."""

    weights: Mapping[str, float]
    # The metrics, deciding or not, that are the macro-F1 of a suite and not the mean of its cases.
    f1_metrics: frozenset[str] = frozenset()
    # Whether a judge has a say. Losses from different times then do not compare, and only paired gains do.
    judged: bool = False
    # By metric: the field that it scores, if not the whole answer.
    paths: Mapping[str, ResponsePath] = field(default_factory=dict)

    def quality(self, scored: Scored) -> float | None:
        """One case's weighted score. None if none of its metrics decides."""
        return self._weighted(scored.metrics)

    def metrics(self, scores: Sequence[Scored]) -> dict[str, float]:
        values = means(scored.metrics for scored in scores)
        for key in self.f1_metrics & values.keys():
            values[key] = float(macro_f1.macro_f1(_tally(scores, key, [0] * len(scores), 1)[0]))
        return values | means(scored.parts for scored in scores)

    def of(self, scores: Sequence[Scored]) -> float:
        return 1.0 - (self._weighted(self.metrics(scores)) or 0.0)

    def estimate(self, scores: Sequence[Scored]) -> Estimate:
        sample = _Sample(self, [scored for scored in scores if self.quality(scored) is not None])
        return estimate_loss(sample.sizes - sample.shares, sample.sizes)

    def contrast(self, pairs: Sequence[Pair]) -> "Contrast":
        decided = [pair for pair in pairs if self.quality(pair.after) is not None]
        return Contrast(_Sample(self, [p.before for p in decided]), _Sample(self, [p.after for p in decided]))

    def case_gains(self, pairs: Sequence[Pair], context: Sequence[Scored]) -> list[float | None]:
        """What each pair adds to the gain, were it one of the cases in `context`. None if nothing decides it.

        Unlike a contrast, this holds for pairs that are no fair sample. Macro-F1 is linearized at `context`.
        """
        changes = [
            {key: value - pair.before.metrics[key] for key, value in pair.after.metrics.items()} for pair in pairs
        ]
        for key in self.f1_metrics & self.weights.keys():
            scores = [*(pair.before for pair in pairs), *(pair.after for pair in pairs), *context]
            units = [min(index, 2 * len(pairs)) for index in range(len(scores))]
            counts = _tally(scores, key, units, 2 * len(pairs) + 1)
            before, after, base = counts[: len(pairs)], counts[len(pairs) : -1], counts[-1]
            moved = macro_f1.macro_f1(base + after - before) - macro_f1.macro_f1(base)
            for change, value in zip(changes, moved * len(context), strict=True):
                if key in change:
                    change[key] = float(value)
        return [self._weighted(change) for change in changes]

    def _weighted(self, values: Mapping[str, float]) -> float | None:
        weight = score = 0.0
        for key, share in self.weights.items():
            if key in values:
                weight += share
                score += share * values[key]
        return score / weight if weight else None


class _Sample:
    """One side's scores, summed by cluster."""

    def __init__(self, loss: Loss, scores: Sequence[Scored]) -> None:
        weights = {k: w for k, w in loss.weights.items() if any(k in scored.metrics for scored in scores)}
        f1_keys = [key for key in weights if key in loss.f1_metrics]
        units = cluster_numbers(scores) % (_MOST_F1_UNITS if f1_keys else len(scores) or 1)
        self.sizes: Values = np.bincount(units).astype(np.float64)
        self.additive: Values = np.zeros(len(self.sizes))
        self.tables: list[tuple[float, Values]] = []
        for key, weight in weights.items():
            share = weight / sum(weights.values())
            if key in f1_keys:
                self.tables.append((share, _tally(scores, key, units.tolist(), len(self.sizes))))
            else:
                # A metric that only some cases have keeps its whole weight.
                values = np.array([scored.metrics.get(key, np.nan) for scored in scores])
                self.additive += share * np.bincount(units, np.nan_to_num(values)) / np.isfinite(values).mean()

    @property
    def shares(self) -> Values:
        """Each cluster's part of the quality. They add up to it times the number of cases."""
        return sum((w * macro_f1.shares(table, self.sizes) for w, table in self.tables), self.additive)


@dataclass(frozen=True)
class Contrast:
    """How much better `after` is than `before`, on the same cases."""

    before: _Sample
    after: _Sample

    @property
    def clusters(self) -> int:
        return len(self.before.sizes)

    @cached_property
    def differences(self) -> Values:
        return self.after.shares - self.before.shares

    @property
    def gain(self) -> float:
        return float(self.differences.sum() / self.before.sizes.sum()) if self.clusters else 0.0

    @property
    def variance(self) -> float:
        """Of one cluster's difference."""
        sizes = self.before.sizes
        spread = ((self.differences - self.gain * sizes) ** 2).sum()
        return float(spread / sizes.mean() ** 2 / (self.clusters - 1)) if self.clusters > 1 else 0.0

    @cached_property
    def estimate(self) -> Estimate:
        return estimate_gain(self.differences, self.before.sizes)

    @property
    def interval(self) -> tuple[float, float]:
        return self.estimate.interval(-1.0, 1.0)

    @property
    def reversed(self) -> "Contrast":
        return Contrast(self.after, self.before)

    @property
    def p_better(self) -> float:
        if not self.before.tables:
            return p_positive(self.differences)
        return p_resampled(self._gains_when_swapped, self.clusters)

    def _gains_when_swapped(self, swaps: Values) -> Values:
        additive = (self.after.additive - self.before.additive) / self.before.sizes.sum()
        gains = additive.sum() - 2 * (swaps @ additive)
        for (share, before), (_, after) in zip(self.before.tables, self.after.tables, strict=True):
            moved = np.tensordot(swaps, after - before, axes=1)
            gains += share * (macro_f1.macro_f1(after.sum(0) - moved) - macro_f1.macro_f1(before.sum(0) + moved))
        return np.asarray(gains)


def p_increase(pairs: Sequence[Pair], measure: Callable[[Scored], float]) -> float:
    """The p-value of "`measure` is higher after than before"."""
    differences = np.array([measure(pair.after) - measure(pair.before) for pair in pairs])
    if not differences.any():
        return 1.0
    # Dollars and seconds can be far smaller than what the test takes for a tie.
    sums = np.bincount(cluster_numbers([pair.after for pair in pairs]), differences / np.abs(differences).max())
    return p_positive(sums.astype(np.float64))


def cluster_numbers(scores: Sequence[Scored]) -> "np.ndarray[tuple[int], np.dtype[np.int64]]":
    numbers: dict[str, int] = {}
    found = [numbers.setdefault(scored.case.group or scored.case.id, len(numbers)) for scored in scores]
    return np.array(found, dtype=np.int64)


def _tally(scores: Sequence[Scored], key: str, units: Sequence[int], count: int) -> Values:
    rows = [
        (unit, expected, predicted, 1 / len(scored.labels[key]))
        for unit, scored in zip(units, scores, strict=True)
        for expected, predicted in scored.labels.get(key, ())
    ]
    classes = {label: index for index, label in enumerate(sorted({row[1] for row in rows}))}
    return macro_f1.tally(rows, count, classes)
