"""A pool of Ray actors that replaces those that die, and follows nodes as they come and go.

Actors mostly wait for models, so they reserve no CPU, and any number of runs can share a cluster. The pool places
them itself: a node gets at most one actor of this run for each of its CPUs.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib.metadata
import os
import sys
import uuid
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any, NamedTuple

from evaltune_cluster import link, shipping
from evaltune_cluster.actor import CLOSE, PREPARE, ActorSetup
from evaltune_cluster.connection import RayConnection
from evaltune_cluster.errors import ClusterError, NotStartedError
from evaltune_cluster.link import Link, arrival
from evaltune_cluster.objects import Packed, pack
from evaltune_cluster.pool import Folder, Serve, WorkerFactory
from evaltune_cluster.rate_shares import RateUsage, find_registry

WORKERS_PER_MACHINE = 4
_WATCH_SECONDS = 1.0
_START_SECONDS = 60.0  # for an actor to start
_LOAD_SECONDS = 600.0  # for its files to arrive
_CLOSE_SECONDS = 5.0
_FAILED_STARTS = 3


class _Slot(NamedTuple):
    """The place of one actor and its replacements: on a given node, or on the only one."""

    node: str | None
    number: int


class ActorPool:
    in_process = remote = False

    def __init__(
        self, *, workers: int | None, address: str | None, max_wait: float, notify: Callable[[str], None]
    ) -> None:
        self._wanted, self._address = workers, address
        self._max_wait = max_wait
        self._notify = notify
        self._loop = asyncio.get_running_loop()
        self._ray = RayConnection(notify)
        self._slots: dict[_Slot, asyncio.Task[None]] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._links: set[Link] = set()
        self._ready: list[Link] = []
        self._starting = 0
        self._changed = asyncio.Event()
        self._empty_since = self._loop.time()
        self._problem: str | None = None
        self._running = self._closed = False
        self._id = uuid.uuid4().hex
        self._registry: Any = None

    @property
    def size(self) -> int:
        return len(self._ready)

    async def open(
        self, get_factory: Callable[[bool], Awaitable[WorkerFactory]], serve: Serve, folders: Mapping[str, Folder]
    ) -> None:
        self._serve_request = serve
        here = self._wanted or min(_cores(), WORKERS_PER_MACHINE)
        await self._ray.open(self._address, here)
        self.remote = remote = self._ray.remote
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self._setup = ActorSetup(
            make_worker=pack(await get_factory(remote)),
            roots={name: folder.root for name, folder in folders.items()},
            local_environment=None if remote else (environment, os.getcwd()),
            lease=link.FROZEN_SECONDS,
            stuck_after=max(self._max_wait, 10 * link.FROZEN_SECONDS),
        )
        self._wanted = self._wanted if remote else here
        self._empty_since = self._loop.time()
        self._actors = await self._ray.call(_Actors)
        self._archives = await self._ray.call(lambda: self._actors.share(shipping.pack(folders) if remote else {}))
        await self._assign_slots()
        self._watcher = asyncio.create_task(self._watch_nodes())
        await self._first_workers()
        self._running = True
        if self.size < (wanted := self._wanted or len(self._slots)):
            self._notify(f"Starting with {self.size} of {wanted} workers; the rest wait for a node with CPUs.")

    async def run(self, job: Any, worker: Hashable = None) -> Any:
        while True:
            chosen = worker if isinstance(worker, Link) and not worker.lost.done() else await self._least_loaded()
            try:
                return await chosen.run(job, timed=chosen is worker)
            except NotStartedError:
                continue

    async def store(self, value: Packed) -> Packed:
        return await self._ray.call(lambda: pack(self._actors.share(tuple(value))))

    async def rate_shares(self, usage: RateUsage) -> Mapping[str, float]:
        # After a call that fails, the actor is looked up again.
        registry, self._registry = self._registry or await self._ray.call(find_registry), None
        shares: Mapping[str, float] = await arrival(registry.report.remote(self._id, usage))
        self._registry = registry
        return shares

    async def aclose(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._ready.clear()
        self._wake_waiters()
        try:
            closing = asyncio.gather(*(worker.run(CLOSE) for worker in self._links), return_exceptions=True)
            await asyncio.wait([closing], timeout=_CLOSE_SECONDS if self._running else 1)
        finally:
            tasks = [*self._slots.values(), *filter(None, [self._watcher])]
            for task in tasks:
                task.cancel()
            try:
                await asyncio.gather(*tasks, return_exceptions=True)
            finally:
                # This process may stay connected, and the request would then stay too.
                self._ray.call(lambda: self._actors.request_nodes(0)).add_done_callback(_ignore)
                await asyncio.wait([self._ray.close()], timeout=3 * _CLOSE_SECONDS)

    async def _first_workers(self) -> None:
        """Wait for every actor, so that a problem on any node shows before the first job."""
        if not self._slots:
            self._notify("The Ray cluster has no node with a CPU. Waiting for one.")
        while not self._problem and (self._starting or self.size < max(len(self._slots), 1)):
            seconds = _START_SECONDS if self._ready else max(self._max_wait, _START_SECONDS * bool(self._slots))
            if not await self._change(None if self._starting else seconds):
                if self._ready:
                    return
                raise ClusterError("No worker started. Workers need a node with a CPU: check `ray status`.")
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
        left = None if self._ready else self._empty_since + self._max_wait - self._loop.time()
        if not await self._change(left):
            hint = self._problem or "Check the cluster with `ray status`."
            raise ClusterError(f"There has been no worker for {self._max_wait:g} s. {hint}")

    async def _change(self, timeout: float | None) -> bool:
        try:
            async with asyncio.timeout(timeout):
                return await self._changed.wait()
        except TimeoutError:
            return False

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _watch_nodes(self) -> None:
        while self.remote:
            await asyncio.sleep(_WATCH_SECONDS)
            with contextlib.suppress(Exception):  # The head may be busy; the next look will tell.
                await self._assign_slots()

    async def _assign_slots(self) -> None:
        if self.remote:
            nodes = await self._ray.call(self._actors.cpus_by_node)
            most = self._wanted or WORKERS_PER_MACHINE
            possible = [_Slot(node, number) for node, cpus in nodes.items() for number in range(min(cpus, most))]
            # Running actors stay. New ones go round the nodes, in an order that differs from run to run.
            possible.sort(key=lambda slot: (slot not in self._slots, slot.number, hash((self._id, slot.node))))
            slots = set(possible[: self._wanted])
            too_few = len(slots) < (self._wanted or 1)
            await self._ray.call(lambda: self._actors.request_nodes(len(nodes) + 1 if too_few else 0))
        else:
            slots = {_Slot(None, number) for number in range(self._wanted or 0)}
        for slot in self._slots.keys() - slots:
            self._slots.pop(slot).cancel()
        for slot in slots - self._slots.keys():
            self._slots[slot] = asyncio.create_task(self._keep_filled(slot))

    async def _keep_filled(self, slot: _Slot) -> None:
        failed_starts = 0
        while not self._closed:
            try:
                await self._run_actor(slot)
                failed_starts = 0
            except Exception as error:
                failed_starts += 1
                if failed_starts >= _FAILED_STARTS:
                    self._report_problem(f"Workers keep failing as they start: {error}")
                await asyncio.sleep(min(0.1 * 2**failed_starts, 30))

    async def _run_actor(self, slot: _Slot) -> None:
        """Start an actor, and return when it is lost."""
        remote = self.remote
        actor = await self._ray.call(lambda: self._actors.create(slot.node))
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
                self._wake_waiters()
            if problem:
                self._report_problem(f"The worker on {host} cannot start. {problem}" if remote else problem)
                # It keeps its slot while it lives: a replacement would land on the same node.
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
                self._wake_waiters()
                self._notify(f"Worker {worker.name} was lost: {worker.lost.result()}; {self.size} at work.")

    def _report_problem(self, problem: str) -> None:
        if self._running and problem != self._problem:
            self._notify(problem)
        self._problem = problem
        self._wake_waiters()


class _Actors:
    """The blocking calls to Ray."""

    def __init__(self) -> None:
        import ray

        self._ray: Any = ray
        # Ray must neither restart an actor nor repeat a call by itself: each call may cost money.
        options = {"max_restarts": 0, "max_task_retries": 0, "max_concurrency": 4, "enable_task_events": False}
        self._class = self._ray.remote(**options)(link.actor_class())
        self._request: Any = None
        self._requested = 0

    def create(self, node: str | None) -> Any:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        where = NodeAffinitySchedulingStrategy(node, soft=False) if node else "SPREAD"
        # Older autoscalers remove a node on which nothing is reserved.
        return self._class.options(num_cpus=0, memory=2**20, scheduling_strategy=where).remote()

    def kill(self, actor: Any) -> None:
        self._ray.kill(actor)

    def share(self, value: object) -> Any:
        return self._ray.put(value)

    def cpus_by_node(self) -> dict[str, int]:
        cpus = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in self._ray.nodes() if node["Alive"]}
        return {node: count for node, count in cpus.items() if count}

    def request_nodes(self, count: int) -> None:
        """A placement group that waits for `count` nodes makes an autoscaler add one. It ends with this driver."""
        if count != self._requested:
            if self._requested:
                self._ray.util.remove_placement_group(self._request)
            self._request = count and self._ray.util.placement_group([{"CPU": 0.01}] * count, "STRICT_SPREAD")
            self._requested = count


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _ignore(call: asyncio.Future[None]) -> None:
    if not call.cancelled():
        call.exception()
