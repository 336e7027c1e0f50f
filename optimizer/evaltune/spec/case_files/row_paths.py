"""Paths into nested rows: `a.b[0]`, `[*]` for the list of all items, and `[]` for a case from each item."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from evaltune.spec.case_files.values import is_list, structure_in

Steps = tuple[str | int, ...]

MISSING: Any = object()
_ALL, _EACH = "[*]", "[]"
_PATH = re.compile(r"[^.\[\]]+(\.[^.\[\]]+|\[(-?\d+|\*|)\])+")
_STEP = re.compile(r"\[(-?\d+)\]|(\[\*?\]|[^.\[\]]+)")


def steps_of(name: str) -> Steps:
    """The first is the column. A name that is no path is only that."""
    if not _PATH.fullmatch(name):
        return (name,)
    return tuple(int(index) if index else key for index, key in _STEP.findall(name))


def followed(fields: Mapping[str, Any], paths: Mapping[str, Steps]) -> Iterator[dict[str, Any]]:
    """`fields` holds each path's column. Gives the fields of each case in the row, with `MISSING` for what it lacks."""
    each = next((steps[: steps.index(_EACH) + 1] for steps in paths.values() if _EACH in steps), None)
    if each is None:
        yield {**fields, **{field: _value(fields.get(field), steps[1:]) for field, steps in paths.items()}}
        return
    inside = {field: steps for field, steps in paths.items() if steps[: len(each)] == each}
    items = _value(fields.get(next(iter(inside))), (*each[1:-1], _ALL))
    rest = {**paths, **{field: (str(each), *steps[len(each) :]) for field, steps in inside.items()}}
    for item in [MISSING] if items is MISSING else items:
        yield from followed({**fields, **dict.fromkeys(inside, item)}, rest)


def _value(data: Any, steps: Steps) -> Any:
    for number, step in enumerate(steps):
        # Exports to CSV keep a nested value as JSON in one cell.
        if isinstance(data, str):
            data = _parsed(data)
        if step == _ALL and is_list(data):
            return [found for item in data if (found := _value(item, steps[number + 1 :])) is not MISSING]
        in_list = isinstance(step, int) and is_list(data) and -len(data) <= step < len(data)
        if not (in_list or (isinstance(data, Mapping) and step in data)):
            return MISSING
        data = data[step]
    return data


def _parsed(text: str) -> Any:
    data = structure_in(text)
    if not (isinstance(data, Mapping | list) or text.strip() in ("", "null")):
        raise ValueError(
            f"a path under `columns:` leads into {text[:60]!r}, which is not a JSON object or list. "
            "Check that it is not cut off, or correct the path."
        )
    return data
