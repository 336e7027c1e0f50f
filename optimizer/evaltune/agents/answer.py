"""What an agent gives back for a case, and the seam that every kind of agent fills."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from evaltune.models.calls import Caller, Failure
from evaltune.spec.cases import Case


@dataclass(frozen=True, slots=True)
class ToolUse:
    name: str
    args: Mapping[str, Any]
    result: str = ""
    seconds: float = 0.0
    error: str | None = None
    # The block that names the MCP server, if the tool is one of a server's.
    server: str | None = None


@dataclass(frozen=True, slots=True)
class Step:
    """One model call of the user's own program. Long texts have their middle left out."""

    # Its entry under `steps`, or None if its prompt matches none.
    name: str | None
    model: str
    # The system prompt as the provider got it. With no system prompt, the first message.
    prompt: str
    # The other messages, tool results among them, each after its role.
    input: str
    reply: str = ""
    # Each as `name(arguments)`.
    tool_calls: tuple[str, ...] = ()
    error: str | None = None
    # What the call takes in production, whether it was paid for now or earlier.
    usd: float = 0.0
    tokens: int = 0
    seconds: float = 0.0
    # Under `record: full`: all its `prompts`, their `role`, its `temperature`, `url` and `api`,
    # and the names of the `variables` that hold its key.
    request: Mapping[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Answer:
    """The reply to one turn."""

    text: str = ""
    tools: tuple[ToolUse, ...] = ()
    # All that was retrieved in the conversation so far.
    retrieved: tuple[str, ...] = ()
    # The candidate's own failure. Every metric scores it 0.
    failure: Failure | None = None
    # For a target that replied: the paths of the settings that it read.
    read: Sequence[list[str]] | None = None
    # In the order in which the program made them.
    steps: tuple[Step, ...] = ()
    # Whether the model's last reply ended at `max_tokens`.
    cut_off: bool = False
    # The name and the text of each step that a target tells of in its reply.
    reported_steps: tuple[tuple[str, str], ...] = ()


class Agent(Protocol):
    async def answer(self, case: Case, caller: Caller) -> tuple[Answer, ...]:
        """One answer for each turn: a pure function of the case and of the replies to its calls."""
        ...
