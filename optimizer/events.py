"""The one stream that feeds the terminal, the run folder and telemetry."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

SCHEMA = "evaltune.progress/v1"

# Emitted once for each call or rollout: for meters and spans, never written out.
DETAIL_EVENTS = frozenset({"call", "rollout"})
# Emitted by each process that works on a run. All others happen once in a run's life.
SESSION_EVENTS = frozenset({"run_started", "notice", "error"})

_IDENTIFYING_FIELDS = ("cycle", "phase", "trial_id", "wave", "look")


@dataclass(frozen=True, slots=True)
class Event:
    name: str
    data: Mapping[str, Any]
    time: float
    # An earlier process emitted this already, and a resume is passing through it again.
    replayed: bool = False

    def as_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, "event": self.name, "time": self.time, **self.data}


Listener = Callable[[Event], None]


class Events:
    def __init__(self, listeners: Iterable[Listener] = (), earlier: Iterable[Mapping[str, Any]] = ()) -> None:
        self.listeners = list(listeners)
        self._earlier = {
            _identity(row["event"], row) for row in earlier if row["event"] not in SESSION_EVENTS
        }

    def emit(self, name: str, /, **data: Any) -> None:
        if self.listeners:
            replayed = name not in DETAIL_EVENTS and _identity(name, data) in self._earlier
            event = Event(name, data, time.time(), replayed)
            for listener in self.listeners:
                listener(event)

    def notice(self, message: str, *, warning: bool = False) -> None:
        self.emit("notice", message=message, warning=warning)


def _identity(name: str, data: Mapping[str, Any]) -> tuple[Any, ...]:
    return (name, *(data.get(field) for field in _IDENTIFYING_FIELDS))
