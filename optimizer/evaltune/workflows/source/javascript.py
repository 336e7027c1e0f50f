"""The strings, template literals, and sums and joined lists of them in JavaScript and TypeScript."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate
from typing import Any

import tree_sitter_typescript
from tree_sitter import Language, Node, Parser

from evaltune.workflows.source.literal import Literal, Span, as_list, as_sum, gap_before, mark_for, with_code

_TEXTS = ("string", "template_string")
# A string there is no value, or has other escapes.
_SKIPPED = ("import_statement", "literal_type", "template_literal_type", "jsx_attribute")
_ESCAPE = re.compile(r"\\(?:u\{([0-9a-fA-F]+)\}|u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(.))", re.DOTALL)
_LETTERS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "v": "\v", "0": "\0", "\n": ""}
_WRITTEN = {"\n": "\\n", "\r": "\\r", "\t": "\\t", "\\": "\\\\"}
# Tags that remove indentation, or nothing. They differ in how they read a backslash.
_KNOWN_TAGS = ("dedent", "outdent", "stripIndent", "String.raw")


@cache
def _parser(*, jsx: bool) -> Parser:
    grammar = tree_sitter_typescript.language_tsx if jsx else tree_sitter_typescript.language_typescript
    return Parser(Language(grammar()))


def literals(source: str, *, jsx: bool) -> Iterator[Literal]:
    """None from a file with a syntax error."""
    reader = _Reader(source)
    root = _parser(jsx=jsx).parse(reader.content).root_node
    waiting = [] if root.has_error else [root]
    while waiting:
        node = waiting.pop()
        terms = _terms(node)
        if (separator := _separator(node)) is not None:
            yield reader.text(node, node.named_children, separator)
        elif any(term.type in _TEXTS for term in terms):
            yield reader.text(node, terms)
            waiting += reversed([term for term in terms if term.type not in _TEXTS])
        elif node.type == "number":
            with suppress(ValueError):
                yield Literal(float(_text(node)), *reader.span(node), lambda value: [repr(value)], **reader.place(node))
        elif node.type not in _SKIPPED:
            waiting += reversed(node.named_children)


def _text(node: Node | None) -> str:
    return (node.text or b"").decode().replace("\r\n", "\n") if node else ""


def _context(node: Node) -> Iterator[str]:
    """A function's name comes before those of its variables, which more often tell of a result."""
    around = []
    while parent := node.parent:
        around.append(node := parent)
    for kinds in (("function_declaration", "method_definition"), ("variable_declarator",)):
        yield from (_text(each.child_by_field_name("name")) for each in around if each.type in kinds)


def _separator(node: Node) -> str | None:
    """For the list of texts in `[...].join("\\n")`."""
    if node.type == "array" and node.named_children and all(each.type in _TEXTS for each in node.named_children):
        call = node.parent and node.parent.parent
        rest = (call.text or b"")[node.end_byte - call.start_byte :].decode() if call else ""
        if found := re.fullmatch(r"""\s*\.join\((["'])([^"']*)\1\)""", rest):
            return _unescaped(found[2])
    return None


def _terms(node: Node) -> list[Node]:
    terms = []
    while node.type == "binary_expression" and _text(node.child_by_field_name("operator")) == "+":
        terms.append(node.children[-1])
        node = node.children[0]
    terms = [node, *reversed(terms)]
    # In `a + b + "c"`, the first two may be numbers.
    return terms if any(term.type in _TEXTS for term in terms[:2]) else []


def _unescaped(text: str) -> str:
    def character(found: re.Match[str]) -> str:
        digits = found[1] or found[2] or found[3]
        return chr(min(int(digits, 16), 0x10FFFF)) if digits else _LETTERS.get(found[4], found[4])

    # Two escapes may be the halves of one character.
    return _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class _Reader:
    def __init__(self, source: str) -> None:
        self._source, self.content = source, source.encode()
        # By byte: how many characters have begun before it.
        self._offsets = list(accumulate((byte & 0xC0 != 0x80 for byte in self.content), initial=0))

    def span(self, node: Node) -> Span:
        return self._offsets[node.start_byte], self._offsets[node.end_byte]

    def text(self, node: Node, terms: list[Node], separator: str | None = None) -> Literal:
        code: dict[str, str] = {}
        value, operands = "", {}
        for number, term in enumerate(terms):
            value += (separator or "") * bool(number)
            if term.type not in _TEXTS:
                operands[mark := mark_for(_text(term), code)] = _text(term)
                value += mark
                continue
            pieces = term.children[1:-1]
            value += _unescaped(
                "".join(mark_for(_text(p), code) if p.type == "template_substitution" else _text(p) for p in pieces)
            )
        start, end = self.span(node)
        is_tagged = node.parent and node.parent.type == "call_expression"
        tag = _text(node.parent.children[0]) if node.parent and is_tagged else ""
        quote = next(_text(term)[0] for term in terms if term.type in _TEXTS)
        spellings = partial(self._spellings, start, end, quote, tag, code, operands, separator)
        return Literal(value, start, end, spellings, code, **self.place(node))

    def place(self, node: Node) -> dict[str, Any]:
        place: dict[str, Any] = {"scopes": [], "context": list(_context(node))}
        is_direct = True
        while (parent := node.parent) and parent.type != "statement_block":
            if parent.type in ("call_expression", "new_expression", "object"):
                place["scopes"].append(self.span(parent))
            if is_direct and parent.type in ("binary_expression", "ternary_expression", "required_parameter"):
                place["is_default"] = True
            is_named = parent.type in ("pair", "variable_declarator", "assignment_expression")
            first = _text(parent.named_child(0)) if is_named and parent.named_child(0) != node else ""
            if is_direct and parent.type == "pair":
                place["key"], is_direct = first.strip("'\""), False
            if is_direct and parent.type in ("variable_declarator", "assignment_expression"):
                place["variable"], is_direct = first.rpartition(".")[2], False
            node = parent
        return place

    def _spellings(
        self,
        start: int,
        end: int,
        quote: str,
        tag: str,
        code: Mapping[str, str],
        operands: Mapping[str, str],
        separator: str | None,
        value: str,
    ) -> Iterator[str]:
        gap = gap_before(self._source, start, end)
        quoted = partial(_quoted, quote=quote, code=code)
        if separator is not None:
            written = as_list(value, separator, quoted, gap)
        else:
            written = as_sum(value, quoted, operands, " " if quote == "`" else gap)
        if not tag or (tag in _KNOWN_TAGS and "\\" not in written + self._source[start:end]):
            yield written


def _quoted(value: str, quote: str, code: Mapping[str, str]) -> str:
    quote = "`" if any(mark in value for mark in code) else quote

    def escaped(text: str) -> str:
        kept = "\n\t" if quote == "`" else ""
        text = "".join(
            c if c in kept else _WRITTEN.get(c, c if c.isprintable() else f"\\u{{{ord(c):x}}}") for c in text
        )
        text = text.replace(quote, "\\" + quote)
        return text.replace("${", "\\${") if quote == "`" else text

    return quote + with_code(value, escaped, code.__getitem__) + quote
