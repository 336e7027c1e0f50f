"""Operations on NumPy arrays that finding near-copies is built from."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def mixed(values: Array) -> Array:
    """A 64-bit hash of each integer, the same in every process."""
    result: Array = values.astype(np.uint64)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        result *= np.uint64(factor)
        result ^= result >> 32
    return result


def totals(values: Array, owners: Array, count: int) -> Array:
    """The sum of each owner's values, for sorted `owners`. Hashes are added without rounding."""
    running = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(values, out=running[1:], dtype=np.uint64)
    return np.diff(running[np.searchsorted(owners, np.arange(count + 1, dtype=owners.dtype))])


def run_starts(values: Array) -> Array:
    """True where a value differs from the one before it."""
    starts = np.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    return starts


def linked(roots: Array, left: Array, right: Array) -> Array:
    """Union-find on arrays: `roots` gives each item's lowest linked index, and the pairs add links."""
    roots = roots.copy()
    while (apart := roots[left] != roots[right]).any():
        left, right = roots[left[apart]], roots[right[apart]]
        np.minimum.at(roots, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(higher := roots[roots], roots):
            roots = higher
    return roots


def by_cluster(roots: Array, wanted: Array) -> tuple[Array, Array, Array]:
    """The wanted items by cluster, the rank of each in its cluster, and the clusters' sizes."""
    members = np.flatnonzero(wanted)
    members = np.sort(roots[members] << 32 | members) & 0xFFFFFFFF
    firsts = np.flatnonzero(run_starts(roots[members]))
    sizes = np.diff(firsts, append=len(members))
    return members, np.arange(len(members)) - np.repeat(firsts, sizes), sizes


def cluster_sizes(roots: Array) -> Array:
    """For each item, the size of its cluster."""
    sizes: Array = np.bincount(roots)[roots]
    return sizes
