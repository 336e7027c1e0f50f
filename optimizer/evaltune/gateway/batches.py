"""Sends the calls of a large pass through the provider's batches, at half price.

A batch is in the ledger, with its reservations, before it is submitted. A resume therefore collects
it, even if the kill came before the provider's id for it was known.
"""

import asyncio
from collections import defaultdict
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import orjson

from evaltune.errors import RunStoppedError, counted
from evaltune.events import Events
from evaltune.gateway.accounts import Accounts, CallAttempt, Reservation
from evaltune.gateway.connections import Outcome
from evaltune.gateway.fleet import Fleet
from evaltune.gateway.ledger import amounts_of, bill_of
from evaltune.gateway.pending import PendingCall
from evaltune.gateway.sender import Sender
from evaltune.models.api import media_in
from evaltune.models.calls import BATCH_PRICE, EVERY_ENTRY, UNMETERED, Call, Fault, Reply, Service
from evaltune.spec.identity import digest

# In the ledger, before each batch's own name: those not collected yet, and those that are.
_OPEN, _COLLECTED = "batch/open/", "batch/collected/"
# Fewer calls are not worth the wait, and go one by one.
_FEWEST_CALLS = 16
# Far below the provider's limits, so that upload and download fit into `llm_timeout`.
_MOST_CALLS, _MOST_BYTES = 10_000, 32 * 2**20
# An entry that expires or errs gets a second batch, and then goes on its own.
_BATCHES_PER_CALL = 2
# A batch is closed when no call has joined it for this long.
_QUIET_SECONDS = 0.25
_FIRST_POLL, _LONGEST_POLL = 0.1, 60.0
_NEVER_ARRIVED = (Fault.THROTTLED, Fault.UNAVAILABLE)


@dataclass
class _Batch:
    service: Service
    name: str = field(default_factory=lambda: uuid4().hex)
    # The provider's, once it is known.
    id: str | None = None
    submitted_at: float | None = None
    reservations: dict[str, Reservation] = field(default_factory=dict)
    payloads: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    size: int = 0
    attempts: dict[str, CallAttempt] = field(default_factory=dict)
    task: asyncio.Task[None] | None = None


class Batches:
    def __init__(self, fleet: Fleet, accounts: Accounts, sender: Sender, events: Events) -> None:
        self._fleet, self._accounts, self._sender, self._events = fleet, accounts, sender, events
        self._ledger, self._clock = accounts.ledger, accounts.budget.clock
        self._filling: dict[Service, _Batch] = {}
        # What whole batches were refused for. Any worker may submit the next, and must leave that out.
        self._refusals: dict[Service, list[str]] = defaultdict(list)
        self._tasks: set[asyncio.Task[None]] = set()
        self._left_open = self._ledger.recall_all(_OPEN)
        self._recovery: asyncio.Task[None] | None = None
        # Uploads under way, which an interrupted run should let finish.
        self.submissions: set[asyncio.Task[None]] = set()

    async def answer(self, pending: PendingCall) -> Reply | None:
        """None if the call should be sent on its own."""
        assert pending.key
        if self._left_open:
            # What they hold may be this answer, and what they reserve may be the money for it.
            self._recovery = self._recovery or self._spawn(self._recover())
            await asyncio.shield(self._recovery)
            if reply := self._ledger.reply(pending.key):
                return reply
        if not (pending.scope.bulk and pending.call.service.takes_batches):
            return None
        for _ in range(_BATCHES_PER_CALL):
            if not (attempt := await self._attempt(pending.key, pending)):
                break
            self._sender.announce(pending, attempt)
            if reply := attempt.reply:
                return reply
        return None

    def abandon(self) -> list[asyncio.Task[None]]:
        """Stops waiting. Batches that were submitted stay in the ledger, with their reservations."""
        self._left_open = {}
        for task in self._tasks:
            task.cancel()
        return list(self._tasks)

    async def _attempt(self, key: str, pending: PendingCall) -> CallAttempt | None:
        service, payload = pending.call.service, pending.call.payload
        worst = service.worst_case(payload)
        reservation = await self._accounts.reserve(pending, worst._replace(usd=BATCH_PRICE * worst.usd))
        batch = self._filling.get(service)
        if not batch or len(batch.payloads) >= _MOST_CALLS or batch.size >= _MOST_BYTES:
            batch = self._filling[service] = _Batch(service)
            batch.task = self._spawn(self._process(batch))
        batch.reservations[key], batch.payloads[key] = reservation, payload
        batch.size += len(orjson.dumps(payload)) + sum(4 * each["size"] // 3 for each in media_in(payload))
        assert batch.task
        try:
            await asyncio.shield(batch.task)
        except asyncio.CancelledError:
            if batch.submitted_at is None and key in batch.reservations:
                del batch.reservations[key], batch.payloads[key]
                self._accounts.release(reservation)
            raise
        return batch.attempts.get(key)

    async def _process(self, batch: _Batch) -> None:
        try:
            await self._fill(batch)
            if len(batch.payloads) >= _FEWEST_CALLS:
                batch.submitted_at = self._clock.timestamp()
                upload = self._spawn(self._submit(batch))
                self.submissions.add(upload)
                upload.add_done_callback(self.submissions.discard)
                await upload
                await self._collect(batch)
        finally:
            self._close(batch)

    async def _fill(self, batch: _Batch) -> None:
        try:
            size = -1
            while size != (size := batch.size):
                await self._clock.sleep(_QUIET_SECONDS)
        finally:
            if self._filling.get(batch.service) is batch:
                del self._filling[batch.service]

    async def _submit(self, batch: _Batch) -> None:
        await self._record(batch)
        since, pause = self._clock.now(), _FIRST_POLL
        while not batch.id:
            upload = {"submit": batch.payloads, "name": batch.name, "refusals": self._refusals[batch.service]}
            outcome = await self._fleet.send(Call(batch.service, upload, "batch"))
            if outcome.fault in (Fault.REJECTED, Fault.FATAL):
                batch.submitted_at = None
                raise RunStoppedError(
                    f"{batch.service.name} refused a batch, which execution.batch asks for: {outcome.message}"
                )
            batch.id = outcome.value.get("id")
            if outcome.fault:
                await self._clock.sleep(pause := min(_LONGEST_POLL, max(2 * pause, outcome.retry_after or 0)))
                if outcome.fault not in _NEVER_ARRIVED:
                    batch.id = await self._find(batch)
                if not batch.id and self._clock.now() - since > self._fleet.execution.max_outage:
                    batch.submitted_at = None
                    raise self._outage(batch, outcome)
        await self._record(batch)
        self._events.notice(f"Submitted batch {batch.id} of {counted(len(batch.payloads), 'call')}.")

    async def _find(self, batch: _Batch) -> str | None:
        """A batch whose submission went unanswered. A wrong match costs only time."""
        ours = [each["id"] for prefix in (_OPEN, _COLLECTED) for each in self._ledger.recall_all(prefix).values()]
        like = {"name": batch.name, "calls": len(batch.reservations), "after": batch.submitted_at, "but": ours}
        return (await self._ask(batch, {"find": like})).get("id")

    async def _collect(self, batch: _Batch) -> None:
        pause = _FIRST_POLL
        while "results" not in (ended := await self._ask(batch, {"collect": batch.id})):
            await self._clock.sleep(pause := min(_LONGEST_POLL, 1.3 * pause))
        results = ended["results"]
        if ended["refusal"]:
            self._refusals[batch.service].append(ended["refusal"])
        if failed := results.get(EVERY_ENTRY):
            self._events.notice(f"Batch {batch.id} was not run, so its calls are sent again: {failed[2]}", warning=True)
        for key in list(batch.reservations):
            value, fault, message = results.get(key) or failed or ({}, Fault.CUT, "its batch has no result for it")
            if value and "usage" not in value:
                value |= {"usage": list(batch.reservations[key].stated.usage), UNMETERED: True}
            outcome = Outcome(value, fault and Fault(fault), message, started=self._clock.timestamp(), worker="batch")
            bill = self._accounts.settle(batch.reservations.pop(key), batch.service, outcome)
            attempt = batch.attempts[key] = CallAttempt.of(outcome, bill)
            if reply := attempt.reply:
                self._ledger.store(key, reply)
        self._ledger.forget(_OPEN + batch.name)
        self._ledger.remember(_COLLECTED + batch.name, {"id": batch.id})
        await self._ledger.committed()

    async def _recover(self) -> None:
        services = {_name_of(service): service for service in self._fleet.services if service.takes_batches}
        for name, record in self._left_open.items():
            if not (service := services.get(record["service"])):
                continue
            reservations = {
                key: Reservation(charge, bill_of(amounts), bill_of(amounts), inherited=True)
                for key, (charge, amounts) in record["reservations"].items()
            }
            batch = _Batch(service, name, record["id"], record["submitted_at"], reservations)
            batch.id = batch.id or await self._find(batch)
            if batch.id:
                await self._record(batch)
                self._events.notice(f"Collecting batch {batch.id} of {counted(len(reservations), 'call')}.")
                await self._collect(batch)
            else:
                batch.submitted_at = None
                self._close(batch)
        self._left_open = {}

    def _close(self, batch: _Batch) -> None:
        """What is still reserved is free if the provider never got it, and spent if it did."""
        while batch.reservations:
            _, reservation = batch.reservations.popitem()
            if batch.submitted_at is None:
                self._accounts.release(reservation)
            else:
                self._accounts.settle(reservation, batch.service, None)
        if batch.submitted_at is None:
            self._ledger.forget(_OPEN + batch.name)

    async def _record(self, batch: _Batch) -> None:
        reservations = {key: (each.charge, amounts_of(each.bill)) for key, each in batch.reservations.items()}
        record = {"id": batch.id, "service": _name_of(batch.service), "submitted_at": batch.submitted_at}
        self._ledger.remember(_OPEN + batch.name, record | {"reservations": reservations})
        await self._ledger.committed()

    async def _ask(self, batch: _Batch, question: Mapping[str, Any]) -> Mapping[str, Any]:
        """Questions are free, and safe to repeat."""
        since, pause = self._clock.now(), _FIRST_POLL
        while (outcome := await self._fleet.send(Call(batch.service, question, "batch"))).fault:
            if outcome.fault in (Fault.REJECTED, Fault.FATAL):
                raise RunStoppedError(f"{batch.service.name}: {outcome.message}")
            if self._clock.now() - since > self._fleet.execution.max_outage:
                raise self._outage(batch, outcome)
            await self._clock.sleep(pause := min(_LONGEST_POLL, max(2 * pause, outcome.retry_after or 0)))
        return outcome.value

    def _outage(self, batch: _Batch, outcome: Outcome) -> RunStoppedError:
        return RunStoppedError(
            f"The batches of {batch.service.name} have failed for longer than execution.max_outage: {outcome.message}"
        )

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        # Callers that were cancelled never read the error, and asyncio would print it.
        if not task.cancelled():
            task.exception()


def _name_of(service: Service) -> str:
    return digest(service.identity, service.name)
