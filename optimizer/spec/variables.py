"""`${VAR}`, `.env` files, and the secrets that travel in them."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from optimizer.errors import InputError

VARIABLE = re.compile(r"\$\{([A-Za-z0-9_]+)\}")

# Under these keys `${VAR}` stays as written until the process that needs the value reads it from
# its own environment, so that it is in no hash, file or message on the way.
SECRET_KEYS = frozenset(
    {"api_key", "headers", "env", "password", "connection_string", "storage", "deployment"}
)

_SECRET_NAME = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
# Anything shorter is a placeholder such as "ollama", and hiding it would corrupt honest answers.
SHORTEST_SECRET = 12


def read_dotenv(*folders: Path) -> dict[str, str]:
    """What the `.env` files add to the environment. The shell wins, then the first folder."""
    values: dict[str, str] = {}
    for folder in reversed(folders):
        found = dotenv_values(folder / ".env", encoding="utf-8-sig")
        values |= {name: value for name, value in found.items() if value is not None}
    return {name: value for name, value in values.items() if name not in os.environ}


def expand_text(text: str, environment: Mapping[str, str], where: str) -> str:
    def value_of(match: re.Match[str]) -> str:
        if match[1] not in environment:
            raise InputError(f"{where}: {match[0]} is not set. Export it, or add it to .env.")
        return environment[match[1]]

    return VARIABLE.sub(value_of, text) if "${" in text else text


def expand(data: Any, environment: Mapping[str, str], source: str, key: str = "") -> Any:
    """A copy of parsed data with variables replaced, so that a value stays one value."""
    if isinstance(data, str):
        return expand_text(data, environment, f"{source}: {key}")
    if isinstance(data, list):
        return [expand(item, environment, source, f"{key}[{i}]") for i, item in enumerate(data)]
    if isinstance(data, dict):
        free_form = key.split(".")[0] in ("params", "response_format")
        return {
            name: value
            if name in SECRET_KEYS and not free_form
            else expand(value, environment, source, f"{key}.{name}".lstrip("."))
            for name, value in data.items()
        }
    return data


def secret_fields(data: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """Each text under a secret key, with its path."""
    if isinstance(data, dict | list):
        for step, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from secret_fields(value, (*path, step))
    elif isinstance(data, str) and SECRET_KEYS.intersection(path):
        yield path, data


class Redactor:
    """Removes secrets from text that came from outside, such as an error that quotes the key."""

    def __init__(self, environment: Mapping[str, str], declared: Iterable[str] = ()) -> None:
        secrets = {value for name, value in environment.items() if _SECRET_NAME.search(name)}
        for text in declared:
            secrets.update([environment.get(name, "") for name in VARIABLE.findall(text)] or [text])
        self._secrets = sorted((s for s in secrets if len(s) >= SHORTEST_SECRET), key=len, reverse=True)

    def __call__(self, data: Any) -> Any:
        if isinstance(data, str):
            for secret in self._secrets:
                data = data.replace(secret, "[secret]")
        elif isinstance(data, dict):
            return {key: self(value) for key, value in data.items()}
        elif isinstance(data, list | tuple):
            return [self(item) for item in data]
        return data
