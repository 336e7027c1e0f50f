"""The JSON Schema of a tool's arguments, from its signature."""

import collections.abc
import enum
import inspect
import types
import typing
from contextlib import suppress
from typing import Any

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def parameters_schema(function: Any) -> dict[str, Any]:
    signature = inspect.signature(function)
    # Annotations can name what only a type checker imports.
    with suppress(Exception):
        signature = inspect.signature(function, eval_str=True)
    named = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {
        "type": "object",
        "properties": {parameter.name: _schema(parameter.annotation) for parameter in named},
        "required": [parameter.name for parameter in named if parameter.default is parameter.empty],
    }


def _schema(annotation: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is typing.Annotated:
        notes = [note for note in arguments[1:] if isinstance(note, str)]
        return _schema(arguments[0]) | ({"description": notes[0]} if notes else {})
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [_schema(argument) for argument in arguments]}
    if not isinstance(origin, type):
        return {}
    if origin in _SCALARS:
        return {"type": _SCALARS[origin]}
    if issubclass(origin, enum.Enum):
        return {"enum": [member.value for member in origin]}
    if issubclass(origin, collections.abc.Mapping):
        return {"type": "object"}
    if issubclass(origin, collections.abc.Collection):
        return {"type": "array", "items": _schema(arguments[0]) if arguments else {}}
    return {}
