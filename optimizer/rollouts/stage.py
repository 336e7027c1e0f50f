"""Takes turns on a hosted agent that holds one configuration at a time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from optimizer.errors import RunStoppedError
from optimizer.models.calls import Call, Service
from optimizer.rollouts.fleet import Fleet

_ATTEMPTS = 3


class Stage:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._installed: Call | None = None
        self._users = 0
        self._changed = asyncio.Condition()
        self.used: set[Service] = set()

    @asynccontextmanager
    async def holding(self, service: Service, deployment: Call) -> AsyncIterator[None]:
        async with self._changed:
            await self._changed.wait_for(lambda: not self._users or self._installed == deployment)
            self.used.add(service)
            await self._install(deployment)
            self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                async with self._changed:
                    self._changed.notify_all()

    async def restore(self) -> None:
        for service in self.used:
            if original := service.deployment(None):
                await self._fleet.ready()
                await self._install(original)

    async def _install(self, deployment: Call) -> None:
        if self._installed == deployment:
            return
        self._installed = None
        for attempt in range(_ATTEMPTS):
            outcome = await self._fleet.run(deployment, attempt)
            if not outcome.fault:
                self._installed = deployment
                return
        raise RunStoppedError(f"The deploy hook failed, so check what is live now: {outcome.message}")
