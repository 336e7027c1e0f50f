"""The code and the values that a function object can reach, each by name.

No value is left out for its name. Which of them are logs or caches shows only when the function runs.
"""

import argparse
import enum
import functools
import hashlib
import inspect
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from evaltune.spec.identity import digest
from evaltune.user_code.standalone.audit import is_library

_PLAIN = (str, bytes, int, float, enum.Enum, PurePath, re.Pattern, type(None))
_CONTAINERS = (list, tuple, deque, set, frozenset, dict)
_MAX_DEPTH = 24
# Python keeps these for itself, and some differ from process to process.
_INTERNAL = re.compile(r"__(builtins|cached|dict|doc|file|firstlineno|loader|module|slotnames|spec|weakref)__")


class Reachable:
    """`hashes` is the same in the next process, as long as the code and the values are."""

    def __init__(self, function: Any, hide_keys: Callable[[str], str] = str) -> None:
        self.values: dict[str, Any] = {}
        self.hashes: dict[str, str] = {}
        # The globals and attributes that the code names, and the user's modules that it comes from.
        self.names: set[str] = set()
        self.modules: set[ModuleType] = set()
        # Strings that could name an environment variable, and the user's functions with a `functools` cache.
        self.upper_case: set[str] = set()
        self.cached: list[Any] = []
        self._hide_keys = hide_keys
        self._visited: dict[int, Any] = {}
        self._waiting = deque([("", function)])
        while self._waiting:
            name, value = self._waiting.popleft()
            self.values[name], self.hashes[name] = value, digest(self._describe(value, name, 0))

    def is_empty(self, name: str) -> bool:
        """As a log, a cache or a counter starts."""
        return isinstance(value := self.values[name], (*_PLAIN, *_CONTAINERS)) and not value

    def is_plain(self, name: str) -> bool:
        return isinstance(self.values[name], _PLAIN)

    def _describe(self, value: Any, name: str, depth: int) -> Any:
        if isinstance(value, str):
            if value.isupper() and value.isidentifier():
                self.upper_case.add(value)
            return ascii(self._hide_keys(value))
        if isinstance(value, _PLAIN):
            return ascii((value.pattern, value.flags) if isinstance(value, re.Pattern) else value)
        if depth > _MAX_DEPTH:
            return None
        if isinstance(value, CodeType):
            constants = self._describe(value.co_consts, name, depth + 1)
            return digest(value.co_code.hex(), value.co_names, value.co_varnames, constants)
        if isinstance(value, set | frozenset):
            return sorted(digest(self._describe(item, name, depth + 1)) for item in list(value))
        if not isinstance(value, tuple):
            if id(value) in self._visited:
                return None
            self._visited[id(value)] = value
        if isinstance(value, _CONTAINERS):
            items = enumerate(list(value.items() if isinstance(value, dict) else value))
            parts = [self._describe(item, f"{name}[{index}]", depth + 1) for index, item in items]
            if type(value) not in _CONTAINERS and _is_own(type(value)):
                parts.append(self._describe((type(value), _members(value)), f"{name}.__class__", depth + 1))
            return digest(parts)
        own, members = self._parts(value)
        self._waiting += [(f"{name}.{key}".lstrip("."), members[key]) for key in sorted(members)]
        return [self._describe(own, f"{name}()", depth + 1), sorted(members)]

    def _parts(self, value: Any) -> tuple[Any, Mapping[str, Any]]:
        """What it is, and the members that can change by themselves."""
        if isinstance(value, functools.partial):
            return (value.func, value.args), value.keywords
        if isinstance(value, MethodType):
            return value.__func__, {"self": value.__self__}
        if isinstance(value, FunctionType) and not is_library(value.__code__.co_filename):
            self._note(sys.modules.get(value.__module__))
            return value.__code__, self._named_by(value)
        if isinstance(value, property):
            return value.fget, {}
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):
            if hasattr(type(value), "cache_clear") and _is_own(value):
                self.cached.append(value)
            return wrapped if callable(wrapped) else value.__wrapped__, {}
        owner = value if isinstance(value, type | ModuleType | FunctionType) else type(value)
        module = owner if isinstance(owner, ModuleType) else sys.modules.get(owner.__module__)
        if getattr(module, "__name__", "") != "__main__" and is_library(getattr(module, "__file__", None)):
            return (owner.__name__, {}) if owner is value else self._library_parts(value)
        self._note(module)
        bases = [base for base in reversed(getattr(owner, "__mro__", ())) if _is_own(base)]
        members = {key: item for holder in [*bases, value] for key, item in _members(holder).items()}
        return owner.__name__, members

    def _library_parts(self, value: Any) -> tuple[Any, Mapping[str, Any]]:
        """Its settings, such as a template's text or a client's model, and not the library's objects in it."""
        if hasattr(type(value), "tobytes"):
            return hashlib.sha256(value.tobytes()).hexdigest(), {}
        if hasattr(type(value), "to_csv"):
            return value.to_csv(), {}
        if members := _members(value):
            kept = (*_PLAIN, *_CONTAINERS, FunctionType, SimpleNamespace, argparse.Namespace)
            settings = {key: item for key, item in members.items() if isinstance(item, kept) or _is_own(type(item))}
            return type(value).__name__, settings
        return type(value).__name__ if " at 0x" in (shown := repr(value)) else shown, {}

    def _note(self, module: ModuleType | None) -> None:
        if module and sys.modules.get(module.__name__) is module:
            self.modules.add(module)

    def _named_by(self, function: FunctionType) -> dict[str, Any]:
        code, values = function.__code__, dict(function.__kwdefaults__ or {})
        values |= zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                values[name] = cell.cell_contents
        names = {name for inner in _with_nested(code) for name in inner.co_names}
        self.names |= names
        # A module that the function imports itself is no global of it.
        imported = {name: sys.modules[name] for name in names & sys.modules.keys() if _is_own(sys.modules[name])}
        named = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
        return imported | named | vars(function) | values


def _is_own(owner: Any) -> bool:
    module = owner if isinstance(owner, ModuleType) else sys.modules.get(getattr(owner, "__module__", ""))
    return getattr(module, "__name__", "") == "__main__" or not is_library(getattr(module, "__file__", None))


def _members(holder: Any) -> dict[str, Any]:
    slots = [] if isinstance(holder, type) else [s for base in type(holder).__mro__ for s in _slots(base)]
    members = {name: getattr(holder, name, None) for name in slots} | dict(getattr(holder, "__dict__", {}))
    # What a framework adds to a class, such as a compiled schema, follows from the rest.
    dunders = isinstance(holder, type)
    return {
        name: item
        for name, item in members.items()
        if isinstance(name, str) and not _INTERNAL.fullmatch(name)
        if not (dunders and name.startswith("__") and not isinstance(item, FunctionType))
    }


def _slots(base: type) -> list[str]:
    return [name for name, item in vars(base).items() if inspect.ismemberdescriptor(item) and name[:2] != "__"]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
