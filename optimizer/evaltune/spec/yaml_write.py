"""Spells values so that readers of YAML 1.1 and 1.2 agree on them."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from evaltune.spec.yaml_tree import Node

# Characters that YAML forbids, or takes for a line break or a byte-order mark.
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_BARE = re.compile(r"[^\W\d][\w ./()-]*(?<! )")
# Outside flow collections, prose can stay bare with its punctuation.
_SENTENCE = re.compile(r"[^\W\d][\w'-]*,? [\w ./(),;'!?-]*(?<! )")
_RESERVED_WORDS = {"true", "false", "null", "yes", "no", "on", "off", "y", "n"}
_BARE_IN_FLOW = re.compile(r"[^,\[\]{}?\n]*")

# What follows the key on its line, and the lines below it.
Form = tuple[str, str]


def flow(value: Any, quote: str = "") -> str:
    """The value on one line. This form is valid anywhere. Text keeps `quote` where it can."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    if not isinstance(value, str):
        return yaml.safe_dump(value).partition("\n")[0]
    if quote == "'" and value.isprintable():
        return "'" + value.replace("'", "''") + "'"
    if quote != '"' and _BARE.fullmatch(value) and value.lower() not in _RESERVED_WORDS:
        return value
    return _NEEDS_ESCAPE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def block_forms(value: Any, indent: int, old_style: str = "") -> Iterator[Form]:
    """Ways to write the value in a block whose lines start at `indent`, the most readable first."""
    if isinstance(value, str):
        if "\n" in value or old_style in ("|", ">"):
            yield from _literal(value, indent)
        if not old_style and _SENTENCE.fullmatch(value):
            yield value, ""
    elif isinstance(value, dict | list) and value:
        yield "", _block(value, indent, literals=True)
        yield "", _block(value, indent, literals=False)


def copy_of(node: Node) -> str:
    """The node on one line and without anchors. Bare scalars stay bare, so they keep their type."""
    if node.kind == "alias":
        return f"*{node.text}"
    if node.kind == "list":
        return "[" + ", ".join(map(copy_of, node.children)) + "]"
    if node.kind == "map":
        return "{" + ", ".join(f"{copy_of(k.resolved)}: {copy_of(v)}" for k, v in node.pairs()) + "}"
    if node.tag:
        return f"!!{node.tag} {flow(node.text)}"
    if not node.style and _BARE_IN_FLOW.fullmatch(node.text) and not node.text.startswith(":"):
        return node.text or "null"
    return flow(node.text, '"')


def _literal(text: str, indent: int) -> Iterator[Form]:
    if not text.strip() or _NEEDS_ESCAPE.search(text):
        return
    margin = "2" if text.lstrip("\n")[0] in " \t" else ""
    ending = "+" if text.endswith("\n\n") else "" if text.endswith("\n") else "-"
    lines = text.removesuffix("\n").split("\n")
    yield f"|{margin}{ending}", "".join("\n" + (line and " " * indent + line) for line in lines)


def _block(value: dict[str, Any] | list[Any], indent: int, *, literals: bool) -> str:
    margin = "\n" + " " * indent
    labels = [f"{flow(key)}:" for key in value] if isinstance(value, dict) else ["-"] * len(value)
    text = ""
    for label, item in zip(labels, value.values() if isinstance(value, dict) else value, strict=True):
        if isinstance(item, dict | list) and item:
            lines = _block(item, indent + 2, literals=literals)
            text += margin + label + (" " + lines.lstrip() if label == "-" else lines)
        else:
            forms = block_forms(item, indent + 2) if literals else iter(())
            head, lines = next(forms, (flow(item), ""))
            text += f"{margin}{label} {head}{lines}"
    return text
