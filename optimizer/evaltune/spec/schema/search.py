"""The `evaluations.optimizer` block."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from evaltune.spec.schema.base import Block
from evaltune.spec.schema.model import ModelSpec


class NumericAxis(Block):
    path: str
    type: Literal["float", "int", "categorical"]
    range: list[Any] = Field(min_length=1)
    log: bool = False
    step: PositiveFloat | None = None

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.type == "categorical":
            if self.log or self.step:
                raise ValueError("a categorical axis takes neither `log` nor `step`. Remove it.")
            if any(isinstance(choice, dict | list) for choice in self.range):
                raise ValueError("choices are single values. Put whole blocks under `candidates`.")
            return self
        numbers = all(isinstance(end, int | float) and not isinstance(end, bool) for end in self.range)
        if len(self.range) != 2 or not numbers or not self.range[0] < self.range[1]:
            raise ValueError(f"`range` must be [low, high] with low below high, not {self.range}.")
        if self.type == "int" and any(value % 1 for value in [*self.range, self.step or 1]):
            raise ValueError("an int axis takes whole numbers. Use `type: float` for fractions.")
        if self.log and (self.step or self.range[0] <= 0):
            raise ValueError("`log` needs a range above 0 and no `step`.")
        return self


class TextualAxis(Block):
    path: str
    max_chars: PositiveInt = 8000

    def limit(self, original: str) -> int:
        """Unless `max_chars` is written, even a long text has room to grow."""
        return self.max_chars if "max_chars" in self.model_fields_set else max(self.max_chars, len(original) * 3 // 2)


class DemosAxis(Block):
    max: PositiveInt = 8


class Axes(Block):
    numeric: list[NumericAxis] = Field(default_factory=list)
    textual: list[TextualAxis] = Field(default_factory=list)
    demos: DemosAxis | None = None


class PhaseLimits(Block):
    """Limits that are left out are chosen from the budget."""

    max_trials: int | None = Field(None, ge=0)
    patience: PositiveInt | None = None
    width: int | None = Field(None, ge=1, le=64)


class TextualPhase(PhaseLimits):
    chain: Literal["momentum", "rebase"] = "rebase"


class Split(Block):
    """Shares of the suite, or a file each."""

    train: float | str = Field(0.5, union_mode="left_to_right")
    validation: float | str = Field(0.3, union_mode="left_to_right")
    test: float | str = Field(0.2, union_mode="left_to_right")

    @property
    def parts(self) -> dict[str, Any]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    @property
    def by_file(self) -> bool:
        return isinstance(self.train, str)

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        parts = list(self.parts.values())
        if any(isinstance(part, str) != self.by_file for part in parts):
            raise ValueError("give train, validation and test as three shares or as three files.")
        if not self.by_file and (abs(sum(parts) - 1) > 0.011 or min(parts[:2]) <= 0 or parts[2] < 0):
            raise ValueError(
                f"the shares {parts} must add up to 1, with train and validation above 0. "
                "To run without a split, set `acceptance.rule: raw`."
            )
        return self


class Acceptance(Block):
    rule: Literal["proven", "raw"] = "proven"
    alpha: float = Field(0.05, ge=0.001, le=0.5)
    repeats: int = Field(1, ge=1, le=100)


class Price(Block):
    """Dollars for a million tokens. Cached tokens cost as much as fresh ones unless stated."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cache_read: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None


class BudgetSpec(Block):
    max_usd: PositiveFloat | None = None
    max_calls: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    max_minutes: PositiveFloat | None = None
    cost_max: PositiveFloat | None = None
    cost_per_correct_max: PositiveFloat | None = None
    latency_max_ms: PositiveFloat | None = None
    prices: dict[str, Price] = Field(default_factory=dict)

    @property
    def caps(self) -> dict[str, float]:
        """The caps that are set, by their key."""
        return self.model_dump(include=set(CAP_KEYS), exclude_none=True)


CAP_KEYS = ("max_usd", "max_calls", "max_tokens", "max_minutes")


class UserCandidate(Block):
    name: str | None = None
    patch: dict[str, Any] = Field(min_length=1)


class SearchSpec(Block):
    loss: dict[str, PositiveFloat] | None = Field(None, min_length=1)
    axes: Axes = Field(default_factory=Axes)
    candidates: list[UserCandidate] = Field(default_factory=list)
    max_cycles: PositiveInt | None = None
    plateau: PositiveInt | None = None
    target_loss: float | None = Field(None, ge=0, le=1)
    numeric_phase: PhaseLimits = Field(default_factory=PhaseLimits)
    textual_phase: TextualPhase = Field(default_factory=TextualPhase)
    demos_phase: PhaseLimits = Field(default_factory=PhaseLimits)
    min_delta: Annotated[float, Field(ge=0, lt=1)] | Literal["auto"] | None = None
    seed: int = Field(42, ge=-(2**63), lt=2**63)
    proposer: ModelSpec | None = None
    # If it is left out, the shares follow from the size of the suite.
    split: Split | None = None
    acceptance: Acceptance = Field(default_factory=Acceptance)
    goal: Literal["quality", "cost", "latency"] = "quality"
    tolerance: float | None = Field(None, gt=0, lt=1)
    budget: BudgetSpec = Field(default_factory=BudgetSpec)
    allow_self_judge: bool = False

    @property
    def split_files(self) -> dict[str, str]:
        return self.split.parts if self.split and self.split.by_file else {}

    @property
    def looks_after_phases(self) -> bool:
        return self.plateau is not None or self.target_loss is not None

    @field_validator("candidates", mode="before", json_schema_input_type=list[UserCandidate | dict[str, Any]])
    @classmethod
    def _accept_bare_patches(cls, entries: Any) -> Any:
        if not isinstance(entries, list):
            return entries
        return [{"patch": e} if isinstance(e, dict) and "patch" not in e else e for e in entries]

    @model_validator(mode="after")
    def _check_goal(self) -> Self:
        if self.goal != "quality" and self.tolerance is None:
            raise ValueError(f"`goal: {self.goal}` needs `tolerance`: the loss that you would give up, such as 0.05.")
        if self.goal == "quality" and self.tolerance is not None:
            raise ValueError("`tolerance` goes with `goal: cost` or `goal: latency`. Set one, or remove it.")
        if self.goal != "quality" and self.acceptance.rule == "raw":
            raise ValueError(f"`goal: {self.goal}` needs `acceptance.rule: proven`.")
        return self
