"""A hash of a function object that is the same in the next process, and after the function has run.

It covers the code, the defaults, and the user's own functions and plain values that the code names.
Whatever that code assigns to or mutates is state, such as a counter or a cache, and is left out.
"""

import dis
import enum
import functools
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from optimizer.spec.identity import digest

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    # This package, which may be installed in place.
    f"{PurePath(__file__).parents[2]}{os.sep}",
)
_MUTATORS = frozenset(
    {"append", "appendleft", "add", "extend", "insert", "update", "setdefault"}
    | {"pop", "popitem", "remove", "discard", "clear", "sort", "reverse"}
)
_ASSIGNMENTS = frozenset({"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"})
_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
# Changing a key must not start a new run. A bare `key` is too often something else, such as an answer key.
_SECRET_NAME = re.compile(r"(^|_)(api_?key|token|secret|password)$", re.IGNORECASE)
_MAX_DEPTH = 24


def object_hash(function: Any, methods: Collection[str] = ()) -> str:
    """`methods` are those that will be called, for an object that is not called itself."""
    return _survey(function, methods)[0]


def names_in(function: Any) -> set[str]:
    """The globals and attributes that its code names."""
    return _survey(function)[1].names


def own_modules(function: Any) -> set[ModuleType]:
    """The user's modules that its code comes from."""
    return _survey(function)[1].modules


def _survey(function: Any, methods: Collection[str] = ()) -> "tuple[str, _Walk]":
    survey = _Walk(set(), {"__call__", *methods})
    # An attribute counts once some code names it, which can bring in more code.
    seen = None
    while seen != (seen := (len(survey.names), len(survey.state))):
        survey = _Walk(survey.state, survey.names)
        described = survey.describe(function)
    return digest(described), survey


class _Walk:
    def __init__(self, state: set[str], names: set[str]) -> None:
        self.state, self.names = state, names
        self.modules: set[ModuleType] = set()
        self._visited: dict[int, Any] = {}

    def describe(self, value: Any, depth: int = 0) -> Any:
        if value is None or isinstance(value, str | bytes | int | float | enum.Enum | PurePath | re.Pattern):
            return ascii(value)
        if depth > _MAX_DEPTH:
            return None
        describe = functools.partial(self.describe, depth=depth + 1)
        if isinstance(value, set | frozenset):
            return sorted(digest(describe(item)) for item in value)
        if isinstance(value, tuple):
            return digest([describe(item) for item in value])
        if isinstance(value, CodeType):
            return digest(value.co_code.hex(), value.co_names, value.co_varnames, describe(value.co_consts))
        if id(value) in self._visited:
            return None
        self._visited[id(value)] = value
        if isinstance(value, list | dict):
            return describe(tuple(value.items() if isinstance(value, dict) else value))
        return digest(describe(self._parts(value)))

    def _parts(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, functools.partial):
            return value.func, value.args, self._settled(value.keywords)
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, FunctionType) and not _is_library(value.__code__.co_filename):
            self._note(sys.modules.get(value.__module__))
            return value.__code__, self._settled(self._named_by(value))
        if isinstance(value, property):
            return (value.fget,)
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):
            return (wrapped if callable(wrapped) else value.__wrapped__,)
        owner = value if isinstance(value, type | ModuleType | FunctionType) else type(value)
        module = owner if isinstance(owner, ModuleType) else sys.modules.get(owner.__module__)
        if getattr(module, "__name__", "") != "__main__" and _is_library(getattr(module, "__file__", None)):
            return (owner.__name__,)
        self._note(module)
        holders = [*reversed(getattr(owner, "__mro__", ())[:-1]), value]
        members = {name: item for holder in holders for name, item in getattr(holder, "__dict__", {}).items()}
        named = {name: item for name, item in members.items() if name in self.names}
        # Python or a framework can call methods that no code of the user's names, such as `__init__`.
        methods = [item for item in members.values() if isinstance(item, FunctionType)]
        code = [method.__code__ for method in methods if isinstance(owner, type)]
        return owner.__name__, self._settled(named), code

    def _note(self, module: ModuleType | None) -> None:
        if module and sys.modules.get(module.__name__) is module:
            self.modules.add(module)

    def _named_by(self, function: FunctionType) -> dict[str, Any]:
        code, values = function.__code__, dict(function.__kwdefaults__ or {})
        values |= zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                values[name] = cell.cell_contents
        for inner in _with_nested(code):
            steps = list(dis.get_instructions(inner))
            self.names.update(inner.co_names)
            self.state.update(_changed_names(steps))
            read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
            values |= {name: function.__globals__[name] for name in read & function.__globals__.keys()}
        return values

    def _settled(self, values: dict[str, Any]) -> tuple[Any, ...]:
        names = sorted(name for name in values.keys() - self.state if not _SECRET_NAME.search(name))
        return tuple((name, values[name]) for name in names)


def _is_library(file: str | None) -> bool:
    return file is None or file.startswith((*_LIBRARIES, "<frozen")) or "site-packages" in file


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _changed_names(steps: list[dis.Instruction]) -> Iterator[str]:
    """`n` in `n += 1`, `seen` in `seen[key] = 1`, and `calls` in `self.calls.append(x)`."""
    # An expression starts where its first name does, so this holds the last name of each `a.b.c`.
    last_name: dict[Any, str] = {}
    for step in steps:
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        mutates = step.opname in _ATTRIBUTE_LOADS and step.argval in _MUTATORS
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            yield step.argval
        elif (mutates or step.opname in _ASSIGNMENTS) and start in last_name:
            yield last_name[start]
        elif step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST" and isinstance(step.argval, str):
            last_name[start] = step.argval
