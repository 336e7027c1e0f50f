"""JSON as models write it: perhaps in a code fence, of any depth, and with numbers that no float holds."""

import json
import re
from collections.abc import Callable
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any

# Anything deeper is read as text. orjson writes 255 levels, and what is stored has some levels around it.
MAX_DEPTH = 100
NOT_JSON: Any = object()
# Sums and products are not rounded in this context.
EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)

_FENCE = re.compile(r"(`{3,}|~{3,})(?:[A-Za-z]\w*[ \t\r]*\n|json)?(.*[^`~])\1", re.DOTALL | re.IGNORECASE)
_HUGE_EXPONENT = re.compile(r"[eE][-+]?0*[1-9]\d{4}")
_MOST_ZEROS = 40


class _Float(float):
    """Keeps the digits that it was written with."""

    def __init__(self, text: str) -> None:
        if _HUGE_EXPONENT.search(text):
            raise ValueError("the exponent is out of range")
        self.text = text


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


_PLAIN = json.JSONDecoder(strict=False)
_LOSSLESS = json.JSONDecoder(strict=False, parse_float=_Float, parse_constant=_refuse)


def unfenced(text: str) -> str:
    fence = _FENCE.fullmatch(text.strip())
    return (fence[2] if fence else text).strip()


def read_json(text: str, *, amid_prose: bool = False) -> Any:
    """The value that the text is, or `NOT_JSON`. Only `write_json` can write it back."""
    try:
        value = _LOSSLESS.decode(unfenced(text))
    except (ValueError, RecursionError):
        return (amid_prose and sole_object(text, _LOSSLESS)) or NOT_JSON
    return value if is_storable(value) else NOT_JSON


def sole_object(text: str, decoder: json.JSONDecoder = _PLAIN) -> dict[str, Any] | None:
    """The one JSON object in a reply, which may stand in a code fence or amid prose."""
    found, end = [], 0
    for opening in re.finditer(r'\{\s*"', text):
        if opening.start() >= end:
            try:
                value, end = decoder.raw_decode(text, opening.start())
            except (ValueError, RecursionError):
                # What lies inside a broken object must not pass for the whole.
                return None
            found.append(value)
    return found[0] if len(found) == 1 and is_storable(found[0]) else None


def is_storable(value: Any, depth: int = MAX_DEPTH) -> bool:
    """Deep nesting and half of a surrogate pair both parse, and could then be neither stored nor sent."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return depth > 0 and all(is_storable(item, depth - 1) for item in value)
    return not isinstance(value, str) or value.isascii() or not re.search("[\ud800-\udfff]", value)


def write_json(value: Any) -> str:
    """Compact, with each number as it was read."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{write_json(key)}:{write_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(write_json, value)) + "]"
    return value.text if isinstance(value, _Float) else json.dumps(value, ensure_ascii=False, default=str)


def as_answer(value: Any) -> str:
    """What metrics get: a string bare, anything else as JSON."""
    return value if isinstance(value, str) else write_json(value)


def canonical_json(value: Any, normalized: Callable[[str], str] = str) -> str:
    """The same text for equal values, whatever the order of their keys and the spelling of their numbers."""
    if isinstance(value, dict):
        pairs = (f"{canonical_json(key, normalized)}:{canonical_json(item, normalized)}" for key, item in value.items())
        return "{" + ",".join(sorted(pairs)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(canonical_json(item, normalized) for item in value) + "]"
    if isinstance(value, int | float) and not isinstance(value, bool):
        number = EXACT.normalize(Decimal(write_json(value)) or Decimal(0))
        return format(number, "f" if abs(number.adjusted()) < _MOST_ZEROS else "e")
    return write_json(normalized(value) if isinstance(value, str) else value)
