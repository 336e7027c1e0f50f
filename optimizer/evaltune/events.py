"""The one stream that feeds the terminal, the run folder and telemetry."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

SCHEMA = "evaltune.progress/v1"

# For meters and spans, and never written out: each call and rollout, and the accounts at the end.
DETAIL_EVENTS = frozenset({"call", "rollout", "settled"})
# Emitted by each process that works on a run. All others happen once in a run's life.
SESSION_EVENTS = frozenset({"run_started", "run_paused", "notice", "error"})
# The first and the last event of a process's work on a run, or on a command that is not a run.
OPENING_EVENTS = frozenset({"run_started", "job_started"})
CLOSING_EVENTS = frozenset({"run_completed", "job_completed", "run_paused", "error"})

_IDENTIFYING_FIELDS = ("cycle", "phase", "trial_id", "wave", "look")


@dataclass(frozen=True, slots=True)
class Event:
    name: str
    data: Mapping[str, Any]
    # When it first happened, in seconds since 1970.
    time: float
    # An earlier process emitted this already, and a resume is passing through it again.
    replayed: bool = False
    # The `calls` and `usd` paid so far.
    spent: Mapping[str, float] | None = None

    def as_json(self) -> dict[str, Any]:
        spent = {"spent": self.spent} if self.spent else {}
        return {"schema": SCHEMA, "event": self.name, "time": self.time, **self.data, **spent}


Listener = Callable[[Event], None]


class Events:
    def __init__(self, listeners: Iterable[Listener] = (), earlier: Iterable[Mapping[str, Any]] = ()) -> None:
        """`earlier` are the rows that the run's earlier processes logged."""
        self.listeners = list(listeners)
        self.spent: Callable[[], Mapping[str, float] | None] = lambda: None
        # When an error, an interrupt or a pause ended an earlier process. A kill leaves no such time.
        self.stopped_at: list[float] = []
        self._earlier: dict[tuple[Any, ...], float] = {}
        working = False
        for row in earlier:
            if row["event"] not in SESSION_EVENTS:
                self._earlier[_identity(row["event"], row)] = row["time"]
            elif row["event"] == "run_started":
                working = True
            elif row["event"] in CLOSING_EVENTS and working:
                working = False
                self.stopped_at.append(row["time"])

    def emit(self, name: str, /, **data: Any) -> None:
        if not self.listeners:
            return
        if name in DETAIL_EVENTS:
            event = Event(name, data, time.time())
        else:
            first = self._earlier.get(_identity(name, data))
            event = Event(name, data, first or time.time(), first is not None, self.spent())
        for listener in self.listeners:
            listener(event)

    def notice(self, message: str, *, warning: bool = False) -> None:
        self.emit("notice", message=message, warning=warning)


def _identity(name: str, data: Mapping[str, Any]) -> tuple[Any, ...]:
    return (name, *(data.get(field) for field in _IDENTIFYING_FIELDS))
