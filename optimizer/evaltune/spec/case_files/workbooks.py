"""Reads cases from an xlsx workbook, each cell as the text that the spreadsheet shows."""

import bisect
import datetime
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.utils import get_column_letter, range_boundaries

from evaltune.errors import InputError, suggest
from evaltune.spec.case_files.column_names import fold
from evaltune.spec.case_files.columns import Columns, Record
from evaltune.spec.case_files.rows import MAX_CASES, check_count
from evaltune.spec.case_files.tables import HEADER_ROWS, Header, Row, find_header, table_records
from evaltune.spec.files import MAX_FILE_BYTES, MB, read_bytes

_NUMBER_FORMAT = re.compile(
    r"(?P<before>[$€£¥]? ?)(?P<whole>[#,]*0+)(?:\.(?P<fixed>0*)(?P<optional>#*))?(?P<after> ?[%$€£¥]?)"
)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, IndexError, OSError, SyntaxError, ValueError, TypeError)


def workbook_records(path: Path, columns: Columns, sheet: str | None) -> Iterator[Record]:
    data = io.BytesIO(read_bytes(path))
    try:
        archive = zipfile.ZipFile(data)
        if sum(part.file_size for part in archive.infolist()) > MAX_FILE_BYTES:
            raise InputError(
                f"{path}: unpacked, the workbook is over the limit of {MAX_FILE_BYTES // MB} MB. "
                "Save the sheet with the cases as CSV."
            )
        pages = [name for name in archive.namelist() if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name)]
        # Loading reads every text first, which is slow. Among several sheets, it has to tell which one is meant.
        if len(pages) == 1:
            check_count(_count_rows(archive.read(pages[0])), str(path))
        with warnings.catch_warnings():
            # They concern styles and drop-down lists, which play no part here.
            warnings.filterwarnings("ignore", module="openpyxl")
            book = openpyxl.load_workbook(data, read_only=True, data_only=True)
            chosen = _choose([_Sheet(page, columns) for page in book.worksheets], sheet, path)
            source = f"{path}, sheet '{chosen.title}'"
            if len(pages) > 1:
                with chosen.page._get_source() as xml:
                    check_count(_count_rows(xml.read()), source)
            rows = table_records(chosen.rows(), chosen.header, columns, source, chosen.read_cell)
            records = list(islice(rows, MAX_CASES + 1))
    except _DAMAGE:
        raise InputError(
            f"{path}: this is not a readable xlsx workbook. It may be damaged, have a password or be of "
            "another format. Save it again as 'Excel Workbook (.xlsx)', without a password."
        ) from None
    return iter(records)


def _count_rows(xml: bytes) -> int:
    """The rows with a value below the header, which is the first of the widest near the top. 0 if there are few."""
    if xml.count(b"</row>") <= MAX_CASES:
        return 0
    widths = [row.count(b"<v>") - row.count(b"<v></v>") + row.count(b"<is>") for row in xml.split(b"</row>")]
    below = widths[widths.index(max(widths[:HEADER_ROWS])) + 1 :]
    return len(below) - below.count(0)


class _Sheet:
    def __init__(self, page: Any, columns: Columns) -> None:
        # Some programs record a wrong size, which would cut rows off.
        page.reset_dimensions()
        self.page = page
        self.columns = columns
        self.title: str = page.title
        self._text_above: dict[int, str] = {}

    @cached_property
    def header(self) -> Header:
        texts = ((n, ["" if c.value is None else str(c.value) for c in cells]) for n, cells in self.rows())
        return find_header(texts, self.columns)

    def rows(self) -> Iterator[Row]:
        return enumerate(self.page.iter_rows(), 1)

    def read_cell(self, cells: Sequence[Any], number: int, index: int) -> str:
        if not cells:
            return ""
        if index < len(cells) and cells[index].value is not None:
            text = _shown(cells[index])
            self._text_above[index] = text
            return text
        merged, uncalculated = self._blanks
        name = f"{get_column_letter(index + 1)}{number}"
        if name in uncalculated:
            raise ValueError(f"the formula in {name} has no saved result. Open the file in a spreadsheet and save it.")
        # A merged cell holds its value in its first row only.
        spans = merged.get(index, [])
        above = bisect.bisect_left(spans, (number, 0))
        if not above or spans[above - 1][1] < number:
            self._text_above[index] = ""
        return self._text_above.get(index, "")

    @cached_property
    def _blanks(self) -> tuple[dict[int, list[tuple[int, int]]], set[str]]:
        """Why a cell may only seem blank: merged rows by column, and formulas without a result."""
        merged: dict[int, list[tuple[int, int]]] = {}
        uncalculated = set()
        # openpyxl's streaming reader reports neither, and its full reader builds every cell of a range.
        with self.page._get_source() as xml:
            for _, element in iterparse(xml):
                if element.tag.endswith("}mergeCell"):
                    left, top, _right, bottom = range_boundaries(element.attrib["ref"])
                    if left and top and bottom:
                        merged.setdefault(left - 1, []).append((top, bottom))
                elif element.tag.endswith("}row"):
                    for cell in element:
                        if cell.find("{*}f") is not None and not cell.findtext("{*}v") and cell.get("t") != "str":
                            uncalculated.add(cell.get("r", ""))
                    element.clear()
        return {column: sorted(spans) for column, spans in merged.items()}, uncalculated


def _choose(sheets: list[_Sheet], wanted: str | None, path: Path) -> _Sheet:
    if wanted is not None:
        named = [s for s in sheets if s.title == wanted] or [s for s in sheets if fold(s.title) == fold(wanted)]
        if not named:
            hint = suggest(wanted, (sheet.title for sheet in sheets))
            raise InputError(f"{path}: there is no sheet '{wanted}'. {hint}")
        return named[0]
    visible = [sheet for sheet in sheets if sheet.page.sheet_state == "visible"] or sheets
    with_cases = [sheet.title for sheet in visible if sheet.header.known]
    if len(with_cases) > 1:
        raise InputError(
            f"{path}: several sheets hold cases ({', '.join(with_cases)}). "
            f"Choose one in the agent file, as in `sheet: {with_cases[0]}`."
        )
    return max(visible, key=lambda sheet: sheet.header.rank)


def _shown(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":
        raise ValueError(f"{cell.coordinate} shows the error {value}. Correct the cell.")
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")
    if isinstance(value, bool):
        return str(value).upper()
    # Quotes, escapes, spacing and colours only decorate a format.
    pattern = re.sub(r'\[\$([^\]-]*)[^\]]*\]|\[\w{3,}\]|[_*].|["\\]', r"\1", cell.number_format or "General")
    text = _number(value, pattern) if isinstance(value, int | float) else _moment(value, pattern.lower())
    if text is None:
        raise ValueError(
            f"{cell.coordinate} holds {value} in the format '{cell.number_format}', so the text "
            "that was meant is not certain. Format the column as Text and type the value again."
        )
    return text


def _number(value: float, pattern: str) -> str | None:
    # Spreadsheets keep 15 digits. What lies beyond is noise from binary arithmetic.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if pattern.lower() in ("general", "@"):
        return f"{number:f}"
    parts = _NUMBER_FORMAT.fullmatch(pattern.partition(";")[0].strip())
    if not parts or (number <= 0 and ";" in pattern):
        return None
    fixed, optional = len(parts["fixed"] or ""), len(parts["optional"] or "")
    scaled = abs(number) * (100 if "%" in parts["after"] else 1)
    rounded = scaled.scaleb(fixed + optional).to_integral_value("ROUND_HALF_UP").scaleb(-fixed - optional)
    whole, _, decimals = f"{rounded:{',' if ',' in parts['whole'] else ''}f}".partition(".")
    decimals = decimals.rstrip("0").ljust(fixed, "0")
    digits = whole.zfill(parts["whole"].count("0")) + (decimals and f".{decimals}")
    return f"{'-' if number < 0 else ''}{parts['before']}{digits}{parts['after']}"


def _moment(value: Any, pattern: str) -> str | None:
    """A date or time in a format that reads the same in every country."""
    parts = re.fullmatch(r"(yyyy-mm-dd)?([ t]?)(?:(hh?):mm(:ss)?)?", pattern.removesuffix(";@"))
    if not parts or not isinstance(value, datetime.date | datetime.time):
        return None
    date = f"{value:%Y-%m-%d}" if parts[1] else ""
    clock = f"{value:%H:%M:%S}"[: 8 if parts[4] else 5] if parts[3] else ""
    return date + parts[2].upper() + (clock.removeprefix("0") if parts[3] == "h" else clock)
