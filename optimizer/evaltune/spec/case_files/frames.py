"""Rows that are given in Python: a data frame, or any iterable."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from evaltune.errors import InputError
from evaltune.spec.case_files.rows import MAX_CASES, Table, check_count
from evaltune.spec.case_files.values import as_mapping


def rows_of(rows: Any, second: str = "ground_truth") -> list[Any]:
    """Mappings, where they can be made. `second` names the second item of a pair."""
    if isinstance(rows, Table):
        return rows
    if hasattr(rows, "collect_schema"):
        rows = rows.lazy().head(MAX_CASES + 1).collect()  # Polars, whose frames may be lazy.
    is_table = hasattr(rows, "columns") or hasattr(rows, "column_names")
    if isinstance(rows, str | bytes | Mapping) or not (is_table or isinstance(rows, Iterable)):
        raise InputError(f"Give a data frame, or a list of dicts or of (input, {second}) pairs.")
    if is_table and hasattr(rows, "__len__"):
        check_count(len(rows), "cases")
    if hasattr(rows, "notna") and is_table:
        # pandas has several spellings of an empty cell, and makes whole numbers floats beside one.
        typed = rows.apply(lambda column: column.convert_dtypes() if column.hasnans else column)
        rows = typed.astype(object).where(rows.notna(), None).to_dict("records")
    elif method := getattr(rows, "to_dicts", None) or getattr(rows, "to_pylist", None):
        rows = method()
    found = [_row(row, second) for row in islice(rows, MAX_CASES + 1)]
    return Table(found) if is_table else found


def _row(row: Any, second: str) -> Any:
    if isinstance(row, dict):
        return row
    row = as_mapping(row)
    if isinstance(row, tuple | list) and len(row) == 2:
        return {"input": row[0], second: row[1]}
    return {"input": row} if isinstance(row, str) else row
