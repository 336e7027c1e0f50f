"""JSON Schemas as providers accept them."""

import re
from collections.abc import Mapping
from typing import Any

import orjson

# Providers constrain only objects, so any other schema travels inside one under this key.
WRAPPER_KEY = "answer"

_IN_PROMPT = "Your final answer must be one JSON object that matches this JSON Schema, and nothing else:"
_ROOT_KEYS = ("$defs", "definitions", "$schema", "$id")
_UNIONS = ("anyOf", "allOf", "oneOf")
_NOT_CLOSABLE = frozenset({"patternProperties", "propertyNames", "prefixItems", "if", "dependentSchemas"})


def record(**properties: Mapping[str, Any]) -> dict[str, Any]:
    """The schema of an object that has exactly these keys."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def labels_of(schema: Mapping[str, Any] | None) -> list[str] | None:
    """The choices of a schema that is a string enum."""
    choices = schema.get("enum") if schema else None
    return choices if choices and all(isinstance(choice, str) for choice in choices) else None


def is_object(schema: Mapping[str, Any]) -> bool:
    return schema.get("type") == "object" or "properties" in schema


def as_object(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    if is_object(schema):
        return schema
    # References start at the root, so definitions stay there, and the others follow the schema inside.
    inner = _moved_inside(schema)
    return record(**{WRAPPER_KEY: inner}) | {key: inner.pop(key) for key in _ROOT_KEYS if key in inner}


def with_schema_shown(system: str, schema: Mapping[str, Any]) -> str:
    return f"{system}\n\n{_IN_PROMPT}\n{orjson.dumps(schema).decode()}".lstrip()


def is_closable(schema: Mapping[str, Any]) -> bool:
    """Whether it admits the same answers for an API that wants all keys listed, and has no recursion or conditions."""
    definitions = {f"#/$defs/{name}": found for name, found in schema.get("$defs", {}).items()}

    def closable(part: Any, inside: tuple[str, ...]) -> bool:
        if not isinstance(part, Mapping) or _NOT_CLOSABLE.intersection(part):
            return False
        if (reference := part.get("$ref")) is not None:
            return reference not in inside and closable(definitions.get(reference), (*inside, reference))
        variants = [variant for key in _UNIONS for variant in part.get(key, ())]
        properties, others = part.get("properties", {}), part.get("additionalProperties")
        if "object" in part.get("type", ()) or "properties" in part:
            lists_keys = others is False or (properties and others is None)
            if variants or not lists_keys or not set(part.get("required", ())) <= set(properties):
                return False
        children = [*variants, *properties.values(), *([part["items"]] if "items" in part else [])]
        return all(closable(child, inside) for child in children)

    return closable(schema, ())


def _moved_inside(part: Any) -> Any:
    if not isinstance(part, Mapping):
        return [_moved_inside(item) for item in part] if isinstance(part, list) else part
    moved = {key: _moved_inside(value) for key, value in part.items()}
    if isinstance(reference := part.get("$ref"), str) and re.match(r"#($|/(?!\$defs/|definitions/))", reference):
        moved["$ref"] = f"#/properties/{WRAPPER_KEY}{reference[1:]}"
    return moved
