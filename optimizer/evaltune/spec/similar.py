"""Clusters of cases that have one expected answer and differ by a few words."""

import numpy as np

from evaltune.spec.arrays import Array, by_cluster, cluster_sizes, linked, mixed, run_starts
from evaltune.spec.sketches import MIN_HASHES, Sketches

# Fewer own words than this are a turn of phrase.
FEWEST_WORDS = 3
# A wording that more than this share of the suite has is a frame, unless the cases hardly differ.
LARGE_SHARE = 0.1
# Shares of their own words that two cases have in common.
_ALIKE, _SIMILAR, _VERY_SIMILAR = 0.4, 0.6, 0.88


class Similar:
    """Each method gives, for each case, the lowest index in its cluster."""

    def __init__(self, sketches: Sketches, suite_size: int) -> None:
        self._sketches, self._large = sketches, LARGE_SHARE * suite_size
        self._left, self._right, self._similarity = _alike_pairs(sketches)
        self.chains = self._linked(self._similarity >= _SIMILAR)

    def close_clusters(self) -> Array:
        """Cases that are similar and share a word that few other cases have, and cases that are very similar."""
        roots = self._around_a_core(self.chains, _SIMILAR, FEWEST_WORDS, rare_word=True)
        very = self._linked((self._similarity >= _VERY_SIMILAR) & (roots[self._left] != roots[self._right]))
        return linked(roots, np.arange(len(roots)), self._around_a_core(very, _SIMILAR, FEWEST_WORDS))

    def loose_clusters(self, established: Array) -> Array:
        """Cases that are merely alike. Two that are `established` in clusters are taken for different questions."""
        left, right = established[self._left], established[self._right]
        roots = self._around_a_core(self._linked(~(left & right)), 0.5, 2)
        # One chance link to another question spoils a cluster, so the rest get a second try with fewer links.
        rest = ~(left | right) & (self._similarity > 0.5) & (roots[self._left] != roots[self._right])
        return linked(roots, np.arange(len(roots)), self._around_a_core(self._linked(rest), 0.5, 2))

    def _linked(self, pairs: Array) -> Array:
        return linked(np.arange(len(self._sketches.bits)), self._left[pairs], self._right[pairs])

    def _around_a_core(self, roots: Array, similarity: float, fewest: int, *, rare_word: bool = False) -> Array:
        """Undoes chains: a cluster stays only if its cases are close to the words that most of them have."""
        members, rank, sizes = by_cluster(roots, cluster_sizes(roots) > 1)
        cluster, bits = np.cumsum(rank == 0) - 1, self._sketches.bits.take(members, axis=0)
        cores = _cores(bits, np.flatnonzero(rank == 0), sizes)
        core = cores.take(cluster, axis=0)
        own, shared = _count(bits), _count(bits & core)
        close = (shared >= fewest) & (shared >= similarity * np.maximum(own, _count(core)))
        # How many words a case may add to the core, on average.
        allowed = np.maximum(np.where(sizes > self._large, 1.5, 2.8), 0.15 * _count(cores))
        kept = (np.bincount(cluster, close) >= 0.75 * sizes) & (np.bincount(cluster, own - shared) <= allowed * sizes)
        if rare_word:
            bit = self._sketches.rare_bits[members]
            in_core = np.take_along_axis(core.view(np.uint8), bit >> 3, axis=1) << (bit & 7) >= 128
            # The more cases agree on the word, the less rare it needs to be.
            rare = self._sketches.rare_counts[members] <= (sizes**2 / 2)[cluster, None]
            kept &= np.bincount(cluster, (in_core & rare).any(axis=1)) >= sizes / 2
        result, members = np.arange(len(roots)), members[kept[cluster]]
        result[members] = roots[members]
        return result


def _alike_pairs(sketches: Sketches) -> list[Array]:
    """Sorting by min-hashes puts similar cases side by side, so each is compared with a fixed number of others."""
    bits, answer, sizes, found = sketches.bits, sketches.answer, _count(sketches.bits), []
    columns, index = np.ascontiguousarray(sketches.min_hashes.T), np.arange(len(bits), dtype=np.uint64)
    for turn in range(MIN_HASHES):
        first, second, third = (columns[(turn + step) % MIN_HASHES] for step in (0, 1, 5))
        # The index rides in the low bits, as sorting values is several times faster than argsort.
        keys = mixed(answer + first) >> 42 << 42 | (second >> 6).astype(np.uint64) << 32
        keys = np.sort(keys | (third >> 6).astype(np.uint64) << 22 | index)
        order = (keys & (1 << 22) - 1).astype(np.int32)
        at = np.flatnonzero(~run_starts(keys >> 42))
        left, right = order[at - 1], order[at]
        shared = _count(bits.take(left, axis=0) & bits.take(right, axis=0))
        similarity = shared / np.maximum(sizes[left], sizes[right]).astype(np.float32)
        at = np.flatnonzero((similarity >= _ALIKE) & (shared > 1))
        at = at[answer[left[at]] == answer[right[at]]]
        found.append((left[at], right[at], similarity[at]))
    return [np.concatenate(column) for column in zip(*found, strict=True)]


def _cores(bits: Array, firsts: Array, sizes: Array) -> Array:
    """The words that most of a cluster's cases have, or four of its first nine."""
    # `seen[n]` holds the words of more than n cases so far.
    seen = np.zeros((4, len(sizes), 4), np.uint64)
    for number in range(9):
        rows = np.flatnonzero(sizes > number)
        new = bits[firsts[rows] + number]
        seen[1:, rows] |= new & seen[:-1, rows]
        seen[0, rows] |= new
    return np.asarray(seen[np.minimum(sizes // 2, 3), np.arange(len(sizes))])


def _count(bits: Array) -> Array:
    first, second, third, fourth = np.bitwise_count(bits).T
    total: Array = first + second + third + fourth
    return total
