"""The top level of the agent file."""

import json
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from evaltune.spec.schema.backends import ClaudeSpec, OpenAiSpec
from evaltune.spec.schema.base import Block
from evaltune.spec.schema.judges import CalibrationSpec, JudgeFunction
from evaltune.spec.schema.metrics import MetricSpec
from evaltune.spec.schema.model import ModelSpec
from evaltune.spec.schema.observability import ObservabilitySpec
from evaltune.spec.schema.search import SearchSpec
from evaltune.spec.schema.steps import StepSpec
from evaltune.spec.schema.target import TargetSpec
from evaltune.spec.schema.tools import ToolSpec


class Instructions(Block):
    inline: str | None = None
    file: str | None = None

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if (self.inline is None) == (self.file is None):
            raise ValueError("give exactly one of `inline` and `file`.")
        return self


class Demo(Block):
    # A mapping holds named inputs.
    input: str | dict[str, Any]
    output: str


class RateLimit(Block):
    in_flight: PositiveInt | None = None
    requests_per_minute: PositiveFloat | None = None
    tokens_per_minute: PositiveFloat | None = None


class Execution(Block):
    parallel_test_cases: int = Field(16, ge=1, le=10_000)
    llm_timeout: PositiveFloat = 120
    max_outage: PositiveFloat = 900
    # By model name; "*" is every model without an entry of its own.
    rate_limits: dict[str, RateLimit] = Field(default_factory=dict)
    storage: str | None = Field(None, repr=False)
    batch: bool = False
    # HoloDeck accepts these, and they change no score.
    file_timeout: Any = None
    download_timeout: Any = None
    cache_enabled: Any = None
    cache_dir: Any = None
    verbose: Any = None
    quiet: Any = None

    @field_validator("rate_limits", mode="before", json_schema_input_type=dict[str, RateLimit] | RateLimit)
    @classmethod
    def _accept_one_limit_for_all(cls, limits: Any) -> Any:
        bare = isinstance(limits, dict) and any(not isinstance(v, dict) for v in limits.values())
        return {"*": limits} if bare else limits


class Evaluations(Block):
    model: ModelSpec | None = None
    metrics: list[MetricSpec] = Field(default_factory=list)
    judge: JudgeFunction | None = None
    allow_self_judge: bool = False
    calibration: CalibrationSpec = Field(default_factory=CalibrationSpec)
    optimizer: SearchSpec = Field(default_factory=SearchSpec)


class Canary(Block):
    log: str | None = None
    # The log's own names for cohort, input, output and the other fields.
    columns: dict[str, str | dict[str, str]] = Field(default_factory=dict)
    # The canary is promoted once it is shown to be no more than this below the control.
    margin: float = Field(0.02, ge=0, lt=1)
    rollback: list[str] | str | None = None


class AgentSpec(Block):
    name: str = Field(min_length=1)
    description: str | None = None
    author: str | None = None
    model: ModelSpec | None = None
    instructions: Instructions | None = None
    # The template of the user's message.
    prompt: str | None = Field(None, min_length=1)
    demos: list[Demo] = Field(default_factory=list)
    response_format: dict[str, Any] | str | None = None
    tools: list[ToolSpec] = Field(default_factory=list, max_length=50)
    embedding_provider: ModelSpec | None = None
    target: TargetSpec | None = None
    params: dict[str, Any] = Field(default_factory=dict)
    steps: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], StepSpec] = Field(default_factory=dict)
    test_cases_file: str | None = None
    columns: dict[str, str | dict[str, str]] | None = None
    sheet: str | None = None
    execution: Execution = Field(default_factory=Execution)
    observability: ObservabilitySpec = Field(default_factory=ObservabilitySpec)
    evaluations: Evaluations = Field(default_factory=Evaluations)
    canary: Canary = Field(default_factory=Canary)
    claude: ClaudeSpec = Field(default_factory=ClaudeSpec)
    openai: OpenAiSpec = Field(default_factory=OpenAiSpec)
    deployment: Any = None

    @property
    def system_prompt(self) -> str:
        """The instructions' text. Loading has already read an instructions file into `inline`."""
        return (self.instructions.inline if self.instructions else None) or ""

    @field_validator("params")
    @classmethod
    def _refuse_what_json_lacks(cls, params: dict[str, Any]) -> dict[str, Any]:
        try:
            json.dumps(params, allow_nan=False, default=str)
        except ValueError:
            raise ValueError("infinity and NaN would reach the agent as null. Use a large number, or text.") from None
        return params

    @model_validator(mode="after")
    def _check_agent(self) -> Self:
        if self.target is None and self.model is None:
            raise ValueError("add `model` (provider and name), or `target` for an agent of your own.")
        if self.target is None and self.instructions is None:
            raise ValueError("add `instructions`, with `inline: TEXT` or `file: PATH`.")
        if self.steps and (self.target is None or self.target.http):
            raise ValueError("`steps` are the model calls of a `python` or `command` target. Add one, or remove them.")
        if self.steps and self.target and not self.target.record:
            raise ValueError("`steps` are put in as the program's calls are recorded. Remove `target.record: false`.")
        names = [tool.name for tool in self.tools]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"tools: two tools are named '{repeated.pop()}'. Rename one.")
        return self
