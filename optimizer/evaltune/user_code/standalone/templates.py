"""`{{name}}` in a prompt or in instructions, filled in with a case's inputs."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

_PLACEHOLDER = re.compile(r"\{\{([^{}]*)\}\}")


def placeholders(template: str) -> list[str]:
    return [name.strip() for name in _PLACEHOLDER.findall(template)]


def filled(template: str, inputs: Mapping[str, Any]) -> str:
    """In one pass, so that a value is never read as a template. A name that is no input stays as it is."""

    def value(found: re.Match[str]) -> str:
        return _text(inputs[found[1].strip()]) if found[1].strip() in inputs else found[0]

    return _PLACEHOLDER.sub(value, template)


def user_message(prompt: str | None, given: str | Mapping[str, Any], instructions: str = "") -> str:
    """With no `prompt`, it holds the inputs that the instructions do not."""
    if isinstance(given, str):
        return filled(prompt, {"input": given}) if prompt else given
    if prompt:
        return filled(prompt, given)
    used = placeholders(instructions)
    rest = {name: _text(value) for name, value in given.items() if name not in used}
    lines = (f"{name}: {text}" for name, text in (rest or {n: _text(v) for n, v in given.items()}).items())
    return next(iter(rest.values())) if len(rest) == 1 else "\n".join(lines)


def filled_settings(settings: Mapping[str, Any], given: str | Mapping[str, Any]) -> dict[str, Any]:
    """The `instructions` and `prompt` of a target's settings, for one case."""
    changes = {} if isinstance(given, str) else {"instructions": filled(settings["instructions"], given)}
    if settings.get("prompt"):
        changes["prompt"] = user_message(settings["prompt"], given)
    return {**settings, **changes}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
