"""The `config` that the user's agent gets, in a search and in production alike."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from .templates import filled_settings

Path = tuple[str, ...]
# In a path: all that lies under the step before.
_ALL = "*"


def _reading_all(method: Any) -> Any:
    def noted(self: Values, *arguments: Any) -> Any:
        self._note(_ALL)
        return method(self, *arguments)

    return noted


class Values(dict[str, Any]):
    """A dict whose keys are attributes too. It notes which of them are read."""

    def __init__(self, values: Any = (), path: Path = (), read: set[Path] | None = None) -> None:
        self._path, self._read = path, set() if read is None else read
        super().__init__(
            (key, Values(value, (*path, key), self._read) if isinstance(value, dict) else value)
            for key, value in dict(values).items()
        )

    def __getitem__(self, key: str) -> Any:
        self._note(key)
        return super().__getitem__(key)

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"there is no '{key}' among {', '.join(dict.keys(self)) or 'no keys'}")
        return self[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Values, (dict(self.items()),)

    def get(self, key: str, default: Any = None) -> Any:
        self._note(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._note(key)
        return super().pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        self._note(key)
        return super().setdefault(key, default)

    # With `__iter__` replaced, `**params` and `dict(params)` go through these methods too.
    __iter__, __repr__, __eq__ = map(_reading_all, (dict.__iter__, dict.__repr__, dict.__eq__))
    items, values, copy = map(_reading_all, (dict.items, dict.values, dict.copy))

    def _note(self, key: str) -> None:
        self._read.add((*self._path, key))


class Config:
    """One candidate's settings."""

    instructions: str
    # Each has `input` and `output`.
    demos: list[Values]
    params: Values
    # The `model` block without its key, if the agent file has one.
    model: Values | None
    response_format: Values | None
    # The conversation before this input. Each message has `role` and `content`.
    history: list[Values]
    # The agent file's `prompt`, if it has one. In a call, it and the instructions are filled in for the case.
    prompt: str | None
    # The case's images and PDFs. Each has `path` and `type`.
    files: list[Values]

    def __init__(
        self,
        instructions: str = "",
        demos: Any = (),
        params: Any = None,
        model: Any = None,
        response_format: Any = None,
        history: Any = (),
        prompt: str | None = None,
        files: Any = (),
    ) -> None:
        self._read: set[Path] = set()
        fields = {
            "instructions": instructions,
            "demos": [Values(demo) for demo in demos],
            # A copy, so that what one call changes never reaches another.
            "params": copy.deepcopy(params or {}),
            "model": model,
            "response_format": response_format,
            "history": [Values(message) for message in history],
            "prompt": prompt,
            "files": [Values(file) for file in files],
        }
        self._fields = Values(fields, (), self._read)

    @classmethod
    def of(cls, payload: Mapping[str, Any]) -> Config:
        return cls(**{name: payload[name] for name in cls.__annotations__ if name in payload})

    def __getattr__(self, name: str) -> Any:
        if name not in Config.__annotations__:
            raise AttributeError(f"config has no '{name}'. It has {', '.join(Config.__annotations__)}.")
        return self._fields[name]

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, tuple(self.as_dict().values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.as_dict() == other.as_dict()

    def __repr__(self) -> str:
        # Logging a config does not count as using it.
        before = set(self._read)
        text = ", ".join(f"{name}={value!r}" for name, value in self._fields.items())
        self._read &= before
        return f"Config({text})"

    def filled(self, inputs: str | Mapping[str, Any]) -> Config:
        """With one case's inputs in the instructions and the prompt, as a call gets them in a search."""
        return Config.of(filled_settings(self.as_dict(), inputs))

    def as_dict(self) -> dict[str, Any]:
        return dict(_unwrapped(self._fields))

    def fields_read(self) -> list[list[str]]:
        """Paths of which everything may have been read.

        A block that was fetched, with no key asked of it, counts whole: native code reads a dict unseen.
        """
        read = {tuple(map(str, path)) for path in self._read.copy()}
        entered = {path[:-1] for path in read}
        return sorted([step for step in path if step != _ALL] for path in read - entered)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unwrapped(item) for key, item in value.items()}
    return [_unwrapped(item) for item in value] if isinstance(value, list) else value
