"""The values in a row, as the text and plain data that a case holds."""

import ast
import dataclasses
import datetime
import enum
import json
import re
import unicodedata
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import PurePath
from typing import Any

from evaltune.errors import suggest
from evaltune.spec.files import normalize_newlines
from evaltune.spec.yaml_file import TypedNumber

_STRUCTURE = re.compile(r"""\s*(\[\s*["'{\]]|\{\s*["'])""")
_SHOWN_KEYS = 8


def as_text(value: Any) -> str | None:
    """A value as the text that a model or a metric sees. None if it is blank."""
    if value is None:
        return None
    if isinstance(value, str):
        # An accent saved as a separate character looks the same, so it must compare the same.
        return unicodedata.normalize("NFC", normalize_newlines(value)) if value.strip() else None
    if isinstance(value, float):
        # NaN, NA and NaT are how data frames say that a cell is empty.
        return str(value) if value == value else None
    if isinstance(value, Decimal):
        return f"{value:f}"
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    text = _json(value)
    return as_text(json.loads(text)) if text.startswith('"') else text


def texts(value: Any) -> tuple[str, ...]:
    return () if value is None else tuple(filter(None, map(as_text, listed(value))))


def listed(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else [value]


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))


def plain(value: Any) -> Any:
    """A copy made only of JSON's own types."""
    return json.loads(_json(value))


def mappings(value: Any, key: str, example: str) -> list[Mapping[str, Any]]:
    if not is_list(value) or not all(isinstance(item, Mapping) for item in value):
        raise ValueError(f"`{key}` must be a list of mappings, such as [{example}].")
    return list(value)


def check_keys(keys: Iterable[Any], known: tuple[str, ...], owner: str) -> None:
    for key in keys:
        if key not in known:
            raise ValueError(f"'{key}' is not a key of {owner}. {suggest(str(key), known)}")


def looks_structured(text: str) -> bool:
    return bool(_STRUCTURE.match(text))


def structure_in(text: str) -> Any:
    """The list or mapping that a cell spells, or None."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False, parse_float=TypedNumber)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text.strip())  # Data frames save lists in Python's own spelling.
    return None


def shape_of(value: Any, depth: int = 3) -> str:
    """Such as {train: [[text, text], …], val: …}."""
    if isinstance(value, Mapping):
        inner = [f"{str(key)[:40]}: {shape_of(item, depth - 1)}" for key, item in [*value.items()][:_SHOWN_KEYS]]
        return "{" + (", ".join(inner + ["…"] * (len(value) > _SHOWN_KEYS)) if depth else "…") + "}"
    if isinstance(value, list | tuple):
        flat = len(value) <= 3 and not any(isinstance(item, Mapping | list | tuple) for item in value)
        inner = [shape_of(item, depth - 1) for item in value[: 3 if flat else 1]] if depth else []
        return "[" + ", ".join(inner + ["…"] * (len(value) > len(inner))) + "]"
    return "text" if isinstance(value, str) else "null" if value is None else "value"


def as_mapping(value: Any) -> Any:
    """The fields of a Pydantic model, a dataclass or a named tuple. Anything else is returned as it is."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else value


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=_as_json)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"a value is neither text nor JSON data ({error}). Pass it as text.") from None


def _as_json(value: Any) -> Any:
    if isinstance(fields := as_mapping(value), Mapping):
        return dict(fields)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.datetime):
        # Data frames keep a date as its midnight.
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, datetime.date | datetime.time | uuid.UUID | PurePath):
        return str(value)
    advice = ", and an image or a PDF goes under `files`" * (isinstance(value, bytes) or hasattr(value, "getpixel"))
    raise TypeError(f"it is a {type(value).__name__}{advice}")
