"""`${VAR}`, `.env` files, and the secrets that travel in them."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import orjson
from dotenv import dotenv_values

from optimizer.errors import InputError
from optimizer.spec.files import read_text

VARIABLE = re.compile(r"\$\{([A-Za-z0-9_]+)\}")

# Under these keys `${VAR}` stays as written until the process that needs the value reads it from
# its own environment, so that it is in no hash, file or message on the way.
SECRET_KEYS = frozenset({"api_key", "headers", "env", "password", "connection_string", "storage", "deployment"})

SECRET_NAME = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
# Anything shorter is a placeholder such as "ollama", and hiding it would corrupt honest answers.
SHORTEST_SECRET = 12
# Headers and variables hold settings as well as secrets. A secret shows in its name or in its shape.
_SECRET_ENTRY = re.compile(r"auth|key|token|secret|passw|cookie|credential|signature", re.IGNORECASE)
_KEY_SHAPE = re.compile(r"^Bearer |(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^@\s]+)@|password=([^\s&;]+)", re.IGNORECASE)


def read_dotenv(*folders: Path) -> dict[str, str]:
    """What the `.env` files add to the environment. The shell wins, then the first folder."""
    values: dict[str, str] = {}
    for path in (folder / ".env" for folder in reversed(folders)):
        # It may be a pipe, or the folder of a virtual environment.
        text = read_text(path) if os.path.exists(path) and not path.is_dir() else ""
        found = dotenv_values(stream=io.StringIO(text))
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


def is_secret(path: tuple[str | int, ...], value: Any) -> bool:
    """Whether this value of the agent file is a credential, or a `${VAR}` that stands for one."""
    if path[-1] in ("api_key", "password"):
        return not isinstance(value, dict)
    if not isinstance(value, str):
        return False
    if path[-1] in ("storage", "connection_string"):
        return bool(VARIABLE.search(value) or _URL_PASSWORD.search(value))
    if not {"headers", "env"}.intersection(path[-2:]):
        return False
    names = " ".join([str(path[-1]), *VARIABLE.findall(value)])
    return bool(_SECRET_ENTRY.search(names) or _KEY_SHAPE.search(value) or _URL_PASSWORD.search(value))


def secret_fields(data: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """Each secret text, with its path."""
    if isinstance(data, dict | list):
        for step, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from secret_fields(value, (*path, step))
    elif path and isinstance(data, str) and is_secret(path, data):
        yield path, data


def without_secrets(data: Any, path: tuple[str | int, ...] = ()) -> Any:
    if isinstance(data, dict):
        kept = (key for key, value in data.items() if not is_secret((*path, key), value))
        return {key: without_secrets(data[key], (*path, key)) for key in kept}
    return [without_secrets(item, path) for item in data] if isinstance(data, list) else data


class Redactor:
    """Removes secrets from JSON that came from outside, such as an error that quotes the key."""

    def __init__(self, environment: Mapping[str, str], declared: Iterable[str] = ()) -> None:
        secrets = {value for name, value in environment.items() if SECRET_NAME.search(name)}
        for text in declared:
            secrets.update([environment.get(name, "") for name in VARIABLE.findall(text)] or [text])
        # A server may quote the token without its "Bearer", or the password without its URL.
        secrets |= {word for secret in secrets for word in secret.split()[-1:]}
        secrets |= {m[1] or m[2] for secret in secrets for m in _URL_PASSWORD.finditer(secret)}
        self._secrets = sorted((s for s in secrets if len(s) >= SHORTEST_SECRET), key=len, reverse=True)
        self._encoded = [orjson.dumps(secret.encode(errors="replace").decode())[1:-1] for secret in self._secrets]

    def found_in(self, data: Any) -> bool:
        """Much quicker than removing them."""
        text = orjson.dumps(data)
        return any(secret in text for secret in self._encoded)

    def __call__(self, data: Any) -> Any:
        if isinstance(data, str):
            for secret in self._secrets:
                data = data.replace(secret, "[secret]")
        elif isinstance(data, dict):
            return {self(key): self(value) for key, value in data.items()}
        elif isinstance(data, list | tuple):
            return [self(item) for item in data]
        return data
