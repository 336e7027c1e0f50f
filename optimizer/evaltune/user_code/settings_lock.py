"""Keeps the calls of two candidates from overlapping in one process, where they could share a global."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class _Group:
    settings: str
    calls: int = 0
    begun: asyncio.Event = field(default_factory=asyncio.Event)


class SettingsLock:
    """Any number of calls may hold it at once, if their settings are the same."""

    def __init__(self) -> None:
        # The first is running.
        self._queue: list[_Group] = []

    @asynccontextmanager
    async def hold(self, settings: str) -> AsyncIterator[None]:
        """A call joins the running group only while no other group waits, so that none waits for ever."""
        joinable = self._queue[1:] or self._queue
        if not (group := next((group for group in joinable if group.settings == settings), None)):
            self._queue.append(group := _Group(settings))
            self._queue[0].begun.set()
        group.calls += 1
        try:
            await group.begun.wait()
            yield
        finally:
            group.calls -= 1
            if not group.calls:
                self._queue.remove(group)
                if self._queue:
                    self._queue[0].begun.set()
