"""Parses YAML into a tree that knows its place in the text, within limits on nesting and aliases."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from evaltune.errors import InputError

MAX_DEPTH = 64
MAX_ALIASED_VALUES = 2_000_000
MAX_ALIASED_CHARS = 256_000_000

# The keys that hold users' text.
TEXT_LIST_KEYS = frozenset({"tags", "retrieval_context", "any_of"})
TEXT_KEYS = TEXT_LIST_KEYS | {
    *("input", "output", "ground_truth", "expected", "reference", "name", "group"),
    *("inline", "description", "criteria", "pattern", "sheet"),
}

_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_NUMBER_SIGN = re.compile(r" #\d")
_NO_BREAK_SPACE = "YAML does not take a no-break space (U+00A0) for a space. Type the spaces again."
_TOO_DEEP = f"nesting passes the limit of {MAX_DEPTH} levels. Flatten it."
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
    children: "Sequence[Node]" = ()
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

    def walk(self) -> "Iterator[Node]":
        yield self
        for child in self.children:
            yield from child.walk()

    def pairs(self) -> "Iterator[tuple[Node, Node]]":
        return zip(self.children[::2], self.children[1::2], strict=True)


def mask_variables(text: str) -> str:
    """Hides the braces of ${VAR}, which would end a flow mapping. Every position stays the same."""
    return _VARIABLE.sub("$\ufdd0\\1\ufdd1", text)


def compose(text: str, source: str) -> Node | None:
    """The tree of a document, or None if it is empty."""
    try:
        return _Composer(text, source).compose(yaml.parse(mask_variables(text), Loader=yaml.CSafeLoader))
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
            raise _error(source, key.line, f"the key '{name}' is already set on line {own[name].line}. Remove one.")
        else:
            own[name] = value
    return merged | own if merged else own


class _Composer:
    """Builds the tree from the parser's events, so that a limit stops the parse where it is passed."""

    def __init__(self, text: str, source: str) -> None:
        self.text = text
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
                self._add(self._scalar(event))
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

    def _scalar(self, event: Any) -> Node:
        node = self._begin("scalar", event)
        node.text, node.style, node.chars = event.value, event.style or "", len(event.value)
        if "\ufdd0" in node.text:
            node.text = _MASKED_VARIABLE.sub(r"${\1}", node.text)
        if not node.style:
            self._check_bare(node)
        return node

    def _check_bare(self, node: Node) -> None:
        """Refuses the two slips that are valid YAML with another meaning."""
        if node.text.startswith("\xa0"):
            raise _error(self.source, node.line, _NO_BREAK_SPACE)
        if _NUMBER_SIGN.match(self.text, node.end):
            parent = self.open[-1]
            if parent.kind == "map" and len(parent.children) % 2 and parent.children[-1].text in TEXT_KEYS:
                raise _error(
                    self.source,
                    node.line,
                    "YAML takes ` #` for a comment, which would cut this text short. "
                    "Put the text in quotes, or add a space after the # of a real comment.",
                )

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
            raise _error(self.source, node.line, _TOO_DEEP)

    def _add(self, node: Node) -> None:
        parent = self.open[-1]
        assert isinstance(parent.children, list)
        parent.children.append(node)
        parent.values += node.values
        parent.chars += node.chars
        if node.depth >= parent.depth:
            parent.depth = node.depth + 1


def _syntax_error(error: yaml.MarkedYAMLError, text: str, source: str) -> InputError:
    # The line itself is not quoted, because it may hold a key.
    mark, context = error.problem_mark, error.context_mark
    line, at = (mark.line + 1, mark.index) if mark else (1, 0)
    problem = error.problem or "a syntax error"
    if "nesting depth" in problem:
        return _error(source, line, _TOO_DEEP)
    if context and context.line + 1 != line:
        problem += f", {error.context} from line {context.line + 1}"
    if text[at : at + 1] == "\t":
        fix = "Indent with spaces, not tabs."
    elif text.startswith("```", at):
        fix = "Remove the ``` lines around it."
    elif found := re.search(r"^ *\xa0|^[ \w-]+:\xa0", text[: at + 200], re.MULTILINE):
        return _error(source, text.count("\n", 0, found.start()) + 1, _NO_BREAK_SPACE)
    elif "escape" in problem or "hexdecimal" in problem:
        fix = "Put text that has a backslash in single quotes."
    else:
        fix = "Check the indentation, and put text that has `: ` or starts with a symbol in quotes."
    return _error(source, line, f"this is not valid YAML ({problem}). {fix}")


def _error(source: str, line: int, message: str) -> InputError:
    return InputError(f"{source}, line {line}: {message}")
