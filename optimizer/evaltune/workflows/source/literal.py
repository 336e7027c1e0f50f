"""A value that is written out in a file, whatever the file's language."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# Private-use characters. In a literal's text, each stands for an expression, such as an f-string's `{name}`.
_FIRST_MARK = 0x10F000
MARK = "[\U0010f000-\U0010f7ff]"
_RESERVED = re.compile("[\U0010f000-\U0010ffff]")

Span = tuple[int, int]


@dataclass(eq=False)
class Literal:
    # A text or a number.
    value: str | float
    # Its place in the file's text.
    start: int
    end: int
    # Ways to write another value in its place, the most natural first. None is trusted until it is read back.
    spellings: Callable[[Any], Iterable[str]]
    # The source of each expression in `value`, by its mark.
    code: Mapping[str, str] = field(default_factory=dict)
    # The variable that it is assigned to, and the keyword or key that it is the value of.
    variable: str = ""
    key: str = ""
    # The calls or blocks of keys that hold it, the innermost first.
    scopes: Sequence[Span] = ()
    # Other names that tell what it is for, such as that of its function. The nearest comes first.
    context: Sequence[str] = ()
    # It counts only if something else, such as an environment variable, is not set.
    is_default: bool = False
    # Its node in Python, or its path in YAML.
    node: Any = None

    def expanded(self, value: str | float) -> str | float:
        """With expressions in place of marks, so that two literals can be compared."""
        if not isinstance(value, str):
            return value
        return re.sub(MARK, lambda found: f"\U0010ffff{self.code.get(found[0])}\U0010ffff", value)


def mark_for(source: str, code: dict[str, str]) -> str:
    """Adds the expression to `code`, unless it is there."""
    mark = next((mark for mark, known in code.items() if known == source), chr(_FIRST_MARK + len(code)))
    code[mark] = source
    return mark


def has_reserved(text: str) -> bool:
    return bool(_RESERVED.search(text))


def with_code(value: str, text: Callable[[str], str], expression: Callable[[str], str]) -> str:
    pieces = re.split(f"({MARK})", value)
    return "".join(expression(piece) if number % 2 else text(piece) for number, piece in enumerate(pieces))


def as_sum(value: str, quoted: Callable[[str], str], operands: Mapping[str, str], gap: str) -> str:
    """Such as `"a" + name + "b"`. A text stands first or second, so that no two operands are added as numbers."""
    pieces = re.split(f"([{''.join(operands)}])", value) if operands else [value]
    terms = []
    for number, piece in enumerate(pieces):
        if number % 2:
            terms.append(operands[piece])
        elif piece or (number == 2 and not pieces[0]):
            terms += map(quoted, lines_of(piece) if "\n" in gap else [piece])
    return f" +{gap}".join(terms)


def as_list(value: str, separator: str, quoted: Callable[[str], str], gap: str) -> str:
    """The items that give `value` when they are joined."""
    items = f",{gap}".join(map(quoted, value.split(separator) if separator else lines_of(value)))
    return f"[{items}]" if gap == " " else f"[{gap}{items},{gap.removesuffix('    ')}]"


def lines_of(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n+|[^\n]+", text) or [""]


def gap_before(source: str, start: int, end: int) -> str:
    """What goes between two terms of the expression that stands there: a space, or a new line if it has several."""
    if "\n" not in source[start:end]:
        return " "
    line = source[source.rfind("\n", 0, start) + 1 : start]
    margin = line[: len(line) - len(line.lstrip())]
    return "\n" + margin + "    " * bool(line.strip())
