"""Keeps the calls of two candidates from overlapping in one process, where they could share a global."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class _Turn:
    settings: str
    calls: int = 0
    begun: asyncio.Event = field(default_factory=asyncio.Event)


class Turns:
    def __init__(self) -> None:
        # The first is running.
        self._queue: list[_Turn] = []

    @asynccontextmanager
    async def take(self, settings: str) -> AsyncIterator[None]:
        """A call joins the running turn only while no other waits, so that none waits for ever."""
        joinable = self._queue[1:] or self._queue
        if not (turn := next((turn for turn in joinable if turn.settings == settings), None)):
            self._queue.append(turn := _Turn(settings))
            self._queue[0].begun.set()
        turn.calls += 1
        try:
            await turn.begun.wait()
            yield
        finally:
            turn.calls -= 1
            if not turn.calls:
                self._queue.remove(turn)
                if self._queue:
                    self._queue[0].begun.set()
