"""Lets a sweep's runs pay once for a request that several of them make."""

import asyncio
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from evaltune.events import Events
from evaltune.gateway.fleet import Fleet
from evaltune.gateway.gateway import Gateway
from evaltune.gateway.ledger import Ledger
from evaltune.gateway.pending import PendingCall
from evaltune.models.calls import Reply
from evaltune.search.gate import HELD_OUT
from evaltune.search.planner import PACES
from evaltune.user_code.dependencies import Dependencies
from evaltune.workflows.sweep.grant import Grant


class SharingLedger(Ledger):
    """A run's ledger, which copies its answers to the sweep's and looks there for the other runs'."""

    def __init__(self, path: Path, earlier: Iterable[Path], common: Ledger) -> None:
        self._common = common
        super().__init__(path, earlier, fresh=common.recall("fresh"), replica=common.replica)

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
        elif name.startswith(PACES):
            self._common.remember(name, value)

    def save_soon(self) -> None:
        self._common.save_soon()
        super().save_soon()

    def commit(self) -> None:
        self._common.commit()
        super().commit()


KeyLocks = WeakValueDictionary[str | None, asyncio.Lock]


class SharingGateway(Gateway):
    """Waits for another run's answer that is already on its way."""

    def __init__(
        self,
        key_locks: KeyLocks,
        fleet: Fleet,
        ledger: Ledger,
        grant: Grant,
        events: Events,
        dependencies: Dependencies,
    ) -> None:
        super().__init__(fleet, ledger, grant, events, dependencies)
        self._key_locks = key_locks

    async def _obtain(self, pending: PendingCall) -> Reply | None:
        lock = self._key_locks.setdefault(pending.key, asyncio.Lock())
        async with lock:
            return self._reuse(pending) or await super()._obtain(pending)
