"""Applies the Applier's itemised edits. Whatever they do not name stays byte for byte."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from evaltune.spec.clipping import clipped

# In a quotation, it stands for the middle of a long passage.
GAP = "[...]"


class Edited(NamedTuple):
    text: str
    # Why each edit that was left out could not be made.
    problems: list[str]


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
        elif len(found := _find(old, text)) != 1:
            problems.append(f"{clipped(old, 80)!r} is in the text {len(found)} times, not once")
        elif any(start < found[0][1] and found[0][0] < end for start, end, _ in spans):
            problems.append(f"{clipped(old, 80)!r} overlaps another edit")
        else:
            spans.append((*found[0], new))
    for start, end, new in sorted(spans, reverse=True):
        text = text[:start] + new + text[end:]
    return Edited(with_lines(text, added), problems)


def with_lines(text: str, lines: Sequence[str]) -> str:
    body = text.rstrip()
    return "\n".join(filter(None, [body, *(line.strip() for line in lines)])) + text[len(body) :]


def _find(quotation: str, text: str) -> list[tuple[int, int]]:
    """Models copy line breaks and indents loosely, so an exact match is only preferred."""
    if quotation in text:
        return [match.span() for match in re.finditer(re.escape(quotation), text)]
    opening, _, closing = (r"\s+".join(map(re.escape, part.split())) for part in quotation.partition(GAP))
    if not opening:
        return []
    return [match.span() for match in re.finditer(f"{opening}.*?{closing}", text, re.DOTALL)]
