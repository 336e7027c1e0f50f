"""A call: the smallest thing that is paid for, stored and retried.

Agents, metrics and proposers are coroutines with no effects of their own. Whatever costs money or runs the user's
code is a `Call` to a `Service`. That is why every call can be reserved, capped and replayed in one place.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from evaltune.spec.cases import Case


class Usage(NamedTuple):
    """Tokens by bucket. No token is in two of them."""

    input: int = 0
    cache_write: int = 0
    cache_read: int = 0
    output: int = 0

    def plus(self, other: "Usage") -> "Usage":
        return Usage(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


class Bill(NamedTuple):
    calls: int = 0
    usage: Usage = Usage()
    usd: float = 0.0
    # The price with no cache and no batch discount. Candidates are compared on this.
    list_usd: float = 0.0

    @property
    def tokens(self) -> int:
        return sum(self.usage)

    def plus(self, other: "Bill") -> "Bill":
        usage = self.usage.plus(other.usage)
        return Bill(self.calls + other.calls, usage, self.usd + other.usd, self.list_usd + other.list_usd)


FREE = Bill()
# What a call in a batch costs, as a share of its usual price.
BATCH_PRICE = 0.5
# Keys in a model's reply: it came from a batch, and its usage is a worst case because the server gave none.
BATCHED, UNMETERED = "batched", "unmetered"
# In a reply or an error: how many calls at once its server can work on.
SLOTS = "server_slots"
# Added to the payload of a service that has nested calls: who on the driver serves them.
NESTED_CALLS = "nested_calls"
# In place of an entry's key, for the result of a batch that failed as a whole.
EVERY_ENTRY = "*"


class Fault(StrEnum):
    # Not billed, retried, never the candidate's.
    THROTTLED = "throttled"
    UNAVAILABLE = "unavailable"
    # Retried. The candidate's only if it recurs while other calls succeed.
    SERVER_ERROR = "server_error"
    TIMEOUT = "timeout"
    CUT = "cut"
    CRASH = "crash"
    # The reply said success, and held an error in place of an answer.
    ERROR_REPLY = "error_reply"
    # A process that it shared with other calls died. Retried, and held against none of them.
    INTERRUPTED = "interrupted"
    # The request itself is wrong: the candidate's at once.
    REJECTED = "rejected"
    # A bad key or a spend limit: the run stops.
    FATAL = "fatal"


class CallError(Exception):
    """Raised by a connection, on a worker."""

    def __init__(
        self, fault: Fault, message: str, retry_after: float | None = None, value: Mapping[str, Any] | None = None
    ) -> None:
        """`value` is what is known of the call all the same. The service can give it a bill."""
        super().__init__(fault, message, retry_after)
        self.fault, self.message, self.retry_after, self.value = fault, message, retry_after, value or {}


class Failure(NamedTuple):
    kind: str
    message: str


# The answer of a dry run, which only wants to see the calls.
NOT_SENT = Failure("not_sent", "")


@dataclass(frozen=True)
class WorkerContext:
    """What a connection may know of the worker that it runs on."""

    environment: Mapping[str, str]
    # Where each project's files lie on this machine, by the project's root on the driver.
    folders: Mapping[str, Path]
    # What all of this worker's connections share, and what closes it when the worker ends.
    shared: dict[Any, Any] = field(default_factory=dict)
    resources: AsyncExitStack = field(default_factory=AsyncExitStack)
    # Where a connection notes what the user's code was seen to use. It goes to the driver with the next outcome.
    seen: list[tuple[str, str]] = field(default_factory=list)
    ask_driver: Callable[[Any], Awaitable[Any]] | None = None
    # Masks the keys in a JSON value, as is done with every reply.
    redact: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict


# On a worker: the file that holds an image or a PDF, by its hash and type.
MediaPath = Callable[[str, str], Awaitable[Path]]


class UserCode(NamedTuple):
    """Code of the user's that runs where it can be watched."""

    root: str
    # If it is a function object.
    function: Any = None
    # If another Python than evaltune's runs it.
    interpreter: Any = None


class NestedAnswer(NamedTuple):
    """Of a call that was made to answer another, as the user's program calls its models."""

    key: str
    service: "Service"
    # Enough of the reply for its bill.
    value: Mapping[str, Any]
    # See `Call.shared`.
    shared: bool


class Connection(Protocol):
    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        """A JSON value, or `CallError`. `attempt` counts this call's crashes and time-outs so far."""
        ...

    async def aclose(self) -> None: ...


@dataclass(frozen=True)
class Service:
    """Something that answers calls. Subclasses are small, hashable and picklable descriptions.

    Each worker opens one connection for each service, before any money is spent.
    """

    # Seconds that one call may take.
    timeout: float

    # Whether a call counts against the caps.
    billed = False
    # Whether an answer depends on nothing but `identity` and the payload, wherever and whenever it is asked.
    portable = False
    # Whether workers need the project's files to open it.
    needs_files = False
    # Whether its connections also understand the payloads `submit`, `find` and `collect`.
    takes_batches = False
    # Whether asking again gives the same answer, so that repeats and gates need none of their own.
    deterministic = False
    # Whether answering one of its calls makes other calls through the gateway, and whether its calls are such ones.
    has_nested_calls = False
    is_nested = False

    @property
    def name(self) -> str:
        """What limits, reports and messages call it."""
        raise NotImplementedError

    @property
    def identity(self) -> Any:
        """All that an answer depends on, beside the payload. Holds no secret."""
        raise NotImplementedError

    @property
    def user_code(self) -> UserCode | None:
        """Set if its answers also depend on the files and values that it is seen to use."""
        return None

    @property
    def max_in_flight(self) -> int | None:
        return None

    def host(self, notify: Callable[[str], None]) -> AbstractContextManager[Mapping[str, str]]:
        """Starts what a machine's workers share, such as a local model, and gives variables that name it."""
        return nullcontext({})

    async def check_key(self, context: WorkerContext) -> None:
        """Raises what `open` would for a forgotten key, and takes no time if the key is there."""

    async def open(self, context: WorkerContext) -> Connection:
        """Raises `InputError` for a missing key, package or file."""
        raise NotImplementedError

    async def with_media(self, payload: Mapping[str, Any], path_of: MediaPath) -> Mapping[str, Any]:
        """On a worker. A payload names images and PDFs by their hash until it is sent."""
        return payload

    def identifying(self, payload: Mapping[str, Any]) -> Mapping[str, Any]:
        """The part of a payload that an answer depends on, which a key is not."""
        return payload

    def billing_warning(self, value: Mapping[str, Any]) -> str | None:
        """What the user should know if this reply's bill is only an upper estimate."""
        return None

    def warnings(self, payload: Mapping[str, Any], value: Mapping[str, Any]) -> Mapping[str, str]:
        """By topic: what else the user should know about this call, such as a setting that was not sent."""
        return {}

    def time_limit(self, payload: Mapping[str, Any]) -> float:
        return self.timeout

    def worst_case(self, payload: Mapping[str, Any]) -> Bill:
        """The most that this call can cost."""
        return Bill(calls=int(self.billed))

    def bill(self, value: Mapping[str, Any]) -> Bill:
        return Bill(calls=int(self.billed))

    def nested_answers(self, value: Mapping[str, Any]) -> Iterable[NestedAnswer]:
        """They have charges of their own, so they are no part of `bill`."""
        return ()

    def is_bounded(self, value: Mapping[str, Any]) -> bool:
        """Whether, after this answer, the worst case can be trusted enough to send calls side by side."""
        return True

    def check(self, payload: Mapping[str, Any], value: Mapping[str, Any], case: Case | None) -> None:
        """On the driver. Raises `CallError` for a reply that is no answer, such as an error page."""

    def answered(self, value: Mapping[str, Any]) -> None:
        """On the driver, for each answer that is used, new or stored."""

    def tool_results(self, payload: Mapping[str, Any], value: Mapping[str, Any]) -> Mapping[str, Bill]:
        """By tool: an estimate of the part of this call's bill that went to reading its results."""
        return {}

    def latency(self, value: Mapping[str, Any], measured: float) -> float:
        """For a service whose calls can queue on the worker, which is no part of their latency."""
        return measured

    def cached_prefix(self, payload: Mapping[str, Any]) -> str | None:
        """Names a prompt prefix that the provider will cache, so that its first call goes alone."""
        return None

    def deployment(self, payload: Mapping[str, Any] | None) -> "Call | None":
        """For a service that holds one configuration at a time: the call that installs this payload's.

        With no payload, the call that puts the original back.
        """
        return None


@dataclass(frozen=True)
class BilledService(Service):
    """Puts a price on the calls of a service that has none, such as the user's function."""

    inner: Service

    billed = True

    @property
    def needs_files(self) -> bool:  # type: ignore[override]
        return self.inner.needs_files

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def identity(self) -> Any:
        return self.inner.identity

    @property
    def user_code(self) -> UserCode | None:
        return self.inner.user_code

    async def open(self, context: WorkerContext) -> Connection:
        return await self.inner.open(context)


@dataclass(frozen=True, slots=True)
class Call:
    service: Service
    payload: Mapping[str, Any]
    # agent, judge, proposer, tool, grader or embedding.
    role: str
    # Tells apart calls that are identical on purpose, such as a judge's rounds and retries.
    variant: Any = None
    # Set for what all rollouts use, such as an index: it is made once, and is no case's cost.
    shared: bool = False
    # The same request with ever lower limits on its output, for a budget that cannot reserve `payload`'s worst case.
    leaner: tuple[Mapping[str, Any], ...] = ()
    # For the user's own agent: a hash of the candidate's settings, which all of that candidate's calls share.
    settings: str | None = None
    # For a call of the user's own program: its entry under `steps`, or "" if it has none.
    step: str | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    value: Mapping[str, Any]
    # Set when the call failed for good, in a way that is not the world's fault.
    failure: Failure | None = None
    bill: Bill = FREE
    # The attempt that answered, without queueing or retries.
    seconds: float = 0.0


class Caller(Protocol):
    async def call(self, call: Call) -> Reply:
        """The stored reply, or a new one. The world's failures are retried and never returned."""
        ...


class MeteredCaller:
    """A `Caller` that adds up what the calls of one rollout or proposal cost."""

    def __init__(self) -> None:
        self.bill, self.seconds = FREE, 0.0

    async def call(self, call: Call) -> Reply:
        reply = await self._reply(call)
        if not call.shared:
            self.bill = reply.bill if self.bill is FREE else self.bill.plus(reply.bill)
            self.seconds += reply.seconds
        return reply

    async def _reply(self, call: Call) -> Reply:
        raise NotImplementedError
