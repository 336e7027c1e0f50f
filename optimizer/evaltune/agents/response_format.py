"""Holds an answer to the agent's `response_format`, and a tool's arguments to their schema."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, reduce
from itertools import product
from operator import getitem
from typing import Any

from evaltune.errors import InputError
from evaltune.models.calls import Failure
from evaltune.models.json_text import NOT_JSON, as_answer, read_json, write_json
from evaltune.models.schemas import WRAPPER_KEY, is_object, labels_of
from evaltune.spec.patterns import matches
from evaltune.spec.schema.model import ModelSpec

_MAX_PROBLEM_CHARS = 200


class ResponseFormat:
    def __init__(self, schema: Mapping[str, Any], source: str) -> None:
        check_schema(schema, f"{source}: response_format")
        self.schema, self._validator = schema, validator(schema)
        self._labels = set(labels_of(schema) or ())

    def read(self, reply: str) -> tuple[str, Failure | None]:
        """What metrics get: a label or other string bare, anything else as JSON text."""
        text = reply.strip()
        holder = [self._value(text)]
        if (problem := first_error(self._validator, holder[0])) and not self._respelled(holder):
            return text, Failure("unparseable", f"the answer breaks response_format: {problem}")
        return as_answer(holder[0]), None

    def admits(self, answers: Iterable[str]) -> bool:
        return not any(self.read(answer)[1] for answer in answers)

    def as_reply(self, answer: str, model: ModelSpec) -> str:
        """A demo's answer in the form that the model is held to."""
        # The local model writes a label bare. Every other answer travels as an object.
        if is_object(self.schema) or (self._labels and model.provider == "local"):
            return answer
        return write_json({WRAPPER_KEY: self._value(answer)})

    def _respelled(self, holder: list[Any]) -> bool:
        """Whether the value is valid once its enum values have the schema's capitals, which Claude may change."""
        with suppress(RecursionError, ArithmeticError):
            for error in _with_causes(list(self._validator.iter_errors(holder[0]))):
                if error.validator not in ("enum", "const") or not isinstance(error.instance, str):
                    continue
                choices = error.validator_value if error.validator == "enum" else [error.validator_value]
                alike = [c for c in choices if isinstance(c, str) and c.casefold() == error.instance.casefold()]
                if len(alike) == 1:
                    path = [0, *error.absolute_path]
                    reduce(getitem, path[:-1], holder)[path[-1]] = alike[0]
        return not first_error(self._validator, holder[0])

    def _value(self, text: str) -> Any:
        if text in self._labels:
            return text
        if (value := read_json(text, amid_prose=True)) is NOT_JSON:
            return text
        if not is_object(self.schema) and isinstance(value, dict) and WRAPPER_KEY in value:
            return value[WRAPPER_KEY]
        # A bare 42 is text where text is wanted.
        return text if self.schema.get("type") == "string" and isinstance(value, int | float) else value


def _with_causes(errors: Iterable[Any]) -> Iterator[Any]:
    for error in errors:
        yield error
        yield from _with_causes(error.context)


def check_schema(schema: Mapping[str, Any], where: str) -> None:
    import jsonschema

    try:
        _dialect(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise InputError(f"{where} is not a JSON Schema: {error.message}.") from None
    _check_references(schema, schema, where)


def first_problem(schema: Mapping[str, Any], value: Any) -> str | None:
    return first_error(validator(schema), value)


def first_error(checker: Any, value: Any) -> str | None:
    try:
        error = next(checker.iter_errors(value), None)
    except (RecursionError, ArithmeticError):
        return "it is nested too deeply, or holds too large a number"
    if error:
        return f"{error.json_path.removeprefix('$.')}: {error.message}".removeprefix("$: ")[:_MAX_PROBLEM_CHARS]
    return None


def validator(schema: Mapping[str, Any], keywords: Mapping[str, Any] | None = None) -> Any:
    """jsonschema's validator, with a time limit on patterns. `keywords` replace more of its checks."""
    from referencing import Registry

    dialect = _timed(_dialect(schema))
    if keywords:
        dialect = _extended(dialect, keywords)
    # At a `$schema` the library would go back to its own checks. The empty registry keeps a `$ref` from being fetched.
    return dialect({key: value for key, value in schema.items() if key != "$schema"}, registry=Registry())


@cache
def _timed(dialect: Any) -> Any:
    from jsonschema import ValidationError

    def pattern(_: Any, wanted: str, value: Any, __: Any) -> Iterator[Exception]:
        if isinstance(value, str) and not matches(wanted, value):
            yield ValidationError(f"{value!r} does not match {wanted!r}")

    def pattern_properties(checker: Any, schemas: Mapping[str, Any], value: Any, _: Any) -> Iterator[Exception]:
        for key, wanted in product(value if isinstance(value, dict) else (), schemas):
            if matches(wanted, key):
                yield from checker.descend(value[key], schemas[wanted], path=key)

    def additional_properties(checker: Any, allowed: Any, value: Any, schema: Mapping[str, Any]) -> Any:
        patterns, keys = schema.get("patternProperties", ()), value if isinstance(value, dict) else ()
        known = {key: True for key in keys if any(matches(wanted, key) for wanted in patterns)}
        listed = {"properties": {**known, **schema.get("properties", {})}}
        return dialect.VALIDATORS["additionalProperties"](checker, allowed, value, listed)

    return _extended(
        dialect,
        {"pattern": pattern, "patternProperties": pattern_properties, "additionalProperties": additional_properties},
    )


def _extended(dialect: Any, keywords: Mapping[str, Any]) -> Any:
    from jsonschema import validators

    return validators.extend(dialect, keywords)  # type: ignore[no-untyped-call]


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
