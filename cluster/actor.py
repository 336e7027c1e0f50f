"""The inside of a Ray actor: one worker on an event loop of its own.

The driver keeps one `exchange` call open. Each call brings a batch of orders and takes back the replies
that are ready, so a slow job holds up no other. Ray's threads answer these calls, which keeps the
heartbeat going while the user's code blocks the loop.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cluster import shipping
from cluster.messages import HEARTBEAT_SECONDS, Order, Reply, Setup, dumps, unsendable
from cluster.pool import ClusterError, Place, Worker
from cluster.tallies import Tallies

if TYPE_CHECKING:
    from cluster.studies import Record, WorkerStorage


class Host:
    def __init__(self, name: str, setup: Setup, archives: Mapping[str, bytes]) -> None:
        self._setup = setup
        self._copies: tempfile.TemporaryDirectory[str] | None = None
        if setup.surroundings:
            environment, directory = setup.surroundings
            os.environ.update(environment)
            os.chdir(directory)
            self._place = Place(name, setup.roots, remote=False)
        else:
            self._copies = tempfile.TemporaryDirectory(prefix="evaltune-", ignore_cleanup_errors=True)
            self._place = Place(name, shipping.unpack(archives, Path(self._copies.name)), remote=True)
        self._worker: Worker | None = None
        self._tallies = Tallies(name)
        self._storage: WorkerStorage | None = None
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._replies: list[Reply] = []
        self._news = threading.Condition()
        self._latest_call = 0
        self._loop = asyncio.new_event_loop()
        self._beat()
        threading.Thread(target=self._serve, name="worker", daemon=True).start()

    def exchange(self, call: int, heard: float, orders: bytes) -> tuple[float, bytes]:
        """Start `orders`, and return this clock's time and the replies, once there are some.

        `heard` is the latest such time that the driver has seen. If it is old, the driver may have given
        this actor up and sent the same jobs elsewhere, so they are handed back.
        """
        now = time.monotonic()
        if now - self._last_beat > self._setup.stuck_after > now - heard:
            raise TimeoutError("a job has blocked its event loop")
        if orders:
            self._loop.call_soon_threadsafe(self._start, orders, heard)
        with self._news:
            self._latest_call = max(self._latest_call, call)
            self._news.notify_all()
            self._news.wait_for(lambda: self._replies or self._latest_call > call, HEARTBEAT_SECONDS)
            replies, self._replies = self._replies, []
        try:
            return time.monotonic(), dumps(replies) if replies else b""
        except Exception:
            faults = unsendable(replies)
            replies = [Reply(r.number, "broken", faults[r.number]) if r.number in faults else r for r in replies]
            return time.monotonic(), dumps(replies)

    def _serve(self) -> None:
        try:
            self._loop.run_forever()
        finally:
            os._exit(1)  # The user's code raised SystemExit. A dead actor is noticed at once.

    def _beat(self) -> None:
        self._last_beat = time.monotonic()
        self._loop.call_later(HEARTBEAT_SECONDS, self._beat)

    def _start(self, batch: bytes, heard: float) -> None:
        numbers, orders = pickle.loads(batch)
        try:
            orders = pickle.loads(orders)
        except Exception as error:
            for number in numbers:
                self._reply(Reply(number, "broken", f"A worker cannot read its job: {error}"))
            return
        stale = time.monotonic() - heard > self._setup.lease
        for order in orders:
            if order.verb == "cancel":
                if task := self._tasks.get(order.number):
                    task.cancel()
            elif stale and order.verb == "run":
                self._reply(Reply(order.number, "stale"))
            else:
                self._tasks[order.number] = self._loop.create_task(self._obey(order))

    async def _obey(self, order: Order) -> None:
        try:
            self._reply(Reply(order.number, "done", await self._carry_out(order)))
        except ClusterError as error:
            self._reply(Reply(order.number, "broken", str(error)))
        except (Exception, asyncio.CancelledError) as error:
            self._reply(Reply(order.number, "broken", f"A worker failed: {type(error).__name__}: {error}"))
        finally:
            del self._tasks[order.number]

    async def _carry_out(self, order: Order) -> Any:
        if order.verb == "run":
            assert self._worker
            return await self._tallies.count(order.trial, self._worker.run(order.argument))
        if order.verb == "report":
            url, trials = order.argument
            return await asyncio.to_thread(self._annotate, url, self._tallies.of(trials))
        if order.verb == "prepare":
            try:
                self._worker = worker = pickle.loads(self._setup.make_worker)(self._place)
                return await worker.prepare()
            except ModuleNotFoundError as error:
                return f"The Python module {error.name} is not installed. Install it on every node."
        try:
            return await self._worker.aclose() if self._worker else None
        finally:
            if self._copies:
                self._copies.cleanup()

    def _annotate(self, url: str | None, tallies: Mapping[int, Any]) -> list[Record]:
        from cluster.studies import WorkerStorage

        self._storage = self._storage or WorkerStorage()
        return self._storage.annotate(url, self._tallies.key, tallies)

    def _reply(self, reply: Reply) -> None:
        with self._news:
            self._replies.append(reply)
            first = len(self._replies) == 1
        if first:
            # Once this turn of the loop is over, so that jobs that end together travel together.
            self._loop.call_soon(self._announce)

    def _announce(self) -> None:
        with self._news:
            self._news.notify_all()
