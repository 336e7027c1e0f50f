"""The driver's side of the proxy: it makes the model calls of one call of a target, within the caps."""

import math
import re
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, Protocol

from evaltune.gateway.budget import Budget
from evaltune.gateway.fleet import Fleet
from evaltune.gateway.pending import PendingCall, Scope
from evaltune.gateway.proxy.recorded_api import CUT_AT, FIRST_LIMIT, Address, RecordedApi
from evaltune.gateway.proxy.recording import NestedRequest
from evaltune.models.calls import UNMETERED, Call, Reply

# Gives the reply and its key.
Submit = Callable[[Call, Scope, Hashable], Awaitable[tuple[Reply, str]]]

_GROWTH = 4
_LOWEST_LIMIT = 128
_ABOUT_THE_LIMIT = re.compile(r"max_?(completion|output|new)?_?tokens|context.(length|window|size)", re.IGNORECASE)


class RecordedTarget(Protocol):
    def model_at(self, address: Address) -> RecordedApi:
        """Raises `InputError` if it has no price, and one is needed."""
        ...

    def case_of(self, payload: Mapping[str, Any]) -> str:
        """Names what two calls of the target must have in common to share their models' answers."""
        ...


class NestedCalls:
    def __init__(self, fleet: Fleet, submit: Submit, budget: Budget) -> None:
        self._fleet, self._submit, self._budget = fleet, submit, budget
        # By address and step: the limit that its answers have last needed.
        self._limits: dict[Hashable, int] = {}
        # Likewise the tokens of its last answer. A lower limit would only pay for one that is cut off.
        self._lengths: dict[Hashable, int] = {}

    async def serve(self, outer: PendingCall, request: NestedRequest, worker: Hashable) -> tuple[Reply, str] | None:
        """Once one has met a cap, the program gets no more answers, and what it makes of that is dropped."""
        try:
            if not outer.interruption:
                return await self._answer(outer, request, worker)
        except Exception as error:
            outer.interruption = error
        return None

    async def _answer(self, outer: PendingCall, request: NestedRequest, worker: Hashable) -> tuple[Reply, str]:
        """A cap can hold only if the output has a limit. An answer that is cut off by ours is asked for again."""
        target: RecordedTarget = outer.call.service  # type: ignore[assignment]
        service, payload = target.model_at(request.address), request.payload
        self._fleet.add_nested(service, outer.call.service)
        # A health check belongs to no rollout, and finds the answers of a first pass.
        scope = outer.scope if outer.key else replace(outer.scope, salt=(None, 0))
        own, step = payload["own_limit"], (request.address, request.step)
        lowest = max(_LOWEST_LIMIT, payload["lowest_limit"])
        # Two cases never share a sample, because the gate counts them as independent.
        case = None if service.deterministic or request.at_import else target.case_of(outer.call.payload)
        limit = own
        if needs_limit := self._needs_limit(service, payload):
            limit = own or self._limits.get(step, FIRST_LIMIT)
        cut: tuple[Reply, str] | None = None
        for attempt in range(32):
            least = max(lowest, self._lengths.get(step, 0))
            lower = [limit >> n for n in range(1, limit.bit_length()) if limit >> n >= least] if needs_limit else []
            call = Call(
                service,
                {**payload, "limit": limit},
                "agent",
                (case, 0 if service.deterministic else request.occurrence, attempt),
                shared=request.at_import,
                leaner=tuple({**payload, "limit": each} for each in lower),
                step=request.step or "",
            )
            reply, _ = answered = await self._submit(call, scope, worker)
            if cut_at := reply.value.get(CUT_AT):
                cut, lowest = answered, 2 * cut_at
                limit = own or (max(FIRST_LIMIT, _GROWTH * cut_at) if needs_limit else None)
            elif reply.failure and limit != own and _ABOUT_THE_LIMIT.search(reply.failure.message):
                if cut or limit < _GROWTH * lowest:
                    # The model itself would have stopped at the last limit, or the prompt alone is too long.
                    return cut or answered
                limit //= _GROWTH
            else:
                if limit != own and attempt:
                    self._limits[step] = limit
                if payload["choices"] and not (reply.failure or UNMETERED in reply.value):
                    self._lengths[step] = reply.bill.usage.output // payload["choices"]
                break
        return answered

    def _needs_limit(self, service: RecordedApi, payload: Mapping[str, Any]) -> bool:
        caps, worst = self._budget.caps, service.worst_case(payload)
        return bool(payload["choices"] and (math.isfinite(caps.tokens) or (math.isfinite(caps.usd) and worst.usd)))
