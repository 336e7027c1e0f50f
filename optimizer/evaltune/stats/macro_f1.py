"""Macro-F1 from counts that add up over clusters, so that resampling is a matrix product."""

from collections.abc import Iterable, Mapping

import numpy as np

from evaltune.stats.sign_flip import Values

_HITS, _MENTIONS = 0, 1


def tally(rows: Iterable[tuple[int, str, str, float]], clusters: int, classes: Mapping[str, int]) -> Values:
    """Counts by [cluster, hits or mentions, class], from rows of (cluster, expected, predicted, weight).

    The classes are the expected labels. Predicting anything else is a miss, not a class of its own.
    """
    counts = np.zeros((clusters, 2, len(classes)))
    for cluster, expected, predicted, weight in rows:
        counts[cluster, _MENTIONS, classes[expected]] += weight
        if predicted in classes:
            counts[cluster, _MENTIONS, classes[predicted]] += weight
        if predicted == expected:
            counts[cluster, _HITS, classes[expected]] += weight
    return counts


def macro_f1(totals: Values) -> Values:
    """Of summed counts, or of a stack of them."""
    hits, mentions = totals[..., _HITS, :], totals[..., _MENTIONS, :]
    present = mentions > 1e-9
    scores = np.divide(2 * hits, mentions, out=np.zeros_like(hits), where=present)
    return np.asarray(scores.sum(axis=-1) / np.maximum(present.sum(axis=-1), 1))


def shares(counts: Values, sizes: Values) -> Values:
    """Each cluster's share of macro-F1, by the jackknife. They add up to it times the number of cases."""
    totals, cases = counts.sum(axis=0), sizes.sum()
    whole = macro_f1(totals)
    influence = (cases - sizes) * (whole - macro_f1(totals - counts))
    return np.asarray(sizes * whole + influence - sizes * influence.sum() / cases)
