"""Runs many calls at once: threads for plain functions, and one event loop for async ones.

All its threads are daemons, unlike an executor's, so a call that hangs never keeps a process alive.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from .attribution import FunctionCall, current
from .calling import Finish, begin, describe_error

Done = Callable[[dict[str, Any]], None]


class Engine:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def submit(self, function: Any, request: Mapping[str, Any], done: Done) -> None:
        self._jobs.put(partial(contextvars.copy_context().run, self.run, function, request, done))
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, daemon=True).start()

    def run(self, function: Any, request: Mapping[str, Any], report: Done) -> None:
        """Gives `report` either `{"value": ...}` or `{"raised": ...}`."""
        call = FunctionCall(request["gateway"], alone=request["alone"])
        current.set(call)

        def done(result: dict[str, Any]) -> None:
            report({**result, **call.end()})

        try:
            returned, finish = begin(function, request["kind"], request["payload"])
            if inspect.isawaitable(returned) or inspect.isasyncgen(returned):
                asyncio.run_coroutine_threadsafe(_await(returned, finish, done), self._loop)
                return
            result = {"value": finish(returned)}
        except BaseException as error:
            result = {"raised": describe_error(error)}
        done(result)

    def ping(self, done: Done) -> None:
        self._loop.call_soon_threadsafe(done, {})

    def _work(self) -> None:
        while True:
            self._jobs.get()()
            self._idle.release()


async def _await(returned: Awaitable[Any] | Any, finish: Finish, done: Done) -> None:
    try:
        value = iter([part async for part in returned]) if inspect.isasyncgen(returned) else await returned
        result = {"value": finish(value)}
    except BaseException as error:
        result = {"raised": describe_error(error)}
    done(result)
