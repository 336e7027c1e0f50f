"""A case: one input, or one conversation, with what is expected."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evaltune.errors import InputError, suggest
from evaltune.spec.case_columns import CASE_FIELDS, OTHER_NAMES, TURN_FIELDS, Columns
from evaltune.spec.files import MB, normalize_newlines, read_text
from evaltune.spec.identity import digest

MAX_CASES = 1_000_000
MAX_CASE_CHARS = 4_000_000

_FILE_KEYS = ("path", "url", "type", "description", "pages", "sheet", "range", "cache")


@dataclass(frozen=True, slots=True)
class ExpectedTool:
    name: str
    args: dict[str, Any] | None = None
    count: int = 1


@dataclass(frozen=True, slots=True)
class Turn:
    input: str
    ground_truth: str | None = None
    expected_tools: tuple[ExpectedTool, ...] | None = None
    retrieval_context: tuple[str, ...] = ()
    # Metric blocks as written. They replace the agent's metrics for this turn.
    evaluations: tuple[dict[str, Any], ...] | None = None
    turn_config: dict[str, Any] | None = None
    # A fixed rival's answer, which judges compare with.
    reference: str | None = None


@dataclass(frozen=True, slots=True)
class Case:
    # The hash of the turns: neither name nor position is part of it.
    id: str
    name: str
    turns: tuple[Turn, ...]
    group: str | None = None
    tags: tuple[str, ...] = ()

    @property
    def input(self) -> str:
        return self.turns[0].input

    @property
    def label(self) -> str | None:
        return self.turns[-1].ground_truth


# Where a case stands, such as "line 7", and its values by field.
Record = tuple[str, Mapping[str, Any]]


def parse_cases(
    rows: Iterable[Mapping[str, Any]], source: str, *, base: Path, columns: Mapping[str, str] | None = None
) -> list[Case]:
    """Cases from mappings. Paths under `files` start at `base`. With `columns`, other keys are ignored."""
    if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
        raise InputError(f"{source}: the cases must be a list. Start each case with `- input: ...`.")
    check_count(len(rows) if isinstance(rows, Sized) else 0, source)
    numbered = ((f"case {number}", row) for number, row in enumerate(rows, 1))
    records = keyed_records(numbered, source, Columns(columns, source), strict=not columns)
    return build_cases(records, source, base)


def keyed_records(rows: Iterable[tuple[str, Any]], source: str, columns: Columns, *, strict: bool) -> Iterator[Record]:
    """Renames each row's keys to fields. Unless `strict`, a key that resembles no field is ignored."""
    # Rows nearly always share their keys, so each set of keys is matched once.
    matches: dict[tuple[Any, ...], dict[str, str]] = {}
    for place, row in rows:
        try:
            if not isinstance(row, dict | Mapping):
                raise ValueError("a case must be a mapping, such as {input: ..., ground_truth: ...}.")
            keys = tuple(row)
            if keys not in matches:
                matches[keys] = _match_keys([str(key) for key in keys], columns, strict)
        except ValueError as error:
            raise InputError(f"{source}, {place}: {error}") from None
        yield place, {field: row.get(key) for field, key in matches[keys].items()}
    filled = {field for match in matches.values() for field in match}
    for field in columns.mapped:
        if matches and field not in filled:
            raise InputError(f"{source}: {columns.missing(field, [str(key) for key in next(iter(matches))])}")


def build_cases(records: Iterable[Record], source: str, base: Path) -> list[Case]:
    cases: list[Case] = []
    for place, fields in records:
        check_count(len(cases) + 1, source)
        try:
            cases.append(_case(fields, base))
        except (ValueError, InputError) as error:
            raise InputError(f"{source}, {place}: {error}") from None
    if not cases:
        raise InputError(f"{source}: there are no cases. Add at least one, with an input.")
    return _with_unique_names(cases)


def check_count(count: int, source: str) -> None:
    """Readers call it as soon as they can tell, because building a million cases takes a while."""
    if count > MAX_CASES:
        raise InputError(f"{source}: there are more cases than the limit of {MAX_CASES:,}. Use a sample.")


def _match_keys(keys: list[str], columns: Columns, strict: bool) -> dict[str, str]:
    found = columns.match(keys)
    if "input" not in found and "turns" not in found:
        raise ValueError(columns.missing("input", keys))
    columns.check_ignored(keys, (*CASE_FIELDS, *OTHER_NAMES), cutoff=0.75)
    if strict:
        _check_keys([key for key in keys if not columns.fields_of(key)], CASE_FIELDS, "a case")
    return found


def _check_keys(keys: Iterable[Any], known: tuple[str, ...], owner: str) -> None:
    for key in keys:
        if key not in known:
            raise ValueError(f"'{key}' is not a key of {owner}. {suggest(str(key), known)}")


def _case(fields: Mapping[str, Any], base: Path) -> Case:
    turns = (_turn(fields, base),) if fields.get("turns") is None else _conversation(fields, base)
    size = 0
    for turn in turns:
        size += len(turn.input) + len(turn.ground_truth or "") + len(turn.reference or "")
        size += sum(map(len, turn.retrieval_context))
    if size > MAX_CASE_CHARS:
        raise ValueError(f"the case is over the limit of {MAX_CASE_CHARS:,} characters. Shorten it.")
    name, group = as_text(fields.get("name")), as_text(fields.get("group"))
    tags = _texts(fields.get("tags"))
    try:
        identity = digest(turns)
        "".join((name or "", group or "", *tags)).encode()
    except (TypeError, UnicodeEncodeError) as error:
        raise ValueError(f"the case holds a value that cannot be stored ({error}). Correct it.") from None
    return Case(identity, name or f"case-{identity[:8]}", turns, group, tags)


def _conversation(fields: Mapping[str, Any], base: Path) -> tuple[Turn, ...]:
    for field in TURN_FIELDS:
        if field != "evaluations" and fields.get(field) not in (None, []):
            raise ValueError(f"a case with `turns` cannot have its own '{field}'. Move it into a turn.")
    turns = []
    for number, block in enumerate(_mappings(fields["turns"], "turns", "{input: ...}"), 1):
        try:
            _check_keys(block, (*TURN_FIELDS, *OTHER_NAMES), "a turn")
            turn = {OTHER_NAMES.get(key, key): value for key, value in block.items()}
            if len(turn) < len(block):
                raise ValueError("both 'ground_truth' and 'expected' are set. Remove one.")
            turn["evaluations"] = turn.get("evaluations") or fields.get("evaluations")
            turns.append(_turn(turn, base))
        except ValueError as error:
            raise ValueError(f"in turn {number}, {error}") from None
    if not turns:
        raise ValueError("`turns` is empty. Add a turn with an input.")
    return tuple(turns)


def _turn(fields: Mapping[str, Any], base: Path) -> Turn:
    text = as_text(fields.get("input"))
    if text is None:
        raise ValueError("the input is empty. Fill it in, or remove the case.")
    if files := fields.get("files"):
        blocks = _mappings(files, "files", "{path: notes.txt, type: text}")
        text = "\n\n".join([*(_file_text(block, base) for block in blocks), text])
    tools, metrics, config = (fields.get("expected_tools"), fields.get("evaluations"), fields.get("turn_config"))
    return Turn(
        text,
        as_text(fields.get("ground_truth")),
        None if tools is None else tuple(map(_expected_tool, _listed(tools))),
        _texts(fields.get("retrieval_context")),
        tuple(_plain(_mappings(metrics, "evaluations", "{type: standard, ...}"))) if metrics else None,
        _free_form(config, "turn_config"),
        as_text(fields.get("reference")),
    )


def as_text(value: Any) -> str | None:
    """A value as the text that a model or a metric sees. None if it is blank."""
    if value is None:
        return None
    if isinstance(value, str):
        # An accent saved as a separate character looks the same, so it must compare the same.
        return unicodedata.normalize("NFC", normalize_newlines(value)) if value.strip() else None
    if isinstance(value, float):
        # NaN is how data frames say that a cell is empty.
        return str(value) if value == value else None
    return _json(value)


def _texts(value: Any) -> tuple[str, ...]:
    return () if value is None else tuple(filter(None, map(as_text, _listed(value))))


def _listed(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else [value]


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=_from_array)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"a value is neither text nor JSON data ({error}). Pass it as text.") from None


def _from_array(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it is a {type(value).__name__}")


def _plain(value: Any) -> Any:
    """A copy made only of JSON's own types."""
    return json.loads(_json(value))


def _free_form(value: Any, key: str) -> dict[str, Any] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise ValueError(f"`{key}` must be a mapping, such as {{city: Paris}}.")
    return dict(_plain(value))


def _mappings(value: Any, key: str, example: str) -> list[Mapping[str, Any]]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, Mapping) for item in value):
        raise ValueError(f"`{key}` must be a list of mappings, such as [{example}].")
    return list(value)


def _expected_tool(entry: Any) -> ExpectedTool:
    block = entry if isinstance(entry, Mapping) else {"name": entry}
    _check_keys(block, ("name", "args", "count"), "an expected tool")
    name, count = block.get("name"), str(block.get("count", 1))
    if not isinstance(name, str) or not name.strip():
        raise ValueError("an entry of `expected_tools` has no name. Write `search` or {name: search}.")
    if not count.isdecimal() or int(count) < 1:
        raise ValueError(f"the count of the expected tool '{name}' is {count}. Use a whole number from 1.")
    return ExpectedTool(name, _free_form(block.get("args"), "args"), int(count))


def _file_text(block: Mapping[str, Any], base: Path) -> str:
    _check_keys(block, _FILE_KEYS, "a file")
    if block.get("url"):
        raise ValueError("`url` is not supported under `files`. Download the file and give its `path`.")
    if block.get("type") not in ("text", "csv"):
        problem = f"files of type '{block['type']}' are not supported" if block.get("type") else "a file has no `type`"
        raise ValueError(f"{problem}. Use `type: text` or `type: csv`, with a file of that kind.")
    for key in ("pages", "sheet", "range"):
        if block.get(key):
            raise ValueError(f"`{key}` is not supported under `files`. Save that part as a file of its own.")
    if not isinstance(block.get("path"), str | Path):
        raise ValueError("a file has no `path`. Add one.")
    path = base / block["path"]
    title = f"File: {path.name}" + (f" ({block['description']})" if block.get("description") else "")
    return title + "\n" + read_text(path, limit=16 * MB).rstrip("\n")


def _with_unique_names(cases: list[Case]) -> list[Case]:
    """Shared names get a suffix from the content. Only full duplicates are left to be numbered."""
    uses = Counter(case.name for case in cases)
    shared = [index for index, case in enumerate(cases) if uses[case.name] > 1]
    shared.sort(key=lambda i: (cases[i].name, cases[i].id, cases[i].group or "", cases[i].tags))
    taken = {name for name, count in uses.items() if count == 1}
    copies: Counter[str] = Counter()
    for index in shared:
        case = cases[index]
        name = stem = case.name if case.name.endswith(case.id[:8]) else f"{case.name}-{case.id[:8]}"
        while name in taken:
            copies[stem] += 1
            name = f"{stem}-{copies[stem] + 1}"
        taken.add(name)
        cases[index] = replace(case, name=name)
    return cases
