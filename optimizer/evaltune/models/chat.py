"""One chat request and its answer, in the same words for every provider."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from evaltune.models.calls import FREE, Bill, Failure
from evaltune.spec.media import Media


class ToolRequest(NamedTuple):
    id: str
    name: str
    # None when the model's arguments were not a JSON object.
    arguments: dict[str, Any] | None


class ToolResult(NamedTuple):
    id: str
    content: str
    is_error: bool = False


class ToolOffer(NamedTuple):
    name: str
    description: str
    parameters: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["user", "assistant"]
    text: str = ""
    # An assistant turn with its tool calls and thinking, which must go back unchanged.
    native: Any = None
    tool_results: tuple[ToolResult, ...] = ()
    # They go before the text.
    media: tuple[Media, ...] = ()


@dataclass(frozen=True, slots=True)
class Prompt:
    system: str
    messages: Sequence[Message]
    # How many leading messages every case shares: the demos.
    shared: int = 0
    schema: Mapping[str, Any] | None = None
    tools: Sequence[ToolOffer] = ()
    # Not if `system` differs by case: a cache write costs extra, and nothing would read it.
    cacheable: bool = True


@dataclass(frozen=True, slots=True)
class Completion:
    text: str = ""
    tool_requests: tuple[ToolRequest, ...] = ()
    native: Any = None
    cut_off: bool = False
    # Whether it spent tokens on thinking, which `text` does not hold.
    thought: bool = False
    failure: Failure | None = None
    bill: Bill = FREE
    seconds: float = 0.0

    @property
    def message(self) -> Message:
        return Message("assistant", self.text, self.native)
