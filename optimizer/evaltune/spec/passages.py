"""Tells long texts that are near-copies from different questions about one passage."""

from collections.abc import Sequence

import numpy as np

from evaltune.spec.arrays import Array, by_cluster, cluster_sizes, mixed
from evaltune.spec.sketches import batches, is_greeting
from evaltune.spec.words import DIGIT, SENTENCE_END, UNSPACED, words_of

_PASSAGE_WORDS = 25
_SAMPLE = 5
# Each passage that is searched for copies costs a few milliseconds, however few cases it has.
_MOST_PASSAGES, _FEWEST_CASES = 100, 12


def sharing_a_passage(chains: Array, clusters: Array, lengths: Array) -> list[Array]:
    """The largest sets of long texts that are similar, but that are not one cluster."""
    split = np.bincount(chains, clusters != chains)[chains] > 0
    wanted = split & (cluster_sizes(chains) >= _FEWEST_CASES) & (lengths[chains] >= _PASSAGE_WORDS)
    members, rank, sizes = by_cluster(chains, wanted)
    firsts = np.flatnonzero(rank == 0)
    return [members[firsts[at] : firsts[at] + sizes[at]] for at in np.argsort(-sizes, kind="stable")[:_MOST_PASSAGES]]


def without_passages(roots: Array, lengths: Array, inputs: Sequence[str]) -> Array:
    """Undoes the clusters of long texts in which most cases have a sentence of their own, such as a question."""
    members, rank, _ = by_cluster(roots, (cluster_sizes(roots) > 1) & (lengths[roots] >= _PASSAGE_WORDS))
    members = members[rank < _SAMPLE]
    clusters, texts = roots[members], [inputs[case] for case in members.tolist()]
    sizes, asking = np.bincount(clusters, minlength=len(roots)), np.zeros(len(members), bool)
    firsts = np.searchsorted(clusters, clusters)
    for part in batches(texts):
        # Whole clusters, so a batch may begin a little earlier.
        start, end = firsts[part.start], firsts[part.stop] if part.stop < len(texts) else part.stop
        if start < end:
            asking[start:end] = _has_own_sentence(texts[start:end], clusters[start:end], sizes[clusters[start:end]])
    return np.where((np.bincount(clusters, asking, len(roots)) > sizes / 2)[roots], np.arange(len(roots)), roots)


def _has_own_sentence(texts: Sequence[str], clusters: Array, sizes: Array) -> Array:
    """Whether each text has a sentence, other than a greeting, with many word pairs that most of its cluster lacks."""
    words = words_of(texts)
    sentence = np.cumsum(np.roll(words.has(SENTENCE_END), 1)) - 1
    pairs = np.flatnonzero(~(words.has(DIGIT | SENTENCE_END) | np.roll(words.has(DIGIT), -1)))
    text = words.text[pairs]
    keys = mixed(words.hash[pairs].astype(np.uint64) << 32 | words.hash[pairs + 1]) + clusters[text].astype(np.uint64)
    _, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    # A question may quote the passage, so what matters is how often a pair occurs beyond once in every text.
    beyond = counts[which] % sizes[text]
    new = (beyond > 0) & (beyond <= sizes[text] / 2) & ~(words.is_name[pairs] & words.is_name[pairs + 1])
    count = sentence[-1] + 1
    weight = np.where(words.has(UNSPACED)[pairs], 0.6, 1)
    new_pairs, all_pairs = (np.bincount(sentence[pairs], values, count) for values in (new * weight, weight))
    greets = np.bincount(sentence[is_greeting(words)], minlength=count) > 0
    own = (new_pairs >= 3) & (new_pairs >= 0.4 * all_pairs) & ~(greets & (all_pairs < 8))
    return np.bincount(words.text[own[sentence]], minlength=len(texts)) > 0
