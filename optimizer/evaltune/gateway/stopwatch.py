"""How long the user's code would have taken with nothing between it and its providers."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from evaltune.gateway.clock import default_clock


class Stopwatch:
    """A model call counts as long as the provider took over it, whether it was replayed at once or queued for long."""

    def __init__(self) -> None:
        self._timeout: asyncio.Timeout | None = None
        self._limit = 0.0
        self._waiting = 0
        # It showed `_seconds` at the time `_since`.
        self._seconds, self._since = 0.0, asyncio.get_running_loop().time()

    @property
    def seconds(self) -> float:
        return self._seconds + (0 if self._waiting else asyncio.get_running_loop().time() - self._since)

    @asynccontextmanager
    async def limited(self, seconds: float) -> AsyncIterator[None]:
        """Starts it from 0. Raises `TimeoutError` once it shows `seconds`."""
        async with default_clock().timeout(seconds) as timeout:
            self._seconds, self._since = 0.0, asyncio.get_running_loop().time()
            self._timeout, self._limit = timeout, (timeout.when() or 0) - self._since
            try:
                yield
            finally:
                self._timeout = None

    @contextmanager
    def waiting(self) -> Iterator[Callable[[float], None]]:
        """Stops it during a model call. Gives a function that takes the provider's time."""
        began = self._seconds = self.seconds

        def count(seconds: float) -> None:
            # Calls that overlap end with the slowest.
            self._seconds = max(self._seconds, began + seconds)

        self._waiting += 1
        self._move_deadline()
        try:
            yield count
        finally:
            self._waiting -= 1
            self._since = asyncio.get_running_loop().time()
            self._move_deadline()

    def _move_deadline(self) -> None:
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(None if self._waiting else self._since + self._limit - self._seconds)
