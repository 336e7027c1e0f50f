"""Reads cases from a file: YAML, JSON, JSON Lines, CSV, TSV, xlsx or Parquet."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from evaltune.errors import InputError
from evaltune.spec.case_files.columns import Columns, ColumnsBlock, Record
from evaltune.spec.case_files.conversations import is_conversation
from evaltune.spec.case_files.parquet import parquet_rows
from evaltune.spec.case_files.rows import MAX_CASES, build_cases, check_count, keyed_records
from evaltune.spec.case_files.tables import csv_records
from evaltune.spec.case_files.values import shape_of
from evaltune.spec.cases import Case
from evaltune.spec.files import read_text
from evaltune.spec.yaml_file import MAX_YAML_BYTES, TypedNumber, parse_yaml

_BETWEEN_LINES = re.compile(r"\}[ \t]*+\n\s*+\{")
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


def read_cases(
    path: Path,
    *,
    columns: ColumnsBlock | None = None,
    sheet: str | None = None,
    base: Path | None = None,
    named: bool = False,
) -> list[Case]:
    """The cases of a file, whose ending gives its format.

    `columns` maps fields to the user's names for them.
    Paths under `files` start at `base`, or else beside the file.
    """
    records = case_records(path, Columns(columns, str(path)), sheet, strict=not columns)
    return build_cases(records, str(path), [base or path.parent, path.parent], named=named)


def case_records(
    path: Path,
    names: Columns,
    sheet: str | None = None,
    *,
    strict: bool = False,
) -> Iterable[Record]:
    """With `strict`, a YAML file may hold no key that is not a field."""
    source, ending = str(path), path.suffix.lower()
    if ending in (".xlsx", ".xlsm"):
        from evaltune.spec.case_files.workbooks import workbook_records

        records = workbook_records(path, names, sheet)
    elif sheet is not None:
        raise InputError(f"{source}: only an xlsx file has sheets. Remove `sheet: {sheet}`.")
    elif ending in (".csv", ".tsv", ".tab", ".txt"):
        records = csv_records(path, names)
    elif ending in (".json", ".jsonl", ".ndjson"):
        records = keyed_records(_json_rows(path, names), source, names, strict=False)
    elif ending in (".parquet", ".pq"):
        records = keyed_records(parquet_rows(path, names), source, names, strict=False)
    elif ending in (".yaml", ".yml"):
        records = keyed_records(_yaml_rows(path, names), source, names, strict=strict)
    else:
        raise InputError(
            f"{source}: cases cannot be read from a '{ending}' file. "
            "Save it as .yaml, .json, .jsonl, .csv, .tsv, .xlsx or .parquet."
        )
    return names.narrowed(records)


def _yaml_rows(path: Path, columns: Columns) -> Iterator[tuple[str, Any]]:
    return _numbered(read_yaml_with_cases(path, columns.standard_name, all_cases=True), path, columns)


def read_yaml_with_cases(path: Path, meaning: Callable[[str], str] = str, *, all_cases: bool = False) -> Any:
    """Counts the cases first, because parsing too many would take a minute."""
    text = read_text(path, limit=MAX_YAML_BYTES)
    if text.count("-") > MAX_CASES:
        key = re.search(r"^test_cases:", text, re.MULTILINE)
        if first := re.compile(r"^( *)-\s", re.MULTILINE).search(text, key.end() if key else 0):
            indent = len(first[1])
            end = re.compile(rf"\n {{0,{indent}}}[^\s#-]").search(text, first.end())
            check_count(text.count(f"\n{first[1]}-", first.end(), end.start() if end else None) + 1, str(path))
    return parse_yaml(text, str(path), meaning=meaning, all_cases=all_cases)


def _numbered(data: Any, path: Path, columns: Columns) -> Iterator[tuple[str, Any]]:
    rows = _case_list(data, path, columns)
    check_count(len(rows), str(path))
    return ((f"case {number}", row) for number, row in enumerate(rows, 1))


def _case_list(data: Any, path: Path, columns: Columns) -> list[Any]:
    """The list in a document: bare, under `test_cases`, or the only list of mappings that it has."""
    if not isinstance(data, dict):
        return data if isinstance(data, list) else [] if data is None else [data]
    if "test_cases" in data:
        return _case_list(data["test_cases"], path, columns)
    if columns.starts_a_case(data):
        sizes = {len(value) if isinstance(value, list | dict) else None for value in data.values()}
        is_one_case = columns.has_paths or "turns" in data or any(map(is_conversation, data.values()))
        if len(sizes) == 1 and None not in sizes and not is_one_case:
            raise InputError(
                f"{path}: the data is laid out by column. Save a list with one mapping for each case "
                "(in pandas: orient='records')."
            )
        return [data]
    lists = [k for k, value in data.items() if isinstance(value, list) and value and isinstance(value[0], dict | list)]
    if len(lists) > 1:
        raise InputError(
            f"{path}: there are several lists: {shape_of(data)}. Save each as a file of its own, with a mapping "
            "such as {input: ..., ground_truth: ...} for each case, and name the files under `split`. "
            "Or call the one to use `test_cases`."
        )
    return list(data[lists[0]]) if lists else [data]


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data = dict(pairs)
    if len(data) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key '{repeated}' is set twice. Remove one.")
    return data


def _json_rows(path: Path, columns: Columns) -> Iterator[tuple[str, Any]]:
    """Reads one value after another, so JSON and JSON Lines work under either ending."""
    text = read_text(path)
    if text.count("\n") >= MAX_CASES:
        check_count(len(_BETWEEN_LINES.findall(text)) + 1, str(path))
    decoder = json.JSONDecoder(parse_float=TypedNumber, object_pairs_hook=_json_object, strict=False)
    line, previous, start = 1, 0, _next_value(text, 0)
    first = start
    while start < len(text):
        line += text.count("\n", previous, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _syntax_error(error, path) from None
        except RecursionError:
            raise InputError(f"{path}, line {line}: the JSON is nested too deeply. Flatten it.") from None
        except ValueError as error:
            raise InputError(f"{path}, from line {line}: {error}") from None
        previous, start = start, _next_value(text, end)
        if previous == first and start == len(text):
            yield from _numbered(value, path, columns)
        else:
            yield f"line {line}", value


def _next_value(text: str, position: int) -> int:
    gap = _BETWEEN_VALUES.match(text, position)
    return gap.end() if gap else position


def _syntax_error(error: json.JSONDecodeError, path: Path) -> InputError:
    if error.doc.startswith("```", error.pos):
        fix = "Remove the ``` lines around it."
    else:
        fix = "Use double quotes and no comments or trailing commas, and check that nothing is cut off."
    place = f"line {error.lineno}, column {error.colno}"
    return InputError(f"{path}, {place}: this is not valid JSON ({error.msg}). {fix}")
