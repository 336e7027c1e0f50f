"""The listener that sends one command's traces and metrics. A collector can never fail or hold up a run."""

import time
from collections.abc import Callable
from pathlib import Path
from threading import Thread

from opentelemetry.metrics import Meter
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from evaltune.events import (
    DetailEvent,
    Event,
    Failed,
    JobCompleted,
    JobStarted,
    Listener,
    RunCompleted,
    RunPaused,
    RunStarted,
    SweepCompleted,
    SweepStarted,
)
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.identity import digest
from evaltune.telemetry.attributes import ChangeDescriber
from evaltune.telemetry.exporters import QuietExporter, ResendingExporter
from evaltune.telemetry.meters import Meters
from evaltune.telemetry.settings import Settings
from evaltune.telemetry.spans import Spans
from evaltune.telemetry.sweep_meters import SweepMeters
from evaltune.telemetry.sweep_source import SweepSource
from evaltune.version import __version__

# The spans of the search are never dropped for want of room.
_STEP_QUEUE_SIZE = 10**9
# How long the last spans and totals may take to leave.
_FLUSH_SECONDS, _SHORT_FLUSH_SECONDS = 1.8, 0.1
# The runs of a sweep share a collector. For this long after it has failed one, the others do not warn of it
# again, and for this long after one has waited for it in vain, they hardly wait.
_QUIET_SECONDS = 60
_failed_at: dict[str, float] = {}
_waited_at: dict[str, float] = {}


class Telemetry:
    def __init__(
        self, settings: Settings, file: AgentFile, warn: Callable[[str], None], sweep: SweepSource | None = None
    ) -> None:
        self._settings, self._file, self._warn, self._sweep = settings, file, warn, sweep
        # Each exporter, with the function that sends its last data.
        self._exporters: dict[QuietExporter, Callable[[], object]] = {}
        self._listeners: list[Listener] = []
        self._warned = False

    def __call__(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)
        if isinstance(event, DetailEvent):
            return
        if isinstance(event, RunStarted | JobStarted):
            self._start(event)
        elif isinstance(event, SweepStarted) and self._sweep:
            if meter := self._meter(self._resource(event)):
                self._listeners.append(SweepMeters(event, meter, self._sweep))
        elif isinstance(event, RunCompleted | JobCompleted | SweepCompleted | RunPaused | Failed):
            self._listeners = []
        else:
            self._warn_of_failure()

    def close(self) -> None:
        """The SDK would wait 30 s for a collector that hangs, so it shuts down on threads that can be left behind."""
        started = time.monotonic()
        threads = {exporter: Thread(target=finish, daemon=True) for exporter, finish in self._exporters.items()}
        for thread in threads.values():
            thread.start()
        timeouts = {each: _SHORT_FLUSH_SECONDS if _lately(_waited_at, each) else _FLUSH_SECONDS for each in threads}
        for exporter, thread in threads.items():
            thread.join(max(0.0, started + timeouts[exporter] - time.monotonic()))
            if thread.is_alive():
                exporter.failed = True
                exporter.shutdown()
                if timeouts[exporter] == _FLUSH_SECONDS:
                    _waited_at[exporter.destination.endpoint] = time.monotonic()
        self._warn_of_failure()

    def _resource(self, start: RunStarted | JobStarted | SweepStarted) -> Resource:
        # The same after a resume, so that each total stays one series.
        instance = f"driver-{digest(start.run_id, start.started_at)[:12]}"
        return Resource({**self._settings.resource, "service.version": __version__, "service.instance.id": instance})

    def _start(self, event: RunStarted | JobStarted) -> None:
        settings, resource = self._settings, self._resource(event)
        if to := settings.traces:
            size = min(settings.batch_size, settings.queue_size)
            kept = ResendingExporter(to, size, Path(event.folder) if isinstance(event, RunStarted) else None)
            steps = BatchSpanProcessor(kept, _STEP_QUEUE_SIZE, schedule_delay_millis=0, max_export_batch_size=size)
            detail = BatchSpanProcessor(sampled := QuietExporter(to), settings.queue_size, settings.span_millis, size)
            self._exporters |= {kept: steps.shutdown, sampled: detail.shutdown}
            changes = ChangeDescriber(self._file)
            self._listeners.append(Spans(event, resource, steps, detail, changes, settings.sample_rate))
        if meter := self._meter(resource):
            self._listeners.append(Meters(event, meter))

    def _meter(self, resource: Resource) -> Meter | None:
        if not (to := self._settings.metrics):
            return None
        reader = PeriodicExportingMetricReader(exporter := QuietExporter(to), self._settings.metric_millis)
        provider = MeterProvider([reader], resource, AlwaysOffExemplarFilter(), shutdown_on_exit=False)
        self._exporters[exporter] = provider.shutdown
        return provider.get_meter("evaltune")

    def _warn_of_failure(self) -> None:
        failed = [exporter for exporter in self._exporters if exporter.failed]
        if failed and not self._warned and not any(_lately(_failed_at, exporter) for exporter in failed):
            to, cause = failed[0].destination, next((s for each in failed for s in each.statuses), "no answer")
            self._warn(
                f"Telemetry did not reach the collector at {to.address} over {'gRPC' if to.grpc else 'HTTP'} "
                f"({cause}). The results are not affected."
            )
        self._warned |= bool(failed)
        _failed_at.update({exporter.destination.endpoint: time.monotonic() for exporter in failed})


def _lately(times: dict[str, float], exporter: QuietExporter) -> bool:
    return time.monotonic() - times.get(exporter.destination.endpoint, -float("inf")) < _QUIET_SECONDS
