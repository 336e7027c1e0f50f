"""One-sided tests of paired differences.

If two candidates are equally good, each cluster's difference is as likely to have the other sign.
A p-value is the share of sign patterns that look at least as good as the one that was seen.
"""

from collections.abc import Callable
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

_TIE = 1e-9
_PATTERNS = 8191
_MOST_ENUMERATED = 13
_MOST_RESAMPLED = 1000
_MOST_UNCONDITIONAL = 400


def p_positive(differences: Values) -> float:
    """The p-value of "the differences are above zero on average"."""
    changed = np.sort(differences[np.abs(differences) > _TIE])
    if not len(changed):
        return 1.0
    sizes = np.abs(changed)
    if np.ptp(sizes) < _TIE:
        return _p_wins(int((changed > 0).sum()), len(changed), len(differences))
    if len(changed) > _MOST_RESAMPLED:
        return NormalDist().cdf(-changed.sum() / np.sqrt((changed**2).sum()))
    # Equal sums are ranked by their number of wins, which costs no validity and gains some power.
    ranked = changed + np.sign(changed) * 1e-7 * sizes.max()
    return p_resampled(lambda swaps: ranked.sum() - 2 * (swaps @ ranked), len(changed), tie=1e-9 * sizes.max())


def p_resampled(gain: Callable[[Values], Values], clusters: int, tie: float = _TIE) -> float:
    """For any statistic. `gain` takes rows of 0 and 1, where 1 swaps the two sides of a cluster."""
    gains = gain(_swaps(clusters))
    return float(np.mean(gains >= gains[0] - tie))


@lru_cache(maxsize=4)
def _swaps(clusters: int) -> Values:
    """All patterns or a fixed sample of them. The first swaps nothing, so it is what was seen."""
    if clusters <= _MOST_ENUMERATED:
        return ((np.arange(2**clusters)[:, None] >> np.arange(clusters)) & 1).astype(np.float64)
    swaps = np.random.default_rng(clusters).integers(0, 2, (_PATTERNS + 1, clusters), dtype=np.int8)
    swaps[0] = 0
    return swaps.astype(np.float64)


@lru_cache(maxsize=4096)
def _p_wins(wins: int, changed: int, clusters: int) -> float:
    """For pass/fail scores: the exact unconditional form of McNemar's test.

    The usual form takes the number of changed clusters as given, and with few of them it can spend
    only a part of alpha. This one takes the worst case over how often clusters change.
    """
    from scipy.special import bdtrc, binom

    if clusters > _MOST_UNCONDITIONAL:
        return float(bdtrc(wins - 1, changed, 0.5))
    tail, mid_p = _tails(clusters)
    as_extreme = np.where(mid_p <= mid_p[changed, wins] * (1 + _TIE), tail, 0).max(axis=1)
    counts = np.arange(clusters + 1)
    rates = np.sin(np.linspace(0, np.pi / 2, 201))[:, None] ** 2
    chances = binom(clusters, counts) * rates**counts * (1 - rates) ** (clusters - counts)
    return min(1.0, float((chances @ as_extreme).max()))


@lru_cache(maxsize=8)
def _tails(clusters: int) -> tuple[Values, Values]:
    """By [changed, wins]: the chance of that many wins or more from a fair coin, and its mid-p."""
    from scipy.special import binom

    counts = np.arange(clusters + 1)
    mass = np.tril(binom(counts[:, None], counts)) * 0.5 ** counts[:, None]
    tail = np.cumsum(mass[:, ::-1], axis=1)[:, ::-1]
    return tail, tail - mass / 2
