"""A few numbers for each case that tell how close its wording is to another's."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from evaltune.spec.arrays import Array, mixed, run_starts, totals
from evaltune.spec.words import CAPITAL, CLAUSE_END, DIGIT, LETTER, UNSPACED, Words, words_of

MIN_HASHES = 12
# A word belongs to the suite's frame if most cases have it, or more than this share and this number of them.
_FRAME_SHARE, _FRAME_CASES = 1 / 3, 15
_SKETCHED_WORDS = 64
_RARE_WORDS = 4
_TABLE_BITS = 22
# Small enough for the arrays to stay in the processor's cache.
_BATCH_CHARS = 400_000
_GREETINGS = """hi hello hey dear greetings morning afternoon evening thanks thank thx cheers regards sincerely wishes
    hallo danke grüße bonjour salut merci cordialement hola gracias saludos olá obrigado ciao grazie
    привет здравствуйте спасибо"""


class Sketches(NamedTuple):
    """A row for each case. Its own words are those that are not frame, names, numbers, greetings or in its answer."""

    # Hashes of the expected answer: whole, and without the names and numbers that it repeats from the input.
    whole_answer: Array
    answer: Array
    # Hashes of the words in any order: without numbers, and without names and greetings too.
    with_names: Array
    wording: Array
    # How many own words it has, with names and without.
    own_with_names: Array
    own: Array
    length: Array
    # The own words as a set of 256 bits, and their min-hashes.
    bits: Array
    min_hashes: Array
    # Its rarest words that some other case has too: the bit of each, and how many cases have it.
    rare_bits: Array
    rare_counts: Array


def sketch(inputs: Sequence[str], answers: Sequence[str]) -> Sketches:
    parts = list(batches(inputs, answers))
    words = [words_of(inputs[part]) for part in parts]
    # How many cases have each word.
    frequency = np.zeros(1 << _TABLE_BITS, np.int32)
    for batch in words:
        np.add.at(frequency, _slots(_distinct(_keys(batch)).astype(np.uint32)), np.int32(1))
    frame = min(len(inputs) / 2, max(_FRAME_SHARE * len(inputs), _FRAME_CASES))
    rows = [_sketch(words.pop(0), answers[part], frequency, frame) for part in parts]
    return Sketches(*map(np.concatenate, zip(*rows, strict=True)))


def batches(*columns: Sequence[str]) -> Iterator[slice]:
    sizes = np.cumsum(sum(np.fromiter(map(len, texts), np.int64, len(texts)) + 1 for texts in columns))
    starts = np.flatnonzero(run_starts(sizes // _BATCH_CHARS)).tolist()
    return (slice(start, end) for start, end in pairwise([*starts, len(sizes)]))


def is_greeting(words: Words) -> Array:
    """Marks words such as `thanks`, with the rest of a clause as short as `Thank you in advance`."""
    found: Array = _greetings().take(words.hash >> 16) == words.hash
    if found.any():
        ends = np.flatnonzero(words.has(CLAUSE_END))
        sizes = np.diff(ends, prepend=-1)
        greets = np.zeros(len(ends), bool)
        greets[np.searchsorted(ends, np.flatnonzero(found))] = True
        found |= np.repeat(greets & (sizes <= 4) & (2 * sizes < np.bincount(words.text)[words.text[ends]]), sizes)
    return found


def _sketch(words: Words, answers: Sequence[str], frequency: Array, frame: float) -> Sketches:
    count, text, cases_with = len(answers), words.text, frequency.take(_slots(words.hash))
    numeric, greeting, keys = words.has(DIGIT), is_greeting(words), _keys(words)
    # A code such as `x200` that several cases have is a word like any other.
    plain = ~(numeric & (~words.has(LETTER) | (cases_with == 1)) | words.is_name | greeting)
    expected = words_of(answers)
    expected_keys = _keys(expected)
    repeated = _among(expected_keys, np.sort(keys[numeric | words.is_name]))
    repeated &= expected.has(CAPITAL | DIGIT)
    whole_answer = totals(mixed(expected.hash), expected.text, count)
    answer = totals(np.where(repeated, 1, mixed(expected.hash)), expected.text, count)
    for index in np.flatnonzero(answer == 0).tolist():
        # An answer with no words, such as `+` or an emoji.
        whole_answer[index] = answer[index] = int.from_bytes(answers[index].encode()[:8])

    # `Ticket 17 is about billing` says nothing but its label. A long answer may well quote the question.
    label = expected_keys[np.bincount(expected.text, minlength=count)[expected.text] <= 4]
    telling = cases_with <= frame
    own, named = _distinct(keys[telling & plain]), _distinct(keys[telling & words.is_name])
    own, named = _without(own, label), _without(named, label)
    owners, hashes = (own >> 32).astype(np.int32), own.astype(np.uint32)
    sizes = np.bincount(owners, minlength=count)
    codes = _without(_distinct(keys[telling & plain & numeric]), label)
    with_names = sizes + _per_text(named, count) - _per_text(codes, count)
    # A character of a script without spaces says about half as much as a word.
    length = np.bincount(text, minlength=count) - np.bincount(text[words.has(UNSPACED)], minlength=count) // 2

    if sizes.max() > _SKETCHED_WORDS:
        # The smallest hashes are the same sample of words in texts that are alike.
        kept = np.arange(len(own)) - (np.cumsum(sizes) - sizes)[owners] < _SKETCHED_WORDS
        owners, hashes = owners[kept], hashes[kept]
    spread = mixed(words.hash)
    return Sketches(
        whole_answer,
        answer,
        totals(spread * ~numeric, text, count),
        totals(spread * plain, text, count),
        with_names,
        sizes,
        length,
        _bit_sets(owners, hashes, count),
        _min_hashes(owners, hashes, count),
        *_rarest(owners, hashes, frequency.take(_slots(hashes)), count),
    )


def _bit_sets(owners: Array, hashes: Array, count: int) -> Array:
    bits = np.zeros(count * 256, bool)
    bits[owners * 256 + (hashes & 255)] = True
    return np.packbits(bits).view(np.uint64).reshape(count, 4)


def _min_hashes(owners: Array, hashes: Array, count: int) -> Array:
    starts = np.flatnonzero(run_starts(owners))
    factors = (mixed(np.arange(1, MIN_HASHES + 1)) | 1).astype(np.uint32)
    found = np.zeros((count, MIN_HASHES), np.uint16)
    # The low bits, as the high bits of a minimum are mostly zeros.
    found[owners[starts]] = np.minimum.reduceat(factors[:, None] * hashes, starts, axis=1).T
    return found


def _rarest(owners: Array, hashes: Array, cases_with: Array, count: int) -> tuple[Array, Array]:
    keys = np.sort((owners.astype(np.int64) << 32 | cases_with << 8 | hashes & 255)[cases_with > 1])
    at = np.searchsorted(keys, np.arange(count) << 32)[:, None] + np.arange(_RARE_WORDS)
    found = np.append(keys, -1).take(at, mode="clip")
    found = np.where(found >> 32 == np.arange(count)[:, None], found, -1).astype(np.uint32)
    return found.astype(np.uint8), found >> 8


def _keys(words: Words) -> Array:
    keys: Array = words.text.astype(np.uint64) << 32 | words.hash
    return keys


def _per_text(keys: Array, count: int) -> Array:
    return np.bincount((keys >> 32).astype(np.int64), minlength=count)


def _slots(hashes: Array) -> Array:
    return (hashes >> (32 - _TABLE_BITS)).astype(np.intp)


def _distinct(keys: Array) -> Array:
    keys = np.sort(keys)
    return np.compress(run_starts(keys), keys)


def _among(keys: Array, ordered: Array) -> Array:
    if not len(ordered):
        return np.zeros(len(keys), bool)
    found: Array = ordered.take(np.searchsorted(ordered, keys), mode="clip") == keys
    return found


def _without(ordered: Array, keys: Array) -> Array:
    return np.delete(ordered, np.searchsorted(ordered, keys[_among(keys, ordered)]))


@cache
def _greetings() -> Array:
    """A hash table: each greeting's hash, at its top bits."""
    hashes, table = words_of([_GREETINGS]).hash, np.zeros(1 << 16, np.uint32)
    table[hashes >> 16] = hashes
    return table
