"""Holds an answer to the agent's `response_format`."""

from collections.abc import Mapping
from typing import Any

import orjson

from optimizer.errors import InputError
from optimizer.models.calls import Failure
from optimizer.models.schemas import WRAPPER_KEY, is_object, labels_of, sole_object


class ResponseFormat:
    def __init__(self, schema: Mapping[str, Any], source: str) -> None:
        import jsonschema
        from referencing import Registry

        try:
            jsonschema.Draft202012Validator.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise InputError(f"{source}: response_format is not a JSON Schema: {error.message}.") from None
        self.schema = schema
        self._labels = set(labels_of(schema) or ())
        # The empty registry keeps a `$ref` from being fetched.
        self._validator = jsonschema.Draft202012Validator(schema, registry=Registry())

    def read(self, reply: str) -> tuple[str, Failure | None]:
        """What metrics get: a label or other string bare, anything else as JSON text."""
        text = reply.strip()
        if text in self._labels:
            return text, None
        try:
            value = orjson.loads(text)
        except orjson.JSONDecodeError:
            value = sole_object(text) or text
        if not is_object(self.schema) and isinstance(value, dict) and WRAPPER_KEY in value:
            value = value[WRAPPER_KEY]
        if problem := next(self._validator.iter_errors(value), None):
            return text, Failure("unparseable", f"the answer breaks response_format: {problem.message[:200]}")
        return value if isinstance(value, str) else orjson.dumps(value).decode(), None
