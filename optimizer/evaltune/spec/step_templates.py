"""A step's prompt as fixed text with `{{name}}` wherever the program fills something in."""

import re
from collections.abc import Mapping

_VARIABLE = re.compile(r"\{\{([A-Za-z_]\w*)\}\}")


def fixed_parts(template: str) -> list[str]:
    """One more than it has variables. Some may be empty."""
    return _VARIABLE.split(template)[::2]


def variables(template: str) -> list[str]:
    return _VARIABLE.findall(template)


def values_in(text: str, template: str) -> dict[str, str] | None:
    """What each variable holds in `text`, or None if the template does not match. Takes linear time."""
    (first, *rest), names = fixed_parts(template), variables(template)
    if not names:
        return {} if text == template else None
    start, end = len(first), len(text) - len(rest[-1])
    if start > end or not (text.startswith(first) and text.endswith(rest[-1])):
        return None
    values: dict[str, str] = {}
    for number, (name, part) in enumerate(zip(names, rest, strict=True), 1):
        found = end if number == len(names) else text.find(part, start, end)
        if found < 0 or values.setdefault(name, text[start:found]) != text[start:found]:
            return None
        start = found + len(part)
    return values


def filled(template: str, values: Mapping[str, str]) -> str:
    """Each value is put in once, and stays text."""
    return _VARIABLE.sub(lambda found: values.get(found[1], found[0]), template)
