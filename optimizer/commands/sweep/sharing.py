"""Lets a sweep's runs pay once for a request that several of them make."""

import asyncio
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from optimizer.commands.sweep.treasury import Grant
from optimizer.events import Events
from optimizer.models.calls import Reply
from optimizer.rollouts.dependencies import Dependencies
from optimizer.rollouts.dispatcher import Dispatcher
from optimizer.rollouts.errand import Errand
from optimizer.rollouts.fleet import Fleet
from optimizer.rollouts.ledger import Ledger
from optimizer.search.gate import HELD_OUT


class SharingLedger(Ledger):
    """A run's ledger, which copies its answers to the sweep's and looks there for the other runs'."""

    def __init__(self, path: Path, earlier: Iterable[Path], common: Ledger) -> None:
        self._common = common
        super().__init__(path, earlier, fresh=common.recall("fresh"))

    def earlier_reply(self, key: str, sources: Iterable[Path] | None = None) -> Reply | None:
        return self._common.reply(key) or super().earlier_reply(key, sources)

    def store(self, key: str, reply: Reply) -> None:
        super().store(key, reply)
        if not reply.failure:
            self._common.store(key, reply)

    def remember(self, name: str, value: Any) -> None:
        super().remember(name, value)
        if name == HELD_OUT:
            self._common.remember(name, (self._common.recall(name) or {}) | value)

    def save_soon(self) -> None:
        self._common.save_soon()
        super().save_soon()

    def commit(self) -> None:
        self._common.commit()
        super().commit()


Turns = WeakValueDictionary[str | None, asyncio.Lock]


class SharingDispatcher(Dispatcher):
    """Waits for another run's answer that is already on its way."""

    def __init__(
        self, turns: Turns, fleet: Fleet, ledger: Ledger, grant: Grant, events: Events, dependencies: Dependencies
    ) -> None:
        super().__init__(fleet, ledger, grant, events, dependencies)
        self._turns = turns

    async def _obtain(self, errand: Errand) -> Reply | None:
        turn = self._turns.setdefault(errand.key, asyncio.Lock())
        async with turn:
            return self._reuse(errand) or await super()._obtain(errand)
