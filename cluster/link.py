"""The driver's end of one actor: it batches orders, hands out replies and notices silence."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import pickle
from concurrent.futures import Future
from typing import Any

from cluster.messages import HEARTBEAT_SECONDS, Order, Reply, Verb, dumps, unsendable
from cluster.pool import ClusterError, WorkerLostError

FROZEN_SECONDS = 30.0
# A Ray call costs as much CPU as a model call, so calls are spaced by this share of a typical job's time.
_SPACING_SHARE = 0.015
_LONGEST_SPACING = 0.02


class NotStartedError(Exception):
    """The job never began, so it can safely go to another worker."""


def actor_class() -> type:
    """The class that Ray instantiates. Being local, it travels by value and needs no import to arrive.

    So it can say that evaltune is missing on a node, and can put the import path in order first.
    """

    class EvaltuneWorker:
        def locate(self, version: str, paths: list[str]) -> tuple[str, int, str | None]:
            import importlib.metadata
            import os
            import socket
            import sys

            import ray

            # Ray puts the driver's directories first, where a user's cluster.py would hide our package.
            job = ray._private.worker.global_worker.core_worker.get_job_config()
            last = {*job.py_driver_sys_path, os.getcwd(), ""}
            for path in last & set(sys.path):
                sys.path.remove(path)
                sys.path.append(path)
            sys.path += [path for path in paths if path not in sys.path]
            try:
                found = importlib.metadata.version("evaltune")
                importlib.import_module("cluster.actor")
                problem = None if found == version else f"It has evaltune {found}"
            except ImportError as error:
                problem = f"It cannot import evaltune ({error})"
            fix = f". Install evaltune {version} on every node, in the environment that runs Ray."
            return socket.gethostname(), os.getpid(), problem and problem + fix

        def load(self, name: str, setup: Any, archives: Any) -> float:
            import time

            from cluster.actor import Host

            self.host = Host(name, setup, archives)
            return time.monotonic()

        def exchange(self, call: int, heard: float, orders: bytes) -> tuple[float, bytes]:
            return self.host.exchange(call, heard, orders)

    return EvaltuneWorker


def arrival(reference: Any) -> asyncio.Future[Any]:
    """The result of a Ray call. Unlike `await reference`, it may be cancelled or outlive the loop."""
    loop = asyncio.get_running_loop()
    arrived = loop.create_future()

    def settle(call: Future[Any]) -> None:
        if arrived.done():
            return
        if error := call.exception():
            arrived.set_exception(WorkerLostError(_cause(error)))
        else:
            arrived.set_result(call.result())

    def from_ray(call: Future[Any]) -> None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(settle, call)

    reference.future().add_done_callback(from_ray)
    return arrived


def _cause(error: BaseException) -> str:
    if cause := getattr(error, "cause", None):
        return str(cause)
    return "Ray ran out of memory on its node" if "OutOfMemory" in type(error).__name__ else "its process or node ended"


class Link:
    def __init__(self, name: str, actor: Any, clock: float) -> None:
        self.name = name
        self.unreported: set[int] = set()
        self._actor = actor
        self._heard = clock
        self._loop = asyncio.get_running_loop()
        self.lost: asyncio.Future[str] = self._loop.create_future()
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._unsent: dict[int, Order] = {}
        self._open_calls = 0
        self._typical_job = 0.0
        self._last_call = 0.0
        self._next_call: asyncio.TimerHandle | None = None
        self._silent_beats = 0
        self._watch()

    @property
    def load(self) -> int:
        return len(self._waiting)

    async def ask(self, verb: Verb, argument: Any = None, trial: int | None = None) -> Any:
        if self.lost.done():
            raise NotStartedError
        number, started = next(self._numbers), self._loop.time()
        reply = self._waiting[number] = self._loop.create_future()
        self._queue(Order(number, verb, argument, trial))
        try:
            value = await reply
        except asyncio.CancelledError:
            if self._waiting.pop(number, None) and not self._unsent.pop(number, None):
                self._queue(Order(number, "cancel"))
            raise
        if verb == "run":
            self._typical_job += (self._loop.time() - started - self._typical_job) / 16
            if trial is not None:
                self.unreported.add(trial)
        return value

    def drop(self, cause: str) -> None:
        """Give the actor up, and fail what waits for it."""
        if self.lost.done():
            return
        self.lost.set_result(cause)
        for number in list(self._waiting):
            lost = WorkerLostError(f"Worker {self.name} was lost: {cause}.")
            self._fail(number, NotStartedError() if number in self._unsent else lost)

    def _queue(self, order: Order) -> None:
        self._unsent[order.number] = order
        if len(self._unsent) == 1:
            # Waiting pays only if other jobs are likely to come along.
            self._call_at(self._last_call + self._spacing() if self.load > 2 else 0)

    def _spacing(self) -> float:
        return min(_SPACING_SHARE * self._typical_job, _LONGEST_SPACING)

    def _call_at(self, when: float) -> None:
        if self._next_call:
            if self._next_call.when() <= when:
                return
            self._next_call.cancel()
        self._next_call = self._loop.call_at(when, self._call)

    def _call(self) -> None:
        self._next_call = None
        if self.lost.done():
            return
        orders = self._take_orders()
        self._last_call = self._loop.time()
        self._open_calls += 1
        try:
            call = self._actor.exchange.remote(next(self._numbers), self._heard, orders)
        except Exception as error:
            self.drop(f"Ray refused the call ({type(error).__name__})")
        else:
            arrival(call).add_done_callback(self._receive)

    def _take_orders(self) -> bytes:
        orders, self._unsent = list(self._unsent.values()), {}
        if not orders:
            return b""
        try:
            packed = dumps(orders)
        except Exception:
            faults = unsendable(orders)
            for number, fault in faults.items():
                self._fail(number, ClusterError(fault))
            orders = [order for order in orders if order.number not in faults]
            packed = dumps(orders)
        # The numbers stay readable even if the actor cannot unpickle the jobs.
        return pickle.dumps(([order.number for order in orders], packed))

    def _receive(self, call: asyncio.Future[tuple[float, bytes]]) -> None:
        self._open_calls -= 1
        self._silent_beats = 0
        try:
            clock, packed = call.result()
            replies: list[Reply] = pickle.loads(packed) if packed else []
        except Exception as error:
            self.drop(str(error))
            return
        self._heard = max(self._heard, clock)
        for number, status, value in replies:
            if status != "done":
                self._fail(number, NotStartedError() if status == "stale" else ClusterError(value))
            elif (reply := self._waiting.pop(number, None)) and not reply.done():
                reply.set_result(value)
        if not self._open_calls:
            # The jobs that take these ones' places are about to come, and can ride on the same call.
            self._call_at(self._loop.time() + self._spacing() / 2)

    def _fail(self, number: int, error: Exception) -> None:
        if (reply := self._waiting.pop(number, None)) and not reply.done():
            reply.set_exception(error)

    def _watch(self) -> None:
        # Beats are counted, not timed, so that a driver that was suspended blames no worker for it.
        self._silent_beats += 1
        if self._silent_beats * HEARTBEAT_SECONDS > FROZEN_SECONDS:
            self.drop(f"it did not answer for {FROZEN_SECONDS:.0f} s")
        if not self.lost.done():
            self._loop.call_later(HEARTBEAT_SECONDS, self._watch)
