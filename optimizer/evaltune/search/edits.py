"""The edits between two texts, by sentence and line, and a three-way merge of them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

_ENDS = ".!?\u3002\uff01\uff1f"
# A sentence keeps the space before it, so adding one at the end changes no other. "1. " and "e.g. x" end none.
_BOUNDARY = re.compile(r"(?<=\D[.!?])(?= +[^\sa-z])|(?<=[\u3002\uff01\uff1f])(?=\S)|(?<=\S)(?=[ \t\r]*\n)")


class Edit(NamedTuple):
    """Puts `new` in place of the sentences from `start` to `end`. If those are equal, it only adds."""

    start: int
    end: int
    new: tuple[str, ...]


def merge(base: str, ours: str, theirs: str) -> str | None:
    """`base` with the edits of both. None if they change the same sentence in different ways."""
    sentences = _sentences(base)
    own = list(_edits(sentences, ours))
    edits = sorted([*own, *(edit for edit in _edits(sentences, theirs) if edit not in own)], key=lambda edit: edit[:2])
    if any(second.start < first.end for first, second in pairwise(edits)):
        return None
    return _applied(sentences, edits)


def without_each_edit(old: str, new: str) -> list[str]:
    """For each edit from `old` to `new`, the text with all the others."""
    sentences = _sentences(old)
    edits = list(_edits(sentences, new))
    return [_applied(sentences, edits[:index] + edits[index + 1 :]) for index in range(len(edits))]


def _sentences(text: str) -> list[str]:
    return _BOUNDARY.split(text)


def _edits(old: Sequence[str], text: str) -> Iterator[Edit]:
    new = _sentences(text)
    for kind, start, end, first, last in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        added = tuple(new[first:last])
        # Lines that are not all whole sentences, as in a JSON example or under a heading, only make sense together.
        if kind == "insert" and all(sentence.endswith(tuple(_ENDS)) for sentence in added):
            yield from (Edit(start, end, (sentence,)) for sentence in added)
        elif kind != "equal":
            yield Edit(start, end, added)


def _applied(sentences: Sequence[str], edits: Iterable[Edit]) -> str:
    parts: list[str] = []
    done = 0
    for edit in edits:
        parts += [*sentences[done : edit.start], *edit.new]
        done = edit.end
    return "".join([*parts, *sentences[done:]])
