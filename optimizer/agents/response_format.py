"""Holds an answer to the agent's `response_format`, and a tool's arguments to their schema."""

from collections.abc import Iterable, Mapping
from typing import Any

import orjson

from optimizer.agents.targets.replies import MAX_DEPTH, is_too_deep
from optimizer.errors import InputError
from optimizer.models.calls import Failure
from optimizer.models.schemas import WRAPPER_KEY, is_object, labels_of, sole_object
from optimizer.spec.schema.model import ModelSpec

_MAX_PROBLEM_CHARS = 200


class ResponseFormat:
    def __init__(self, schema: Mapping[str, Any], source: str) -> None:
        check_schema(schema, f"{source}: response_format")
        self.schema = schema
        self._labels = set(labels_of(schema) or ())

    def read(self, reply: str) -> tuple[str, Failure | None]:
        """What metrics get: a label or other string bare, anything else as JSON text."""
        text = reply.strip()
        value = self._value(text)
        if is_too_deep(value):
            return text, Failure("unparseable", f"the answer is nested more than {MAX_DEPTH} levels deep")
        if problem := first_problem(self.schema, value):
            return text, Failure("unparseable", f"the answer breaks response_format: {problem}")
        return value if isinstance(value, str) else orjson.dumps(value).decode(), None

    def admits(self, answers: Iterable[str]) -> bool:
        return not any(self.read(answer)[1] for answer in answers)

    def as_reply(self, answer: str, model: ModelSpec) -> str:
        """A demo's answer in the form that the model is held to."""
        # The local model writes a label bare. Every other answer travels as an object.
        if is_object(self.schema) or (self._labels and model.provider == "local"):
            return answer
        return orjson.dumps({WRAPPER_KEY: self._value(answer)}).decode()

    def _value(self, text: str) -> Any:
        if text in self._labels:
            return text
        try:
            value = orjson.loads(text)
        except orjson.JSONDecodeError:
            value = sole_object(text) or text
        if not is_object(self.schema) and isinstance(value, dict) and WRAPPER_KEY in value:
            return value[WRAPPER_KEY]
        # A bare 42 is text where text is wanted.
        return text if self.schema.get("type") == "string" and isinstance(value, int | float) else value


def check_schema(schema: Mapping[str, Any], where: str) -> None:
    import jsonschema

    try:
        _dialect(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise InputError(f"{where} is not a JSON Schema: {error.message}.") from None
    _check_references(schema, schema, where)


def first_problem(schema: Mapping[str, Any], value: Any) -> str | None:
    from referencing import Registry

    # The empty registry keeps a `$ref` from being fetched.
    if error := next(_dialect(schema)(schema, registry=Registry()).iter_errors(value), None):
        return f"{error.json_path.removeprefix('$.')}: {error.message}".removeprefix("$: ")[:_MAX_PROBLEM_CHARS]
    return None


def _dialect(schema: Mapping[str, Any]) -> Any:
    from jsonschema import Draft202012Validator, validators

    return validators.validator_for(schema, default=Draft202012Validator)


def _check_references(part: Any, schema: Mapping[str, Any], where: str) -> None:
    """Otherwise a broken one would show only when an answer, already paid for, is checked."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    if isinstance(part, dict) and isinstance(reference := part.get("$ref"), str):
        try:
            Registry().resolver_with_root(DRAFT202012.create_resource(schema)).lookup(reference)
        except Unresolvable:
            raise InputError(f"{where}: the $ref '{reference}' is not in this schema. Write it inline.") from None
    for child in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        _check_references(child, schema, where)
