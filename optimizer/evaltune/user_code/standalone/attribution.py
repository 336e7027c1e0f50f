"""Knows which call of the user's function the running thread or task works for."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any


class FunctionCall:
    def __init__(self, gateway: dict[str, Any] | None, *, alone: bool) -> None:
        """With no `gateway`, its model calls are not recorded. If it is `alone`, no other call shares its process."""
        self.gateway, self.alone, self._process = gateway, alone, os.getpid()
        # Paths of paid calls that the gateway did not get.
        self.unseen: set[str] = set()
        self.made_requests = False
        # While it ran, a model call could not be tied to any one call.
        self.had_stray = False
        _running.add(self)

    def url(self) -> str | None:
        """Where its model calls go."""
        return self.gateway["url"] + "/fork" * self.is_forked if self.gateway else None

    @property
    def is_forked(self) -> bool:
        """Whether this is a copy in another process, which never learns that the call has ended."""
        return os.getpid() != self._process

    def end(self) -> dict[str, Any]:
        """What goes into its result."""
        _running.discard(self)
        if not self.gateway:
            return {}
        return {"traffic": {"unseen": sorted(self.unseen), "requests": self.made_requests, "stray": self.had_stray}}


class StrayCallError(ConnectionError):
    def __init__(self) -> None:
        super().__init__("evaltune: this model call belongs to no case that is running.")


current: ContextVar[FunctionCall | None] = ContextVar("function_call", default=None)
_running: set[FunctionCall] = set()
# The id of this process, if it runs nothing but the user's code.
_own_process: list[int] = []


def claim_process() -> None:
    _own_process.append(os.getpid())


def owner(*, required: bool) -> FunctionCall | None:
    """A thread that outlives calls, such as one that serves a queue, works for none of them in particular.

    Raises `StrayCallError` if an owner is `required` and several calls, or none, could be it.
    """
    call, running = current.get(), _running.copy()
    if not call and any(each.is_forked for each in running):
        # It was forked as the module was imported, or from a thread that works for no call.
        return None
    if call in running or not (call or _own_process):
        return call
    if len(running) == 1 and next(iter(running)).alone:
        return running.pop()
    recorded = [each for each in running if each.gateway]
    if not required or not (recorded or (_own_process and not running)):
        return None
    for each in recorded:
        each.had_stray = True
    raise StrayCallError


def follow_threads() -> None:
    """Tasks inherit context variables, and threads do not."""
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    def starting(thread: threading.Thread) -> None:
        if call := current.get():
            thread.run = partial(_working_for, call, thread.run)  # type: ignore[method-assign]
        start(thread)

    def submitting(executor: ThreadPoolExecutor, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return submit(executor, partial(_working_for, current.get(), function), *arguments, **keywords)

    threading.Thread.start, ThreadPoolExecutor.submit = starting, submitting  # type: ignore[method-assign,assignment]


def _working_for(call: FunctionCall | None, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    token = current.set(call)
    try:
        return function(*arguments, **keywords)
    finally:
        current.reset(token)
