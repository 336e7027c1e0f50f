"""The words of many texts as arrays of hashes, fast enough for a million cases."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from evaltune.spec.arrays import Array, mixed

# What a word holds, and what stands between it and the next word.
LETTER, DIGIT, CAPITAL, UNSPACED, CLAUSE_END, SENTENCE_END = (1 << bit for bit in range(6))

_UNSPACED_SCRIPTS = re.compile("CJK|HIRAGANA|KATAKANA|THAI|LAO|KHMER|MYANMAR|TIBETAN")
_SENTENCE_ENDS = ".!?\n\u3002\uff01\uff1f\u061f\u0964"
_CLAUSE_ENDS = ',:;()[]"\u2014\u3001\uff0c\uff1a\u060c'
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


class Words(NamedTuple):
    """One entry for each word. In a script without spaces, each pair of neighbouring characters is a word."""

    text: Array
    hash: Array
    flags: Array
    is_name: Array

    def has(self, flag: int) -> Array:
        found: Array = (self.flags & flag) != 0
        return found


def words_of(texts: Sequence[str]) -> Words:
    """Capitals, punctuation and spacing leave the hashes as they are."""
    joined = " ".join(["", *texts, " " * 8])
    if joined.isascii():
        codes, raw = None, joined.encode()
        folded, kinds = (np.frombuffer(raw.translate(table), np.uint8) for table in _ascii_tables())
    else:
        codes = np.frombuffer(joined.encode("utf-32-le", "replace"), np.uint32)
        folded, kinds = _looked_up(codes)
    inside = folded != 0
    edges = np.flatnonzero(inside[1:] != inside[:-1]) + 1
    starts, ends = edges[::2].copy(), edges[1::2].copy()
    if codes is not None and (unspaced := (kinds & UNSPACED) != 0).any():
        breaks = unspaced[1:] | unspaced[:-1] | (inside[1:] != inside[:-1])
        starts, ends = np.flatnonzero(breaks & inside[1:]) + 1, np.flatnonzero(breaks & inside[:-1]) + 1
    flags = np.bitwise_or.reduceat(kinds, starts)
    # A word is known by its length and its first and last eight characters, each read as one integer.
    eights: Array = np.ndarray(len(folded) - 7, "<u8", folded, strides=(1,))
    lengths = ends - starts
    values = eights[starts] & _FIRST_BYTES[np.minimum(lengths, 8)]
    long = np.flatnonzero(lengths > 8)
    values[long] += mixed(eights[ends[long] - 8]) + lengths[long].astype(np.uint64)
    if codes is not None:
        at = starts[pairs := np.flatnonzero(flags & UNSPACED)]
        values[pairs] = codes[at].astype(np.uint64) << 32 | codes[at + 1] * ((kinds[at + 1] & UNSPACED) != 0)
    bounds = np.searchsorted(starts, np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 1))
    counts = np.diff(bounds, prepend=0)
    flags[bounds[counts > 0] - 1] |= CLAUSE_END | SENTENCE_END
    text = np.repeat(np.arange(len(texts), dtype=np.int32), counts)
    return Words(text, (mixed(values) >> 32).astype(np.uint32), flags, _names(flags, lengths, text, counts))


def _names(flags: Array, lengths: Array, text: Array, counts: Array) -> Array:
    capital = ((flags & (CAPITAL | DIGIT)) == CAPITAL) & (lengths > 1)
    closes = (flags & CLAUSE_END) != 0
    # The first word of a clause has a capital anyway. It is a name if it stands alone or before another one.
    names: Array = capital & (~np.roll(closes, 1) | closes | np.roll(capital, -1))
    # In a text that is nearly all in capitals, they mark nothing.
    found = np.flatnonzero(names)
    names[found] = (np.bincount(text[found], minlength=len(counts)) < 0.75 * counts)[text[found]]
    return names


def _looked_up(codes: Array) -> tuple[Array, Array]:
    present = np.flatnonzero(np.bincount(codes))
    table = np.zeros((2, present[-1] + 1), np.uint8)
    table[:, present] = np.array([_character(code) for code in present.tolist()]).T
    return table[0].take(codes), table[1].take(codes)


@cache
def _ascii_tables() -> list[bytes]:
    return [bytes(column) for column in zip(*map(_character, range(256)), strict=True)]


@cache
def _character(code: int) -> tuple[int, int]:
    """One byte for its lower case, which is 0 outside words, and its flags."""
    character = chr(code)
    category = unicodedata.category(character)
    if character in _SENTENCE_ENDS:
        return 0, CLAUSE_END | SENTENCE_END
    if category[0] not in "LMN":
        return 0, CLAUSE_END * (character in _CLAUSE_ENDS)
    lower = ord(character.casefold()[0])
    byte = lower if lower < 128 else 128 + lower % 127
    if category[0] == "N":
        return byte, DIGIT
    if _UNSPACED_SCRIPTS.match(unicodedata.name(character, "")):
        return byte, LETTER | UNSPACED
    return byte, LETTER | CAPITAL * character.isupper()
