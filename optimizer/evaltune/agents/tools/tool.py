"""The seam that every kind of tool fills."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from evaltune.models.calls import NOT_SENT, Call, Caller, Failure, Reply
from evaltune.models.chat import ToolOffer


class Output(NamedTuple):
    text: str
    # The model is told of an error, and may try again.
    is_error: bool = False
    retrieved: tuple[str, ...] = ()
    seconds: float = 0.0


@dataclass(frozen=True)
class Action:
    """One thing that the model can call."""

    offer: ToolOffer
    # Takes the arguments, a caller, and a name for this place in this conversation.
    run: Callable[[Mapping[str, Any], Caller, str], Awaitable[Output]]
    # The name of the block under `tools`.
    block: str
    # An MCP server checks its own arguments.
    from_server: bool = False


class Tool(Protocol):
    async def actions(self, caller: Caller) -> Sequence[Action]:
        """Makes the tool ready, with shared calls only."""
        ...


class ToolFailedError(Exception):
    """A tool crashed or hung for good, which fails the case."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure, self.dry_run = failure, failure.kind == NOT_SENT.kind


async def ask(caller: Caller, call: Call) -> Reply:
    reply = await caller.call(call)
    if reply.failure:
        raise ToolFailedError(reply.failure._replace(message=f"{call.service.name}: {reply.failure.message}"))
    return reply
