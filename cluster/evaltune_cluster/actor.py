"""The inside of a Ray actor: one worker on an event loop of its own.

The driver keeps one `exchange` call open. Each call brings a batch of messages and takes back those that
are ready, so a slow job holds up no other. Ray's threads answer these calls, which keeps the heartbeat
going while the user's code blocks the loop.
"""

import asyncio
import gc
import os
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Awaitable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from evaltune_cluster import shipping
from evaltune_cluster.channel import HEARTBEAT_SECONDS, Message, MessageChannel
from evaltune_cluster.objects import Packed, unpack
from evaltune_cluster.pool import Place, PoolWorker

# The two jobs that are not the worker's own.
PREPARE, CLOSE = "prepare", "close"


class ActorSetup(NamedTuple):
    """All that an actor needs to build its worker. It may hold secrets."""

    make_worker: Packed
    roots: Mapping[str, Path]
    # On the driver's own machine: its environment and working directory. None on a joined cluster.
    local_environment: tuple[Mapping[str, str], str] | None
    lease: float  # jobs that took longer than this to arrive are not started
    stuck_after: float


class ActorRuntime:
    _channel: MessageChannel

    def __init__(self, name: str, setup: ActorSetup, archives: Mapping[str, bytes]) -> None:
        self._name, self._setup, self._folders = name, setup, setup.roots
        self._copies: tempfile.TemporaryDirectory[str] | None = None
        if setup.local_environment:
            environment, directory = setup.local_environment
            os.environ.update(environment)
            os.chdir(directory)
        else:
            self._copies = tempfile.TemporaryDirectory(prefix="evaltune-", ignore_cleanup_errors=True)
            self._folders = shipping.unpack(archives, Path(self._copies.name))
        self._worker: PoolWorker | None = None
        self._outgoing: list[Message] = []
        self._has_messages = threading.Condition()
        self._latest_call = 0
        self._loop = asyncio.new_event_loop()
        self._loop.call_soon(lambda: setattr(self, "_channel", MessageChannel(self._post, self._handle)))
        self._beat()
        threading.Thread(target=self._serve, name="worker", daemon=True).start()

    def exchange(self, call: int, heard: float, messages: bytes) -> tuple[float, bytes]:
        """Takes the driver's messages, and returns this clock's time and the worker's, once there are some.

        `heard` is the latest such time that the driver has seen. If it is old, the driver may have given
        this actor up and sent the same jobs elsewhere, so they are handed back.
        """
        now = time.monotonic()
        if now - self._last_beat > self._setup.stuck_after > now - heard:
            raise TimeoutError("a job has blocked its event loop")
        if messages:
            self._loop.call_soon_threadsafe(self._receive, pickle.loads(messages), heard)
        with self._has_messages:
            self._latest_call = max(self._latest_call, call)
            self._has_messages.notify_all()
            self._has_messages.wait_for(lambda: self._outgoing or self._latest_call > call, HEARTBEAT_SECONDS)
            outgoing, self._outgoing = self._outgoing, []
        return time.monotonic(), pickle.dumps(outgoing) if outgoing else b""

    def _serve(self) -> None:
        try:
            self._loop.run_forever()
        finally:
            os._exit(1)  # The user's code raised SystemExit. A dead actor is noticed at once.

    def _beat(self) -> None:
        self._last_beat = time.monotonic()
        self._loop.call_later(HEARTBEAT_SECONDS, self._beat)

    def _receive(self, messages: list[Message], heard: float) -> None:
        late = self._worker is not None and time.monotonic() - heard > self._setup.lease
        self._channel.receive(messages, too_late=late)

    def _handle(self, job: Any) -> Awaitable[Any]:
        if job in (PREPARE, CLOSE):
            return self._prepare() if job == PREPARE else self._close()
        if isinstance(job, partial):
            return asyncio.to_thread(job)
        assert self._worker
        return self._worker.run(job)

    async def _prepare(self) -> str | None:
        # Each search for cycles among the libraries' objects would hold up every call in flight.
        gc.set_threshold(50_000)
        # Ray's threads carry the messages, and would wait 5 ms for a busy loop.
        sys.setswitchinterval(0.001)
        try:
            place = Place(self._name, self._folders, bool(self._copies), self._channel.request)
            self._worker = worker = unpack(self._setup.make_worker)(place)
            problem: str | None = await worker.prepare()
        except ModuleNotFoundError as error:
            problem = f"The Python module {error.name} is not installed. Install it on every node."
        return problem

    async def _close(self) -> None:
        try:
            if self._worker:
                await self._worker.aclose()
        finally:
            if self._copies:
                self._copies.cleanup()

    def _post(self, message: Message) -> None:
        with self._has_messages:
            self._outgoing.append(message)
            first = len(self._outgoing) == 1
        if first:
            # Once this turn of the loop is over, so that messages that are made together travel together.
            self._loop.call_soon(self._announce)

    def _announce(self) -> None:
        with self._has_messages:
            self._has_messages.notify_all()
