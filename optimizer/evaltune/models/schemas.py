"""JSON Schemas as providers accept them."""

from collections.abc import Mapping
from typing import Any

# Providers constrain only objects, so any other schema travels inside one under this key.
WRAPPER_KEY = "answer"

_UNENFORCED = frozenset(
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"minLength", "maxLength", "minItems", "maxItems", "uniqueItems"}
)
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_SCHEMA_HOLDERS = ("items", "anyOf", "allOf", "oneOf")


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
    return schema if is_object(schema) else record(**{WRAPPER_KEY: schema})


def closed(schema: Any) -> Any:
    """The subset that Anthropic enforces: closed objects, and bounds moved into the description."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    result: dict[str, Any] = {}
    for key, value in schema.items():
        if key in _SCHEMA_MAPS:
            result[key] = {name: closed(child) for name, child in value.items()}
        elif key in _SCHEMA_HOLDERS:
            result["anyOf" if key == "oneOf" else key] = closed(value)
        elif key not in _UNENFORCED:
            result[key] = value
    if bounds := ", ".join(f"{key}: {schema[key]}" for key in schema if key in _UNENFORCED):
        result["description"] = f"{schema.get('description', '')} ({bounds})".lstrip()
    if is_object(schema):
        result["additionalProperties"] = False
    return result


def is_strict(schema: Any) -> bool:
    """Whether OpenAI's strict mode takes it: every object is closed and requires all its keys."""
    if isinstance(schema, list):
        return all(map(is_strict, schema))
    if not isinstance(schema, Mapping):
        return True
    if is_object(schema) and (
        schema.get("additionalProperties") is not False
        or set(schema.get("required", ())) != set(schema.get("properties", ()))
    ):
        return False
    children = [child for key in _SCHEMA_MAPS for child in schema.get(key, {}).values()]
    return is_strict(children + [schema[key] for key in _SCHEMA_HOLDERS if key in schema])
