"""The strings, template literals, and sums and joined lists of them in JavaScript and TypeScript."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate
from typing import Any

import tree_sitter_typescript
from tree_sitter import Language, Node, Parser

from evaltune.workflows.source.literal import Expression, Literal, Span, Term, mark_for, with_code

_TEXTS = ("string", "template_string")
# A string there is no value, or has other escapes.
_SKIPPED = ("import_statement", "literal_type", "template_literal_type", "jsx_attribute")
_ESCAPE = re.compile(r"\\(?:u\{([0-9a-fA-F]+)\}|u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(.))", re.DOTALL)
_LETTERS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "v": "\v", "0": "\0", "\n": ""}
_WRITTEN = {"\n": "\\n", "\r": "\\r", "\t": "\\t", "\\": "\\\\"}
# Tags that remove indentation, or nothing. They differ in how they read a backslash.
_KNOWN_TAGS = ("dedent", "outdent", "stripIndent", "String.raw")

_COMMENT = r"//[^\r\n]*|/\*(?s:.)*?\*/"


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
            yield reader.text(node, _items(node), separator)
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
    if node.type == "array" and _items(node) and all(each.type in _TEXTS for each in _items(node)):
        call = node.parent and node.parent.parent
        rest = (call.text or b"")[node.end_byte - call.start_byte :].decode() if call else ""
        if found := re.fullmatch(r"""\s*\.join\((["'])([^"']*)\1\)""", rest):
            return _unescaped(found[2])
    return None


def _items(node: Node) -> list[Node]:
    return [each for each in node.named_children if each.type != "comment"]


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

    def text(self, node: Node, nodes: list[Node], separator: str | None = None) -> Literal:
        code: dict[str, str] = {}
        terms, operands = [], {}
        for each in nodes:
            if each.type in _TEXTS:
                pieces = ((_text(piece), piece.type == "template_substitution") for piece in each.children[1:-1])
                value = _unescaped("".join(mark_for(text, code) if is_code else text for text, is_code in pieces))
            else:
                operands[value := mark_for(_text(each), code)] = _text(each)
            terms.append(Term(*self.span(each), value))
        whole = Expression(self._source, *self.span(node), terms, operands, separator)
        tag = _text(node.parent.children[0]) if node.parent and node.parent.type == "call_expression" else ""
        quote = next(_text(each)[0] for each in nodes if each.type in _TEXTS)
        spellings = partial(_spellings, whole, quote, tag, code)
        return Literal(whole.value, whole.start, whole.end, spellings, code, **self.place(node))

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


def _spellings(whole: Expression, quote: str, tag: str, code: Mapping[str, str], value: str) -> Iterator[str]:
    def write(value: str) -> str:
        quoted = partial(_quoted, quote=quote, code=code)
        if whole.separator is not None:
            return whole.as_items(value, quoted)
        return whole.as_sum(value, quoted, " " if quote == "`" else whole.gap)

    for written in whole.spellings(value, write, _COMMENT):
        if not tag or (tag in _KNOWN_TAGS and "\\" not in written + whole.source[whole.start : whole.end]):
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
