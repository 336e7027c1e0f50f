"""Changes values in a user's YAML text and leaves every other character as it was."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import yaml

from evaltune.errors import EvaltuneError, InputError
from evaltune.spec.files import normalize_newlines
from evaltune.spec.yaml_file import parse_yaml
from evaltune.spec.yaml_tree import Node, compose, entries, mask_variables
from evaltune.spec.yaml_write import block_forms, copy_of, flow

KeyPath = tuple[str | int, ...]

_SOURCE = "the YAML to edit"
_LINE_END = re.compile(r"\r\n|\r|\n|\Z")


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


class _ClassicLoader(yaml.CSafeLoader):
    """YAML 1.1 values under keys that stay text, so that one path fits both readings."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep) for key, value in node.value}


def set_values(text: str, changes: Mapping[KeyPath, Any]) -> str:
    """`text` with each path set to its value. Missing keys are added; aliases keep their old values."""
    body = text.removeprefix("\ufeff")
    mark = text[: len(text) - len(body)]
    for path, value in changes.items():
        # The round trip turns tuples and subclasses of numbers into the plain types.
        body = _set_value(body, path, json.loads(json.dumps(value)))
    return mark + body


def _set_value(text: str, path: KeyPath, value: Any) -> str:
    before = parse_yaml(text, _SOURCE)
    wanted = _with_value(before, path, value, path)
    if _same(before, wanted):
        return text
    classic = _classic_data(text)
    masked_value = json.loads(mask_variables(json.dumps(value)))
    while edits := _unshare(text, path):
        text = _apply(text, edits)
    # The most readable form comes first. What decides is how the whole file then reads.
    for edits in _proposals(text, path, value):
        edited = _apply(text, edits)
        try:
            if _same(parse_yaml(edited, _SOURCE), wanted) and (
                classic is None or _same(_classic_data(edited), _with_value(classic, path, masked_value, path))
            ):
                return edited
        except InputError:
            continue
    raise EvaltuneError(
        f"'{_dotted(path)}' cannot be set without changing what else the YAML says. "
        "Write that key in the plain form `key: value`."
    )


def _classic_data(text: str) -> Any:
    """What a YAML 1.1 reader, such as HoloDeck's, makes of the text. None if it refuses it."""
    try:
        return yaml.load(mask_variables(text), Loader=_ClassicLoader)
    except (yaml.YAMLError, ValueError):
        return None


def _with_value(data: Any, rest: KeyPath, value: Any, path: KeyPath) -> Any:
    if not rest:
        return value
    step = rest[0]
    if isinstance(step, str) and (data is None or isinstance(data, dict)):
        data = data or {}
        return {**data, step: _with_value(data.get(step), rest[1:], value, path)}
    if isinstance(step, int) and isinstance(data, list) and 0 <= step < len(data):
        return [*data[:step], _with_value(data[step], rest[1:], value, path), *data[step + 1 :]]
    raise InputError(f"'{_dotted(path)}' cannot be set: the file has no place for '{step}'. Check the path.")


def _same(left: Any, right: Any) -> bool:
    # Unlike ==, this tells 1 from true and finds NaN equal to itself.
    return json.dumps(left, sort_keys=True, default=str) == json.dumps(right, sort_keys=True, default=str)


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _apply(text: str, edits: list[_Edit]) -> str:
    line_end = _LINE_END.search(text)
    newline = (line_end and line_end[0]) or "\n"
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new.replace("\n", newline) + text[end:]
    return text


def _follow(root: Node, path: KeyPath) -> list[Node]:
    """The nodes from the root along the path, as far as it is written out in place."""
    trail = [root]
    for step in path:
        node = trail[-1]
        if node.kind == "list" and isinstance(step, int):
            trail.append(node.children[step])
        elif node.kind == "map" and (own := [v for k, v in node.pairs() if k.resolved.text == step]):
            trail.append(own[0])
        else:
            break
    return trail


def _unshare(text: str, path: KeyPath) -> list[_Edit]:
    """The next step towards a text in which the path's value is written out and belongs to it alone."""
    root = compose(text, _SOURCE)
    if root is None:
        return []
    trail = _follow(root, path)
    last, rest = trail[-1], path[len(trail) - 1 :]
    changing = set(trail) if rest else {*trail, *last.walk()}
    aliases = [node for node in root.walk() if node.target in changing]
    if rest and last.kind == "alias":
        aliases = [last]
    if aliases:
        return [_Edit(alias.start, alias.end, copy_of(alias.resolved)) for alias in aliases]
    if len(rest) > 1 and last.kind == "map" and (merged := entries(last, _SOURCE).get(str(rest[0]))):
        return _add_entry(text, last, f"{flow(rest[0])}: {copy_of(merged)}")
    return []


def _proposals(text: str, path: KeyPath, value: Any) -> Iterator[list[_Edit]]:
    root = compose(text, _SOURCE)
    trail = _follow(root, path) if root else []
    rest = path[max(len(trail) - 1, 0) :]
    for key in reversed(rest):
        value = {key: value}
    if not trail:
        gap = "\n" if text and text[-1] not in "\r\n" else ""
        yield [_Edit(len(text), len(text), f"{gap}{flow(value)}\n")]
    elif rest and trail[-1].kind == "map":
        yield from _insertions(text, trail[-1], rest[0], value[rest[0]])
    else:
        yield from _replacements(text, trail[-1], trail[-2] if len(trail) > 1 else None, value)


def _insertions(text: str, mapping: Node, key: str | int, value: Any) -> Iterator[list[_Edit]]:
    if not mapping.style:
        for head, lines in block_forms(value, _indent(text, mapping) + 2):
            yield _add_entry(text, mapping, f"{flow(key)}: {head}".rstrip() + lines)
    yield _add_entry(text, mapping, f"{flow(key)}: {flow(value)}")


def _add_entry(text: str, mapping: Node, entry: str) -> list[_Edit]:
    if mapping.style and not mapping.children:
        return [_Edit(mapping.end - 1, mapping.end - 1, entry)]
    if mapping.style:
        end = mapping.children[-1].end
        added = [_Edit(end, end, f"{' ' if text[end - 1] == ':' else ''}, {entry}")]
        if text[mapping.end - 1] == "}" and mapping.end > end:
            return added
        # A single pair in a flow list, [key: value], has no braces of its own.
        return [_Edit(mapping.start, mapping.start, "{"), _Edit(end, end, added[0].text + "}")]
    margin = " " * _indent(text, mapping)
    if _last_leaf(mapping).style in ("|", ">") and text[mapping.end - 1] not in "\r\n":
        # A line break after the file's last block scalar would become part of its text.
        first = mapping.children[0].start
        return [_Edit(first, first, f"{entry}\n{margin}")]
    end = _line_end(text, _content_end(text, mapping))
    return [_Edit(end, end, f"\n{margin}{entry}")]


def _replacements(text: str, node: Node, parent: Node | None, value: Any) -> Iterator[list[_Edit]]:
    if parent is None or parent.style:
        gap = " " if text[node.start - 1 : node.start] == ":" else ""
        yield [_Edit(node.start, node.end, gap + flow(value, node.style))]
        yield [_Edit(node.start, node.end, ": " + flow(value))]  # {key} has no colon yet
        return
    start, end = node.start, _content_end(text, node)
    stop = _line_end(text, end)
    comment = text[end:stop]
    if node.style in ("|", ">"):
        header = re.search(r"\s+#.*", text[start : _line_end(text, start)])
        comment = header[0] if header else ""
    # What lies between the `:` or `-` and the value: spaces, or comments and a line break.
    lead_start = len(text[:start].rstrip())
    lead = text[lead_start:start] or " "
    if "\n" in lead or "\r" in lead:
        lead_start, lead = _key_end(text, parent, node), " "
        comment = normalize_newlines(text[lead_start:start].rstrip()) + comment
    indent = _indent(text, parent) + 2
    if node.style in ("|", ">") and (old := re.compile(r"[\r\n]( +)\S").search(text, start, end)):
        indents = [len(old[1]), indent]
    else:
        indents = [indent]
    if node.style not in ("{", "[") or not node.children:
        for head, lines in (form for n in indents for form in block_forms(value, n, node.style)):
            form = (lead + head if head else "") + comment + lines
            yield [_Edit(lead_start, stop, form)]
            if stop == len(text):
                yield [_Edit(lead_start, stop, form + "\n")]
    yield [_Edit(lead_start, stop, lead + flow(value, node.style) + comment)]


def _key_end(text: str, parent: Node, node: Node) -> int:
    """The position just after the `:` or `-` that introduces the node."""
    index = parent.children.index(node)
    after = parent.children[index - 1].end if index else parent.start
    marks = re.compile(r"#[^\r\n]*|[&!]\S*|([:-])").finditer(text, after, node.start)
    return next((mark.end() for mark in marks if mark[1]), node.start)


def _last_leaf(node: Node) -> Node:
    return _last_leaf(node.children[-1]) if node.children and not node.style else node


def _content_end(text: str, node: Node) -> int:
    """Where the node ends, short of the blank lines that a block scalar takes in but does not keep."""
    leaf = _last_leaf(node)
    if leaf.style not in ("|", ">"):
        return node.end
    source = text[leaf.start : leaf.end]
    end = _line_end(text, leaf.start + len(source.rstrip(" \r\n")))
    blank_lines = leaf.text[len(leaf.text.rstrip(" \n")) :].count("\n") - bool(leaf.text.strip(" \n"))
    for _ in range(blank_lines):
        end = _line_end(text, end + (2 if text.startswith("\r\n", end) else 1))
    return end


def _line_end(text: str, position: int) -> int:
    found = _LINE_END.search(text, position)
    return found.start() if found else len(text)


def _indent(text: str, block: Node) -> int:
    """The column of a block's keys or dashes."""
    first = block.children[0]
    position = first.start if block.kind == "map" else _key_end(text, block, first) - 1
    return position - max(text.rfind("\n", 0, position), text.rfind("\r", 0, position)) - 1
