"""The gateway's one source of time."""

import asyncio
import time
from collections.abc import Callable


class Clock:
    """Real time. A test hands in a subclass."""

    def now(self) -> float:
        """In seconds, from an arbitrary start. It agrees with the event loop's timers."""
        try:
            return asyncio.get_running_loop().time()
        except RuntimeError:
            return time.monotonic()

    def minutes(self) -> float:
        """The time that `max_minutes` goes by."""
        return self.now() / 60

    def timestamp(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def call_later(self, seconds: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, callback)

    def timeout(self, seconds: float) -> asyncio.Timeout:
        return asyncio.timeout(seconds)


DEFAULT = Clock()


def default_clock() -> Clock:
    """For whoever is handed none. A test of a whole run replaces `DEFAULT`."""
    return DEFAULT
