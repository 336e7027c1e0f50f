"""The OTLP exporters, wrapped so that a collector in trouble is noted instead of logged."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import Any

from opentelemetry.sdk.metrics.export import MetricExporter
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from evaltune.telemetry.settings import Destination

# In the run folder: `+id` as a span leaves, and `-id` if it turns out not to have arrived.
SENT_SPANS = ".spans"
_CLASSES = {"traces": ("trace_exporter", "OTLPSpanExporter"), "metrics": ("metric_exporter", "OTLPMetricExporter")}
# A request that is cancelled was given up by us.
_STATUS = re.compile(r"code: (?:StatusCode\.)?(?!CANCELLED)([0-9]{3}|[A-Z_]+),")
_captured: ContextVar[list[str] | None] = ContextVar("captured", default=None)


@contextmanager
def capturing_logs(statuses: list[str]) -> Iterator[None]:
    """The SDK logs each retry and each dropped span. Of ours only the status is kept; the user's are left alone."""
    token = _captured.set(statuses)
    try:
        yield
    finally:
        _captured.reset(token)


def _filter(record: logging.LogRecord) -> bool:
    if (statuses := _captured.get()) is not None:
        statuses[:] = _STATUS.findall(record.getMessage()) or statuses
    return statuses is None


class QuietExporter(SpanExporter, MetricExporter):
    """For either signal. Metrics stay cumulative, whatever the variables ask of the OTLP exporter."""

    def __init__(self, to: Destination) -> None:
        MetricExporter.__init__(self)
        self.destination, self.failed, self._closed = to, False, False
        # The collector's last refusal, such as 401 or UNAVAILABLE.
        self.statuses: list[str] = []
        package = f"opentelemetry.exporter.otlp.proto.{'grpc' if to.grpc else 'http'}"
        module, name = _CLASSES[to.signal]
        for logger in (f"{package}.{module}", f"{package}.exporter", "opentelemetry.sdk._shared_internal"):
            logging.getLogger(logger).addFilter(_filter)
        compressions = import_module("grpc" if to.grpc else package).Compression
        self._otlp = getattr(import_module(f"{package}.{module}"), name)(
            endpoint=to.endpoint,
            headers=dict(to.headers),
            timeout=to.timeout,
            compression=compressions["NoCompression" if to.compression == "none" else to.compression.title()],
            **({"insecure": to.insecure} if to.grpc else {}),
        )

    def export(self, *data: Any, **options: Any) -> Any:
        result = SpanExportResult.FAILURE
        with capturing_logs(self.statuses), suppress(Exception):
            result = self._otlp.export(*data)
        self.failed |= result.name != "SUCCESS"
        return result

    def force_flush(self, timeout_millis: float = 0) -> bool:
        return True

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        self._closed = True
        with capturing_logs([]):
            self._otlp.shutdown()


class ResendingExporter(QuietExporter):
    """Sends each span until the collector has it, and not again after that, across resumes too."""

    def __init__(self, to: Destination, batch_size: int, folder: Path | None) -> None:
        super().__init__(to)
        self._batch_size, self._sent_log = batch_size, folder and folder / SENT_SPANS
        marks = self._sent_log.read_text().split() if self._sent_log and self._sent_log.exists() else []
        self._signs = {mark[1:]: mark[0] for mark in marks}
        self._unconfirmed: list[ReadableSpan] = []

    def export(self, *data: Any, **options: Any) -> Any:
        self._unconfirmed += [span for span in data[0] if self._signs.get(_name(span)) != "+"]
        while not self._closed and (batch := self._unconfirmed[: self._batch_size]):
            # Noted first, so that a kill can lose the one request that is leaving, and can repeat nothing.
            self._note("+", batch)
            if super().export(batch) != SpanExportResult.SUCCESS:
                self._note("-", batch)
                return SpanExportResult.FAILURE
            del self._unconfirmed[: len(batch)]
        return SpanExportResult.SUCCESS

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        """What a hanging collector has not confirmed is left for a resume to send."""
        if not self._closed:
            super().shutdown()
            self._note("-", self._unconfirmed[: self._batch_size])

    def _note(self, sign: str, spans: Sequence[ReadableSpan]) -> None:
        if self._sent_log and spans:
            # A full disk is for the ledger to report.
            with suppress(OSError), self._sent_log.open("a") as file:
                file.write("".join(f"\n{sign}{_name(span)}" for span in spans))


def _name(span: ReadableSpan) -> str:
    return f"{span.context.span_id:016x}"
