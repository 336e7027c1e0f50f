"""What all blocks share, and validation errors in the user's terms."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from evaltune.errors import InputError, suggest
from evaltune.spec.credentials import credentials_in, may_be_credential
from evaltune.spec.paths import Location
from evaltune.spec.variables import dotted

B = TypeVar("B", bound=BaseModel)
_MAX_PROBLEMS_SHOWN = 8


class _UnknownKeyError(ValueError):
    def __init__(self, key: str, known: Sequence[str]) -> None:
        super().__init__(f"unknown key '{key}'. {suggest(key, known)}")
        self.key = key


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
                raise _UnknownKeyError(str(key), known)
        # A key with nothing after it means the default.
        return {key: value for key, value in data.items() if value is not None}


def validate(block: type[B], data: Any, source: str, origin: Callable[[Location], str | None] | None = None) -> B:
    """`origin` names the file and key of a value that came from another file than `source`."""
    try:
        return block.model_validate(data)
    except ValidationError as error:
        problems = [_describe(problem, data, source, origin) for problem in error.errors()]
        raise InputError("\n".join(list(dict.fromkeys(problems))[:_MAX_PROBLEMS_SHOWN])) from None


def _describe(problem: Any, data: Any, source: str, origin: Callable[[Location], str | None] | None) -> str:
    at = tuple(_key_parts(problem["loc"], data, keep_last=problem["type"] == "missing"))
    cause = problem.get("ctx", {}).get("error")
    elsewhere = origin and origin((*at, cause.key) if isinstance(cause, _UnknownKeyError) else at)
    place = [elsewhere] if elsewhere else [source, dotted(at)]
    return ": ".join(filter(None, [*place, _message(problem, dotted(at))]))


def _message(problem: Any, key: str) -> str:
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
            shown = shown and not (credentials_in(str(found)) or may_be_credential(key, str(found)))
            message = problem["msg"] + (f", not {str(found)[:60]!r}." if shown else ".")
    return message


def _key_parts(location: Sequence[str | int], data: Any, *, keep_last: bool) -> Iterator[str | int]:
    """Pydantic's path without the names of union members, which the user never wrote."""
    for position, part in enumerate(location):
        in_list = isinstance(data, list) and isinstance(part, int)
        if in_list or (isinstance(data, dict) and part in data and data.get("type") != part):
            data = data[part]
            yield part
        elif keep_last and position == len(location) - 1:
            yield part
