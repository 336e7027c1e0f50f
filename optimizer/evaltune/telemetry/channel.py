"""One signal's way to the collector: an exporter, and a thread that keeps it away from the run."""

import logging
import re
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

from evaltune.telemetry.settings import Destination

_EXPORTERS = {"traces": ("trace_exporter", "OTLPSpanExporter"), "metrics": ("metric_exporter", "OTLPMetricExporter")}
_STATUS = re.compile(r"code: (?:StatusCode\.)?([0-9]{3}|[A-Z_]+),")


class Channel(threading.Thread):
    """Calls `flush` every `seconds`, when woken, and once more at the end. A collector can hang only this."""

    def __init__(self, destination: Destination, seconds: float, flush: Callable[[], None]) -> None:
        super().__init__(name=f"evaltune-{destination.signal}", daemon=True)
        self.destination, self._seconds, self._flush = destination, seconds, flush
        self._exporter = _exporter(destination)
        self._woken = threading.Event()
        self._ending = self._abandoned = False
        self.failed = False
        # The collector's last refusal, such as 401 or UNAVAILABLE.
        self.status: str | None = None

    def run(self) -> None:
        last = False
        while not last:
            self._woken.wait(self._seconds)
            self._woken.clear()
            last = self._ending
            self._flush()

    def send(self, data: Any) -> bool:
        try:
            sent = not self._abandoned and self._exporter.export(data).name == "SUCCESS"
        except Exception:
            sent = False
        self.failed |= not sent
        return sent

    def wake(self) -> None:
        self._woken.set()

    def end(self) -> None:
        self._ending = True
        self.wake()

    def close(self, patience: float) -> None:
        if self.is_alive():
            self.join(patience)
        self.failed |= self.is_alive()
        self._abandoned = True
        self._exporter.shutdown()


def _exporter(to: Destination) -> Any:
    package = f"opentelemetry.exporter.otlp.proto.{'grpc' if to.grpc else 'http'}"
    module, name = _EXPORTERS[to.signal]
    for logger in (f"{package}.{module}", f"{package}.exporter"):
        logging.getLogger(logger).addFilter(_keep_quiet)
    compressions = import_module("grpc" if to.grpc else package).Compression
    return getattr(import_module(f"{package}.{module}"), name)(
        endpoint=to.endpoint,
        headers=dict(to.headers),
        timeout=to.timeout,
        compression=compressions["NoCompression" if to.compression == "none" else to.compression.title()],
        **({"insecure": to.insecure} if to.grpc else {}),
    )


def _keep_quiet(record: logging.LogRecord) -> bool:
    """The exporters log every retry. Ours give one warning instead, and the user's own are left alone."""
    channel = threading.current_thread()
    if not isinstance(channel, Channel):
        return True
    # A request that is cancelled was given up by us.
    if (status := _STATUS.search(record.getMessage())) and status[1] != "CANCELLED":
        channel.status = status[1]
    return False
