"""Clusters of related cases, and their seeded division into train, validation and test."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from evaltune.spec.arrays import linked
from evaltune.spec.cases import Case
from evaltune.spec.identity import derive_seed, digest
from evaltune.spec.near_copies import near_copies

SPLIT_NAMES = ("train", "validation", "test")
# Starts the name of a cluster that near-copies were merged into.
_MERGED = "near-"
_LEAST_VALIDATION, _MOST_VALIDATION, _MOST_TEST = 0.3, 0.45, 0.2
_AMPLE_VALIDATION_CLUSTERS = 300


@dataclass(frozen=True)
class Splits:
    """Each is in drawing order: any first part of it is a fair sample, spread over labels and clusters."""

    train: tuple[Case, ...]
    validation: tuple[Case, ...] = ()
    test: tuple[Case, ...] = ()

    def as_json(self) -> dict[str, Any]:
        parts: dict[str, tuple[Case, ...]] = {name: getattr(self, name) for name in SPLIT_NAMES}
        names = {name: [case.name for case in cases] for name, cases in parts.items()}
        return {**names, "hashes": {name: suite_hash(cases) for name, cases in parts.items()}}


def suite_hash(cases: Iterable[Case]) -> str:
    return digest(sorted((case.id, case.group or "") for case in cases))


def clustered(cases: Sequence[Case]) -> list[Case]:
    """The cases with `group` naming their cluster: all that a shared input or group links, and their near-copies."""
    keys = exact_clusters(cases)
    if any(case.group is None for case in cases):
        keys = _with_near_copies(cases, keys)
    return [Case(c.id, c.name, c.turns, key, c.tags) for c, key in zip(cases, keys, strict=True)]


def near_copy_cases(cases: Iterable[Case]) -> list[Case]:
    """Those of the clustered cases whose cluster holds near-copies."""
    return [case for case in cases if (case.group or "").startswith(_MERGED)]


def exact_clusters(cases: Sequence[Case]) -> list[str]:
    """The name of each case's cluster, by shared inputs and groups alone."""
    parents: dict[str, str] = {}

    def root(key: str) -> str:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = parents[parent]
            key = parents[key]
        return key

    inputs = [digest([" ".join(turn.transcript.casefold().split()) for turn in case.turns]) for case in cases]
    for case, key in zip(cases, inputs, strict=True):
        if case.group is not None:
            # The smallest key names the cluster, whatever the order of the file.
            first, second = sorted((root(key), root(digest("group", case.group))))
            parents[second] = first
    return [root(key) if key in parents else key for key in inputs]


def _with_near_copies(cases: Sequence[Case], keys: list[str]) -> list[str]:
    copies = near_copies(cases)
    if np.array_equal(copies, np.arange(len(cases))):
        return keys
    # Clusters are numbered in the order of their names, so the lowest number does not depend on the file's order.
    prefixes = np.frombuffer(bytes.fromhex("".join(keys)), ">u8")[::2].astype(np.uint64)
    _, example, cluster = np.unique(prefixes, return_index=True, return_inverse=True)
    count = len(example)
    written = np.zeros(count, bool)
    written[cluster[[case.group is not None for case in cases]]] = True
    free = ~written[cluster]
    first_free = np.full(len(cases), count)
    np.minimum.at(first_free, copies[free], cluster[free])
    roots = linked(np.arange(count), cluster[free], first_free[copies[free]])
    # Copies with no `group` join one written group among them. Two written groups are never joined.
    joins = ~free & (first_free[copies] < count)
    group = np.full(count, count)
    np.minimum.at(group, roots[first_free[copies[joins]]], cluster[joins])
    roots = np.where(group[roots] < count, group[roots], roots)
    names = {root: _MERGED + keys[example[root]] for root in np.flatnonzero(np.bincount(roots) > 1).tolist()}
    return [names.get(root, key) for root, key in zip(roots[cluster].tolist(), keys, strict=True)]


def distinct(cases: Iterable[Case]) -> list[Case]:
    """Without exact copies, which would cost nothing and tell nothing."""
    first: dict[str, Case] = {}
    return [case for case in cases if first.setdefault(case.id, case) is case]


def count_clusters(cases: Iterable[Case]) -> int:
    return len({case.group for case in cases})


def default_shares(clusters: int) -> tuple[float, float, float]:
    """On a suite of a few hundred, the gate's power limits what ships far more than the size of train does."""
    validation = min(_MOST_VALIDATION, max(_LEAST_VALIDATION, _AMPLE_VALIDATION_CLUSTERS / clusters))
    test = _MOST_TEST - (validation - _LEAST_VALIDATION) / 3
    return 1 - validation - test, validation, test


def split_by_shares(cases: Sequence[Case], shares: Sequence[float], seed: int) -> Splits:
    clusters = _shuffled_clusters(cases, seed)
    count, whole = len(clusters), sum(shares)
    test = min(max(round(count * shares[2] / whole), int(shares[2] > 0)), max(0, count - 2))
    validation = min(max(round(count * shares[1] / whole), 1), count - test - 1)
    train = count - validation - test
    parts = clusters[:train], clusters[train : train + validation], clusters[train + validation :]
    return Splits(*(_drawing_order(part) for part in parts))


def split_by_files(files: Mapping[str, Sequence[Case]], seed: int) -> Splits:
    """A cluster that several files share stays in the most held-out of them."""
    taken: set[str | None] = set()
    parts = {}
    for name in reversed(SPLIT_NAMES):
        kept = [case for case in files[name] if case.group not in taken]
        taken.update(case.group for case in kept)
        parts[name] = in_drawing_order(kept, seed)
    return Splits(**parts)


def in_drawing_order(cases: Sequence[Case], seed: int) -> tuple[Case, ...]:
    return _drawing_order(_shuffled_clusters(cases, seed))


def _drawing_order(clusters: Sequence[Sequence[Case]]) -> tuple[Case, ...]:
    """Every cluster's first case, then every cluster's second: a new cluster tells more than a sibling."""
    ranked = [(rank, case) for cluster in clusters for rank, case in enumerate(cluster)]
    return tuple(case for _, case in sorted(ranked, key=lambda item: item[0]))


def _shuffled_clusters(cases: Sequence[Case], seed: int) -> list[list[Case]]:
    """Each label's clusters lie evenly along the order. Editing one case hardly moves the others."""
    members: dict[str | None, list[Case]] = defaultdict(list)
    for case in cases:
        members[case.group].append(case)
    for cluster in members.values():
        if len(cluster) > 1:
            cluster.sort(key=lambda case: (digest(seed, case.id), case.name))
    frequency = Counter(cluster[0].label for cluster in members.values())
    strata: dict[str | None, list[list[Case]]] = defaultdict(list)
    for key in sorted(members, key=lambda key: digest(seed, key)):
        label = members[key][0].label
        # An expected answer that no other cluster has is not a label.
        strata[label if frequency[label] > 1 else None].append(members[key])
    placed: list[tuple[float, list[Case]]] = []
    for label, stratum in strata.items():
        offset = derive_seed(seed, label) / 2**32
        placed += [((rank + offset) / len(stratum), cluster) for rank, cluster in enumerate(stratum)]
    return [cluster for _, cluster in sorted(placed, key=lambda item: item[0])]
