"""A value that is written out in a file, whatever the file's language."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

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


class Term(NamedTuple):
    start: int
    end: int
    value: str


@dataclass(frozen=True)
class Expression:
    """A text that code puts together from terms: adjacent strings, a sum, or a list that is joined."""

    source: str
    start: int
    end: int
    terms: Sequence[Term]
    # The source of each term that is no text, by its mark.
    operands: Mapping[str, str]
    # What a list is joined with.
    separator: str | None

    @property
    def value(self) -> str:
        return (self.separator or "").join(term.value for term in self.terms)

    @property
    def gap(self) -> str:
        """What goes between two terms: a space, or a new line if the expression has several."""
        if "\n" not in self.source[self.start : self.end]:
            return " "
        line = self.source[self.source.rfind("\n", 0, self.start) + 1 : self.start]
        margin = line[: len(line) - len(line.lstrip())]
        return "\n" + margin + "    " * bool(line.strip())

    def spellings(self, value: str, write: Callable[[str], str], comment: str) -> Iterator[str]:
        """First with the unchanged terms at both ends as they stand, then with all anew. Both keep the comments."""
        for first, last, changed in dict.fromkeys([self._changed(value), (0, len(self.terms) - 1, value)]):
            terms = self.terms[first : last + 1]
            between = "\n".join(self.source[a.end : b.start] for a, b in pairwise(terms))
            comments = "".join(found + self.gap for found in re.findall(comment, between))
            is_all = len(terms) == len(self.terms) and self.separator is None
            before = "" if is_all else self.source[self.start : terms[0].start]
            after = "" if is_all else self.source[terms[-1].end : self.end]
            yield (before + comments + write(changed) + after).replace("\r\n", "\n")

    def _changed(self, value: str) -> tuple[int, int, str]:
        """The first and last term that must change, and what they must then give."""
        first, last, separator = 0, len(self.terms) - 1, self.separator or ""
        while first < last and value[:-1].startswith(head := self.terms[first].value + separator):
            first, value = first + 1, value.removeprefix(head)
        while first < last and value[1:].endswith(tail := separator + self.terms[last].value):
            last, value = last - 1, value.removesuffix(tail)
        return first, last, value

    def as_sum(self, value: str, quoted: Callable[[str], str], gap: str) -> str:
        """Such as `"a" + name + "b"`. A text stands first or second, so that no two operands are added as numbers."""
        pieces = re.split(f"([{''.join(self.operands)}])", value) if self.operands else [value]
        terms = []
        for number, piece in enumerate(pieces):
            if number % 2:
                terms.append(self.operands[piece])
            elif piece or (number == 2 and not pieces[0]):
                terms += map(quoted, lines_of(piece) if "\n" in gap else [piece])
        return f" +{gap}".join(terms)

    def as_items(self, value: str, quoted: Callable[[str], str]) -> str:
        """Those of a list that give `value` when they are joined."""
        return f",{self.gap}".join(map(quoted, value.split(self.separator) if self.separator else lines_of(value)))


def lines_of(text: str) -> list[str]:
    """Pieces that each fit on a line of code. A long line is broken after a space."""
    return re.findall(r".{0,80}\n+|.{1,80}\Z|.{0,80} |[^ \n]+\n*", text) or [""]
