"""A sweep file."""

import math
from typing import Any, Self

import orjson
from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from evaltune.spec.schema.base import Block

MOST_RUNS = 500


class SweepBudget(Block):
    max_usd: PositiveFloat | None = None
    max_calls: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    max_minutes: PositiveFloat | None = None

    @property
    def caps(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)


class SweepSpec(Block):
    name: str | None = None
    agents: list[str] = Field(min_length=1)
    matrix: dict[str, list[Any]] = Field(default_factory=dict)
    budget: SweepBudget = Field(default_factory=SweepBudget)

    @field_validator("agents", mode="before")
    @classmethod
    def _accept_one_agent(cls, agents: Any) -> Any:
        return [agents] if isinstance(agents, str) else agents

    @field_validator("matrix", mode="before")
    @classmethod
    def _check_lists(cls, matrix: Any) -> Any:
        for path, values in matrix.items() if isinstance(matrix, dict) else ():
            if not isinstance(values, list):
                raise ValueError(f"'{path}' has no list. Give each whole path its values, as in `model.name: [a, b]`.")
            try:
                orjson.dumps(values)
            except TypeError as error:
                raise ValueError(f"'{path}' has a value that JSON cannot hold ({error}). Write it as text.") from None
        return matrix

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        for key, values in {"agents": self.agents, **self.matrix}.items():
            if not values:
                raise ValueError(f"'{key}' has no values. Add one, or remove it.")
        runs = len(self.agents) * math.prod(map(len, self.matrix.values()))
        if runs > MOST_RUNS:
            raise ValueError(f"this makes {runs:,} runs, and the limit is {MOST_RUNS}. Use fewer values.")
        for key, values in {"agents": self.agents, **self.matrix}.items():
            if len(set(map(repr, values))) < len(values):
                raise ValueError(f"'{key}' lists a value twice. Remove one.")
        return self
