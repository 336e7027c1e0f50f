"""Python's string literals, f-strings, and sums and joined lists of them."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from evaltune.workflows.source.literal import Expression, Literal, Span, Term, lines_of, mark_for, with_code

_OPENING = re.compile(r"""\(*\s*([A-Za-z]{0,2})('''|\"\"\"|'|")(\\\r?\n)?""")
_COMMENT = r"#[^\r\n]*"
_STRING = re.compile(rf"""{_COMMENT}|[A-Za-z]{{0,2}}('''|\"\"\"|'|")(?:\\(?s:.)|(?s:.))*?\1""")
_ATOMS = ast.Name | ast.Attribute | ast.Call | ast.Subscript


def parse(source: str) -> ast.Module | None:
    """Each node gets its `parent`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None
    for node in ast.walk(tree):
        for child in ast.iter_child_nodes(node):
            vars(child)["parent"] = node
    return tree


def parent_of(node: ast.AST) -> Any:
    return vars(node).get("parent")


def name_of(node: ast.AST) -> str:
    """The last name in `a` or `a.b`."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def literals(source: str, tree: ast.Module) -> Iterator[Literal]:
    reader = _Reader(source)
    waiting: list[ast.AST] = [tree]
    while waiting:
        node = waiting.pop()
        terms = _terms(node)
        if (separator := _separator(node)) is not None:
            yield reader.text(node, list(ast.iter_child_nodes(node))[:-1], separator)
        elif any(map(_is_text, terms)):
            yield reader.text(node, terms)
            waiting += reversed([term for term in terms if not _is_text(term)])
        elif isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            yield Literal(node.value, *reader.span(node), lambda value: [repr(value)], **reader.place(node))
        else:
            waiting += reversed(list(ast.iter_child_nodes(node)))


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def _separator(node: ast.AST) -> str | None:
    """For the list of texts in `"\\n".join([...])`."""
    if isinstance(node, ast.List) and node.elts and all(map(_is_text, node.elts)):
        match parent_of(node):
            case ast.Call(func=ast.Attribute(value=ast.Constant(value=str(separator)), attr="join")):
                return separator
    return None


def _terms(node: ast.AST) -> list[ast.AST]:
    terms: list[ast.AST] = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        terms.append(node.right)
        node = node.left
    return [node, *reversed(terms)]


class _Reader:
    def __init__(self, source: str) -> None:
        self._source = source
        self._lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n|$)", source)
        self._starts = [0, *accumulate(map(len, self._lines))]

    def span(self, node: Any) -> Span:
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def _offset(self, line: int, column: int) -> int:
        # Columns count the bytes of UTF-8.
        return self._starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())

    def text(self, node: ast.AST, nodes: list[ast.AST], separator: str | None = None) -> Literal:
        code: dict[str, str] = {}
        terms, operands = [], {}
        for each in nodes:
            start, end = self.span(each)
            if _is_text(each):
                value = _value(each, code)
            else:
                written = self._source[start:end].replace("\r\n", "\n")
                written = written if isinstance(each, _ATOMS) else f"({written})"
                operands[value := mark_for(written, code)] = written
            terms.append(Term(start, end, value))
        whole = Expression(self._source, *self.span(node), terms, operands, separator)
        return Literal(whole.value, whole.start, whole.end, partial(_spellings, whole, code), code, **self.place(node))

    def place(self, node: ast.AST) -> dict[str, Any]:
        place: dict[str, Any] = {"node": node, "scopes": [], "context": list(_context(node))}
        is_direct = True
        while (parent := parent_of(node)) and not isinstance(node, ast.stmt):
            if isinstance(parent, ast.Call | ast.Dict):
                place["scopes"].append(self.span(parent))
            is_lookup = isinstance(parent, ast.Call) and name_of(parent.func) in ("get", "getenv")
            if is_direct and (is_lookup or isinstance(parent, ast.BoolOp | ast.IfExp | ast.arguments)):
                place["is_default"] = True
            if is_direct and (key := key_of(node, parent)) is not None:
                place["key"], is_direct = key, False
            if is_direct and isinstance(parent, ast.Assign | ast.AnnAssign):
                place["variable"] = name_of(parent.targets[0] if isinstance(parent, ast.Assign) else parent.target)
            node = parent
        return place


def _value(node: Any, code: dict[str, str]) -> str:
    pieces = node.values if isinstance(node, ast.JoinedStr) else [node]
    return "".join(str(p.value) if isinstance(p, ast.Constant) else mark_for(_field(p), code) for p in pieces)


def _adjacent(source: str, term: Term, code: Mapping[str, str]) -> list[Term]:
    """The strings that stand side by side in a term. Python's parser shows them as one."""
    with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        found = (each for each in _STRING.finditer(source, term.start, term.end) if each[1])
        terms = [Term(*each.span(), _value(ast.parse(each[0], mode="eval").body, dict(code))) for each in found]
        if terms and "".join(each.value for each in terms) == term.value:
            return terms
    return [term]


def _spellings(whole: Expression, code: Mapping[str, str], value: str) -> Iterator[str]:
    if whole.separator is None:
        whole = replace(whole, terms=[each for term in whole.terms for each in _adjacent(whole.source, term, code)])
    openings = (_OPENING.match(whole.source, term.start) for term in whole.terms)
    prefix, quote, continued = next((found.groups() for found in openings if found), ("", '"', None))
    fields = "".join(source for mark, source in code.items() if mark in value and mark not in whole.operands)
    if len(quote) == 1 and "\n" in value and whole.gap == " " and not whole.operands and whole.separator is None:
        quote *= 3

    def write(quote: str, value: str, *, raw: bool) -> str:
        quoted = partial(_quoted, quote=quote, code=code, continued=bool(continued), raw=raw)
        gap = whole.gap if len(quote) == 1 else " "
        if whole.separator is not None:
            return whole.as_items(value, quoted)
        if whole.operands:
            return whole.as_sum(value, quoted, gap)
        return quoted(value) if gap == " " else gap.join(map(quoted, lines_of(value)))

    may_be_raw = "r" in prefix.lower() and re.sub(r"[\n\t]", "", value).isprintable()
    # Before Python 3.12, an f-string's fields cannot hold its own quote.
    for each in (each for each in dict.fromkeys([quote, '"', "'", '"""', "'''"]) if each not in fields):
        for raw in dict.fromkeys([may_be_raw, False]):
            for written in whole.spellings(value, partial(write, each, raw=raw), _COMMENT):
                yield from (written, f"({written})")


def _context(node: ast.AST) -> Iterator[str]:
    """A function's name comes before those of its variables, which more often tell of a result."""
    targets = []
    while node := parent_of(node):
        if isinstance(node, ast.Assign):
            targets.append(name_of(node.targets[0]))
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
    yield from targets


def key_of(node: ast.AST, parent: ast.AST) -> str | None:
    if isinstance(parent, ast.keyword):
        return parent.arg or ""
    if isinstance(parent, ast.Dict):
        key = next((key for key, value in zip(parent.keys, parent.values, strict=True) if value is node), None)
        return str(key.value) if isinstance(key, ast.Constant) else ""
    return None


def _field(node: Any) -> str:
    return ast.unparse(ast.JoinedStr([node]))[1:].strip("'\"")


def _quoted(value: str, quote: str, code: Mapping[str, str], *, continued: bool, raw: bool) -> str:
    has_fields, is_long = any(mark in value for mark in code), len(quote) > 1
    # In triple quotes, only a quote that another one follows, or the last character, could end the text.
    quotes = f"{quote[0]}(?={quote[0]}|$)" if is_long else quote

    def escaped(text: str) -> str:
        if not raw:
            kept = "\n\t" if is_long else ""
            text = "".join(c if c in kept or (c.isprintable() and c != "\\") else ascii(c)[1:-1] for c in text)
            text = re.sub(quotes, r"\\\g<0>", text)
        return text.replace("{", "{{").replace("}", "}}") if has_fields else text

    first = "\\\n" * (continued and is_long and not raw)
    return f"{'r' * raw}{'f' * has_fields}{quote}{first}{with_code(value, escaped, code.__getitem__)}{quote}"
