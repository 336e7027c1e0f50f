"""A sweep's progress: a line for each run's turn for people, and every run's events for programs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from evaltune.errors import counted
from evaltune.events import Event, Events, Json, Listener, Notice, SweepStarted, guarded
from evaltune.gateway.budget import Spend
from evaltune.gateway.events import CallAttempted
from evaltune.report.terminal import JSON_STYLES, progress


class SweepProgress:
    def __init__(self, programs: Sequence[Listener], people: Sequence[Listener]) -> None:
        self._programs, self._people = programs, people
        self.events = Events([*programs, *people])
        self._warned: set[str] = set()

    def started(self, manifest: Json, paid: Spend) -> None:
        name, labels = manifest["sweep"], [run["label"] for run in manifest["runs"]]
        self.events.emit(
            SweepStarted(
                run_id=manifest["id"],
                sweep=name,
                runs=labels,
                caps=manifest["caps"],
                started_at=manifest["started_at"],
                minutes=paid.minutes,
            )
        )
        self.events.notice(f"{'Resuming' if paid.calls else 'Starting'} {name}: {counted(len(labels), 'run')}")

    def forward(self, run_id: str, event: Event) -> None:
        for listener in self._programs:
            listener(replace(event, run_id=run_id))
        warning = event.message if isinstance(event, Notice) and event.warning else None
        if isinstance(event, CallAttempted) or (warning and warning not in self._warned):
            for listener in self._people:
                listener(event)
        if warning:
            self._warned.add(warning)


@contextmanager
def sweep_progress(style: str | None, on_event: Listener | None) -> Iterator[SweepProgress]:
    own = [guarded(on_event)] if on_event else []
    with progress(style) as shown:
        yield SweepProgress([*own, *shown], []) if style in JSON_STYLES else SweepProgress(own, shown)
