"""Carries out calls that are already reserved. The same class runs in a Ray actor and in the driver."""

import asyncio
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cluster.pool import Place
from optimizer.errors import EvaltuneError
from optimizer.models.calls import CallError, Connection, Fault, Service, Site
from optimizer.spec.variables import Redactor

_LONGEST_MESSAGE = 1000


class Job(NamedTuple):
    # A position in `Setup.services`, or a service that was not known at the start.
    service: int | Service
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


@dataclass(frozen=True)
class Setup:
    services: Sequence[Service]
    # From `.env` and from what the driver hosts. Empty on a joined cluster, where each worker has its own.
    variables: Mapping[str, str] = field(repr=False)
    # Secret fields as the agent file writes them, so that their values can be kept out of replies.
    secrets: Sequence[str] = field(repr=False)

    def __call__(self, place: Place) -> "Worker":
        return Worker(self, place)


class Worker:
    def __init__(self, setup: Setup, place: Place) -> None:
        self._services, self._place = setup.services, place
        self._environment = {**setup.variables, **os.environ}
        self._redact = Redactor(self._environment, setup.secrets)
        self._connections: dict[int | Service, Connection] = {}
        self._opening = asyncio.Lock()
        self._resources = AsyncExitStack()

    async def prepare(self) -> str | None:
        try:
            for index in range(len(self._services)):
                await self._open(index)
        except (EvaltuneError, CallError) as error:
            message = error.message if isinstance(error, CallError) else str(error)
            where = " (On a worker of the cluster, which reads no .env.)" if self._place.remote else ""
            return str(self._redact(message)) + where
        return None

    async def run(self, job: Job) -> Outcome:
        started, clock = time.time(), time.perf_counter()
        try:
            connection = self._connections.get(job.service) or await self._open(job.service)
            timeout = self._service(job.service).timeout
            async with asyncio.timeout(timeout):
                value = await connection.send(job.payload, job.attempt)
            outcome = Outcome(self._redact(value) if self._redact.found_in(value) else value)
        except CallError as error:
            outcome = Outcome({}, error.fault, self._shown(error.message), error.retry_after)
        except TimeoutError:
            outcome = Outcome({}, Fault.TIMEOUT, f"no answer within {self._service(job.service).timeout:g} s")
        except EvaltuneError as error:
            outcome = Outcome({}, Fault.FATAL, self._redact(str(error)))
        except Exception as error:
            outcome = Outcome({}, Fault.CUT, self._shown(f"{type(error).__name__}: {error}"))
        seconds = self._service(job.service).latency(outcome.value, time.perf_counter() - clock)
        return outcome._replace(started=started, seconds=seconds, worker=self._place.name)

    async def aclose(self) -> None:
        await self._resources.aclose()

    def _shown(self, message: str) -> str:
        # Shortened last, because half of a key would no longer be recognized.
        return str(self._redact(message))[:_LONGEST_MESSAGE]

    def _service(self, reference: int | Service) -> Service:
        return self._services[reference] if isinstance(reference, int) else reference

    async def _open(self, reference: int | Service) -> Connection:
        async with self._opening:
            if reference not in self._connections:
                service = self._service(reference)
                if self._place.remote or not isinstance(reference, int):
                    hosting = service.host(lambda _: None)
                    self._environment |= await asyncio.to_thread(self._resources.enter_context, hosting)
                connection = await service.open(Site(self._environment, self._place.folders))
                self._resources.push_async_callback(connection.aclose)
                self._connections[reference] = connection
        return self._connections[reference]
