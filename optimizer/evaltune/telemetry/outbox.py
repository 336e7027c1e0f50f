"""Spans on their way out. Those of the search are kept until the collector has them, across resumes too."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from opentelemetry.sdk.trace import ReadableSpan

from evaltune.telemetry.channel import Channel
from evaltune.telemetry.settings import Destination, Settings

# In the run folder: `+id` as a span leaves, and `-id` if it turns out not to have arrived.
RECEIPTS = ".spans"


class Outbox:
    def __init__(self, destination: Destination, settings: Settings) -> None:
        self.channel = Channel(destination, settings.span_seconds, self._flush)
        self._batch_size = min(settings.batch_size, settings.queue_size)
        self._kept: deque[ReadableSpan] = deque()
        self._detail: deque[ReadableSpan] = deque(maxlen=settings.queue_size)
        self._receipts: Path | None = None
        self._delivered: set[str] = set()
        self._in_flight: Sequence[ReadableSpan] = ()

    def keep_receipts(self, folder: Path) -> None:
        self._receipts = folder / RECEIPTS
        if self._receipts.exists():
            last = {mark[1:]: mark[0] for mark in self._receipts.read_text().split()}
            self._delivered = {name for name, sign in last.items() if sign == "+"}

    def keep(self, span: ReadableSpan) -> None:
        if _name(span) not in self._delivered:
            self._kept.append(span)
            self.channel.wake()

    def offer(self, spans: Iterable[ReadableSpan]) -> None:
        """For rollouts and calls, of which the oldest give way when the collector cannot keep up."""
        self._detail.extend(spans)
        if len(self._detail) >= self._batch_size:
            self.channel.wake()

    def give_up(self) -> None:
        """What a hanging collector has not confirmed is left for a resume to send."""
        self._note("-", self._in_flight)

    def _flush(self) -> None:
        while self._kept or self._detail:
            if not (self._send_kept() if self._kept else self.channel.send(self._take(self._detail))):
                return

    def _send_kept(self) -> bool:
        self._in_flight = batch = self._take(self._kept)
        # Noted first, so that a kill can lose the one request that is leaving, and can repeat nothing.
        self._note("+", batch)
        sent = self.channel.send(batch)
        if not sent:
            self._note("-", batch)
            self._kept.extendleft(reversed(batch))
        self._in_flight = ()
        return sent

    def _take(self, queue: deque[ReadableSpan]) -> list[ReadableSpan]:
        return [queue.popleft() for _ in range(min(len(queue), self._batch_size))]

    def _note(self, sign: str, spans: Sequence[ReadableSpan]) -> None:
        if self._receipts and spans:
            # A full disk is for the ledger to report.
            with suppress(OSError), self._receipts.open("a") as file:
                file.write("".join(f"\n{sign}{_name(span)}" for span in spans))


def _name(span: ReadableSpan) -> str:
    return f"{span.context.span_id:016x}"
