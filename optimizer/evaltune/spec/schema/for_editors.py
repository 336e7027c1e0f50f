"""The agent file as a JSON Schema, which gives editors completion and checks."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from evaltune.spec.case_files.columns import CASE_FIELDS, OTHER_NAMES
from evaltune.spec.schema.agent import AgentSpec

_VARIABLE = {"type": "string", "pattern": r"\$\{\w+\}"}


class _AsWritten(GenerateJsonSchema):
    """Describes the file before its variables are replaced and config.yaml has filled its gaps."""

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().model_schema(schema) | {"additionalProperties": False}
        if schema["cls"].__name__ == "ModelSpec":
            described["required"] = ["provider"]
        return described

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        described = super().generate_inner(schema)
        if schema["type"] == "str":
            return described | {"type": ["string", "number"]}
        if schema["type"] in ("int", "float", "bool", "literal"):
            return {"anyOf": [described, _VARIABLE]}
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def agent_schema() -> dict[str, Any]:
    schema = AgentSpec.model_json_schema(schema_generator=_AsWritten)
    case = {"type": "object", "properties": {field: {} for field in (*CASE_FIELDS, *OTHER_NAMES)}}
    schema["properties"]["test_cases"] = {"type": "array", "items": case}
    return {"$schema": _AsWritten.schema_dialect, **schema, "title": "evaltune agent file"}
