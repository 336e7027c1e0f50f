"""Metric blocks that a judge scores."""

from typing import Literal

from pydantic import Field

from optimizer.spec.schema.base import Block
from optimizer.spec.schema.metric_base import MetricBase

QUALITY_METRICS = ("groundedness", "relevance", "coherence", "fluency")


class JudgedSpec(MetricBase):
    pass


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
    evaluation_params: list[
        Literal["input", "actual_output", "expected_output", "context", "retrieval_context"]
    ] = Field(default_factory=list)
    strict_mode: bool = False


class RagSpec(JudgedSpec):
    type: Literal["rag"]
    metric_type: Literal[
        "faithfulness",
        "answer_relevancy",
        "contextual_relevancy",
        "contextual_precision",
        "contextual_recall",
    ]
    include_reason: bool = True

    @property
    def default_name(self) -> str:
        return self.metric_type


class PanelSpec(JudgedSpec):
    type: Literal["panel"]

    @property
    def default_name(self) -> str:
        return "panel"


class CalibrationSpec(Block):
    pass
