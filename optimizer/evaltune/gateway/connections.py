"""A worker's connections to models and to the user's code. They carry out calls that are already reserved."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evaltune.errors import EvaltuneError
from evaltune.gateway.clock import Clock, default_clock
from evaltune.gateway.media_store import MediaStore
from evaltune.models.calls import CallError, Connection, Fault, Service, WorkerContext
from evaltune.spec.redactor import Redactor
from evaltune_cluster.objects import Packed, unpack
from evaltune_cluster.pool import Place

_LONGEST_MESSAGE = 1000
# Who on the driver serves a request for the services from a number on.
FLEET = 0


class Member(NamedTuple):
    service: Service
    # The number of the agent file that names it. It sees no other file's `.env`.
    project: int


class Secrets(NamedTuple):
    """See `AgentFile.secrets` and `AgentFile.harmless`."""

    declared: Sequence[str]
    harmless: frozenset[str]


class Send(NamedTuple):
    # The service's number, which is the same on the driver and on every worker.
    service: int
    payload: Mapping[str, Any]
    attempt: int


class Outcome(NamedTuple):
    value: Mapping[str, Any]
    fault: Fault | None = None
    message: str = ""
    retry_after: float | None = None
    started: float = 0.0
    seconds: float = 0.0
    worker: str = ""
    # New since the last outcome of this service on this worker: see `WorkerContext.seen`.
    seen: Sequence[tuple[str, str]] = ()


LOST = Outcome({}, Fault.CUT, "its worker was lost")


@dataclass(frozen=True)
class Setup:
    members: Sequence[Member]
    # By project, from `.env` and from what the driver hosts. Empty on a joined cluster, whose workers have their own.
    variables: Sequence[Mapping[str, str]] = field(repr=False)
    # By project, what is kept out of replies.
    secrets: Sequence[Secrets] = field(repr=False)


class Connections:
    def __init__(self, setup: Setup, place: Place, clock: Clock | None = None) -> None:
        self._members, self._place, self._clock = list(setup.members), place, clock or default_clock()
        self._numbers = {member.service: number for number, member in enumerate(self._members)}
        self._known_at_start = len(self._members)
        self._environments = [{**variables, **os.environ} for variables in setup.variables]
        self._redactors = [
            Redactor(env, *secrets) for env, secrets in zip(self._environments, setup.secrets, strict=True)
        ]
        self._connections: dict[int, Connection] = {}
        self._sites: dict[int, WorkerContext] = {}
        self._shared: dict[Any, Any] = {}
        self._opening, self._starting = asyncio.Lock(), asyncio.Lock()
        self._resources = AsyncExitStack()
        self._hosts = Hosts(self._resources, lambda _: None)
        self._media = MediaStore(place.ask_driver, self._resources)

    async def prepare(self) -> str | None:
        for index, member in enumerate(self._members):
            try:
                await self._open(index)
            except (EvaltuneError, CallError) as error:
                message = error.message if isinstance(error, CallError) else str(error)
                where = " (On a worker of the cluster, which reads no .env.)" if self._place.remote else ""
                return str(self._redactors[member.project](message)) + where
        return None

    async def learn_of(self, count: int) -> None:
        """A candidate can bring in a service that was not known at the start."""
        if (known := len(self._members)) < count:
            more = await self._place.ask_driver((FLEET, known))
            for member in (unpack(more) if isinstance(more, Packed) else more)[len(self._members) - known :]:
                self._numbers[member.service] = len(self._members)
                self._members.append(member)

    def service(self, number: int) -> Service:
        return self._members[number].service

    def number_of(self, service: Service) -> int:
        return self._numbers[service]

    def name_of(self, value: object) -> int | None:
        return self._numbers.get(value) if isinstance(value, Service) else None

    async def send(self, job: Send) -> Outcome:
        # Calls arrive in groups. Started together, none would leave until all were built.
        async with self._starting:
            await asyncio.sleep(0)
        await self.learn_of(job.service + 1)
        service, project = self._members[job.service]
        redact = self._redactors[project]
        timestamp, began = self._clock.timestamp(), self._clock.now()
        value: Mapping[str, Any] = {}
        fault, message, retry_after, limit = None, "", None, service.time_limit(job.payload)
        try:
            connection = self._connections.get(job.service) or await self._open(job.service)
            payload = await service.with_media(job.payload, self._media.path)
            async with self._clock.timeout(limit):
                answer = await connection.send(payload, job.attempt)
            value = redact.reply(answer)
        except CallError as error:
            fault, message, retry_after = error.fault, error.message, error.retry_after
            value = error.value and redact.reply(error.value)
        except TimeoutError:
            fault, message = Fault.TIMEOUT, f"no answer within {limit:g} s"
        except EvaltuneError as error:
            fault, message = Fault.FATAL, str(error)
        except Exception as error:
            fault, message = Fault.CUT, f"{type(error).__name__}: {error}"
        seconds = service.latency(value, self._clock.now() - began)
        # Shortened last, because half of a key would no longer be recognized.
        message = message and redact(message[: 10 * _LONGEST_MESSAGE])[:_LONGEST_MESSAGE]
        seen: Sequence[tuple[str, str]] = ()
        if (context := self._sites.get(job.service)) and context.seen:
            seen, context.seen[:] = context.seen[:], []
        return Outcome(value, fault, message, retry_after, timestamp, seconds, self._place.name, seen)

    async def aclose(self) -> None:
        await self._resources.aclose()

    async def _open(self, number: int) -> Connection:
        async with self._opening:
            if number not in self._connections:
                service, project = self._members[number]
                environment = self._environments[project]
                if self._place.remote or number >= self._known_at_start:
                    environment |= await self._hosts.variables(service)
                context = self._sites[number] = WorkerContext(
                    environment,
                    self._place.folders,
                    self._shared,
                    self._resources,
                    ask_driver=self._place.ask_driver,
                    redact=self._redactors[project].reply,
                )
                connection = await service.open(context)
                self._resources.push_async_callback(connection.aclose)
                self._connections[number] = connection
        return self._connections[number]


class Hosts:
    """What services need running on this machine. Those that differ only in time-out, price or project share it."""

    def __init__(self, resources: AsyncExitStack, notify: Callable[[str], None]) -> None:
        self._resources, self._notify = resources, notify
        self._running: dict[tuple[type, str], Mapping[str, str]] = {}

    async def variables(self, service: Service) -> Mapping[str, str]:
        if (key := (type(service), service.name)) not in self._running:
            self._running[key] = await asyncio.to_thread(self._resources.enter_context, service.host(self._notify))
        return self._running[key]
