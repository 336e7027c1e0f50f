"""What the name of a column says about its content."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

# `expected` is surely the ground truth, and `label` may be. `context` is given to the agent beside its input.
Role = Literal["expected", "label", "input", "context", "aside"]

_ROLES: dict[Role, str] = {
    # Bookkeeping, what some model answered earlier, and what would give the answer away.
    "aside": r"\b(u?u?id|index|idx|no|nr|number|unnamed|date|time|timestamp|created|updated|modified|notes?|comments?"
    r"|status|difficulty|model|actual|predicted|prediction|generated|explanation|rationale|reasoning|meta(data)?"
    r"|split|source|score|version)\b|#|^is ",
    "expected": r"\b(expected|ground ?truth|(truth|ideal|gold|golden)\b|(correct|true) \w)",
    "label": r"\b(answers?|label|target|outputs?|category|intent|response|completion|class)\b",
    "input": r"\b(inputs?|question|prompt|query|text|instruction|messages?|conversations?|sentence|body|problem)\b",
    "context": r"^(([a-h])|(option|choice) ?\w?|options|choices|context|passage|document|subject|premise|hypothesis"
    r"|(sentence|question|text)\d)$",
}
_PATTERNS = {role: re.compile(pattern) for role, pattern in _ROLES.items()}
# A longer one, or one that ends as a sentence does, is a cell of a table that has no header.
_MOST_WORDS = 4


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """A column's name without letter case, spaces and invisible marks: 'Ground Truth' is ground_truth."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def role_of(name: str) -> Role | None:
    phrase = _phrase(name)
    if len(phrase.split()) > _MOST_WORDS or name.rstrip().endswith((".", "?", "!")):
        return None
    return next((role for role, pattern in _PATTERNS.items() if pattern.search(phrase)), None)


def reads_like_a_header(cells: Sequence[str]) -> bool:
    roles = set(map(role_of, cells))
    return "input" in roles and bool(roles & {"expected", "label"})


def example_columns(names: Sequence[str]) -> dict[str, str]:
    """A `columns:` block for a message to show. Nothing is read by it."""
    spare = [name for name in names if name and role_of(name) != "aside"]
    example = {}
    for field, roles in (("input", ("input", "context", None)), ("ground_truth", ("expected", "label", None))):
        if found := [name for role in roles for name in spare if role_of(name) == role]:
            spare.remove(found[0])
            example[field] = found[0]
    return example


def _phrase(name: str) -> str:
    """'idealAnswer' and 'Ideal_answer:' are both 'ideal answer'."""
    return " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))
