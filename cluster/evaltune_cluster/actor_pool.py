"""A pool of Ray actors that keeps itself staffed as actors die and nodes come and go."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib.metadata
import os
import sys
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any, NamedTuple

from evaltune_cluster import link, shipping
from evaltune_cluster.actor import CLOSE, PREPARE, Setup
from evaltune_cluster.connection import Connection
from evaltune_cluster.errors import ClusterError, NotStartedError
from evaltune_cluster.link import Link, arrival
from evaltune_cluster.objects import Packed, pack
from evaltune_cluster.pool import Folder, MakeWorker, Serve

WORKERS_PER_MACHINE = 4
_SURVEY_SECONDS = 1.0
_START_SECONDS = 60.0  # for an actor that has room to start
_LOAD_SECONDS = 600.0  # for its files to arrive
_CLOSE_SECONDS = 5.0
_FAILED_STARTS = 3


class _Seat(NamedTuple):
    """The place of one actor and its replacements: on a given node, or wherever Ray finds room."""

    node: str | None
    number: int


class ActorPool:
    in_process = False

    def __init__(
        self, *, workers: int | None, address: str | None, patience: float, notify: Callable[[str], None]
    ) -> None:
        self._wanted, self._address = workers, address
        self._patience = patience
        self._notify = notify
        self._loop = asyncio.get_running_loop()
        self._ray = Connection()
        self._seats: dict[_Seat, asyncio.Task[None]] = {}
        self._surveyor: asyncio.Task[None] | None = None
        self._links: set[Link] = set()
        self._ready: list[Link] = []
        self._starting = 0
        self._changed = asyncio.Event()
        self._empty_since = self._loop.time()
        self._problem: str | None = None
        self._running = self._closed = False

    @property
    def size(self) -> int:
        return len(self._ready)

    async def open(
        self, recipe: Callable[[bool], Awaitable[MakeWorker]], serve: Serve, folders: Mapping[str, Folder]
    ) -> None:
        self._serve_request = serve
        here = self._wanted or min(_cores(), WORKERS_PER_MACHINE)
        await self._ray.open(self._address, here)
        remote = self._ray.remote
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self._setup = Setup(
            make_worker=pack(await recipe(remote)),
            roots={name: folder.root for name, folder in folders.items()},
            surroundings=None if remote else (environment, os.getcwd()),
            lease=link.FROZEN_SECONDS,
            stuck_after=max(self._patience, 10 * link.FROZEN_SECONDS),
        )
        self._wanted = self._wanted if remote else here
        self._empty_since = self._loop.time()
        self._actors = await self._ray.call(_Actors)
        self._archives = await self._ray.call(lambda: self._actors.share(shipping.pack(folders) if remote else {}))
        room = await self._ray.call(self._actors.free_cpus) if remote else here
        await self._survey()
        self._surveyor = asyncio.create_task(self._keep_surveying())
        await self._first_workers(min(room, len(self._seats)))
        self._running = True
        if self.size < len(self._seats):
            self._notify(f"Starting with {self.size} of {len(self._seats)} workers; the rest wait for CPUs.")

    async def run(self, job: Any, worker: Hashable = None) -> Any:
        while True:
            chosen = worker if isinstance(worker, Link) and not worker.lost.done() else await self._least_loaded()
            try:
                return await chosen.run(job, timed=chosen is worker)
            except NotStartedError:
                continue

    async def store(self, value: Packed) -> Packed:
        return await self._ray.call(lambda: pack(self._actors.share(tuple(value))))

    async def aclose(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._ready.clear()
        self._announce()
        try:
            farewells = asyncio.gather(*(worker.run(CLOSE) for worker in self._links), return_exceptions=True)
            await asyncio.wait([farewells], timeout=_CLOSE_SECONDS if self._running else 1)
        finally:
            tasks = [*self._seats.values(), *filter(None, [self._surveyor])]
            for task in tasks:
                task.cancel()
            try:
                await asyncio.gather(*tasks, return_exceptions=True)
            finally:
                await asyncio.wait([self._ray.close()], timeout=3 * _CLOSE_SECONDS)

    async def _first_workers(self, room: int) -> None:
        """Wait for every actor that has room, so that a problem on any node shows before the first job."""
        deadline = self._loop.time() + (_START_SECONDS if room else self._patience)
        if not room:
            self._notify("The Ray cluster has no free CPU. Waiting for one.")
        while not self._problem and (self._starting or self.size < max(room, 1)):
            if self._starting:
                await self._change(None)
            elif not await self._change(deadline - self._loop.time()):
                if self._ready:
                    return
                if self._loop.time() - self._empty_since >= self._patience:
                    raise ClusterError(
                        "No worker started: the Ray cluster has no free CPU. Each worker needs one; "
                        "`ray status` shows what holds them."
                    )
                deadline = self._empty_since + self._patience
        if self._problem:
            raise ClusterError(self._problem)

    async def _least_loaded(self) -> Link:
        while not (live := [worker for worker in self._ready if not worker.lost.done()]):
            await self._wait_for_worker()
        worker = min(live, key=lambda worker: worker.load)
        # To the back, so that equally loaded workers take turns.
        self._ready.remove(worker)
        self._ready.append(worker)
        return worker

    async def _wait_for_worker(self) -> None:
        if self._closed:
            raise ClusterError("The pool is closed.")
        left = None if self._ready else self._empty_since + self._patience - self._loop.time()
        if not await self._change(left):
            hint = self._problem or "Check the cluster with `ray status`."
            raise ClusterError(f"There has been no worker for {self._patience:g} s. {hint}")

    async def _change(self, timeout: float | None) -> bool:
        try:
            async with asyncio.timeout(timeout):
                return await self._changed.wait()
        except TimeoutError:
            return False

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _keep_surveying(self) -> None:
        while self._wanted is None:
            await asyncio.sleep(_SURVEY_SECONDS)
            with contextlib.suppress(Exception):  # The head may be busy; the next survey will tell.
                await self._survey()

    async def _survey(self) -> None:
        if self._wanted:
            seats = {_Seat(None, number) for number in range(self._wanted)}
        else:
            nodes = await self._ray.call(self._actors.cpus_by_node)
            seats = {_Seat(node, n) for node, cpus in nodes.items() for n in range(min(cpus, WORKERS_PER_MACHINE))}
            # With no node at all, an actor that waits makes an autoscaler add one. It then keeps its seat.
            anywhere = _Seat(None, 0)
            if not seats or anywhere in self._seats:
                seats.add(anywhere)
        for seat in self._seats.keys() - seats:
            self._seats.pop(seat).cancel()
        for seat in seats - self._seats.keys():
            self._seats[seat] = asyncio.create_task(self._keep_filled(seat))

    async def _keep_filled(self, seat: _Seat) -> None:
        failed_starts = 0
        while not self._closed:
            try:
                await self._employ(seat)
                failed_starts = 0
            except Exception as error:
                failed_starts += 1
                if failed_starts >= _FAILED_STARTS:
                    self._complain(f"Workers keep failing as they start: {error}")
                await asyncio.sleep(min(0.1 * 2**failed_starts, 30))

    async def _employ(self, seat: _Seat) -> None:
        """Start an actor, and return when it is lost."""
        remote = self._ray.remote
        actor = await self._ray.call(lambda: self._actors.create(seat.node, cpus=int(remote)))
        worker = None
        try:
            paths = [] if remote else [os.path.abspath(path) for path in sys.path]
            host, pid, problem = await arrival(actor.locate.remote(importlib.metadata.version("evaltune"), paths))
            self._starting += 1
            try:
                name = f"{host}-{pid}"
                if not problem:
                    loading = arrival(actor.load.remote(name, self._setup, self._archives))
                    worker = Link(name, actor, await asyncio.wait_for(loading, _LOAD_SECONDS), self._serve_request)
                    self._links.add(worker)
                    problem = await worker.run(PREPARE)
            except ClusterError as error:
                problem = str(error)
            finally:
                self._starting -= 1
                self._announce()
            if problem:
                self._complain(f"The worker on {host} cannot start. {problem}" if remote else problem)
                # It keeps its seat while it lives: a replacement would land on the same node.
                await (asyncio.wait([worker.lost]) if worker else asyncio.sleep(_START_SECONDS))
            elif worker:
                await self._serve(worker)
        finally:
            if worker:
                worker.drop("the run ended" if self._closed else "its node left the cluster")
                self._links.remove(worker)
            self._ray.call(functools.partial(self._actors.kill, actor)).add_done_callback(_ignore)

    async def _serve(self, worker: Link) -> None:
        if self._closed:
            return
        self._ready.append(worker)
        if self._running:
            self._notify(f"Worker {worker.name} joined; {self.size} at work.")
        try:
            await asyncio.wait([worker.lost])
        finally:
            if not self._closed:
                worker.drop("its node left the cluster")
                self._ready.remove(worker)
                self._empty_since = self._loop.time()
                self._announce()
                self._notify(f"Worker {worker.name} was lost: {worker.lost.result()}; {self.size} at work.")

    def _complain(self, problem: str) -> None:
        if self._running and problem != self._problem:
            self._notify(problem)
        self._problem = problem
        self._announce()


class _Actors:
    """The blocking calls to Ray."""

    def __init__(self) -> None:
        import ray

        self._ray: Any = ray
        # Ray must neither restart an actor nor repeat a call by itself: each call may cost money.
        options = {"max_restarts": 0, "max_task_retries": 0, "max_concurrency": 4, "enable_task_events": False}
        self._class = self._ray.remote(**options)(link.actor_class())

    def create(self, node: str | None, cpus: int) -> Any:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        where = NodeAffinitySchedulingStrategy(node, soft=False) if node else "SPREAD"
        return self._class.options(num_cpus=cpus, scheduling_strategy=where).remote()

    def kill(self, actor: Any) -> None:
        self._ray.kill(actor)

    def share(self, value: object) -> Any:
        return self._ray.put(value)

    def free_cpus(self) -> int:
        return int(self._ray.available_resources().get("CPU", 0))

    def cpus_by_node(self) -> dict[str, int]:
        return {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in self._ray.nodes() if node["Alive"]}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _ignore(call: asyncio.Future[None]) -> None:
    if not call.cancelled():
        call.exception()
