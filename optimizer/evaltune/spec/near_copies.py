"""Cases that ask the same thing in nearly the same words, and expect the same answer.

What an agent learns from one of them helps with the others and with nothing else, so they must not be split.
Every choice here rests on hashes of the content, so the order of the cases does not matter.
"""

from collections.abc import Sequence

import numpy as np

from evaltune.spec.arrays import Array, cluster_sizes, linked, mixed, run_starts
from evaltune.spec.cases import Case
from evaltune.spec.passages import sharing_a_passage, without_passages
from evaltune.spec.similar import FEWEST_WORDS, LARGE_SHARE, Similar
from evaltune.spec.sketches import Sketches, sketch

_ESTABLISHED_CLUSTER = 5
_DIGITS_AS_LETTERS = str.maketrans("0123456789", "ghijklmnop")


def near_copies(cases: Sequence[Case], *, within_passages: bool = True) -> Array:
    """For each case, the lowest index among its near-copies and itself."""
    inputs = [_asked(case) for case in cases]
    sketches = sketch(inputs, [_expected(case) for case in cases])
    # A single word that much of the suite has does not make a question.
    telling = (sketches.own != 1) | (sketches.rare_counts[:, 0] <= LARGE_SHARE * len(cases))
    answer, own = sketches.answer, sketches.own * telling
    own_with_names = sketches.own_with_names * (telling | (sketches.own_with_names > 1))
    found = _same_wording(np.arange(len(cases)), sketches.with_names, answer, own_with_names)
    if not np.array_equal(answer, sketches.whole_answer):
        # An order number may equal a number in the answer by chance.
        found = _same_wording(found, sketches.with_names, sketches.whole_answer, own_with_names)
    found = _same_wording(found, sketches.wording, answer, own * (own >= FEWEST_WORDS))

    chosen = _one_of_each_wording(cases, sketches)
    texts, lengths = [inputs[case] for case in chosen.tolist()], sketches.length[chosen]
    similar = Similar(Sketches(*(column[chosen] for column in sketches)), len(cases))
    close = without_passages(similar.close_clusters(), lengths, texts)
    found = linked(found, chosen, chosen[close])
    if within_passages and (parts := [chosen[part] for part in sharing_a_passage(similar.chains, close, lengths)]):
        # Among the cases that share a passage, it is the frame.
        inner = [part[near_copies([cases[case] for case in part.tolist()], within_passages=False)] for part in parts]
        found = linked(found, np.concatenate(parts), np.concatenate(inner))

    # Short questions are often alike by chance, but not most of a suite's. If they are, less evidence will do.
    loose = similar.loose_clusters((cluster_sizes(found) >= _ESTABLISHED_CLUSTER)[chosen])
    more = linked(found, chosen, chosen[without_passages(loose, lengths, texts)])
    more = _same_wording(more, sketches.wording, answer, own * (own < FEWEST_WORDS))
    return more if np.mean(cluster_sizes(more) > 1) > 0.5 else found


def _asked(case: Case) -> str:
    first = case.turns[0]
    if first.inputs:
        return "\n".join(map(str, first.inputs.values()))
    return first.transcript if len(case.turns) == 1 else case.transcript


def _expected(case: Case) -> str:
    last = case.turns[-1]
    if not (last.expected_tools or last.media or last.history):
        return last.ground_truth or ""
    # The same words about another image are another question. Letters, because sketches pass over numbers and ids.
    media = (each.sha.translate(_DIGITS_AS_LETTERS) for each in case.media)
    return " ".join([last.ground_truth or "", *(tool.name for tool in last.expected_tools or ()), *media])


def _same_wording(roots: Array, wording: Array, answer: Array, own: Array) -> Array:
    """Links the cases that differ only in what `wording` leaves out. `own` counts each case's own words."""
    cases = np.flatnonzero(own)
    _, form, form_sizes = np.unique(wording[cases], return_inverse=True, return_counts=True)
    form_size = form_sizes[form]
    shared = (form_size > 1) & ((own[cases] >= FEWEST_WORDS) | (form_size <= LARGE_SHARE * len(roots)))
    cases, form_size = cases[shared], form_size[shared]
    _, family, sizes = np.unique(mixed(wording[cases]) + answer[cases], return_inverse=True, return_counts=True)
    member = np.zeros(len(sizes), np.int64)
    member[family] = cases
    # Where the answer changes with the numbers, as in `What is 3 + 4?`, they are the question.
    copies = sizes[family] > form_size / 4
    return linked(roots, cases[copies], member[family[copies]])


def _one_of_each_wording(cases: Sequence[Case], sketches: Sketches) -> Array:
    """In the order of their content."""
    keys = mixed(mixed(sketches.wording) + sketches.answer) + sketches.bits @ mixed(np.arange(1, 5))
    ids = np.frombuffer(bytes.fromhex("".join([case.id for case in cases])), np.uint64)[::2]
    chosen = np.flatnonzero(sketches.own > 1)
    chosen = chosen[np.lexsort((ids[chosen], keys[chosen]))]
    return np.compress(run_starts(keys[chosen]), chosen)
