"""The seam that every kind of tool fills."""

from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakKeyDictionary

from optimizer.models.calls import NOT_SENT, Call, Caller, Failure, Reply
from optimizer.models.catalog import Catalog
from optimizer.models.chat import ToolOffer

T = TypeVar("T")

_KEPT: WeakKeyDictionary[Catalog, dict[Hashable, Any]] = WeakKeyDictionary()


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


def once(catalog: Catalog, key: Hashable, make: Callable[[], T]) -> T:
    """Agents are built for each candidate. Files are read once, so an edit cannot split a run in two."""
    kept = _KEPT.setdefault(catalog, {})
    if key not in kept:
        kept[key] = make()
    return kept[key]  # type: ignore[no-any-return]
