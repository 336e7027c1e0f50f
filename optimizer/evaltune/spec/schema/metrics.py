"""Metric blocks that need no judge, and the union of all of them."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, JsonValue, NonNegativeFloat, Tag, field_validator, model_validator

from evaltune.spec.patterns import syntax_error
from evaltune.spec.schema.judges import QUALITY_METRICS, GEvalSpec, JudgedSpec, PanelSpec, QualitySpec, RagSpec
from evaltune.spec.schema.metric_base import MetricBase


class StandardSpec(MetricBase):
    type: Literal["standard"]
    metric: Literal[
        "equality", "numeric", "contains", "regex", "macro_f1", "json_fields", "expected_tools", "bleu", "rouge"
    ]
    case_insensitive: bool = False
    # Unset, only the ends of a text are stripped.
    strip_whitespace: bool | None = None
    strip_punctuation: bool = False
    absolute_tolerance: NonNegativeFloat = 1e-6
    relative_tolerance: NonNegativeFloat = 0.0
    accept_percent: bool = False
    accept_thousands_separators: bool = False
    pattern: str | None = None
    # Fields that `json_fields` does not score, such as items[].note.
    ignore: list[str] = Field(default_factory=list)

    @property
    def default_name(self) -> str:
        return self.metric

    @field_validator("metric", mode="before")
    @classmethod
    def _refuse_meteor(cls, metric: Any) -> Any:
        if metric == "meteor":
            raise ValueError("meteor is not supported. Use bleu or rouge, or compute it in a `code` grader.")
        return metric

    @model_validator(mode="after")
    def _check_pattern(self) -> Self:
        if self.ignore and self.metric != "json_fields":
            raise ValueError("`ignore` goes with the json_fields metric. Remove it.")
        if self.pattern is not None and self.metric not in ("regex", "contains"):
            raise ValueError("`pattern` goes with the regex and contains metrics. Remove it.")
        if self.pattern is not None and self.metric == "regex" and (error := syntax_error(self.pattern)):
            raise ValueError(f"`pattern` is not a regular expression: {error}.")
        return self


class CodeSpec(JudgedSpec):
    type: Literal["code"]
    # "module:name" or "file.py:name" of a function or a metric class; from Python, a function.
    grader: Any
    # For the constructor of a metric class.
    params: dict[str, JsonValue] = Field(default_factory=dict)
    # The most times that it calls `ctx.ask` for one answer.
    judge_calls: int = Field(0, ge=0, le=100)

    @property
    def default_name(self) -> str:
        if isinstance(self.grader, str):
            return self.grader.rpartition(":")[2]
        return str(getattr(self.grader, "__name__", "grader"))

    @model_validator(mode="after")
    def _check_grader(self) -> Self:
        if isinstance(self.grader, type):
            raise ValueError(f"`grader` is a class. Give an instance, such as {self.grader.__name__}().")
        if not callable(self.grader) and not re.fullmatch(r".+:[\w.]+", str(self.grader)):
            raise ValueError(f"write `grader` as `module:function` or `module:Class`, not {self.grader!r}.")
        if callable(self.grader) and self.params:
            raise ValueError("`params` go to the constructor of a class that is given by name. Remove them.")
        return self


def _kind(block: Any) -> str | None:
    fields = block if isinstance(block, dict) else getattr(block, "__dict__", {})
    judged = fields.get("type") == "standard" and fields.get("metric") in QUALITY_METRICS
    return "quality" if judged else fields.get("type")


MetricSpec = Annotated[
    Annotated[StandardSpec, Tag("standard")]
    | Annotated[CodeSpec, Tag("code")]
    | Annotated[QualitySpec, Tag("quality")]
    | Annotated[GEvalSpec, Tag("geval")]
    | Annotated[RagSpec, Tag("rag")]
    | Annotated[PanelSpec, Tag("panel")],
    Discriminator(
        _kind,
        custom_error_type="metric_type",
        custom_error_message="a metric needs `type`: standard, code, geval, rag or panel",
    ),
]
