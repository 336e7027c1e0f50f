"""An agent file, read and validated, and the agents that patches make of it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson
import yaml

from optimizer.errors import InputError
from optimizer.spec.files import read_bytes, read_text
from optimizer.spec.holodeck import user_folder, with_project_config
from optimizer.spec.paths import Location, locate, value_at, with_value
from optimizer.spec.schema.agent import AgentSpec, Instructions
from optimizer.spec.schema.base import validate
from optimizer.spec.stored import REPORTS, read_manifest
from optimizer.spec.variables import expand, expand_text, read_dotenv, secret_fields
from optimizer.spec.yaml_file import read_yaml

INSTRUCTIONS: Location = ("instructions", "inline")
_INSTRUCTION_PATHS = ("instructions", "instructions.inline", "instructions.file")


@dataclass(frozen=True)
class AgentFile:
    # None for an agent that was described in Python.
    path: Path | None
    # Where relative paths start.
    root: Path
    # As written: `${VAR}` is not replaced, and the cases are left out.
    written: dict[str, Any] = field(repr=False)
    # The file's bytes and its own keys when it was read, before config.yaml, flags or later edits.
    content: bytes = field(repr=False)
    own_keys: Mapping[str, Any] = field(repr=False)
    inline_cases: Any = field(default=None, repr=False)
    dotenv: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def read(cls, path: Path) -> "AgentFile":
        data = read_yaml(path)
        if not isinstance(data, dict):
            raise InputError(f"{path}: an agent file is a block of keys. `evaltune init` writes an example.")
        root = path.resolve().parent
        if path.stem in ("best", "candidate") and (manifest := read_manifest(root)):
            root = (root / manifest["project"]).resolve()
        cases = data.pop("test_cases", None)
        written = with_project_config(data, root)
        _as_json(written, str(path))
        dotenv = read_dotenv(root, Path.cwd(), user_folder())
        return cls(path, root, written, path.read_bytes(), data, cases, dotenv)

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> "AgentFile":
        """From Python values. A function is written by its name in the files that a run hands back."""
        written, root = dict(data), Path.cwd()
        cases = written.pop("test_cases", None)
        own_keys = orjson.loads(_as_json(written, "agent"))
        content = yaml.safe_dump(own_keys, sort_keys=False, allow_unicode=True).encode()
        return cls(None, root, written, content, own_keys, cases, read_dotenv(root))

    def with_settings(self, settings: Mapping[Location, Any]) -> "AgentFile":
        """The same file with some keys set from outside, by flags or a sweep."""
        written = self.written
        for location, value in settings.items():
            written = with_value(written, location, value)
        return replace(self, written=written)

    @property
    def source(self) -> str:
        return str(self.path or "agent")

    @cached_property
    def environment(self) -> dict[str, str]:
        return {**self.dotenv, **os.environ}

    @property
    def secrets(self) -> list[str]:
        return [text for path, text in secret_fields(self.written) if path[0] != "deployment"]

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
        resolved = value_at(self._with_defaults, location)
        written = value_at(self.written, location)
        return written if isinstance(written, str) and isinstance(resolved, str) else resolved

    def resolve(self, patch: Mapping[str, Any]) -> AgentSpec:
        """The validated agent with `patch` applied, variables replaced and its files read."""
        changes = {self.locate(path): value for path, value in patch.items()}
        from_file = value_at(self.written, ("instructions", "file")) is not None
        rewritten = changes.pop(INSTRUCTIONS, None) if from_file else None
        data = expand(self.with_settings(changes).written, self.environment, self.source)
        spec = validate(AgentSpec, data, self.source)
        loaded: dict[str, Any] = {}
        if self.instructions_file:
            loaded["instructions"] = Instructions(inline=rewritten or self._instructions_text)
        if isinstance(spec.response_format, str):
            loaded["response_format"] = read_yaml(self.root / spec.response_format)
        return spec.model_copy(update=loaded)

    @cached_property
    def _instructions_text(self) -> str:
        assert self.instructions_file
        try:
            return read_text(self.instructions_file)
        except InputError as error:
            raise InputError(f"{self.source}: instructions.file: {error}") from None

    @cached_property
    def _with_defaults(self) -> dict[str, Any]:
        return self.spec.model_dump(by_alias=True)


def _as_json(written: Mapping[str, Any], source: str) -> bytes:
    try:
        return orjson.dumps(written, default=function_name)
    except TypeError as error:
        raise InputError(f"{source}: a setting cannot be stored ({error}). Put a long number in quotes.") from None


def function_name(value: Any) -> str:
    if isinstance(value, Path):
        return str(value)
    return f"{getattr(value, '__module__', '')}:{getattr(value, '__name__', type(value).__name__)}"
