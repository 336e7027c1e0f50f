"""Keeps calls in flight at a `ModelServer`."""

import asyncio
import time


class Held:
    """A handler whose answers wait for `release`, except for the `first` few."""

    def __init__(self, handler, first=0):
        self._handler, self._free, self._due = handler, first, float("inf")

    @property
    def holding(self):
        return self._free < 0

    def release(self, after=0):
        self._due = time.monotonic() + after

    async def __call__(self, request):
        self._free -= 1
        held = self.holding
        while held and time.monotonic() < self._due:
            await asyncio.sleep(0.02)
        return self._handler(request)
