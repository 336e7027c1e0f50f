"""Applies the Applier's itemised edits. Whatever they do not name stays byte for byte."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from evaltune.spec.clipping import clipped

# In a quotation, it stands for the middle of a long passage.
GAP = "[...]"

# How models mark a part that they have not written out.
_OMISSION = re.compile(
    r"\[ ?(?:\.\.\.|…) ?\]|[\[(<][-!.… ]*(?:the )?(?:rest|remainder|remaining|other|existing|previous)\b[^\n\])>]{0,60}"
    r"\b(?:unchanged|the same|as before|omitted)[-.… ]*[\])>]",
    re.IGNORECASE,
)
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


class Edited(NamedTuple):
    text: str
    # Why each edit that was left out could not be made.
    problems: list[str]


class _MisquotedError(Exception):
    """A quotation does not point to one passage."""


def apply_edits(text: str, edits: Sequence[Any]) -> Edited:
    """Each edit quotes `text` as it is now, so none depends on another. An empty quotation adds at the end."""
    spans: list[tuple[int, int, str]] = []
    added, problems = [], []
    for edit in edits:
        old, new = (edit.get("old_text", ""), edit.get("new_text")) if isinstance(edit, dict) else (None, None)
        if not isinstance(old, str) or not isinstance(new, str):
            problems.append("an edit lacks old_text or new_text")
        elif not old.strip():
            added.append(new)
        else:
            try:
                span = _replacement(text, _with_line_ends(old, text), _with_line_ends(new, text))
            except _MisquotedError as error:
                problems.append(str(error))
                continue
            if any(start < span[1] and span[0] < end for start, end, _ in spans):
                problems.append(f"{clipped(old, 80)!r} overlaps another edit")
            else:
                spans.append(span)
                problems += _omissions(new, text[span[0] : span[1]], is_abridged=GAP in old)
    for start, end, new in sorted(spans, reverse=True):
        text = text[:start] + new + text[end:]
    return Edited(with_lines(text, added), problems)


def rewritten(text: str, whole: str) -> Edited:
    """As `apply_edits`, for a reply that gives the whole new text."""
    return Edited(_with_line_ends(whole, text), _omissions(whole, text))


def with_lines(text: str, lines: Sequence[str]) -> str:
    """A line keeps its indent, and a blank line before it."""
    ending = text[len(text.rstrip()) :].lstrip(" \t")
    added = [_with_line_ends(re.sub(r"\A(?: (?! )|\r?\n)", "", line.rstrip()), text) for line in lines]
    return line_end(text).join(filter(None, [text.removesuffix(ending), *added])) + ending


def line_end(text: str) -> str:
    return "\r\n" if 0 < text.count("\r\n") == text.count("\n") else "\n"


def _with_line_ends(new: str, text: str) -> str:
    """`new` with the line ends of `text`, unless those are mixed."""
    is_mixed = 0 < text.count("\r\n") < text.count("\n")
    return new if is_mixed else re.sub(r"\r?\n", line_end(text), new)


def _omissions(new: str, old: str, *, is_abridged: bool = False) -> list[str]:
    """`is_abridged` says that `old` was quoted with a gap."""
    # In a text that has grown, such a mark is most likely meant, as in a JSON example.
    if len(new) >= len(old) and not is_abridged:
        return []
    marks = dict.fromkeys(mark for mark in _OMISSION.findall(new) if new.count(mark) > old.count(mark))
    return [f"new_text has {mark!r} in place of words that it must write out" for mark in marks]


def _replacement(text: str, old: str, new: str) -> tuple[int, int, str]:
    """Models copy line breaks, indents and quotation marks loosely, so an exact match is only preferred."""
    if old in text:
        return *_only(old, re.escape(old), text), new
    opening, gap, closing = old.partition(GAP)
    if gap and not (opening.strip() and closing.strip()):
        raise _MisquotedError(f"{clipped(old, 80)!r} needs words on both sides of {GAP}")
    plain = text.translate(_STRAIGHT_QUOTES)
    start, end = _only(opening, _loosely(opening), plain)
    if gap:
        # To take the nearest of several ends would be a guess at how much to cut.
        end += _only(closing, _loosely(closing), plain[end:])[1]
    # The space around the passage is not part of the match, and stays in the text.
    return start, end, new.removeprefix(old.removesuffix(old.lstrip())).removesuffix(old.removeprefix(old.rstrip()))


def _loosely(quotation: str) -> str:
    return r"\s+".join(map(re.escape, quotation.translate(_STRAIGHT_QUOTES).split()))


def _only(quotation: str, pattern: str, text: str) -> tuple[int, int]:
    """Matches that overlap count too, as those of two lines do among three equal ones."""
    spans = [match.span(1) for match in re.finditer(f"(?=({pattern}))", text)]
    if len(spans) != 1:
        raise _MisquotedError(f"{clipped(quotation.strip(), 80)!r} is in the text {len(spans)} times, not once")
    return spans[0]
