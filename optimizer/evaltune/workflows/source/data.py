"""The values of YAML, JSON and TOML files."""

import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

from evaltune.errors import EvaltuneError
from evaltune.spec.paths import Location
from evaltune.spec.yaml_edit import set_values
from evaltune.spec.yaml_tree import Node, compose
from evaltune.workflows.source.literal import Literal, Span

_NUMBER = re.compile(r"\d+(\.\d+)?")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"(\s*:)?|-?\d[\d.eE+-]*|[{}\[\]]')
_TOML_TOKEN = re.compile(
    r"""#.*|^(?P<table>\[.*)|(?P<key>[\w-]+)\s*=|(?P<value>\"\"\"(?:\\(?s:.)|[^\\])*?\"{3,5}|'''(?s:.)*?'{3,5}"""
    r"""|"(?:[^"\\]|\\.)*+"|'[^']*'|(?<![\w.:+-])(?:0|[1-9]\d*)(?:\.\d+)?(?![\w.:-]))""",
    re.MULTILINE,
)


def json_literals(source: str) -> list[Literal]:
    try:
        json.loads(source)
    except (ValueError, RecursionError):
        return []

    def spellings(value: Any) -> list[str]:
        return [json.dumps(value, ensure_ascii="\\u" in source and source.isascii()), json.dumps(value)]

    found: list[Literal] = []
    # Of each open bracket: where it stands, the key before it, and how many literals came before it.
    opened: list[tuple[int, str, int]] = []
    key = ""
    for token in _JSON_TOKEN.finditer(source):
        if token[1]:
            key = json.loads(token[0].rstrip(":"))
        elif token[0] in "{[":
            opened.append((token.start(), key, len(found)))
        elif token[0] in "}]":
            start, key, first = opened.pop()
            for literal in found[first:]:
                literal.scopes = [*literal.scopes, (start, token.end())]
        else:
            parent = opened[-1][1] if opened else ""
            found.append(Literal(json.loads(token[0]), *token.span(), spellings, key=f"{parent}.{key}".lstrip(".")))
    return found


def toml_literals(source: str) -> list[Literal]:
    def spellings(old: str, value: Any) -> Iterator[str]:
        if isinstance(value, str) and ("\n" in value or old.startswith(('"""', "'''"))):
            quotes = "'''" if old.startswith("'") else '"""'
            yield f"{quotes}\n{value}{quotes}"
            yield '"""\n{}"""'.format(re.sub(r'\\|"(?="|\Z)', r"\\\g<0>", value))
        yield from (json.dumps(value, ensure_ascii=False), json.dumps(value))

    found, table, key = [], "", ""
    try:
        tomllib.loads(source)
        tokens = list(_TOML_TOKEN.finditer(source))
        starts = [0, *(token.start() for token in tokens if token["table"]), len(source)]
        for token in tokens:
            table, key = (token["table"] or table).strip("[] \r"), token["key"] or key
            if written := token["value"]:
                scope = next(span for span in pairwise(starts) if token.start() < span[1])
                value, name = tomllib.loads(f"a = {written}")["a"], f"{table}.{key}".lstrip(".")
                found.append(Literal(value, *token.span(), partial(spellings, written), key=name, scopes=[scope]))
    except (ValueError, RecursionError):
        return []
    return found


def yaml_literals(source: str) -> Iterator[Literal]:
    """None from an agent file, such as a copy of a run's best.yaml."""
    with suppress(EvaltuneError):
        root = compose(source, "")
        if root and not (root.kind == "map" and {"steps", "target"} <= {key.text for key, _ in root.pairs()}):
            yield from _values(root, (), [])


def yaml_edits(source: str, literal: Literal, value: Any) -> Iterator[str]:
    """The whole file, since a value's form depends on what stands around it."""
    with suppress(EvaltuneError):
        yield set_values(source, {literal.node: value})


def _values(node: Node, at: Location, scopes: list[Span]) -> Iterator[Literal]:
    if node.kind == "scalar":
        value = float(node.text) if not node.style and _NUMBER.fullmatch(node.text) else node.text
        key = ".".join(step for step in at[-2:] if isinstance(step, str))
        yield Literal(value, node.start, node.end, lambda _: (), key=key, scopes=scopes, node=at)
    inner = partial(_values, scopes=[(node.start, node.end), *scopes])
    if node.kind == "map":
        for name, child in node.pairs():
            yield from inner(child, (*at, name.text))
    else:
        for index, child in enumerate(node.children):
            yield from inner(child, (*at, index))
