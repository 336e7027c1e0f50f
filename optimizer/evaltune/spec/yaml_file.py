"""Reads YAML as its author meant it: version 1.2 scalars, and users' text exactly as typed."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evaltune.spec.files import MB, read_text
from evaltune.spec.yaml_tree import TEXT_KEYS, TEXT_LIST_KEYS, Node, compose, entries

MAX_YAML_BYTES = 64 * MB
# Users choose the keys inside these, so a key's name says nothing about its value.
FREE_FORM_KEYS = frozenset({"params", "turn_config", "args", "response_format", "parameters", "loss"})

_NULLS = ("", "~", "null")
_WORDS: dict[str, Any] = {
    spelling: value
    for word, value in {"null": None, "true": True, "false": False}.items()
    for spelling in (word, word.title(), word.upper())
}
_NUMBER = re.compile(
    r"(?P<int>[-+]?(0|[1-9][0-9]{0,999})|0x[0-9a-fA-F]{1,999}|0o[0-7]{1,999})"
    r"|(?P<float>[-+]?((0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+|(0|[1-9][0-9]*)(?=[eE]))([eE][-+]?[0-9]+)?)"
    r"|(?P<special>[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))"
)


class TypedNumber(float):
    """A number in a case, which prints as it was typed."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path, limit=MAX_YAML_BYTES), str(path))


def parse_yaml(text: str, source: str, *, meaning: Callable[[str], str] = str, all_cases: bool = False) -> Any:
    """Plain data in which nothing is shared and every key is text.

    `meaning` gives the standard name of a key that the user named differently.
    """
    root = compose(text.removeprefix("\ufeff"), source)
    return root and _construct(root, source, meaning, all_cases)


def _construct(node: Node, source: str, meaning: Callable[[str], str] | None, in_case: bool, key: str = "") -> Any:
    """`key` is the standard name of the key above the node. Free-form blocks have no `meaning`."""
    node, in_case = node.resolved, in_case or key == "test_cases"
    if node.kind == "scalar":
        if node.tag == "str" or (node.style and not node.tag):
            return node.text
        if node.text in _NULLS:
            return None
        return node.text if key in TEXT_KEYS else _typed(node.text, in_case)
    if node.kind == "list" and key in TEXT_LIST_KEYS:
        return [_construct(item, source, meaning, in_case, key) for item in node.children]
    # A structure in place of a text is the user's own data too.
    if key in FREE_FORM_KEYS or key in TEXT_KEYS:
        meaning = None
    if node.kind == "list":
        return [_construct(item, source, meaning, in_case) for item in node.children]
    return {
        name: _construct(value, source, meaning, in_case, meaning(name) if meaning else "")
        for name, value in entries(node, source).items()
    }


def _typed(text: str, in_case: bool) -> Any:
    if number := _NUMBER.fullmatch(text):
        if number["int"]:
            return int(text, 0)
        if number["special"]:
            return float(text.replace(".", ""))
        return TypedNumber(text) if in_case else float(text)
    return _WORDS.get(text, text)
