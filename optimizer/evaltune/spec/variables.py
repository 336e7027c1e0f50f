"""`${VAR}`, `.env` files, and the secrets in an agent's settings."""

import io
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from evaltune.errors import InputError
from evaltune.spec.credentials import VARIABLE as VARIABLE
from evaltune.spec.credentials import (
    Span,
    credentials_in,
    is_credential,
    is_ordinary,
    is_phrase,
    is_placeholder,
    is_secret_name,
    is_secret_value,
    merged,
    replaced,
)
from evaltune.spec.files import read_text
from evaltune.spec.paths import Location, value_at
from evaltune.spec.redactor import MASK

# Under these keys `${VAR}` stays as written until the process that needs the value reads it from
# its own environment, so that it is in no hash, file or message on the way.
SECRET_KEYS = frozenset({"api_key", "headers", "env", "password", "connection_string", "storage", "deployment"})
# Users choose the keys inside these, so `headers` or `input` means nothing special there.
_FREE_FORM = frozenset({"params", "response_format", "body", "config", "parameters", "extra_body", "patch", "range"})
# Text for a model or a metric. What looks like a key in it is an example.
_TEXT_KEYS = frozenset(
    {"instructions", "demos", "response_format", "description", "parameters", "test_cases", "input", "history"}
    | {"prompt", "criteria", "evaluation_steps", "pattern", "columns", "match"}
)
MEANINGFUL_KEYS = SECRET_KEYS | _FREE_FORM | _TEXT_KEYS
_REFERENCE = re.compile(rf"\$\$\{{|{VARIABLE.pattern}")
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*+\d)(?=\d*+[A-Za-z])[A-Za-z0-9]{16}")


def read_dotenv(*folders: Path) -> dict[str, str]:
    """What the `.env` files add to the environment. The shell wins, then the first folder."""
    values: dict[str, str] = {}
    for path in (folder / ".env" for folder in reversed(folders)):
        # It may be a pipe, or the folder of a virtual environment.
        text = read_text(path) if os.path.exists(path) and not path.is_dir() else ""
        found = dotenv_values(stream=io.StringIO(text))
        values |= {name: value for name, value in found.items() if value is not None}
    return {name: value for name, value in values.items() if name not in os.environ}


def secrets_in_files(paths: Iterable[Path]) -> list[str]:
    """Of files like `.env`, which the user's code or an MCP server may load for itself."""
    found: list[str] = []
    for path in filter(os.path.isfile, paths):
        with suppress(InputError):
            values = dotenv_values(stream=io.StringIO(read_text(path)))
            found += [secret for name, value in values.items() for secret in secrets_in_variable(name, value or "")]
    return found


def secrets_in_variable(name: str, value: str) -> list[str]:
    return [value] if is_credential(name, value) else [value[span.start : span.end] for span in credentials_in(value)]


def escape(text: str) -> str:
    """How a setting is written so that it reads as `text`."""
    return text.replace("${", "$${")


def unescape(text: str) -> str:
    return text.replace("$${", "${")


def expand_text(text: str, environment: Mapping[str, str], where: str) -> str:
    def value_of(match: re.Match[str]) -> str:
        if match[1] and match[1] not in environment:
            literal = "" if match[0] == text else f" If it is not meant as a variable, write ${match[0]}."
            raise InputError(f"{where}: {match[0]} is not set. Export it, or add it to .env.{literal}")
        return environment[match[1]] if match[1] else "${"

    return _REFERENCE.sub(value_of, text) if "${" in text else text


def expand(data: Any, environment: Mapping[str, str], source: str) -> Any:
    """A copy of parsed data with variables replaced, so that a value stays one value."""
    return map_texts(
        data, lambda at, text: text if is_read_late(at) else expand_text(text, environment, f"{source}: {dotted(at)}")
    )


def map_texts(data: Any, change: Callable[[Location, str], str], at: Location = ()) -> Any:
    if isinstance(data, dict):
        return {key: map_texts(value, change, (*at, key)) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [map_texts(item, change, (*at, index)) for index, item in enumerate(data)]
    return change(at, data) if isinstance(data, str) else data


def dotted(at: Location) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in at).lstrip(".")


def is_read_late(at: Location) -> bool:
    """Whether this place is under one of `SECRET_KEYS`."""
    return next((step in SECRET_KEYS for step in at if step in SECRET_KEYS or step in _FREE_FORM), False)


def secret_fields(data: Any, path: Location = ()) -> Iterator[tuple[Location, str]]:
    """Each secret in these settings, or `${VAR}` that stands for one, with the place of the text that holds it."""
    for at, text, spans in _secret_texts(data, path):
        yield from ((at, text[span.start : span.end]) for span in spans)


def without_secrets(data: Any, known: Collection[str] = ()) -> Any:
    """A copy of settings that is the same whatever the keys are. `known` values are masked wherever they stand."""
    spans = {at: found for at, _, found in _secret_texts(data, ())}

    def masked(value: Any, at: Location) -> Any:
        if isinstance(value, dict):
            # So that it makes no difference whether a key is named here or left to the SDK's variable.
            kept = (key for key in value if not (key == "api_key" and is_read_late((*at, key))))
            return {key: masked(value[key], (*at, key)) for key in kept}
        if isinstance(value, list | tuple):
            return [masked(item, (*at, index)) for index, item in enumerate(value)]
        # One word may be a setting whatever its name, and a result must not outlive a change to it.
        if not isinstance(value, str) or (is_ordinary(value) and not is_read_late(at)):
            return value
        found = [Span(*m.span()) for secret in known if secret in value for m in re.finditer(re.escape(secret), value)]
        return replaced(value, [*spans.get(at, ()), *found], MASK)

    return masked(data, ())


def as_variables(data: Any) -> tuple[dict[Location, str], dict[str, str]]:
    """For each text with a written-out secret, the text with a variable in its place. Then those variables' values."""
    texts: dict[Location, str] = {}
    values: dict[str, str] = {}
    for at, text, spans in _secret_texts(data, ()):
        literal = [
            s for s in spans if not VARIABLE.search(text, s.start, s.end) and _is_real(at, text[s.start : s.end])
        ]
        if literal and is_read_late(at) and not VARIABLE.search(text):
            literal = [Span(0, len(text))]
        for start, end, label in reversed(literal):
            # A `$` before the variable would escape it.
            start = len(text[:start].rstrip("$"))
            secret = unescape(text[start:end])
            name = stem = _variable_name(data, at, label)
            for number in range(2, len(values) + 2):
                name = name if values.get(name, secret) == secret else f"{stem}_{number}"
            values[name] = secret
            texts[at] = text = f"{text[:start]}${{{name}}}{text[end:]}"
    return texts, values


def _is_real(at: Location, secret: str) -> bool:
    """A server that wants no key is often given a few words for one."""
    return at[-1] != "api_key" or not (is_placeholder(secret) or (is_phrase(secret) and len(secret) < 12))


def _variable_name(data: Any, at: Location, label: str) -> str:
    if is_read_late(at):
        words = [value_at(data, (*at[:-1], "provider")) if at[-1] == "api_key" else None, at[-1]]
    else:
        # From the whole place, so that it cannot pick up a variable that is meant for another server.
        words = [*(step for step in at if isinstance(step, str)), label]
    return "_".join(re.findall("[A-Z0-9]+", " ".join(map(str, filter(None, words))).upper())) or "SECRET"


def _secret_texts(data: Any, at: Location, flag: str = "") -> Iterator[tuple[Location, str, list[Span]]]:
    """`flag` is the argument before this one in a command."""
    if isinstance(data, dict):
        for key, value in data.items():
            if not _is_text(at, str(key)):
                yield from _secret_texts(value, (*at, key))
    elif isinstance(data, list | tuple):
        for index, item in enumerate(data):
            before = data[index - 1] if index else ""
            yield from _secret_texts(item, (*at, index), before if str(before).startswith("-") else "")
    elif isinstance(data, str) and data and (spans := _secret_spans(at, data, str(flag))):
        yield at, data, spans


def _is_text(at: Location, key: str) -> bool:
    if at[-1:] == ("patch",):
        return key.partition(".")[0] in _TEXT_KEYS
    return key in _TEXT_KEYS and not _FREE_FORM.intersection(at) and not is_read_late(at)


def _secret_spans(at: Location, text: str, flag: str) -> list[Span]:
    name = flag or next((step for step in reversed(at) if isinstance(step, str)), "")
    if is_read_late(at) and name in ("api_key", "password"):
        return [Span(0, len(text))]
    if is_secret_value(name, text) and not (flag and text[0] == "-"):
        return [Span(0, len(text), flag)]
    spans = credentials_in(text)
    if flag in ("-u", "--user") and ":" in text:
        spans.append(Span(text.index(":") + 1, len(text), "password"))
    if is_read_late(at):
        # Headers and variables hold settings as well as secrets. A secret shows in its name or in its shape.
        named = is_secret_name(name) or name in ("storage", "connection_string")
        spans += [Span(*match.span()) for match in VARIABLE.finditer(text) if named or is_secret_name(match[1])]
        is_entry = {"headers", "env"}.intersection(at[-2:]) and not VARIABLE.search(text)
        if is_entry and not spans and (_RANDOM.search(text) or is_credential(name, text)):
            return [Span(0, len(text))]
    return merged(spans)
