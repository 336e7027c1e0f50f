"""A tool's signature: the JSON Schema of its arguments, and the arguments in the types that it names."""

from __future__ import annotations

import collections.abc
import enum
import inspect
import types
import typing
from contextlib import suppress
from typing import Any

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def parameters_schema(function: Any) -> dict[str, Any]:
    named, definitions = _parameters(function), dict[str, Any]()
    return {
        "type": "object",
        "properties": {parameter.name: _schema(parameter.annotation, definitions) for parameter in named},
        "required": [parameter.name for parameter in named if parameter.default is parameter.empty],
    } | ({"$defs": definitions} if definitions else {})


def typed_arguments(function: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """A function that asks for a dataclass, an enum or a date gets one, and not its JSON."""
    return arguments | {
        each.name: adapter.validate_python(arguments[each.name])
        for each in _parameters(function)
        if arguments.get(each.name) is not None and (adapter := _adapter(each.annotation))
    }


def _parameters(function: Any) -> list[inspect.Parameter]:
    signature = inspect.signature(function)
    # Annotations can name what only a type checker imports.
    with suppress(Exception):
        signature = inspect.signature(function, eval_str=True)  # novermin: tools run in evaltune's own Python
    return [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _names_a_class(annotation: Any) -> bool:
    """Whether it holds more than JSON's own types."""
    if typing.get_origin(annotation):
        return any(map(_names_a_class, typing.get_args(annotation)))
    return isinstance(annotation, type) and annotation.__module__ not in ("builtins", "typing", "inspect")


def _adapter(annotation: Any) -> Any:
    """None for JSON's own types, and for a class that Pydantic cannot build."""
    if _names_a_class(annotation):
        from pydantic import PydanticUserError, TypeAdapter

        with suppress(PydanticUserError):
            return TypeAdapter(annotation)
    return None


def _schema(annotation: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is typing.Annotated:
        notes = [note for note in arguments[1:] if isinstance(note, str)]
        return _schema(arguments[0], definitions) | ({"description": notes[0]} if notes else {})
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin in (typing.Union, getattr(types, "UnionType", typing.Union)):
        return {"anyOf": [_schema(argument, definitions) for argument in arguments]}
    if not isinstance(origin, type):
        return {}
    if origin in _SCALARS:
        return {"type": _SCALARS[origin]}
    if issubclass(origin, enum.Enum):
        return {"enum": [member.value for member in origin]}
    if not arguments and (adapter := _adapter(annotation)):
        schema: dict[str, Any] = adapter.json_schema()
        definitions |= schema.pop("$defs", {})
        return schema
    if issubclass(origin, collections.abc.Mapping):
        return {"type": "object"}
    if issubclass(origin, collections.abc.Collection):
        return {"type": "array", "items": _schema(arguments[0], definitions) if arguments else {}}
    return {}
