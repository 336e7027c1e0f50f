"""The keys that every metric block takes."""

from typing import Any

from pydantic import Field

from evaltune.spec.schema.base import Block
from evaltune.spec.schema.model import ModelSpec


class MetricBase(Block):
    name: str | None = Field(None, min_length=1)
    enabled: bool = True
    response_path: str | None = None
    model: ModelSpec | None = None
    threshold: float | None = None
    # HoloDeck accepts these, and they change no score there either.
    fail_on_error: bool = False
    scale: Any = None
    custom_prompt: Any = None
    retry_on_failure: Any = None
    timeout_ms: Any = None

    @property
    def default_name(self) -> str:
        raise NotImplementedError

    @property
    def key(self) -> str:
        """What `loss` and the reports call this metric."""
        return self.name or self.default_name
