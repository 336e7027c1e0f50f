"""Metric blocks that a judge scores."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, field_validator

from evaltune.spec.schema.base import Block
from evaltune.spec.schema.metric_base import MetricBase

QUALITY_METRICS = ("groundedness", "relevance", "coherence", "fluency")


class FunctionJudgeSpec(Block):
    # "file.py:function" or "package.module:function"; from Python, the function itself.
    python: Any
    # The most that one call can cost, in dollars.
    cost_max: NonNegativeFloat | None = None
    timeout: PositiveFloat | None = None

    @field_validator("python")
    @classmethod
    def _check_reference(cls, python: Any) -> Any:
        if not callable(python) and not re.fullmatch(r".+:[\w.]+", str(python)):
            raise ValueError(f"write it as `file.py:function`, not {python!r}. A model goes under `model`.")
        return python


JudgeFunction = Annotated[
    FunctionJudgeSpec,
    BeforeValidator(lambda judge: judge if isinstance(judge, dict) else {"python": judge}, FunctionJudgeSpec | str),
]
Labels = str | list[dict[str, Any]]


class JudgedSpec(MetricBase):
    judge: JudgeFunction | None = None
    allow_self_judge: bool = False


class QualitySpec(JudgedSpec):
    type: Literal["standard"]
    metric: Literal["groundedness", "relevance", "coherence", "fluency"]

    @property
    def default_name(self) -> str:
        return self.metric


class GEvalSpec(JudgedSpec):
    type: Literal["geval"]
    name: str = Field(min_length=1)
    criteria: str = Field(min_length=1)
    evaluation_steps: list[str] = Field(default_factory=list)
    evaluation_params: list[Literal["input", "actual_output", "expected_output", "context", "retrieval_context"]] = (
        Field(default_factory=list)
    )
    strict_mode: bool = False


class RagSpec(JudgedSpec):
    type: Literal["rag"]
    metric_type: Literal[
        "faithfulness", "answer_relevancy", "contextual_relevancy", "contextual_precision", "contextual_recall"
    ]
    include_reason: bool = True

    @property
    def default_name(self) -> str:
        return self.metric_type


class Dimension(Block):
    name: str = Field(pattern=r"^\w[\w -]*$")
    weight: PositiveFloat = 1.0
    criteria: str | None = None


_DEFAULT_RUBRIC = {
    "accuracy": {"weight": 0.4, "criteria": "What it says is correct, and agrees with the material."},
    "completeness": {"weight": 0.25, "criteria": "It covers all that was asked."},
    "relevance": {"weight": 0.2, "criteria": "All of it bears on the request."},
    "clarity": {"weight": 0.15, "criteria": "It is ordered, plain and no longer than it needs to be."},
}


class PanelSpec(JudgedSpec):
    type: Literal["panel"]
    criteria: str | None = None
    rubric: list[Dimension] = Field(_DEFAULT_RUBRIC, min_length=1, max_length=20, validate_default=True)
    rounds: int = Field(3, ge=1, le=15)
    grounding_gate: bool = True
    grounding_cap: float = Field(0.3, ge=0, le=1)

    @property
    def default_name(self) -> str:
        return "panel"

    @field_validator("rubric", mode="before", json_schema_input_type=list[Dimension | str] | dict[str, Any])
    @classmethod
    def _accept_short_forms(cls, rubric: Any) -> Any:
        """A list of names, or a mapping from each name to its weight, its criteria or a block of both."""
        if isinstance(rubric, list):
            return [{"name": entry} if isinstance(entry, str) else entry for entry in rubric]
        if not isinstance(rubric, dict):
            return rubric
        return [
            {"name": name} | (of if isinstance(of, dict) else {"criteria" if isinstance(of, str) else "weight": of})
            for name, of in rubric.items()
        ]

    @field_validator("rubric")
    @classmethod
    def _refuse_repeats(cls, rubric: list[Dimension]) -> list[Dimension]:
        names = [dimension.name for dimension in rubric]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two dimensions are named '{repeated[0]}'. Rename one.")
        return rubric


class CalibrationSpec(Block):
    """Scores and their differences run from 0 to 1, so 0.1 is one point of a judge's ten."""

    enabled: bool = True
    # Left out, it follows from the budget.
    cases: int | None = Field(None, ge=2, le=1000)
    # Left out, it depends on whether the metric is pass-or-fail.
    max_noise: float | None = Field(None, ge=0, le=1)
    max_position_bias: float = Field(0.3, ge=0, le=1)
    min_caught: float = Field(0.8, ge=0, le=1)
    min_verdicts: float = Field(0.8, ge=0, le=1)
    min_agreement: float = Field(0.7, ge=0, le=1)
    # A file of answers that the user has scored, or its rows. With several judged metrics, one for each.
    labels: Labels | dict[str, Labels] | None = None
