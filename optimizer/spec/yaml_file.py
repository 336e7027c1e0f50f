"""Reads YAML as its author meant it: version 1.2 scalars, and users' text exactly as typed."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from optimizer.errors import InputError
from optimizer.spec.files import MB, read_text

MAX_YAML_BYTES = 64 * MB
MAX_DEPTH = 64
MAX_ALIASED_VALUES = 2_000_000
MAX_ALIASED_CHARS = 256_000_000

TEXT_LIST_KEYS = frozenset({"tags", "retrieval_context"})
TEXT_KEYS = TEXT_LIST_KEYS | {
    *("input", "output", "ground_truth", "expected", "reference", "name", "group"),
    *("inline", "description", "criteria", "pattern", "sheet"),
}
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
_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_MASKED_VARIABLE = re.compile("\\$\ufdd0(\\w+)\ufdd1")


@dataclass(slots=True, eq=False)
class Node:
    """One value, and where it stands in the text."""

    kind: str  # scalar, list, map or alias
    line: int
    start: int
    end: int
    text: str = ""
    # A scalar's quote or block mark, or the bracket of a flow collection. Empty for the bare forms.
    style: str = ""
    tag: str | None = None
    # A list's items, or a map's keys and values in turn.
    children: "list[Node] | tuple[()]" = ()
    target: "Node | None" = None
    # What the node amounts to once its aliases are written out.
    values: int = 1
    chars: int = 0
    depth: int = 0

    @property
    def resolved(self) -> "Node":
        return self.target or self

    @property
    def is_merge_key(self) -> bool:
        return self.text == "<<" and not self.style

    def pairs(self) -> "Iterator[tuple[Node, Node]]":
        return zip(self.children[::2], self.children[1::2], strict=True)


def read_yaml(path: Path, *, meaning: Callable[[str], str] = str) -> Any:
    return parse_yaml(read_text(path, limit=MAX_YAML_BYTES), str(path), meaning=meaning)


def parse_yaml(text: str, source: str, *, meaning: Callable[[str], str] = str) -> Any:
    """Plain data in which nothing is shared and every key is text.

    `meaning` gives the standard name of a key that the user named differently.
    """
    root = compose(text.removeprefix("\ufeff"), source)
    return root and _construct(root, source, meaning)


def mask_variables(text: str) -> str:
    """Hides the braces of ${VAR}, which would end a flow mapping. Every position stays the same."""
    return _VARIABLE.sub("$\ufdd0\\1\ufdd1", text)


def compose(text: str, source: str) -> Node | None:
    """The tree of a document, or None if it is empty."""
    try:
        return _Composer(source).compose(yaml.parse(mask_variables(text), Loader=yaml.CSafeLoader))
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, source) from None
    except (yaml.reader.ReaderError, UnicodeEncodeError):
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        at = found.start() if found else 0
        raise _error(
            source,
            text.count("\n", 0, at) + 1,
            f"YAML does not allow the control character U+{ord(text[at]):04X}. Remove it.",
        ) from None


def entries(mapping: Node, source: str) -> dict[str, Node]:
    """A map's values by key, with those that `<<` merges into it."""
    own: dict[str, Node] = {}
    merged: dict[str, Node] = {}
    for key, value in mapping.pairs():
        name = key.resolved.text
        if key.resolved.kind != "scalar":
            raise _error(source, key.line, "a key must be text. Put text that starts with { or [ in quotes.")
        if key.is_merge_key:
            for other in value.resolved.children if value.resolved.kind == "list" else [value]:
                if other.resolved.kind != "map":
                    raise _error(source, key.line, "only a mapping can be merged. Write `<<: *anchor`.")
                merged = entries(other.resolved, source) | merged
        elif name in own:
            raise _error(
                source, key.line, f"the key '{name}' is already set on line {own[name].line}. Remove one."
            )
        else:
            own[name] = value
    return merged | own if merged else own


class _Composer:
    """Builds the tree from the parser's events, so that a limit stops the parse where it is passed."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.anchors: dict[str, Node] = {}
        self.open = [Node("list", 0, 0, 0, children=[])]
        self.aliased_values = 0
        self.aliased_chars = 0

    def compose(self, events: Iterator[Any]) -> Node | None:
        for event in events:
            if isinstance(event, yaml.AliasEvent):
                self._add(self._alias(event))
            elif isinstance(event, yaml.ScalarEvent):
                node = self._begin("scalar", event)
                node.text, node.style, node.chars = event.value, event.style or "", len(event.value)
                if "\ufdd0" in node.text:
                    node.text = _MASKED_VARIABLE.sub(r"${\1}", node.text)
                self._add(node)
            elif isinstance(event, yaml.CollectionStartEvent):
                self._open(event)
            elif isinstance(event, yaml.CollectionEndEvent):
                self._close(event)
        documents = [node for node in self.open[0].children if node.kind != "scalar" or node.text]
        if len(documents) > 1:
            raise _error(self.source, documents[1].line, "a second document starts here. Remove the `---`.")
        return documents[0] if documents else None

    def _begin(self, kind: str, event: Any) -> Node:
        node = Node(kind, event.start_mark.line + 1, event.start_mark.index, event.end_mark.index)
        if event.tag:
            if event.tag not in _CORE_TAGS:
                raise _error(
                    self.source,
                    node.line,
                    f"the tag '{event.tag}' is not supported. Put text that starts with ! in quotes.",
                )
            node.tag = event.tag.rpartition(":")[2]
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def _open(self, event: Any) -> None:
        node = self._begin("map" if isinstance(event, yaml.MappingStartEvent) else "list", event)
        node.children, node.depth = [], 1
        if event.flow_style:
            node.style = "{" if node.kind == "map" else "["
        self._check_depth(node)
        self.open.append(node)

    def _close(self, event: Any) -> None:
        node = self.open.pop()
        # The parser ends a block at the next token, which is past the comments that follow it.
        node.end = event.end_mark.index if node.style else node.children[-1].end
        self._add(node)

    def _alias(self, event: Any) -> Node:
        node = Node("alias", event.start_mark.line + 1, event.start_mark.index, event.end_mark.index)
        target = self.anchors.get(event.anchor)
        if target is None or target in self.open:
            raise _error(
                self.source,
                node.line,
                f"no finished anchor &{event.anchor} comes before *{event.anchor}. "
                "Define it first, or put text that starts with * in quotes.",
            )
        node.target, node.text = target, event.anchor
        node.values, node.chars, node.depth = target.values, target.chars, target.depth
        self.aliased_values += node.values
        self.aliased_chars += node.chars
        if self.aliased_values > MAX_ALIASED_VALUES or self.aliased_chars > MAX_ALIASED_CHARS:
            raise _error(
                self.source,
                node.line,
                f"aliases expand past the limit of {MAX_ALIASED_VALUES:,} values or "
                f"{MAX_ALIASED_CHARS:,} characters. Use fewer aliases of aliases.",
            )
        self._check_depth(node)
        return node

    def _check_depth(self, node: Node) -> None:
        if len(self.open) - 1 + node.depth > MAX_DEPTH:
            raise _error(
                self.source, node.line, f"nesting passes the limit of {MAX_DEPTH} levels. Flatten it."
            )

    def _add(self, node: Node) -> None:
        parent = self.open[-1]
        assert isinstance(parent.children, list)
        parent.children.append(node)
        parent.values += node.values
        parent.chars += node.chars
        if node.depth >= parent.depth:
            parent.depth = node.depth + 1


def _construct(node: Node, source: str, meaning: Callable[[str], str] | None, key: str = "") -> Any:
    """`key` is the standard name of the key above the node. Free-form blocks have no `meaning`."""
    node = node.resolved
    if node.kind == "scalar":
        if node.tag == "str" or (node.style and not node.tag):
            return node.text
        if node.text in _NULLS:
            return None
        return node.text if key in TEXT_KEYS else _typed(node.text)
    if node.kind == "list" and key in TEXT_LIST_KEYS:
        return [_construct(item, source, meaning, key) for item in node.children]
    # A structure in place of a text is the user's own data too.
    if key in FREE_FORM_KEYS or key in TEXT_KEYS:
        meaning = None
    if node.kind == "list":
        return [_construct(item, source, meaning) for item in node.children]
    return {
        name: _construct(value, source, meaning, meaning(name) if meaning else "")
        for name, value in entries(node, source).items()
    }


def _typed(text: str) -> Any:
    if number := _NUMBER.fullmatch(text):
        if number["int"]:
            return int(text, 0)
        return float(text.replace(".", "") if number["special"] else text)
    return _WORDS.get(text, text)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, source: str) -> InputError:
    # The line itself is not quoted, because it may hold a key.
    mark, context = error.problem_mark, error.context_mark
    line, at = (mark.line + 1, mark.index) if mark else (1, 0)
    problem = error.problem or "a syntax error"
    if context and context.line + 1 != line:
        problem += f", {error.context} from line {context.line + 1}"
    if text[at : at + 1] == "\t":
        fix = "Indent with spaces, not tabs."
    elif "escape" in problem or "hexdecimal" in problem:
        fix = "Put text that has a backslash in single quotes."
    else:
        fix = "Check the indentation, and put text that has `: ` or starts with a symbol in quotes."
    return _error(source, line, f"this is not valid YAML ({problem}). {fix}")


def _error(source: str, line: int, message: str) -> InputError:
    return InputError(f"{source}, line {line}: {message}")
