"""Takes turns on a hosted agent that holds one configuration at a time, and puts the original back."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from evaltune.errors import RunStoppedError
from evaltune.gateway.clock import Clock
from evaltune.gateway.fleet import Fleet
from evaltune.gateway.ledger import Ledger
from evaltune.models.calls import Call, Fault

_PAUSES_BETWEEN_ATTEMPTS = (0.0, 0.5, 2.0)
# In the ledger from before the first deployment until the original is back, so that a kill cannot lose it.
_DEPLOYED = "deployed"


class DeploymentLock:
    def __init__(self, fleet: Fleet, ledger: Ledger, clock: Clock) -> None:
        self._fleet, self._ledger, self._clock = fleet, ledger, clock
        self._live = fleet.deployed

    @asynccontextmanager
    async def holding(self, deployment: Call) -> AsyncIterator[None]:
        live = self._live
        async with live.changed:
            await live.changed.wait_for(lambda: not live.users or live.installed == deployment)
            if not self._ledger.recall(_DEPLOYED):
                self._ledger.remember(_DEPLOYED, True)
                self._ledger.commit()
            if live.installing and not live.installing.done():
                # A hook that nobody waits for any more must not land after this one.
                await asyncio.wait([live.installing])
            if live.installed != deployment:
                live.installed = None
                live.installing = asyncio.create_task(self._install(deployment))
                await asyncio.shield(live.installing)
            live.users += 1
        try:
            yield
        finally:
            live.users -= 1
            if not live.users:
                async with live.changed:
                    live.changed.notify_all()

    async def restore(self) -> None:
        if not self._ledger.recall(_DEPLOYED):
            return
        # Where two agents are compared through one hook, the first is the original.
        originals: dict[str, Call] = {}
        for service in (service for catalog in self._fleet.catalogs for service in catalog.services):
            if original := service.deployment(None):
                originals.setdefault(original.service.name, original)
        await self._fleet.ready()
        for original in reversed(originals.values()):
            try:
                async with self.holding(original):
                    pass
            except RunStoppedError as error:
                raise RunStoppedError(f"The original may not be live: check it now. {error.args[0]}") from None
        self._ledger.remember(_DEPLOYED, False)
        self._ledger.commit()

    async def _install(self, deployment: Call) -> None:
        for pause in _PAUSES_BETWEEN_ATTEMPTS:
            await self._clock.sleep(pause)
            outcome = await self._fleet.send(deployment)
            if not outcome.fault:
                self._live.installed = deployment
                return
            if outcome.fault == Fault.FATAL:
                break
        raise RunStoppedError(f"The deploy hook {deployment.service.name} failed: {outcome.message}")
