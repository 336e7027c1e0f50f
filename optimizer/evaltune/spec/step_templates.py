"""A step's prompt as fixed text with `{{name}}` wherever the program fills something in."""

import re
from collections.abc import Mapping, Sequence

_VARIABLE = re.compile(r"\{\{([A-Za-z_]\w*)\}\}")


def fixed_parts(template: str) -> list[str]:
    """One more than it has variables. Some may be empty."""
    return _VARIABLE.split(template)[::2]


def variables(template: str) -> list[str]:
    return _VARIABLE.findall(template)


def between(parts: Sequence[str], text: str) -> list[str] | None:
    """What stands between the fixed `parts` in `text`, or None if it is not made of them. Takes linear time."""
    if len(parts) == 1:
        return [] if text == parts[0] else None
    start, end = len(parts[0]), len(text) - len(parts[-1])
    if start > end or not (text.startswith(parts[0]) and text.endswith(parts[-1])):
        return None
    values = []
    for part in parts[1:-1]:
        if (found := text.find(part, start, end)) < 0:
            return None
        values.append(text[start:found])
        start = found + len(part)
    return [*values, text[start:end]]


def values_in(text: str, template: str) -> dict[str, str] | None:
    """What each variable holds in `text`, or None if the template does not match."""
    if (found := between(fixed_parts(template), text)) is None:
        return None
    values = dict(pairs := list(zip(variables(template), found, strict=True)))
    return values if all(values[name] == value for name, value in pairs) else None


def filled(template: str, values: Mapping[str, str]) -> str:
    """Each value is put in once, and stays text."""
    return _VARIABLE.sub(lambda found: values.get(found[1], found[0]), template)
