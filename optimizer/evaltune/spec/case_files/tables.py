"""Turns a table into cases' fields, and reads the tables that are saved as text."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from evaltune.errors import InputError
from evaltune.spec.case_files.column_names import fold, reads_like_a_header
from evaltune.spec.case_files.columns import Columns, Record, gives_input
from evaltune.spec.case_files.conversations import is_conversation, unwrapped
from evaltune.spec.case_files.rows import MAX_CASE_CHARS, MAX_CASES, check_count, is_list_of_answers
from evaltune.spec.case_files.values import looks_structured, structure_in
from evaltune.spec.cases import WrittenList
from evaltune.spec.files import read_text

# How far down the header may stand, below titles and notes.
HEADER_ROWS = 50

_SEPARATORS = ",;\t|"
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_SPREADSHEET_ERRORS = frozenset({"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"})
_TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)
# What Markdown and database shells draw under a header.
_RULE = re.compile(r"[: ]*--[-:+ ]*")
_LIST_FIELDS = ("tags", "expected_tools", "retrieval_context", "any_of", "files")
_JSON_FIELDS = ("turns", "evaluations", "turn_config", "messages")
_ASSERTION = re.compile(r"[a-z][a-z-]*(\([\d.]+\))?:|(not-)?(is|contains)-\w+$")
# Only long names are checked for typing errors: 'tag' or 'file' may well be the user's own column.
_DISTINCT_FIELDS = ("ground_truth", "expected", "expected_tools", "retrieval_context")

# A row's number as the user's program shows it, and its cells.
Row = tuple[int, Sequence[Any]]


class Header(NamedTuple):
    # How many of the names fill a field. 0 if there is no input among them.
    known: int
    number: int
    names: list[str]
    # How many rows near the top are as wide as it is. 0 if most have one cell.
    alike: int = 0

    @property
    def rank(self) -> tuple[int, int]:
        return self.known, self.alike


def find_header(rows: Iterable[Row], columns: Columns) -> Header:
    """The row near the top that names most fields, or failing that the first that is as wide as most rows."""
    top = [(number, [cell.strip() for cell in cells]) for number, cells in islice(rows, HEADER_ROWS)]
    widths = {number: sum(map(bool, names)) for number, names in top}
    counts = Counter(filter(None, widths.values()))
    usual = max(counts, key=lambda width: (counts[width], width), default=1)
    best, widest = Header(0, 0, []), 0
    for number, names in top:
        known = sum(bool(columns.fields_of(name)) for name in names) if columns.starts_a_case(names) else 0
        # Below a row as wide as itself, a lone 'input' is a value in a table with other names.
        if known > best.known and not (known == 1 and widest >= max(widths[number], 2)):
            best = Header(known, number, names)
        widest = max(widest, widths[number])
    if not best.known and (wide := [row for row in top if widths[row[0]] >= usual]):
        best = Header(0, *next((row for row in wide[:3] if reads_like_a_header(row[1])), wide[0]))
    return best._replace(alike=counts[usual] * (usual > 1))


def table_records(
    rows: Iterable[Row],
    header: Header,
    columns: Columns,
    source: str,
    read_cell: Callable[[Sequence[Any], int, int], str],
) -> Iterator[Record]:
    """The rows below the header. `read_cell(cells, row number, index)` is asked only for columns in use."""
    if not header.names:
        return
    positions = _positions(header, columns, source)
    titles = {field: header.names[index].lstrip("\ufeff") for field, index in positions.items()}
    # A path is followed first, and what it leads to is no cell.
    whole = [field for field in positions if fold(columns.mapped.get(field, titles[field])) == fold(titles[field])]
    structured = [field for field in whole if field in _LIST_FIELDS + _JSON_FIELDS]
    either = [field for field in whole if field in ("input", "ground_truth")]
    from_promptfoo = titles.get("ground_truth", "").startswith("__expected")
    last: Record | None = None
    for number, cells in rows:
        if number <= header.number:
            continue
        try:
            fields: dict[str, Any] = {}
            for field, index in positions.items():
                text = read_cell(cells, number, index)
                # Padding around one line is an accident. In longer text, layout may carry meaning.
                if text := (text if "\n" in text else text.strip()):
                    fields[field] = text
            # Files that were joined end to end repeat their header.
            if not fields or _repeats(fields, titles):
                continue
            if "any_of" in fields:
                columns.check_any_of(fields)
            for field in structured:
                if field in fields:
                    fields[field] = _structure(field, fields[field])
            for field in either:
                if fields.get(field, "").startswith(("[", "{")):
                    fields[field] = _text_or_structure(field, fields[field])
            if from_promptfoo and _ASSERTION.match(truth := fields.get("ground_truth", "")):
                raise ValueError(
                    f"{truth[:60]!r} is one of promptfoo's assertions, and not an answer. Put the bare answers "
                    "in a column called ground_truth, and choose a metric, such as contains."
                )
        except ValueError as error:
            raise InputError(f"{source}, row {number}: {error}") from None
        last = f"row {number}", fields
        yield last
    if last and _is_total(last[1]):
        raise InputError(f"{source}, {last[0]}: this looks like a total. Remove it, or move it up if it is a case.")


def _repeats(fields: Mapping[str, str], titles: Mapping[str, str]) -> bool:
    return len(titles) > 1 and all(fields.get(f, "").lstrip("\ufeff") == titles[f] for f in titles)


def _is_total(fields: Mapping[str, Any]) -> bool:
    has_label = any(map(str.isalpha, fields.get("ground_truth", "")))
    return not has_label and bool(_TOTAL.fullmatch(str(fields.get("input", ""))))


def _positions(header: Header, columns: Columns, source: str) -> dict[str, int]:
    try:
        if not header.known:
            raise ValueError(columns.missing(next(filter(gives_input, columns.mapped), "input"), header.names))
        found = columns.match(header.names)
        for field in columns.mapped:
            if field not in found:
                raise ValueError(columns.missing(field, header.names))
        columns.check_ignored(header.names, _DISTINCT_FIELDS, cutoff=0.85)
    except ValueError as error:
        raise InputError(f"{source}, row {header.number}: {error}") from None
    return {field: header.names.index(name) for field, name in found.items()}


def _structure(field: str, text: str) -> Any:
    """A cell that stands for a list or a mapping."""
    if field in _JSON_FIELDS or looks_structured(text) or (field == "any_of" and text.startswith("[")):
        if (found := structure_in(text)) is None:
            raise ValueError(
                f"the {field} cell is not valid JSON. Write it as JSON, with double quotes, "
                "or rename the column if it means something else."
            )
        return found
    if field == "retrieval_context":
        return [text]
    # Answers and paths can hold commas.
    items = text.split("\n") if field in ("any_of", "files") else re.split(r"[,;\n]", text.strip("[]"))
    if field == "any_of" and len(items) == 1 and re.search(r"[;|]", text):
        raise ValueError(f'the any_of cell {text[:60]!r} may be one answer or several. Write it as ["a", "b"].')
    return [item.strip() for item in items if item.strip()]


def _text_or_structure(field: str, text: str) -> Any:
    found = structure_in(text) if looks_structured(text) else None
    if field == "ground_truth":
        return WrittenList(text) if is_list_of_answers(found) else text
    return found if is_conversation(unwrapped(found)) else text


def csv_records(path: Path, columns: Columns) -> Iterator[Record]:
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CASE_CHARS))
    # The right separator reveals the header, or else gives most rows one width.
    separators = _SEPARATORS if path.suffix.lower() == ".csv" else "\t" + _SEPARATORS
    headers = {s: find_header(_top_rows(text, s), columns) for s in separators}
    separator = max(headers, key=lambda s: headers[s].rank)
    header = headers[separator]
    if header.known and text.count("\n") > MAX_CASES:
        check_count(_count_rows(text, separator, header), str(path))
    rows = _checked_rows(text, separator, header, columns, path)
    return table_records(rows, header, columns, str(path), _csv_cell)


def _count_rows(text: str, separator: str, header: Header) -> int:
    """Without blank rows, repeated headers and a rule under the header."""
    with suppress(csv.Error):
        rows = islice(_reader(text, separator), header.number, None)
        first = sum(1 for cells in islice(rows, 1) if "".join(cells).strip("-:+ "))
        return first + sum(1 for cells in rows if any(cells) and cells != header.names)
    return 0


def _csv_cell(cells: Sequence[str], number: int, index: int) -> str:
    text = cells[index] if index < len(cells) else ""
    if text in _SPREADSHEET_ERRORS:
        raise ValueError(f"a cell holds the spreadsheet error {text}. Correct it, or use YAML if it is meant.")
    return text


def _reader(text: str, separator: str, **options: Any) -> Iterator[list[str]]:
    lines = (line[0] for line in _LINE.finditer(text))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, **options)


def _top_rows(text: str, separator: str) -> Iterator[Row]:
    try:
        yield from enumerate(_reader(text, separator), 1)
    except csv.Error:
        return  # A wrong separator may cause this. With the right one, the full read reports it.


def _checked_rows(text: str, separator: str, header: Header, columns: Columns, path: Path) -> Iterator[Row]:
    width = max((index + 1 for index, name in enumerate(header.names) if name), default=0)
    # A row that stops short of these is a footer, a broken line or the end of a file that was cut off.
    fields = ((n, field) for n, name in enumerate(header.names, 1) for field in columns.fields_of(name))
    needed = max((n for n, field in fields if field.partition(".")[0] in ("input", "ground_truth")), default=0)
    quoting = csv.QUOTE_NONE if separator == "\t" and _has_bare_quotes(text) else csv.QUOTE_MINIMAL
    number = 0
    try:
        for number, cells in enumerate(_reader(text, separator, strict=True, quoting=quoting), 1):
            if number == header.number + 1 and _RULE.fullmatch("".join(cells)):
                continue
            if len(cells) > width and number > header.number and any(map(str.strip, cells[width:])):
                raise InputError(
                    f"{path}, row {number}: there are more cells than the {width} that the header names. "
                    f"Put text that has {separator!r} in double quotes, or name every column."
                )
            if len(cells) < needed and number > header.number and any(map(str.strip, cells)):
                raise InputError(
                    f"{path}, row {number}: the row ends before the column '{header.names[needed - 1]}'. "
                    f"Complete it, with {separator!r} before an empty cell, or remove it if it is not a case."
                )
            yield number, cells
    except csv.Error as error:
        problem = (
            f"a cell is over the limit of {MAX_CASE_CHARS:,} characters. Shorten it, or close its quote."
            if "limit" in str(error)
            else 'a quoted cell does not end where it should. Close the quote, and write " inside it as "".'
        )
        raise InputError(f"{path}, row {number + 1}: {problem}") from None


def _has_bare_quotes(text: str) -> bool:
    """Whether this is the kind of TSV that never quotes, in which a quotation mark is only text."""
    try:
        for _ in _reader(text, "\t", strict=True):
            pass
    except csv.Error:
        return len({line.count("\t") for line in text.split("\n") if line.strip()}) == 1
    return False
