"""The workers and the limiter, started only when a call is not in the ledger."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING

from cluster.limiter import Limiter, Limits
from cluster.pool import ClusterError, Folder, Pool, WorkerLostError, open_pool
from optimizer.errors import InputError, RunStoppedError
from optimizer.models.calls import Call, Fault, Service
from optimizer.models.catalog import Catalog
from optimizer.rollouts.worker import Job, Outcome, Setup
from optimizer.spec.project_files import project_files
from optimizer.spec.schema.agent import Execution

if TYPE_CHECKING:
    from cluster.studies import StudyStorage


class Fleet:
    """One fleet serves every run of a command, so a sweep acts as one client."""

    def __init__(
        self, catalogs: Sequence[Catalog], *, workers: int | None, address: str | None, notify: Callable[[str], None]
    ) -> None:
        self.execution = catalogs[0].file.spec.execution
        self.catalogs, self._workers, self._notify = catalogs, workers, notify
        self._address = None if workers == 0 else address or os.environ.get("RAY_ADDRESS")
        services = sorted({service for catalog in catalogs for service in catalog.services}, key=repr)
        self._numbers = {service: number for number, service in enumerate(services)}
        in_flight = self.execution.parallel_test_cases
        self.limiter = Limiter(in_flight, {s.name: _limits(s, self.execution) for s in services if s.billed})
        # Graders and tools must not take the slots of paid calls, nor wait for a provider's.
        self.free_slots = asyncio.Semaphore(in_flight)
        self._pool: Pool | None = None
        self._starting: asyncio.Task[None] | None = None
        self._resources = AsyncExitStack()

    @property
    def size(self) -> int:
        return self._pool.size if self._pool else 0

    @property
    def services(self) -> Sequence[Service]:
        return list(self._numbers)

    async def ready(self) -> None:
        """Raises `InputError` if a worker lacks a key or a package."""
        if self._pool is None:
            self._starting = self._starting or asyncio.create_task(self._start())
            await asyncio.shield(self._starting)

    async def run(self, call: Call, attempt: int = 0, trial: int | None = None) -> Outcome:
        assert self._pool
        job = Job(self._numbers.get(call.service, call.service), call.payload, attempt)
        try:
            outcome: Outcome = await self._pool.run(job, trial=trial)
        except WorkerLostError:
            return Outcome({}, Fault.CUT, "its worker was lost")
        except ClusterError as error:
            raise RunStoppedError(str(error)) from None
        return outcome

    async def report(self, storage: "StudyStorage", trials: Sequence[int]) -> None:
        if self._pool:
            await self._pool.report(storage, trials)

    async def aclose(self) -> None:
        if self._starting:
            self._starting.cancel()
            await asyncio.gather(self._starting, return_exceptions=True)
        await self._resources.aclose()

    async def _start(self) -> None:
        files = [catalog.file for catalog in self.catalogs]
        variables: dict[str, str] = {}
        if not self._address:
            variables = {name: value for file in reversed(files) for name, value in file.dotenv.items()}
            variables |= await self._host()
        setup = Setup(list(self._numbers), variables, [secret for file in files for secret in file.secrets])
        needs_files = any(service.needs_files for service in self._numbers)
        folders = {str(f.root): Folder(f.root, partial(project_files, f.root)) for f in files if needs_files}
        try:
            self._pool = await open_pool(
                setup,
                workers=self._workers,
                address=self._address,
                folders=folders,
                patience=self.execution.max_outage,
                notify=self._notify,
            )
        except ClusterError as error:
            raise InputError(str(error)) from None
        self._resources.push_async_callback(self._pool.aclose)

    async def _host(self) -> Mapping[str, str]:
        loop = asyncio.get_running_loop()

        def notify(message: str) -> None:
            loop.call_soon_threadsafe(self._notify, message)

        variables: dict[str, str] = {}
        # Services that differ only in their time-out or price share one server.
        for service in {(type(service), service.name): service for service in self._numbers}.values():
            variables |= await asyncio.to_thread(self._resources.enter_context, service.host(notify))
        return variables


def _limits(service: Service, execution: Execution) -> Limits:
    stated = execution.rate_limits.get(service.name) or execution.rate_limits.get("*")
    limits = stated.model_dump(exclude_none=True) if stated else {}
    return Limits(**{"in_flight": service.max_in_flight, **limits})
