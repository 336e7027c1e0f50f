"""Makes cases of rows, whatever they were read from."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaltune.errors import InputError
from evaltune.spec.case_files.attachments import Attachments
from evaltune.spec.case_files.columns import (
    CASE_FIELDS,
    NAMED,
    OTHER_NAMES,
    TURN_FIELDS,
    Columns,
    ColumnsBlock,
    Record,
)
from evaltune.spec.case_files.conversations import (
    check_system,
    is_conversation,
    read_conversation,
    replies_in,
    unwrapped,
)
from evaltune.spec.case_files.values import as_text, check_keys, is_list, listed, mappings, plain, shape_of, texts
from evaltune.spec.cases import Case, ExpectedTool, Turn, WrittenList, case_id
from evaltune.spec.files import MB

MAX_CASES = 1_000_000
MAX_CASE_CHARS = 4_000_000
_MAX_MEDIA, _MAX_MEDIA_BYTES = 20, 32 * MB
# The others are words that a column of the user's own may well resemble.
_CHECKED_FOR_TYPOS = (*(field for field in CASE_FIELDS if field not in ("messages", "system", "any_of")), *OTHER_NAMES)


class Table(list[Any]):
    """Rows that may have columns of the user's own."""


def parse_cases(
    rows: Iterable[Mapping[str, Any]],
    source: str,
    *,
    base: Path,
    columns: ColumnsBlock | None = None,
    named: bool = False,
) -> list[Case]:
    """Cases from mappings. Paths under `files` start at `base`. With `columns`, other keys are ignored."""
    if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
        raise InputError(f"{source}: the cases must be a list. Start each case with `- input: ...`.")
    check_count(len(rows) if isinstance(rows, Sized) else 0, source)
    numbered, names = ((f"case {number}", row) for number, row in enumerate(rows, 1)), Columns(columns, source)
    records = keyed_records(numbered, source, names, strict=not (columns or isinstance(rows, Table)))
    return build_cases(names.narrowed(records), source, [base], named=named)


def keyed_records(rows: Iterable[tuple[str, Any]], source: str, columns: Columns, *, strict: bool) -> Iterator[Record]:
    """Renames each row's keys to fields. Unless `strict`, a key that resembles no field is ignored."""
    # Rows nearly always share their keys, so each set of keys is matched once.
    matches: dict[tuple[Any, ...], dict[str, Any]] = {}
    for place, row in rows:
        try:
            if not isinstance(row, dict | Mapping):
                raise ValueError(
                    f"a case must be a mapping, such as {{input: ..., ground_truth: ...}}, and this is {shape_of(row)}."
                )
            keys = tuple(row)
            if keys not in matches:
                by_name = {str(key): key for key in keys}
                matches[keys] = {f: by_name[name] for f, name in _match_keys([*by_name], columns, strict).items()}
            fields = {field: row.get(key) for field, key in matches[keys].items()}
            if strict:
                check_system(fields)
            elif "any_of" in fields:
                columns.check_any_of(fields)
        except ValueError as error:
            values = row.values() if isinstance(row, Mapping) and "columns:" in str(error) else ()
            nested = any(isinstance(each, Mapping | list) for each in values)
            shape = f"\n\nThe row is {shape_of(row, 5)}. A path such as a.b[0].c reaches into it." * nested
            raise InputError(f"{source}, {place}: {error}{shape}") from None
        yield place, fields
    filled = {field for match in matches.values() for field in match}
    for field in columns.mapped:
        if matches and field not in filled:
            raise InputError(f"{source}: {columns.missing(field, [str(key) for key in next(iter(matches))])}")


def build_cases(records: Iterable[Record], source: str, folders: Sequence[Path], *, named: bool = False) -> list[Case]:
    """With `named`, a mapping under `input` holds named inputs, and is not one JSON text."""
    cases: list[Case] = []
    attachments = Attachments(folders)
    for place, fields in records:
        check_count(len(cases) + 1, source)
        try:
            cases.append(_case(fields, attachments, named))
        except (ValueError, OSError, InputError) as error:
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
    columns.check_ignored(keys, _CHECKED_FOR_TYPOS, cutoff=0.75)
    if strict:
        check_keys([key for key in keys if not columns.fields_of(key)], CASE_FIELDS, "a case")
        if unused := [key for key in keys if key not in found.values()]:
            raise ValueError(f"'{unused[0]}' stands in place of the input, and the case has both. Remove one.")
    return found


def _case(fields: Mapping[str, Any], attachments: Attachments, named: bool) -> Case:
    single = fields.get("turns") is None
    turns = (_turn(fields, attachments, named),) if single else _turns(fields, attachments, named)
    size = 0
    for turn in turns:
        size += len(turn.transcript) + len(turn.expected or "") + len(turn.reference or "")
        size += sum(map(len, turn.retrieval_context))
    if size > MAX_CASE_CHARS:
        raise ValueError(f"the case is over the limit of {MAX_CASE_CHARS:,} characters. Shorten it.")
    name, group = as_text(fields.get("name")), as_text(fields.get("group"))
    tags = texts(fields.get("tags"))
    try:
        identity = case_id(turns)
        "".join((name or "", group or "", *tags)).encode()
    except (TypeError, UnicodeEncodeError) as error:
        raise ValueError(f"the case holds a value that cannot be stored ({error}). Correct it.") from None
    case = Case(identity, name or f"case-{identity[:8]}", turns, group, tags)
    if not single or turns[0].media or turns[0].history:
        _check_media(case)
    return case


def _check_media(case: Case) -> None:
    if len(case.media) > _MAX_MEDIA or sum(each.size for each in case.media) > _MAX_MEDIA_BYTES:
        raise ValueError(
            f"the case is over the limit of {_MAX_MEDIA} images and PDFs, or of {_MAX_MEDIA_BYTES // MB} MB "
            "for them all. Use fewer or smaller ones."
        )


def _turns(fields: Mapping[str, Any], attachments: Attachments, named: bool) -> tuple[Turn, ...]:
    for field in TURN_FIELDS:
        if field != "evaluations" and texts(fields.get(field)):
            raise ValueError(f"a case with `turns` cannot have its own '{field}'. Move it into a turn.")
    if is_conversation(fields["turns"]):
        raise ValueError("`turns` holds chat messages. Call it `messages`, or write `columns: {messages: turns}`.")
    turns = []
    for number, block in enumerate(mappings(fields["turns"], "turns", "{input: ...}"), 1):
        try:
            check_keys(block, (*TURN_FIELDS, *OTHER_NAMES), "a turn")
            turn = {OTHER_NAMES.get(key, key): value for key, value in block.items()}
            if len(turn) < len(block):
                raise ValueError("both 'ground_truth' and 'expected' are set. Remove one.")
            turn["evaluations"] = turn.get("evaluations") or fields.get("evaluations")
            turns.append(_turn(turn, attachments, named))
        except ValueError as error:
            raise ValueError(f"in turn {number}, {error}") from None
    if not turns:
        raise ValueError("`turns` is empty. Add a turn with an input.")
    return tuple(turns)


def _turn(fields: Mapping[str, Any], attachments: Attachments, named: bool) -> Turn:
    given = fields.get("input")
    text, more = (as_text(given), {}) if isinstance(given, str) else _structured(fields, attachments, named)
    if (files := fields.get("files")) is not None:
        before, media = attachments.read(files)
        if before and "inputs" in more:
            raise ValueError("beside named inputs, `files` takes only images and PDFs. Make its text an input too.")
        text, more["media"] = "\n\n".join(filter(None, [*before, text])), (*more.get("media", ()), *media)
    if not (text or more.get("media")):
        raise ValueError("the input is empty. Fill it in, or remove the case.")
    if (truth := fields.get("ground_truth")) is not None and "history" in more and replies_in(truth):
        truth = None
    if truth is not None:
        more["ground_truth"] = _ground_truth(truth) or more.get("ground_truth")
    if "any_of" in fields and (any_of := texts(fields["any_of"])):
        # A ground truth beside them is one more.
        more["any_of"] = tuple(dict.fromkeys([*filter(None, [as_text(truth)]), *any_of]))
        more["ground_truth"] = more["any_of"][0]
    if (tools := fields.get("expected_tools")) is not None:
        more["expected_tools"] = tuple(map(_expected_tool, listed(tools)))
    if (metrics := fields.get("evaluations")) is not None and texts(metrics):
        more["evaluations"] = tuple(plain(mappings(metrics, "evaluations", "{type: standard, ...}")))
    return Turn(
        text or "",
        retrieval_context=texts(fields.get("retrieval_context")),
        turn_config=_free_form(fields.get("turn_config"), "turn_config"),
        reference=as_text(fields.get("reference")),
        **more,
    )


def _structured(fields: Mapping[str, Any], attachments: Attachments, named: bool) -> tuple[str | None, dict[str, Any]]:
    """The text of an input that is not one, and the other fields of the turn that it fills."""
    given = fields.get("input")
    messages = unwrapped(given)
    if fields.get("messages") is not None or is_conversation(messages):
        messages, replies = fields.get("messages", messages), replies_in(fields.get("ground_truth"))
        talk = read_conversation(messages, fields.get("system"), attachments, replies)
        more = {"history": talk.history, "media": talk.question.media, "ground_truth": talk.answer}
        return talk.question.text, more | {"expected_tools": talk.tools or None}
    values = {field.removeprefix(NAMED): value for field, value in fields.items() if field.startswith(NAMED)}
    if not (values or (named and isinstance(given, Mapping))):
        return as_text(given), {}
    inputs = {
        str(name): plain(value) if is_list(value) or isinstance(value, Mapping) else as_text(value) or ""
        for name, value in (values or given or {}).items()
    }
    return as_text(inputs) if any(inputs.values()) else None, {"inputs": inputs}


def _ground_truth(value: Any) -> str | None:
    text = as_text(value)
    is_written_list = isinstance(value, WrittenList) if isinstance(value, str) else is_list_of_answers(value)
    return WrittenList(text) if is_written_list else text


def is_list_of_answers(value: Any) -> bool:
    items = listed(value) if is_list(value) else []
    return any(isinstance(each, str) for each in items) and not any(isinstance(e, Mapping | list) for e in items)


def _free_form(value: Any, key: str) -> dict[str, Any] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise ValueError(f"`{key}` must be a mapping, such as {{city: Paris}}.")
    return dict(plain(value))


def _expected_tool(entry: Any) -> ExpectedTool:
    block = entry if isinstance(entry, Mapping) else {"name": entry}
    check_keys(block, ("name", "args", "count"), "an expected tool")
    name, count = block.get("name"), str(block.get("count", 1))
    if not isinstance(name, str) or not name.strip():
        raise ValueError("an entry of `expected_tools` has no name. Write `search` or {name: search}.")
    if not count.isdecimal() or int(count) < 1:
        raise ValueError(f"the count of the expected tool '{name}' is {count}. Use a whole number from 1.")
    return ExpectedTool(name, _free_form(block.get("args"), "args"), int(count))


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
