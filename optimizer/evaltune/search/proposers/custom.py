"""A proposer that the user wrote in Python, and the model that it may call."""

import asyncio
import inspect
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from typing import Any, Protocol

from evaltune.errors import EvaltuneError, InputError
from evaltune.gateway.budget import Spend
from evaltune.models.calls import FREE, Bill, Usage
from evaltune.models.chat import Completion, Message, Prompt
from evaltune.search.context import Context
from evaltune.search.proposal import Lead, PhaseProposer, Proposal, Trial
from evaltune.search.proposers.rewriter import Variant
from evaltune.spec.identity import derive_seed, digest
from evaltune.tasks import in_daemon_thread

# Changes to the lead, as {path: value}.
Patch = Mapping[str, Any]
Patches = Patch | Iterable[Patch] | None
SendPrompt = Callable[[Prompt, Variant], Awaitable[Completion]]

# A call that has started may dip into the money set aside for the gate, so only a few run at once.
_PARALLEL_CALLS = 4


class ModelCallError(EvaltuneError):
    """The model rejected a proposer's request, refused it, or ran out of tokens."""


class _AskEnded(BaseException):
    """Unwinds the user's code. It is no `Exception`, so that a retry loop there does not catch it."""


class ProposerModel:
    """Calls a model through the gateway: within the caps and rate limits, with retries, and paid for once."""

    def __init__(self, send: SendPrompt, ask_number: int) -> None:
        self._send, self._ask_number = send, ask_number
        self._loop, self._thread = asyncio.get_running_loop(), threading.current_thread()
        self._slots, self._repeats = asyncio.Semaphore(_PARALLEL_CALLS), Counter[str]()
        self._bill, self._ended = FREE, False
        self._failed: list[Variant] = []
        # A cap, or another reason to end the search. It holds whatever the user's code does about it.
        self._stop: Exception | None = None

    def complete(self, prompt: str, *, system: str = "", schema: Mapping[str, Any] | None = None) -> str:
        """The model's reply, as JSON text if there is a JSON `schema`. Raises `ModelCallError`."""
        if threading.current_thread() is self._thread:
            raise InputError("`model.complete` would block the run here. In async code, use `await model.acomplete`.")
        return self._submit(prompt, system, schema).result()

    async def acomplete(self, prompt: str, *, system: str = "", schema: Mapping[str, Any] | None = None) -> str:
        """`complete`, for async code."""
        return await asyncio.wrap_future(self._submit(prompt, system, schema))

    def _submit(self, text: str, system: str, schema: Mapping[str, Any] | None) -> Future[str]:
        if self._ended:
            raise _AskEnded
        prompt, request = Prompt(system, [Message("user", text)], schema=schema), digest(text, system, schema)
        return asyncio.run_coroutine_threadsafe(self._call(prompt, request), self._loop)

    async def _call(self, prompt: Prompt, request: str) -> str:
        # A repeated request is a new sample. Each request has its own count, so calls may arrive in any order.
        self._repeats[request] += 1
        variant = self._ask_number, derive_seed(request, self._repeats[request])
        async with self._slots:
            if self._ended:
                raise _AskEnded
            try:
                completion = await self._send(prompt, variant)
            except Exception as error:
                self._stop, self._ended = self._stop or error, True
                raise _AskEnded from error
        self._bill = self._bill.plus(completion.bill)
        if completion.failure or completion.cut_off:
            self._failed.append(variant)
            cause = completion.failure.message if completion.failure else "the reply was cut off. Raise max_tokens."
            raise ModelCallError(f"The proposer's model call failed: {cause}")
        return completion.text


class Proposer(Protocol):
    """Suggests changes to the agent. Subclass it and write `ask`. It sees train cases only."""

    def begin(self, lead: Lead, /) -> Awaitable[None] | None:
        """Called at the start of its phase in each cycle."""
        return None

    def ask(self, lead: Lead, model: ProposerModel, /) -> Patches | Awaitable[Patches]:
        """A patch, several that race side by side, or None to end the phase. A resume reuses its answers."""
        ...

    def tell(self, trial: Trial, /) -> Awaitable[None] | None:
        """Called with the result of each patch."""
        return None


Ask = Callable[[Lead], Patches | Awaitable[Patches]] | Callable[[Lead, ProposerModel], Patches | Awaitable[Patches]]


class _HasAsk(Protocol):
    @property
    def ask(self) -> Ask: ...


AnyProposer = Proposer | _HasAsk | Ask


def takes_model(proposer: Any) -> bool:
    """Whether it is `ask(lead, model)` and not `ask(lead)`. Raises `InputError` if it is neither."""
    if callable(ask := getattr(proposer, "ask", proposer)):
        for count in (1, 2):
            with suppress(TypeError):
                inspect.signature(ask).bind(*range(count))
                return count == 2
    raise InputError(
        "`proposer` must be a model block, a function `ask(lead)` or `ask(lead, model)`, or an object with such `ask`."
    )


@dataclass
class CustomProposer(PhaseProposer):
    """Adapts the user's proposer to the search loop. Its answers are stored, so a resume does not ask again."""

    proposer: Any
    context: Context
    # The original's values that it is shown even if they are no axes.
    settings: Patch
    # Raises `InputError` for a patch that cannot be run.
    admit: Callable[[Patch], None]
    # Set if it takes a model. `keys` gives the ledger key of each call that was sent.
    send: SendPrompt | None
    keys: Mapping[Variant, str]

    def __post_init__(self) -> None:
        self.phase, self._asked = "custom", 0
        self._waiting: list[Proposal] = []

    async def begin(self, lead: Lead, cycle: int, trials: int) -> None:
        if hasattr(self.proposer, "begin"):
            await _resolved(self.proposer.begin(self._shown(lead)))

    async def ask(self, lead: Lead, most: int) -> list[Proposal]:
        if not self._waiting:
            # A replay takes the step too, because the ledger knows steps by their number.
            with self.context.planner.step(1, Spend(calls=1)) if self.send else nullcontext():
                self._waiting = await self._proposals(lead)
        wave, self._waiting = self._waiting[:most], self._waiting[most:]
        return wave

    async def tell(self, trial: Trial) -> None:
        if hasattr(self.proposer, "tell"):
            await _resolved(self.proposer.tell(trial))

    def _shown(self, lead: Lead) -> Lead:
        return replace(lead, values=deepcopy({**self.settings, **lead.values}))

    async def _proposals(self, lead: Lead) -> list[Proposal]:
        self._asked += 1
        name, ledger = f"custom/{self._asked}", self.context.ledger
        if (patches := ledger.recall(name)) is None:
            ask = partial(getattr(self.proposer, "ask", self.proposer), self._shown(lead))
            patches = await self._ask_with_model(ask, name) if self.send else _listed(await _resolved(ask()))
        for patch in patches:
            self.admit(patch)
        calls, usage, usd = ledger.recall(f"{name}/bill") or (0, (), 0.0)
        # The first trial carries the cost of the whole `ask`.
        bills = chain([Bill(calls, Usage(*usage), usd)], repeat(FREE))
        return [Proposal(p, f"custom: {', '.join(p)}", bill=next(bills)) for p in ledger.decide(name, lambda: patches)]

    async def _ask_with_model(self, ask: Callable[[ProposerModel], Any], name: str) -> list[Patch]:
        assert self.send
        model, ledger = ProposerModel(self.send, self._asked), self.context.ledger
        try:
            # In a thread, so that the run's loop can make the calls that sync code, a generator's too, waits for.
            answer = await _resolved(in_daemon_thread(ask, model))
            patches: list[Patch] = await _resolved(in_daemon_thread(_listed, answer))
        except ModelCallError:
            # It ends the run, and would end every resume if the failure stayed in the ledger.
            ledger.discard(self.keys[variant] for variant in model._failed)
            raise
        finally:
            # This also ends a thread that is still in the user's code after Ctrl-C.
            model._ended = True
            if model._stop:
                raise model._stop from None
        ledger.remember(f"{name}/bill", [model._bill.calls, list(model._bill.usage), model._bill.usd])
        return patches


async def _resolved(value: Any) -> Any:
    try:
        while inspect.isawaitable(value):
            value = await value
    except _AskEnded:
        raise InputError("A proposer's model can be called only during the `ask` that was given it.") from None
    return value


def _listed(answer: Any) -> list[Patch]:
    patches = list(answer) if isinstance(answer, Iterable) and not isinstance(answer, Mapping | str) else [answer]
    if answer and not all(isinstance(patch, Mapping) for patch in patches):
        raise InputError(
            f"A proposer's `ask` must return a dict of {{path: value}}, a list of them, or None, not {answer!r:.80}."
        )
    return [{path: _plain(value) for path, value in patch.items()} for patch in patches if isinstance(patch, Mapping)]


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value
