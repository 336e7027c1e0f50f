"""A call that has no stored answer yet, on its way through the gateway's parts."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from evaltune.gateway.ledger import Purpose
from evaltune.models.calls import Call, Reply
from evaltune.spec.cases import Case

# `throttled` is a 429 or 529. `failed` is a network error, another 5xx or a time-out. `unused` was never sent.
CallResult = Literal["ok", "throttled", "failed", "unused"]


class Studied(NamedTuple):
    """A trial in the Optuna storage."""

    id: int
    # The axes whose values the storage holds.
    paths: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Scope:
    """Why a call is made. Only `salt` is part of its key."""

    phase: str
    trial_id: int | None = None
    study_trial: Studied | None = None
    case: Case | None = None
    # Names the rollout in events.
    rollout: int | None = None
    # Keeps apart identical requests that must each be asked: repeats, and the pairs of a gate.
    salt: object = None
    # Part of a pass that may wait for the provider's batches.
    bulk: bool = False


@dataclass(slots=True, eq=False)
class PendingCall:
    # None if the answer is not to be kept.
    key: str | None
    call: Call
    scope: Scope
    # The worker whose rollout asked for it. It sends the call too, so the user's code keeps a conversation's state.
    worker: Hashable = None
    waiters: list[asyncio.Future[tuple[Reply, str]]] = field(default_factory=list)
    task: asyncio.Task[None] | None = None
    # With a worker right now, so that cancelling it would lose an answer that is being paid for.
    sending: bool = False
    # When its last attempt came back. The wait for the disk that follows says nothing about the service.
    returned_at: float = 0.0
    # Attempts that were throttled or failed, and those whose fault may be the case's: a crash, time-out, 500 or cut.
    failures: int = 0
    suspect_failures: int = 0
    # Its latest attempt was a probe that costs money even if it fails.
    costly_probe: bool = False
    # What has stopped one of its nested calls, such as a cap. Its answer is then worth nothing.
    interruption: Exception | None = None

    @property
    def case_id(self) -> str | None:
        return self.scope.case.id if self.scope.case else None

    @property
    def wanted(self) -> bool:
        return not all(waiter.done() for waiter in self.waiters)

    @property
    def purpose(self) -> Purpose:
        call, scope = self.call, self.scope
        return Purpose(call.role, call.service.name, scope.phase, scope.case.tags if scope.case else ())


@dataclass(slots=True)
class Dispatch:
    """One attempt, as the limiter and the circuit breaker see it."""

    time: float
    others: int  # in flight when it was sent
    retry: bool  # it has failed before, maybe for reasons of its own, so its refusal is no evidence
    number: int = 0  # among its circuit breaker's first attempts
    costly_probe: bool = False
    interval: object = None  # in which the limiter sent it
    index: int = 0  # among that interval's calls
    refused: bool = False
