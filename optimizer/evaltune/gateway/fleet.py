"""The workers and the limiter, started only when there is work that is not in the ledger."""

import asyncio
import difflib
import itertools
import os
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

from evaltune.errors import InputError, RunStoppedError
from evaltune.gateway.code_log import CodeLog
from evaltune.gateway.connections import FLEET, LOST, Hosts, Member, Outcome, Secrets, Send, Setup
from evaltune.gateway.limiter.limiter import Limiter, Limits
from evaltune.gateway.media_store import MEDIA, MediaSource
from evaltune.gateway.shared_limits import sharing_limits
from evaltune.models.calls import NESTED_CALLS, Call, Service, WorkerContext
from evaltune.models.catalog import Catalog
from evaltune.spec.identity import digest
from evaltune.spec.project_files import project_files
from evaltune.spec.schema.agent import Execution
from evaltune_cluster.errors import ClusterError, WorkerLostError
from evaltune_cluster.objects import Packed, pack
from evaltune_cluster.pool import Folder, Place, Pool, PoolWorker, Serve, WorkerFactory
from evaltune_cluster.start import open_pool, starts_own_ray

# How alike two models' names must be for one to pass for a typing error.
_ALIKE = 0.85


class Deployed:
    """What the hosted agent holds. The runs of a sweep share it."""

    def __init__(self) -> None:
        self.installed: Call | None = None
        self.installing: asyncio.Task[None] | None = None
        self.users, self.changed = 0, asyncio.Condition()


class Fleet:
    """One fleet serves every run of a command, so a sweep acts as one client."""

    def __init__(
        self,
        catalogs: Sequence[Catalog],
        make_worker: Callable[[Setup, Place], PoolWorker],
        *,
        workers: int | None,
        address: str | None,
        notify: Callable[..., None],
    ) -> None:
        self.execution = catalogs[0].file.spec.execution
        self.catalogs, self._workers, self._address, self._notify = catalogs, workers, address, notify
        self._make_worker = make_worker
        self._members: list[Member] = []
        self._numbers: dict[Service, int] = {}
        # By a name that is the same in every process.
        self.named: dict[str, Service] = {}
        self.names: dict[Service, str] = {}
        self._limits: dict[str, Limits] = {}
        self._add_to_sharing: Callable[[Service], None] | None = None
        self.number_services()
        self._handlers: dict[int, Serve] = {
            FLEET: self._later_services,
            MEDIA: MediaSource([each.file for each in catalogs]),
        }
        self._handler_numbers = itertools.count(max(self._handlers) + 1)
        in_flight = self.execution.parallel_test_cases
        self.limiter = Limiter(in_flight, self._limits)
        # Graders and tools must not take the slots of paid calls, nor wait for a provider's.
        self.free_slots = asyncio.Semaphore(in_flight)
        self._pool: Pool | None = None
        self._starting: asyncio.Task[None] | None = None
        self._resources = AsyncExitStack()
        self._created = time.time()
        # What the user's code was seen to use, and by ledger those who keep it.
        self._seen: list[tuple[Service, Sequence[tuple[str, str]]]] = []
        self._dependents: dict[Path, CodeLog] = {}
        self.place = cache(self._place)
        self.deployed = Deployed()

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

    @property
    def in_process(self) -> bool:
        return self._workers == 0

    def number_services(self) -> int:
        """Gives a number to each that is new, and says how many there are."""
        for project, catalog in enumerate(self.catalogs):
            for service in sorted(catalog.services - self._numbers.keys(), key=repr):
                self._number(service, project)
        return len(self._members)

    def add_nested(self, service: Service, outer: Service) -> None:
        """A model that the user's program turns out to call. No setting names it, so no catalog has it."""
        if service not in self._numbers:
            self._number(service, self._members[self._numbers[outer]].project)

    def _number(self, service: Service, project: int) -> None:
        self._numbers[service] = len(self._members)
        self._members.append(Member(service, project))
        self.names[service] = name = digest(service.identity, service.name)[:12]
        self.named.setdefault(name, service)
        if service.billed:
            self._limits[service.name] = _limits(service, self.execution)
            self._share_limits(service)

    def service(self, number: int) -> Service:
        return self._members[number].service

    def name_of(self, value: object) -> int | None:
        """What stands for a service in a packed object."""
        return self._numbers.get(value) if isinstance(value, Service) else None

    def register(self, serve: Serve) -> int:
        """The number under which workers reach `serve`."""
        self._handlers[number := next(self._handler_numbers)] = serve
        return number

    async def run_job(self, job: Any, worker: Hashable = None) -> Any:
        """Raises `WorkerLostError`."""
        assert self._pool
        try:
            return await self._pool.run(job, worker)
        except ClusterError as error:
            raise RunStoppedError(str(error)) from None

    async def store(self, value: Packed) -> Packed:
        assert self._pool
        return await self._pool.store(value)

    async def send(self, call: Call, attempt: int = 0, worker: Hashable = None, nested: Serve | None = None) -> Outcome:
        """`nested` serves the calls that this one makes, for as long as it lasts."""
        if (number := self._numbers.get(call.service)) is None:
            self.number_services()
            number = self._numbers[call.service]
        payload = {**call.payload, NESTED_CALLS: self.register(nested)} if nested else call.payload
        try:
            outcome: Outcome = await self.run_job(Send(number, payload, attempt), worker)
        except WorkerLostError:
            return LOST
        finally:
            if nested:
                del self._handlers[payload[NESTED_CALLS]]
        if outcome.seen:
            self._seen.append((call.service, outcome.seen))
            for dependencies in self._dependents.values():
                dependencies.note(call.service, outcome.seen, self._created)
        return outcome

    def report_to(self, dependencies: CodeLog) -> None:
        self._dependents[dependencies.path] = dependencies
        for service, seen in self._seen:
            dependencies.note(service, seen, self._created)

    async def aclose(self) -> None:
        if self._starting:
            self._starting.cancel()
            await asyncio.gather(self._starting, return_exceptions=True)
        with ExitStack() as stack:
            for dependencies in self._dependents.values():
                stack.enter_context(dependencies.ending())
            await self._resources.aclose()

    def _place(self, service: Service) -> str | None:
        """Tells apart code of one name in two projects."""
        code = service.user_code
        return code and os.path.relpath(code.root, self.catalogs[0].file.root)

    def _serve(self, request: tuple[int, Any], worker: Hashable) -> Awaitable[Any]:
        # A program can make a call just as the target's call ends.
        return self._handlers.get(request[0], _too_late)(request[1], worker)

    async def _later_services(self, start: int, worker: Hashable) -> Packed | list[Member]:
        return self._members[start:] if self.in_process else pack(self._members[start:])

    async def _setup(self, remote: bool) -> WorkerFactory:
        files = [catalog.file for catalog in self.catalogs]
        hosted = {} if remote else await self._host()
        variables = [{} if remote else {**file.dotenv, **hosted} for file in files]
        # Projects share a service that is the same for both.
        harmless = frozenset[str]().union(*(file.harmless for file in files))
        secrets = [Secrets(file.secrets + ([] if remote else file.secrets_on_disk), harmless) for file in files]
        return partial(self._make_worker, Setup(list(self._members), variables, secrets))

    async def _start(self) -> None:
        files = [catalog.file for catalog in self.catalogs]
        for warning in dict.fromkeys(self._misspelt_models()):
            self._notify(warning, warning=True)
        if self._workers != 0 and starts_own_ray(self._address):
            await self._check_keys()
        needs_files = any(service.needs_files for service in self._numbers)
        folders = {str(f.root): Folder(f.root, partial(project_files, f.root)) for f in files if needs_files}
        try:
            self._pool = await open_pool(
                self._setup,
                self._serve,
                workers=self._workers,
                address=self._address,
                folders=folders,
                max_wait=self.execution.max_outage,
                notify=self._notify,
            )
        except ClusterError as error:
            raise InputError(str(error)) from None
        self._resources.push_async_callback(self._pool.aclose)
        if self._pool.remote and self.execution.rate_limits:
            sharing = sharing_limits(self._pool, self.limiter, self._notify)
            self._add_to_sharing = await self._resources.enter_async_context(sharing)
            for service in self._numbers:
                self._share_limits(service)

    async def _check_keys(self) -> None:
        """Workers on this machine would find a forgotten key too, but only once Ray has started."""
        async with AsyncExitStack() as resources:
            for service, project in self._members:
                environment = {**self.catalogs[project].file.dotenv, **os.environ}
                await service.check_key(WorkerContext(environment, {}, resources=resources))

    def _share_limits(self, service: Service) -> None:
        own = _limits(service, self.execution)
        if self._add_to_sharing and service.billed and (own.requests_per_minute or own.tokens_per_minute):
            self._add_to_sharing(service)

    def _misspelt_models(self) -> Iterator[str]:
        """Such a limit or price would silently not hold. It is no error: it may be meant for another command."""
        called = {service.name for service in self._numbers if service.billed}
        tables: list[tuple[str, Iterable[str]]] = [("execution.rate_limits", self.execution.rate_limits)]
        tables += [("budget.prices", c.file.spec.evaluations.optimizer.budget.prices) for c in self.catalogs]
        for key, names in tables:
            for name in sorted(set(names) - called):
                for nearest in difflib.get_close_matches(name, sorted(called - set(names)), 1, _ALIKE):
                    yield f"{key} has '{name}', which is never called, and nothing for '{nearest}'. Is it misspelt?"

    async def _host(self) -> Mapping[str, str]:
        loop = asyncio.get_running_loop()

        def notify(message: str) -> None:
            loop.call_soon_threadsafe(self._notify, message)

        hosts = Hosts(self._resources, notify)
        variables: dict[str, str] = {}
        for service in list(self._numbers):
            variables |= await hosts.variables(service)
        return variables


async def _too_late(request: Any, worker: Hashable) -> None:
    return None


def _limits(service: Service, execution: Execution) -> Limits:
    stated = execution.rate_limits.get(service.name) or execution.rate_limits.get("*")
    limits = stated.model_dump(exclude_none=True) if stated else {}
    return Limits(**{"in_flight": service.max_in_flight, **limits}, has_nested_calls=service.has_nested_calls)
