"""What changed between two texts: by word for the page, and by line for Markdown."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher, unified_diff
from typing import Literal, NamedTuple

from evaltune.errors import counted
from evaltune.report.wording import abridged

# Matching is quadratic, so a longer block is shown as replaced whole.
_MOST_WORDS = 1500
# Below this share of common words, marking them would only be noise.
_LEAST_LIKENESS = 0.4
_CONTEXT_CHARS = 240


class Piece(NamedTuple):
    # A `gap` stands for unchanged text that is left out.
    kind: Literal["same", "del", "ins", "gap"]
    text: str


def word_diff(before: str, after: str) -> list[Piece]:
    old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    pieces: list[Piece] = []
    for tag, a, b, c, d in SequenceMatcher(None, old, new).get_opcodes():
        gone, come = "".join(old[a:b]), "".join(new[c:d])
        for piece in [Piece("same", gone)] if tag == "equal" else _by_word(gone, come):
            if pieces and pieces[-1].kind == piece.kind:
                pieces[-1] = Piece(piece.kind, pieces[-1].text + piece.text)
            elif piece.text:
                pieces.append(piece)
    return list(_folded(pieces))


def short_diff(before: str, after: str, most: int) -> Iterator[Piece]:
    """The start of `word_diff`, of about `most` characters."""
    room = most
    for kind, text in word_diff(before, after):
        if room <= 0:
            yield Piece("gap", "more is left out")
            return
        yield Piece(kind, shown := abridged(text, most // 3))
        # Its markup takes room too.
        room -= len(shown) + 10


def line_diff(before: str, after: str) -> str:
    return "\n".join(list(unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=2))[2:])


def _by_word(before: str, after: str) -> Iterator[Piece]:
    old, new = (re.findall(r"\s*\S+|\s+", text) for text in (before, after))
    head = _shared_start(old, new)
    tail = _shared_start(old[head:][::-1], new[head:][::-1])
    yield Piece("same", "".join(old[:head]))
    ending = "".join(old[len(old) - tail :])
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    matcher = SequenceMatcher(None, old, new)
    alike = max(len(old), len(new)) <= _MOST_WORDS and matcher.ratio() >= _LEAST_LIKENESS
    for tag, a, b, c, d in matcher.get_opcodes() if alike else [("replace", 0, len(old), 0, len(new))]:
        yield Piece("same" if tag == "equal" else "del", "".join(old[a:b]))
        if tag != "equal":
            yield Piece("ins", "".join(new[c:d]))
    yield Piece("same", ending)


def _shared_start(old: Sequence[str], new: Sequence[str]) -> int:
    unequal = (index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(unequal, min(len(old), len(new)))


def _folded(pieces: Sequence[Piece]) -> Iterator[Piece]:
    for index, (kind, text) in enumerate(pieces):
        if kind != "same" or len(text) <= 3 * _CONTEXT_CHARS:
            yield Piece(kind, text)
            continue
        head = text[:_CONTEXT_CHARS] if index else ""
        tail = text[-_CONTEXT_CHARS:] if index < len(pieces) - 1 else ""
        left_out = len(text) - len(head) - len(tail)
        yield from (Piece("same", head), Piece("gap", counted(left_out, "unchanged character")), Piece("same", tail))
