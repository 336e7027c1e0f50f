"""The listener that sends one command's traces and metrics. A collector can never fail or hold up a run."""

import time
from collections.abc import Callable
from importlib.metadata import version

from opentelemetry.sdk.resources import Resource

from evaltune.events import CLOSING_EVENTS, DETAIL_EVENTS, OPENING_EVENTS, Event, Listener
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.identity import digest
from evaltune.telemetry.attributes import Changes
from evaltune.telemetry.channel import Channel
from evaltune.telemetry.meters import Meters
from evaltune.telemetry.outbox import Outbox
from evaltune.telemetry.settings import Settings
from evaltune.telemetry.spans import Spans

# How long the last spans and totals may take to leave.
_PATIENCE, _SHORT_PATIENCE = 1.8, 0.1
# The runs of a sweep share a collector. For this long after it has failed one, the others do not warn of it
# again, and for this long after one has waited for it in vain, they hardly wait.
_MEMORY_SECONDS = 60
_failed_at: dict[str, float] = {}
_waited_at: dict[str, float] = {}


class Telemetry:
    def __init__(self, settings: Settings, file: AgentFile, warn: Callable[[str], None]) -> None:
        self._settings, self._file, self._warn = settings, file, warn
        self._outbox = Outbox(settings.traces, settings) if settings.traces else None
        self._metrics = settings.metrics and Channel(settings.metrics, settings.metric_seconds, self._send)
        self._channels = [c for c in (self._outbox and self._outbox.channel, self._metrics) if c]
        self._listeners: list[Listener] = []
        self._warned = False

    def __call__(self, event: Event) -> None:
        if event.name in OPENING_EVENTS:
            self._start(event)
            return
        for listener in self._listeners:
            listener(event)
        if event.name in CLOSING_EVENTS:
            self._listeners = []
        elif event.name not in DETAIL_EVENTS:
            self._warn_of_failure()

    def close(self) -> None:
        started = time.monotonic()
        for channel in self._channels:
            channel.end()
        patience = {c: _SHORT_PATIENCE if _lately(_waited_at, c) else _PATIENCE for c in self._channels}
        for channel in self._channels:
            channel.close(max(0.0, started + patience[channel] - time.monotonic()))
            if channel.failed and time.monotonic() - started >= _PATIENCE:
                _waited_at[channel.destination.endpoint] = time.monotonic()
        if self._outbox:
            self._outbox.give_up()
        self._warn_of_failure()
        _failed_at.update({c.destination.endpoint: time.monotonic() for c in self._channels if c.failed})

    def _start(self, event: Event) -> None:
        # The same after a resume, so that each total stays one series.
        instance = f"driver-{digest(event.data['run_id'], event.data['started_at'])[:12]}"
        own = {"service.version": version("evaltune"), "service.instance.id": instance}
        resource = Resource({**self._settings.resource, **own})
        if self._outbox:
            changes, rate = Changes(self._file), self._settings.sample_rate
            self._listeners.append(Spans(event, resource, self._outbox, changes, rate))
        if self._metrics:
            self._meters = Meters(event, resource)
            self._listeners.append(self._meters)
            self._metrics.wake()
        for channel in self._channels:
            channel.start()

    def _send(self) -> None:
        assert self._metrics
        self._metrics.send(self._meters.collect())

    def _warn_of_failure(self) -> None:
        failed = [channel for channel in self._channels if channel.failed]
        if failed and not self._warned:
            self._warned, to = True, failed[0].destination
            if not any(_lately(_failed_at, channel) for channel in failed):
                cause, protocol = failed[0].status or "no answer", "gRPC" if to.grpc else "HTTP"
                self._warn(
                    f"Telemetry did not reach the collector at {to.address} over {protocol} "
                    f"({cause}). The results are not affected."
                )
            _failed_at.update({channel.destination.endpoint: time.monotonic() for channel in failed})


def _lately(times: dict[str, float], channel: Channel) -> bool:
    return time.monotonic() - times.get(channel.destination.endpoint, -float("inf")) < _MEMORY_SECONDS
