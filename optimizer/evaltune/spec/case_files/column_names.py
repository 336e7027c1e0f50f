"""What the name of a column says about its content."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

# `expected` is surely the ground truth, and `label` may be. So may `kind`, which as often only sorts the cases.
# `context` is given to the agent beside its input. Unless other names tell, a `remark` may be the input,
# and a `rating` the ground truth.
Role = Literal["expected", "label", "kind", "input", "context", "remark", "rating", "aside"]
SET_ASIDE = ("remark", "rating", "aside")

_RIGHT = r"(expected|ground ?truth|ideal|gold|golden|correct|true|best)"
# A name's last word says what it holds: an `answer type` is no answer, a `source text` is a text, and `text en` too.
_END = r"( (text|key|name|value|json|\d+|[a-z]{1,2}))?$"
_ANSWER = r"(answers?|labels?|target|outputs?|response|completion|solution|reply|result)"
_KIND = r"(category|intent|class)"
# The first that fits.
_ROLES: list[tuple[Role, str]] = [
    ("expected", rf"^{_RIGHT} ({_ANSWER}|{_KIND}){_END}|^(expected|ground ?truth|truth|ideal|gold|any ?of){_END}"),
    ("label", rf"^{_RIGHT} "),
    ("remark", r"^(notes?|comments?|source|description)$"),
    ("rating", r"\b(status|scores?)$|^model answer$"),
    # Bookkeeping, what some model answered earlier, and what would give the answer away.
    (
        "aside",
        r"\b(u?u?id|index|idx|no|nr|number|unnamed|date|time|timestamp|created|updated|modified|difficulty|model"
        r"|actual|predicted|prediction|generated|explanation|rationale|reasoning|meta(data)?|split|version|tokens"
        r"|author|annotator|reviewer|source file)\b|#|^is ",
    ),
    ("label", rf"\b({_ANSWER}|expected|truth|gold){_END}|^outputs? "),
    ("kind", rf"\b{_KIND}{_END}"),
    ("input", rf"\b(inputs?|question|prompt|query|text|instruction|message|sentence|body|problem){_END}|^inputs? "),
    (
        "context",
        r"^([a-h]|(option|choice) ?\w?|options|choices|context|passage|document|subject|premise|hypothesis"
        r"|(sentence|question|text)\d)$",
    ),
]
_PATTERNS = [(role, re.compile(pattern)) for role, pattern in _ROLES]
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
    return next((role for role, pattern in _PATTERNS if pattern.search(phrase)), None)


def reads_like_a_header(cells: Sequence[str]) -> bool:
    roles = set(map(role_of, cells))
    return "input" in roles and bool(roles & {"expected", "label", "kind"})


def example_columns(names: Sequence[str]) -> dict[str, str]:
    """A `columns:` block for a message to show. Nothing is read by it."""
    spare = [name for name in names if name and role_of(name) not in SET_ASIDE]
    example = {}
    for field, roles in (("input", ("input", "context", None)), ("ground_truth", ("expected", "label", "kind", None))):
        if found := [name for role in roles for name in spare if role_of(name) == role]:
            spare.remove(found[0])
            example[field] = found[0]
    return example


def _phrase(name: str) -> str:
    """'idealAnswer' and 'Ideal_answer (English):' are both 'ideal answer'."""
    name = re.sub(r"(?<=\w) \([^()]*\)", "", name)
    return " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))
