"""What a command reports as it works. One stream feeds the terminal, the run folder, telemetry and `on_event`.

docs/events.md describes each event.
"""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, ClassVar, TypeVar, dataclass_transform

SCHEMA = "evaltune.progress/v1"
Json = Mapping[str, Any]
_ENVELOPE = ("schema", "event", "time", "spent", "job", "run_id")


@dataclass(frozen=True, kw_only=True)
class Event:
    name: ClassVar[str]
    # When it first happened, in seconds since 1970.
    time: float = field(default_factory=time.time)
    # An earlier process emitted this already, and a resume is passing through it again.
    replayed: bool = False
    # The `calls` and `usd` paid so far.
    spent: Mapping[str, float] | None = None
    # Set on the first and last events of a run or job, and on all events of a sweep's runs.
    run_id: str | None = None

    @property
    def data(self) -> Json:
        """The event's own fields by name, without the optional ones that are not set."""
        own = (each for each in fields(self) if each.name not in ("time", "replayed", "spent"))
        values = ((each, getattr(self, each.name)) for each in own)
        return {each.name: value for each, value in values if value is not None or each.default is not None}

    def as_json(self) -> dict[str, Any]:
        spent = {"spent": self.spent} if self.spent else {}
        return {"schema": SCHEMA, "event": self.name, "time": self.time, **self.data, **spent}


class DetailEvent(Event):
    """For progress and telemetry, and never written out. Its fields are internal, and can change."""


_E = TypeVar("_E", bound=Event)
_KINDS: list[type[Event]] = []


@dataclass_transform(frozen_default=True, kw_only_default=True)
def named(name: str) -> Callable[[type[_E]], type[_E]]:
    """Makes a class of events a frozen dataclass, and gives it its name in the JSON stream."""

    def define(kind: type[_E]) -> type[_E]:
        kind.name = name
        _KINDS.append(kind)
        return dataclass(frozen=True, kw_only=True)(kind)

    return define


@named("run_started")
class RunStarted(Event):
    agent: str
    sweep: str | None
    variant: str | None = None
    resumed: bool
    max_cycles: int | None
    axes: Json
    loss_weights: Mapping[str, float]
    cases: Mapping[str, int]
    caps: Mapping[str, float]
    calls: int
    usd: float
    tokens: Mapping[str, int]
    folder: str
    stopped_at: Sequence[float]
    started_at: str
    minutes: float
    paid: Sequence[Json]


@named("calibrated")
class Calibrated(Event):
    judges: Mapping[str, Json] | None
    min_delta: float | None = None


@named("judge_drift")
class JudgeDrift(Event):
    cycle: int
    phase: str
    drift: Mapping[str, float]


@named("baseline_started")
class BaselineStarted(Event):
    pass


@named("baseline")
class BaselineCompleted(Event):
    loss: float
    cases: int
    metrics: Mapping[str, float]


@named("cycle_started")
class CycleStarted(Event):
    cycle: int
    of: int | None


@named("cycle_completed")
class CycleCompleted(Event):
    cycle: int
    accepted: int
    best_loss: float
    stop_reason: str | None


@named("phase_started")
class PhaseStarted(Event):
    cycle: int
    phase: str


@named("phase_completed")
class PhaseCompleted(Event):
    cycle: int
    phase: str
    trials: int
    accepted: int


@named("propose_started")
class ProposeStarted(Event):
    cycle: int
    phase: str
    wave: int


@named("proposed")
class ProposeCompleted(Event):
    cycle: int
    phase: str
    wave: int
    proposals: int


@named("trial_started")
class TrialStarted(Event):
    trial_id: int
    cycle: int
    phase: str
    params: Json
    textual_axis: str | None
    gradient: str | None
    edit_summary: str | None


@named("trial")
class TrialCompleted(Event):
    trial_id: int
    cycle: int
    phase: str
    outcome: str
    accepted: bool
    loss: float | None
    gain: float | None
    gain_error: float | None
    standing: float | None
    saving: float | None = None
    cases: int
    failed: int
    calls: int
    usd: float
    patch: Json
    params: Json
    textual_axis: str | None
    gradient: str | None
    edit_summary: str | None
    pasted_cases: Sequence[str]
    error: str | None
    baseline_loss: float
    best_loss: float


@named("gate_started")
class GateStarted(Event):
    look: int
    cases: int


@named("test_started")
class TestStarted(Event):
    look: int
    cases: int


@dataclass(frozen=True, kw_only=True)
class _HeldOutResult(Event):
    cases: int
    clusters: int
    gain: float
    low: float
    high: float
    original: Json
    lead: Json
    guards: Sequence[Json]


@named("gate")
class GateCompleted(_HeldOutResult):
    look: int
    patch: Json
    alpha: float
    p_value: float
    passed: bool
    quarantined: bool
    train_gain: float
    saving: float | None = None


@named("test")
class TestCompleted(_HeldOutResult):
    pass


@named("run_completed")
class RunCompleted(Event):
    verdict: str
    stop_reason: str
    accepted: int
    cycles: int
    calls: int
    usd: float
    tokens: Mapping[str, int]
    test: Json
    losses: Json
    baseline_loss: float | None
    best_loss: float | None
    artifacts: Mapping[str, str]


@named("run_paused")
class RunPaused(Event):
    pass


@named("job_started")
class JobStarted(Event):
    job: str
    agent: str
    sweep: str | None = None
    caps: Mapping[str, float]
    started_at: str
    minutes: float
    paid: Sequence[Json]


@named("job_completed")
class JobCompleted(Event):
    job: str
    agent: str


@named("job_started")
class SweepStarted(Event):
    job: str = "sweep"
    sweep: str
    runs: Sequence[str]
    caps: Mapping[str, float]
    started_at: str
    minutes: float


@named("sweep_run")
class SweepRunChanged(Event):
    state: str
    verdict: str | None
    error: str | None
    calls: int
    usd: float


@named("job_completed")
class SweepCompleted(Event):
    summary: Json

    @property
    def data(self) -> Json:
        return {"job": "sweep", "run_id": self.run_id, **self.summary}


@named("notice")
class Notice(Event):
    message: str
    warning: bool


@named("error")
class Failed(Event):
    message: str
    fatal: bool = True
    kind: str


def event_of(row: Json) -> Event | None:
    """The reverse of `as_json`. None for an event that only another version knows, whose fields may also differ."""
    if row.get("job") == "sweep" and row["event"] == SweepCompleted.name:
        row = {**row, "summary": {key: value for key, value in row.items() if key not in _ENVELOPE}}
    # A sweep's events have the names of a job's, and are defined after them.
    kinds = reversed(_KINDS) if row.get("job") == "sweep" else _KINDS
    kind = next((kind for kind in kinds if kind.name == row["event"]), None)
    if not kind:
        return None
    required: dict[str, Any] = {each.name: None for each in fields(kind) if each.default is MISSING}
    return kind(**required | {each.name: row[each.name] for each in fields(kind) if each.name in row})


Listener = Callable[[Event], None]


def guarded(listener: Listener) -> Listener:
    """A listener that raises must not end work that is being paid for. Its first error is logged."""
    logged = False

    def listen(event: Event) -> None:
        nonlocal logged
        try:
            listener(event)
        except Exception:
            if not logged:
                message = "on_event raised on the event '%s'. The work goes on, and further errors are not shown."
                logging.getLogger("evaltune").exception(message, event.name)
            logged = True

    return listen


class Events:
    """Sends each event to the listeners, in their order."""

    def __init__(self, listeners: Iterable[Listener] = (), earlier: Iterable[Json] = ()) -> None:
        """`earlier` are the rows that the run's earlier processes logged."""
        self.listeners = list(listeners)
        self.spent: Callable[[], Mapping[str, float] | None] = lambda: None
        # When an error, an interrupt or a pause ended an earlier process. A kill leaves no such time.
        self.stopped_at: list[float] = []
        # The time of each event that happens once in a run's life, however many processes work on it.
        self._earlier: dict[tuple[Any, ...], float] = {}
        working = False
        for row in earlier:
            if row["event"] == RunStarted.name:
                working = True
            elif row["event"] in (RunPaused.name, Failed.name):
                self.stopped_at += [row["time"]] * working
                working = False
            elif row["event"] != Notice.name:
                self._earlier[_identity(row["event"], row)] = row["time"]

    def emit(self, event: Event) -> None:
        if not self.listeners:
            return
        if not isinstance(event, DetailEvent):
            first = self._earlier.get(_identity(event.name, vars(event)))
            event = replace(event, time=first or event.time, replayed=first is not None, spent=self.spent())
        for listener in self.listeners:
            listener(event)

    def notice(self, message: str, *, warning: bool = False) -> None:
        self.emit(Notice(message=message, warning=warning))


def _identity(name: str, data: Json) -> tuple[Any, ...]:
    return (name, *(data.get(key) for key in ("cycle", "phase", "trial_id", "wave", "look")))
