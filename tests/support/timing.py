"""Keeps the load of the machine, and the order in which calls arrive, out of a test's result."""

import json
from collections import Counter
from contextvars import ContextVar

import psutil

from evaltune.gateway import clock
from evaltune.gateway.connections import Connections
from tests.support.command import wait_until
from tests.support.router import chance

_AMPLE_SECONDS = 60


class ControlledClock(clock.Clock):
    """Real time, until one of the functions below says otherwise."""

    def __init__(self):
        self.seconds = None
        # The speed, and what keeps the time from jumping when that changes.
        self._pace = 1, 0.0
        # Within a call: the one time-out that is to hold, or 0 for none.
        self.strict_timeout = ContextVar("strict_timeout", default=None)

    @property
    def speed(self):
        return self._pace[0]

    @speed.setter
    def speed(self, speed):
        self._pace = speed, self.now() - speed * super().now()

    def now(self):
        speed, offset = self._pace
        return offset + speed * super().now()

    def minutes(self):
        return super().minutes() if self.seconds is None else self.seconds / 60

    async def sleep(self, seconds):
        await super().sleep(seconds / self.speed)

    def call_later(self, seconds, callback):
        return super().call_later(seconds / self.speed, callback)

    def timeout(self, seconds):
        exact = self.strict_timeout.get() in (None, seconds)
        return super().timeout(seconds if exact else max(seconds, _AMPLE_SECONDS))


def _installed_clock(monkeypatch):
    if not isinstance(clock.DEFAULT, ControlledClock):
        monkeypatch.setattr(clock, "DEFAULT", ControlledClock())
    return clock.DEFAULT


def only_hangs_time_out(monkeypatch, seconds, hangs):
    """With `workers=0`: the time-out of `seconds` holds for calls whose payload `hangs`. All else has ample time."""
    controlled, send = _installed_clock(monkeypatch), Connections.send

    async def marked(self, job):
        token = controlled.strict_timeout.set(seconds if hangs(json.dumps(job.payload, default=str)) else 0)
        try:
            return await send(self, job)
        finally:
            controlled.strict_timeout.reset(token)

    monkeypatch.setattr(Connections, "send", marked)


def budget_clock(monkeypatch):
    """The clock that `max_minutes` goes by. It stands still until the test adds to its `seconds`."""
    controlled = _installed_clock(monkeypatch)
    controlled.seconds = 0.0
    return controlled


def fast_clock(monkeypatch, speed=20):
    """With `workers=0`: back-offs, rate limits and outages pass `speed` times as fast. Time-outs stay as they are."""
    controlled = _installed_clock(monkeypatch)
    controlled.speed = speed
    return controlled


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
