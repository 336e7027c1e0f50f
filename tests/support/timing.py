"""Keeps the load of the machine, and the order in which calls arrive, out of a test's result."""

import asyncio
import json
import time
from collections import Counter
from contextvars import ContextVar
from types import SimpleNamespace

import psutil

from evaltune.gateway import budget, ledger
from evaltune.gateway.connections import Connections
from evaltune.search import allowance
from tests.support.command import wait_until
from tests.support.router import chance

_AMPLE_SECONDS = 60


def only_hangs_time_out(monkeypatch, seconds, hangs):
    """With `workers=0`: the time-out of `seconds` holds for calls whose payload `hangs`. All else has ample time."""
    hanging, run, timeout = ContextVar("hanging", default=None), Connections.send, asyncio.timeout

    async def marked(self, job):
        token = hanging.set(hangs(json.dumps(job.payload, default=str)))
        try:
            return await run(self, job)
        finally:
            hanging.reset(token)

    def lenient(delay):
        exact = delay is None or hanging.get() is None or (hanging.get() and delay == seconds)
        return timeout(delay if exact else max(delay, _AMPLE_SECONDS))

    monkeypatch.setattr(Connections, "send", marked)
    monkeypatch.setattr(asyncio, "timeout", lenient)


def budget_clock(monkeypatch):
    """The clock that `max_minutes` goes by. It stands still until the test adds to its `seconds`."""
    clock = SimpleNamespace(seconds=0.0, time=time.time)
    clock.monotonic = lambda: clock.seconds
    for module in (budget, ledger, allowance):
        monkeypatch.setattr(module, "time", clock)
    return clock


class Dice:
    """Rolls that depend on what is asked and how often it was asked before, and not on what else was asked."""

    def __init__(self):
        self._rolls = Counter()

    def roll(self, subject):
        self._rolls[subject] += 1
        return chance(subject, self._rolls[subject])


def listening_port(process):
    """Of a server that was given port 0. A free port that is picked for it may be taken before it starts."""

    def ports():
        assert process.poll() is None
        return [c.laddr.port for c in psutil.Process(process.pid).net_connections() if c.status == psutil.CONN_LISTEN]

    wait_until(ports)
    return ports()[0]
