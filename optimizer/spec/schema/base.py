"""What all blocks share, and validation errors in the user's terms."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from optimizer.errors import InputError, suggest

B = TypeVar("B", bound=BaseModel)
_MAX_PROBLEMS_SHOWN = 8


class Block(BaseModel):
    model_config = ConfigDict(
        frozen=True, defer_build=True, coerce_numbers_to_str=True, allow_inf_nan=False, populate_by_name=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data:
            if key not in known:
                raise ValueError(f"unknown key '{key}'. {suggest(str(key), known)}")
        # A key with nothing after it means the default.
        return {key: value for key, value in data.items() if value is not None}


def validate(block: type[B], data: Any, source: str) -> B:
    try:
        return block.model_validate(data)
    except ValidationError as error:
        problems = [f"{source}: {_describe(problem, data)}" for problem in error.errors()]
        raise InputError("\n".join(list(dict.fromkeys(problems))[:_MAX_PROBLEMS_SHOWN])) from None


def _describe(problem: Any, data: Any) -> str:
    key = "".join(_key_parts(problem["loc"], data, keep_last=problem["type"] == "missing")).lstrip(".")
    match problem["type"]:
        case "missing":
            message = "this key is required. Add it."
        case "value_error":
            message = str(problem["ctx"]["error"])
        case "model_type" | "dict_type" | "model_attributes_type":
            message = "this must be a block of `key: value` lines."
        case "union_tag_not_found":
            message = "`type` is required. Add it."
        case _:
            found = problem["input"]
            # Containers and keys are not echoed: they can hold secrets.
            shown = isinstance(found, str | int | float) and not key.endswith("api_key")
            message = problem["msg"] + (f", not {str(found)[:60]!r}." if shown else ".")
    return f"{key}: {message}" if key else message


def _key_parts(location: Sequence[str | int], data: Any, *, keep_last: bool) -> Iterator[str]:
    """Pydantic's path without the names of union members, which the user never wrote."""
    for position, part in enumerate(location):
        if isinstance(data, list) and isinstance(part, int):
            data = data[part]
            yield f"[{part}]"
        elif isinstance(data, dict) and part in data and data.get("type") != part:
            data = data[part]
            yield f".{part}"
        elif keep_last and position == len(location) - 1:
            yield f".{part}"
