"""Axis paths, such as `model.temperature` and `tools[name=kb].top_k`."""

import re
from typing import Any

from evaltune.errors import InputError, suggest

Location = tuple[str | int, ...]

_SEGMENT = r"([^.\[\]]+)(?:\[(\w+)=([^\]]+)\])?"


def locate(data: Any, path: str) -> Location:
    """The keys and list positions that lead to `path`."""
    if not re.fullmatch(rf"{_SEGMENT}(\.{_SEGMENT})*", path):
        raise InputError(f"'{path}' is not a path. Write it like model.temperature or tools[name=kb].top_k.")
    location: list[str | int] = []
    for key, field, wanted in re.findall(_SEGMENT, path):
        if not isinstance(data, dict) or key not in data:
            parent = ".".join(map(str, location))
            known = [f"{parent}.{name}".lstrip(".") for name in data] if isinstance(data, dict) else []
            hint = suggest(f"{parent}.{key}".lstrip("."), known) if known else f"Add `{parent}` first."
            raise InputError(f"'{path}' names nothing in the agent: there is no '{key}'. {hint}")
        data = data[key]
        location.append(key)
        if field:
            entries = data if isinstance(data, list) else []
            names = [str(entry.get(field)) if isinstance(entry, dict) else "" for entry in entries]
            if wanted not in names:
                raise InputError(f"'{path}': no entry of {key} has {field} '{wanted}'. {suggest(wanted, names)}")
            location.append(names.index(wanted))
            data = entries[names.index(wanted)]
    return tuple(location)


def value_at(data: Any, location: Location, default: Any = None) -> Any:
    for step in location:
        try:
            data = data[step]
        except (KeyError, IndexError, TypeError):
            return default
    return data


def with_value(data: Any, location: Location, value: Any) -> Any:
    """A copy with one value replaced. Blocks that YAML aliases share are left as they were."""
    if not location:
        return value
    step, rest = location[0], location[1:]
    if isinstance(step, int):
        return [with_value(item, rest, value) if i == step else item for i, item in enumerate(data)]
    return {**(data or {}), step: with_value((data or {}).get(step), rest, value)}
