"""The driver's end of one actor: it batches messages, and notices silence."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import pickle
from concurrent.futures import Future
from typing import Any

from evaltune_cluster.channel import HEARTBEAT_SECONDS, REQUEST, Message, MessageChannel
from evaltune_cluster.errors import NotStartedError, WorkerLostError
from evaltune_cluster.pool import Serve

FROZEN_SECONDS = 30.0
# A Ray call costs as much CPU as a model call, so calls are spaced by this share of a typical job's time.
_SPACING_SHARE = 0.015
_LONGEST_SPACING = 0.02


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

            sys.path += [path for path in paths if path not in sys.path]
            try:
                found = importlib.metadata.version("evaltune")
                importlib.import_module("evaltune_cluster.actor")
                problem = None if found == version else f"It has evaltune {found}"
            except ImportError as error:
                problem = f"It cannot import evaltune ({error})"
            fix = f". Install evaltune {version} on every node, in the environment that runs Ray."
            return socket.gethostname(), os.getpid(), problem and problem + fix

        def load(self, name: str, setup: Any, archives: Any) -> float:
            import time

            from evaltune_cluster.actor import ActorRuntime

            self.runtime = ActorRuntime(name, setup, archives)
            return time.monotonic()

        def exchange(self, call: int, heard: float, messages: bytes) -> tuple[float, bytes]:
            return self.runtime.exchange(call, heard, messages)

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
    def __init__(self, name: str, actor: Any, clock: float, serve: Serve) -> None:
        self.name = name
        self._actor = actor
        self._heard = clock
        self._loop = asyncio.get_running_loop()
        self.lost: asyncio.Future[str] = self._loop.create_future()
        self._channel = MessageChannel(self._post, lambda request: serve(request, self))
        self._calls = itertools.count(1)
        self._unsent: list[Message] = []
        self._open_calls = 0
        self._typical_job = 0.0
        self._last_call = 0.0
        self._next_call: asyncio.TimerHandle | None = None
        self._silent_beats = 0
        self._watch()

    @property
    def load(self) -> int:
        return len(self._channel.waiting)

    async def run(self, job: Any, *, timed: bool = False) -> Any:
        """The time of the jobs that are `timed` sets how long messages wait for each other."""
        if self.lost.done():
            raise NotStartedError
        started = self._loop.time()
        result = await self._channel.request(job)
        if timed:
            self._typical_job += (self._loop.time() - started - self._typical_job) / 16
        return result

    def drop(self, cause: str) -> None:
        """Gives the actor up, and fails the jobs that it has. What it has asked of the driver goes on."""
        if self.lost.done():
            return
        self.lost.set_result(cause)
        unsent = {number for kind, number, _ in self._unsent if kind == REQUEST}
        for number in list(self._channel.waiting):
            lost = WorkerLostError(f"Worker {self.name} was lost: {cause}.")
            self._channel.fail(number, NotStartedError() if number in unsent else lost)

    def _post(self, message: Message) -> None:
        self._unsent.append(message)
        if len(self._unsent) == 1:
            # Waiting pays only if other messages are likely to come along.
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
        messages, self._unsent = pickle.dumps(self._unsent) if self._unsent else b"", []
        self._last_call = self._loop.time()
        self._open_calls += 1
        try:
            call = self._actor.exchange.remote(next(self._calls), self._heard, messages)
        except Exception as error:
            self.drop(f"Ray refused the call ({type(error).__name__})")
        else:
            arrival(call).add_done_callback(self._receive)

    def _receive(self, call: asyncio.Future[tuple[float, bytes]]) -> None:
        self._open_calls -= 1
        self._silent_beats = 0
        try:
            clock, packed = call.result()
            messages: list[Message] = pickle.loads(packed) if packed else []
        except Exception as error:
            self.drop(str(error))
            return
        self._heard = max(self._heard, clock)
        if not self.lost.done():
            self._channel.receive(messages)
        if not self._open_calls:
            # The jobs that take these ones' places are about to come, and can ride on the same call.
            self._call_at(self._loop.time() + self._spacing() / 2)

    def _watch(self) -> None:
        # Beats are counted, not timed, so that a driver that was suspended blames no worker for it.
        self._silent_beats += 1
        if self._silent_beats * HEARTBEAT_SECONDS > FROZEN_SECONDS:
            self.drop(f"it did not answer for {FROZEN_SECONDS:.0f} s")
        if not self.lost.done():
            self._loop.call_later(HEARTBEAT_SECONDS, self._watch)
