"""An agent file, read and validated, and the agents that patches make of it."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import orjson
import yaml

from evaltune.errors import InputError
from evaltune.spec.case_files.frames import rows_of
from evaltune.spec.case_files.reading import read_yaml_with_cases
from evaltune.spec.cases import Case
from evaltune.spec.credentials import VARIABLE, is_ordinary
from evaltune.spec.files import decoded, read_bytes
from evaltune.spec.holodeck import config_origin, user_folder, with_project_config
from evaltune.spec.media import Media
from evaltune.spec.paths import Location, locate, value_at, with_value
from evaltune.spec.redactor import Redactor
from evaltune.spec.schema.agent import AgentSpec, Instructions
from evaltune.spec.schema.base import validate
from evaltune.spec.stored import REPORTS, read_manifest, url_of
from evaltune.spec.variables import (
    as_variables,
    dotted,
    escape,
    expand_text,
    is_read_late,
    map_texts,
    read_dotenv,
    secret_fields,
    secrets_in_files,
    secrets_in_variable,
    unescape,
    without_secrets,
)
from evaltune.spec.yaml_file import read_yaml

INSTRUCTIONS: Location = ("instructions", "inline")
_INSTRUCTION_PATHS = ("instructions", "instructions.inline", "instructions.file")
_CASES_SCANNED_AT_ONCE = 10_000
# An agent that was described in Python has no file that its best.yaml could take written-out keys from.
_KEYS_FROM_PYTHON: dict[str, Mapping[str, str]] = {}


@dataclass(frozen=True)
class AgentFile:
    # None for an agent that was described in Python.
    path: Path | None
    # Where relative paths start.
    root: Path
    # As written: `${VAR}` is not replaced, a written-out key is one of `literals`, and the cases are left out.
    written: dict[str, Any] = field(repr=False)
    # The file's bytes and its own keys when it was read, before config.yaml, flags or later edits.
    content: bytes = field(repr=False)
    own_keys: Mapping[str, Any] = field(repr=False)
    inline_cases: Any = field(default=None, repr=False)
    dotenv: Mapping[str, str] = field(default_factory=dict, repr=False)
    # The keys that the file writes out, as variables, so that no patch, prompt or report can quote them.
    literals: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Filled in when its suite is read.
    cases_read: list[Case] = field(default_factory=list, repr=False, compare=False)
    # The cases of calibration labels and of logged traffic, once they are read.
    labelled_read: list[Case] = field(default_factory=list, repr=False, compare=False)

    @classmethod
    def read(cls, path: Path) -> "AgentFile":
        data = read_yaml_with_cases(path)
        if not isinstance(data, dict):
            raise InputError(f"{path}: an agent file is a block of keys. `evaltune init` writes an example.")
        root = path.resolve().parent
        inherited: Mapping[str, str] = {}
        if path.stem in ("best", "candidate") and (manifest := read_manifest(root)):
            root = (root / manifest["project"]).resolve()
            inherited = _keys_of_original(path, root, manifest)
        cases = data.pop("test_cases", None)
        written = with_project_config(data, root)
        _as_json(written, str(path))
        dotenv = {name: key for name, key in inherited.items() if name not in os.environ}
        dotenv |= read_dotenv(root, Path.cwd(), user_folder())
        return cls(path, root, written, path.read_bytes(), data, cases, dotenv)._with_literals()

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> "AgentFile":
        """From Python values. A function is written by its name in the files that a run hands back."""
        written, root = dict(data), Path.cwd()
        cases = None if (rows := written.pop("test_cases", None)) is None else rows_of(rows)
        if "response_format" in written:
            written["response_format"] = json_schema(written["response_format"])
        own_keys = orjson.loads(_as_json(written, "agent"))
        content = yaml.safe_dump(own_keys, sort_keys=False, allow_unicode=True).encode()
        if keys := as_variables(own_keys)[1]:
            _KEYS_FROM_PYTHON[hashlib.sha256(content).hexdigest()] = keys
        return cls(None, root, written, content, own_keys, cases, read_dotenv(root))._with_literals()

    def _with_literals(self) -> "AgentFile":
        """A key that workers read for themselves stays: they would not have its variable."""
        texts, values = as_variables(self.written)
        texts = {at: text for at, text in texts.items() if not is_read_late(at)}
        names = VARIABLE.findall(" ".join(texts.values()))
        return replace(self.with_settings(texts), literals={name: values[name] for name in names if name in values})

    def with_settings(self, settings: Mapping[Location, Any]) -> "AgentFile":
        """The same file with some keys set from outside, by flags or a sweep."""
        written = self.written
        for location, value in settings.items():
            written = with_value(written, location, value)
        return replace(self, written=written)

    @cached_property
    def source(self) -> str:
        return url_of(self.path) or str(self.path) if self.path else "agent"

    @cached_property
    def environment(self) -> dict[str, str]:
        return {**self.dotenv, **os.environ, **self.literals}

    @property
    def secrets(self) -> list[str]:
        """For a `Redactor`: values, and the `${VAR}` that each worker reads for itself."""
        late = [text for at, text in secret_fields(self.written) if is_read_late(at) and at[0] != "deployment"]
        return [*late, *sorted(self._secret_values)]

    @cached_property
    def secrets_on_disk(self) -> list[str]:
        """For workers on this machine only."""
        named = (value_at(tool, ("env_file",)) for tool in self.written.get("tools") or ())
        paths = {*self.root.glob(".env*"), *self.root.glob("*.env"), *(self.root / name for name in named if name)}
        return secrets_in_files(path for path in sorted(paths) if path.suffix not in (".example", ".sample"))

    @cached_property
    def harmless(self) -> frozenset[str]:
        """For a `Redactor`: what passes for a secret, but stands in the cases or the agent's own text."""
        return Redactor(self.environment, self.secrets + self.secrets_on_disk).held_by(self._texts())

    def media_read(self) -> Iterator[Media]:
        return (each for case in (*self.cases_read, *self.labelled_read) for each in case.media)

    def without_secrets(self, data: Any) -> Any:
        """Settings with each key masked, for hashing. It also knows the keys that this file's `${VAR}` bring in."""
        return without_secrets(
            data, [value for value in self._secret_values if len(value) >= 6 and not is_ordinary(value)]
        )

    def _texts(self) -> Iterator[Any]:
        yield without_secrets(self.written)
        yield self._instructions_text if self.instructions_file else ""
        yield self.spec.response_format
        for start in range(0, len(self.cases_read), _CASES_SCANNED_AT_ONCE):
            yield [case.turns for case in self.cases_read[start : start + _CASES_SCANNED_AT_ONCE]]

    @cached_property
    def _secret_values(self) -> set[str]:
        """Those that `resolve` puts into the settings."""
        expanded = map_texts(self.written, lambda at, text: "" if is_read_late(at) else text)
        used = VARIABLE.findall(orjson.dumps(expanded, default=function_name).decode())
        return {secret for name in used for secret in self._secrets_in(name)}

    def _secrets_in(self, variable: str) -> list[str]:
        value = self.environment.get(variable, "")
        return secrets_in_variable(variable, value) or [value] * (variable in self._secret_variables)

    @cached_property
    def _secret_variables(self) -> set[str]:
        """Those that stand where a secret does."""
        return {*self.literals, *(name for _, text in secret_fields(self.written) for name in VARIABLE.findall(text))}

    @cached_property
    def spec(self) -> AgentSpec:
        return self.resolve({})

    @cached_property
    def instructions_name(self) -> str | None:
        name = value_at(self.written, ("instructions", "file"))
        return expand_text(str(name), self.environment, f"{self.source}: instructions.file") if name else None

    @cached_property
    def instructions_file(self) -> Path | None:
        """A tuned agent in a run folder has its own beside it. All else that it names lies in the project."""
        if not (name := self.instructions_name):
            return None
        beside = self.path.parent / name if self.path and Path(name).as_posix() not in REPORTS else None
        return beside if beside and beside.exists() else self.root / name

    @cached_property
    def instructions_content(self) -> bytes | None:
        """Read once, so that a file which is moved or edited during a run changes nothing in it."""
        return read_bytes(self.instructions_file) if self.instructions_file else None

    def locate(self, path: str) -> Location:
        if path in _INSTRUCTION_PATHS and self.spec.instructions:
            return INSTRUCTIONS
        return locate(self._with_defaults, path)

    def value(self, path: str) -> Any:
        """The original's value. Text is as written, so that no variable's value reaches a proposer."""
        location = self.locate(path)

        def as_written(at: Location, text: str) -> str:
            if at == INSTRUCTIONS and self.instructions_file:
                return text
            written = value_at(self.written, at)
            return written if isinstance(written, str) else escape(text)

        return map_texts(value_at(self._with_defaults, location), as_written, location)

    def resolve(self, patch: Mapping[str, Any]) -> AgentSpec:
        """The validated agent with `patch` applied, variables replaced and its files read."""
        changes = {self.locate(path): value for path, value in patch.items()}
        from_file = value_at(self.written, ("instructions", "file")) is not None
        rewritten = changes.pop(INSTRUCTIONS, None) if from_file else None
        written = self.with_settings(changes).written
        data = map_texts(written, lambda at, text: self._expanded(at, text, written))
        try:
            spec = validate(AgentSpec, data, self.source, lambda at: self._origin(at, written))
        except InputError as error:
            raise InputError(Redactor({}, self._secret_values)(str(error))) from None
        loaded: dict[str, Any] = {}
        if self.instructions_file:
            loaded["instructions"] = Instructions(inline=rewritten or self._instructions_text)
        if isinstance(spec.response_format, str):
            loaded["response_format"] = self._read_schema(self.root / spec.response_format)
        return spec.model_copy(update=loaded)

    def _expanded(self, at: Location, text: str, written: dict[str, Any]) -> str:
        if "${" not in text or is_read_late(at):
            return text
        where = ""
        if any(name not in self.environment for name in VARIABLE.findall(text)):
            where = self._origin(at, written) or f"{self.source}: {dotted(at)}"
        expanded = expand_text(text, self.environment, where)
        # A candidate may be written as its patch alone.
        is_patch = "patch" in at or (at[2:3] == ("candidates",) and at[4:] != ("name",))
        if at[:2] != ("evaluations", "optimizer") or not (is_patch or "range" in at):
            return expanded
        # These become patches, which are stored, and expanded when they are applied. So a key stays a variable.
        text = VARIABLE.sub(lambda m: m[0] if self._secrets_in(m[1]) else escape(self.environment[m[1]]), text)
        path = at[-1] if is_patch else value_at(written, (*at[:-2], "path"))
        return unescape(text) if self.instructions_file and path in _INSTRUCTION_PATHS else text

    def _origin(self, at: Location, written: dict[str, Any]) -> str | None:
        """None for what a patch has set."""
        if self.path is None or value_at(written, at) != value_at(self.written, at):
            return None
        return config_origin(at, written, self.own_keys, self.root)

    @cached_property
    def _read_schema(self) -> Callable[[Path], Any]:
        """Once, like the instructions."""
        return cache(read_yaml)

    @cached_property
    def _instructions_text(self) -> str:
        assert self.instructions_file
        try:
            return decoded(self.instructions_content or b"", self.instructions_file)
        except InputError as error:
            raise InputError(f"{self.source}: instructions.file: {error}") from None

    @cached_property
    def _with_defaults(self) -> dict[str, Any]:
        return self.spec.model_dump(by_alias=True)


def _keys_of_original(path: Path, root: Path, manifest: Mapping[str, Any]) -> Mapping[str, str]:
    """The values of the variables that a run's best.yaml has in place of written-out keys."""
    if not manifest["file"]:
        return _KEYS_FROM_PYTHON.get(manifest["sources"].get("agent"), {})
    with suppress(InputError):
        if b"$" in path.read_bytes() and isinstance(data := read_yaml(root / manifest["file"]), dict):
            return as_variables(data)[1]
    return {}


def _as_json(written: Mapping[str, Any], source: str) -> bytes:
    try:
        return orjson.dumps(written, default=function_name)
    except TypeError as error:
        raise InputError(f"{source}: a setting cannot be stored ({error}). Put a long number in quotes.") from None


def json_schema(response_format: Any) -> Any:
    """That of a Pydantic class. Anything else is returned as it is."""
    return response_format.model_json_schema() if hasattr(response_format, "model_json_schema") else response_format


def function_name(value: Any) -> str:
    if isinstance(value, Path):
        return str(value)
    return f"{getattr(value, '__module__', '')}:{getattr(value, '__name__', type(value).__name__)}"
