"""Turns the event stream into metrics.

A measurement costs the SDK microseconds of CPU, and a call would make eight. So the run adds to plain
numbers, which observable instruments read at each export. Only the histograms are recorded as they happen.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from evaltune import events
from evaltune.gateway.events import CallAttempted, CallsSettled, RolloutCompleted
from evaltune.models.calls import Bill, Fault, Usage
from evaltune.telemetry.attributes import public_name

# name: (kind, unit, labels, description). Prometheus leaves a unit in braces out of the name.
INSTRUMENTS = {
    "calls": ("counter", "{call}", ("role", "model", "phase"), "Billed calls"),
    "spend": ("counter", "{USD}", ("role", "model", "phase"), "Dollars paid"),
    "tokens": ("counter", "{token}", ("role", "model", "bucket"), "Tokens billed; each is in one bucket"),
    "attempts": ("counter", "{attempt}", ("model", "result"), "Tries at a call, by how they ended"),
    "trials": ("counter", "{trial}", ("phase", "outcome"), "Trials logged"),
    "cycles": ("counter", "{cycle}", (), "Cycles completed"),
    "call.duration": ("histogram", "s", ("role", "model"), "Time of a call that was answered"),
    "trial.duration": ("histogram", "s", ("phase",), "Time of a trial"),
    "trial.loss": ("gauge", "{loss}", ("phase", "slot"), "A trial's loss, sent once"),
    "best_loss": ("gauge", "{loss}", (), "The lead's loss on train"),
    "baseline_loss": ("gauge", "{loss}", (), "The original's loss on train"),
    "improvement": ("gauge", "{loss}", ("split",), "The original's loss minus the lead's; unpaired on train"),
    "budget.limit": ("gauge", "{amount}", ("cap",), "A cap"),
    "budget.used": ("gauge", "{amount}", ("cap",), "What has been paid toward that cap"),
    "workers": ("gauge", "{worker}", (), "Live workers"),
    "judge.drift": ("gauge", "{score}", ("metric",), "How far a judge has moved since calibration"),
    "active": ("gauge", "{run}", (), "1 until the run ends or stops"),
    "last_progress": ("gauge", "s", (), "When the last answer or step came, in seconds since 1970"),
}
# A wave's trials end together, so each takes one of a fixed number of series in turn.
SLOTS = 32
_BOUNDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 900, 3600)
_RESULTS = ("ok", *(fault.value for fault in Fault))
_TOTALS = {"max_calls": "calls", "max_usd": "spend", "max_tokens": "tokens"}

Labels = tuple[str, ...]
_Values = dict[str, defaultdict[Labels, float]]


class Meters:
    def __init__(self, start: events.RunStarted | events.JobStarted, meter: Meter) -> None:
        self._start = start
        self._run = {key: start.data[key] for key in ("run_id", "agent", "sweep") if start.data.get(key)}
        if start.sweep:
            self._run["variant"] = start.data.get("variant") or start.data["job"]
        self._values: _Values = {name: defaultdict(int) for name in INSTRUMENTS}
        self._set_totals(start.paid)
        # What the caps count beyond what was paid: the reservations that earlier processes left open.
        self._open = {
            f"max_{unit}": (start.spent or {}).get(unit, 0) - sum(row[unit] for row in start.paid)
            for unit in ("calls", "usd")
        }
        self._trials_started: dict[int, float] = {}
        for name, value in {"active": 1, "workers": 0, "last_progress": start.time}.items():
            self._set(name, value)
        for cap, limit in start.caps.items():
            self._set("budget.limit", float(limit), cap)
        self._histograms = {}
        for name, (kind, unit, _, description) in INSTRUMENTS.items():
            if kind == "histogram":
                self._histograms[name] = meter.create_histogram(
                    f"evaltune.{name}", unit, description, explicit_bucket_boundaries_advisory=_BOUNDS
                )
            elif kind == "counter":
                meter.create_observable_counter(f"evaltune.{name}", [partial(self._observe, name)], unit, description)
            else:
                meter.create_observable_gauge(f"evaltune.{name}", [partial(self._observe, name)], unit, description)

    def __call__(self, event: events.Event) -> None:
        match event:
            case CallAttempted():
                self._on_call(event)
            case CallsSettled():
                self._set_totals(event.paid)
                self._open = {}
            case events.RunCompleted() | events.JobCompleted() | events.RunPaused() | events.Failed():
                if isinstance(event, events.RunCompleted) and None not in (train := event.losses["train"]).values():
                    self._set("baseline_loss", train["original"])
                    self._on_lead(train["lead"])
                self._set("workers", 0)
                self._set("active", 0)
            case _ if not isinstance(event, RolloutCompleted | events.Notice):
                self._set("last_progress", max(self._values["last_progress"][()], event.time))
                self._on_step(event)

    def _on_call(self, event: CallAttempted) -> None:
        role, model, fault = event.call.role, public_name(event.call.service.name), event.outcome.fault
        self._set("workers", event.workers)
        if (model, "ok") not in (attempts := self._values["attempts"]):
            # `rate` misses the first step of a series that is born above zero, as in a burst of failures.
            attempts.update({(model, result): 0 for result in _RESULTS})
        attempts[model, fault.value if fault else "ok"] += 1
        # A call that the user's program made has tokens and dollars, and is no call of its own.
        if event.bill.calls or event.bill.tokens:
            _add(self._values, role, model, event.scope.phase, event.bill)
        if not fault:
            self._set("last_progress", event.time)
            self._record("call.duration", event.outcome.seconds, role, model)

    def _on_step(self, event: events.Event) -> None:
        match event:
            case events.BaselineCompleted():
                self._set("baseline_loss", event.loss)
                self._on_lead(event.loss)
            case events.TrialStarted():
                self._trials_started[event.trial_id] = event.time
            case events.TrialCompleted():
                self._values["trials"][event.phase, event.outcome] += 1
                started = self._trials_started.pop(event.trial_id)
                if not event.replayed:
                    # The time between two processes is no part of a trial.
                    started = max(started, self._start.time)
                    self._set("trial.loss", event.loss, event.phase, str(event.trial_id % SLOTS))
                self._record("trial.duration", max(0.0, event.time - started), event.phase)
                self._on_lead(event.best_loss)
            case events.CycleCompleted():
                self._values["cycles"][()] += 1
                self._on_lead(event.best_loss)
            case events.GateCompleted():
                self._set("improvement", event.gain, "validation")
            case events.TestCompleted():
                self._set("improvement", event.gain, "test")
            case events.JudgeDrift():
                for metric, drift in event.drift.items():
                    self._set("judge.drift", drift, metric)

    def _on_lead(self, loss: float) -> None:
        self._set("best_loss", loss)
        self._set("improvement", self._values["baseline_loss"].get((), loss) - loss, "train")

    def _set(self, name: str, value: float | None, *labels: str) -> None:
        if value is not None:
            self._values[name][labels] = value

    def _record(self, name: str, seconds: float, *labels: str) -> None:
        self._histograms[name].record(seconds, self._labels(name, labels))

    def _set_totals(self, paid: Sequence[events.Json]) -> None:
        """Added up aside, so that an export never sees a total fall."""
        totals: _Values = {name: defaultdict(int) for name in _TOTALS.values()}
        for row in paid:
            bill = Bill(row["calls"], Usage(**row["tokens"]), row["usd"])
            _add(totals, row["role"], public_name(row["service"]), row["phase"], bill)
        self._values |= totals

    def _observe(self, name: str, _: CallbackOptions) -> Iterator[Observation]:
        """Runs on the exporting thread, so it reads copies."""
        values = dict(self._values[name])
        if name == "budget.used":
            values = {(cap,): float(self._used(cap)) for cap in self._start.caps}
        for labels, value in values.items():
            yield Observation(value, self._labels(name, labels))
            if name == "trial.loss":
                del self._values[name][labels]

    def _used(self, cap: str) -> float:
        if cap == "max_minutes":
            return self._start.minutes + (time.time() - self._start.time) / 60
        return sum(self._values[_TOTALS[cap]].copy().values()) + self._open.get(cap, 0)

    def _labels(self, name: str, values: Labels) -> dict[str, str]:
        # On each point, because Prometheus keeps a resource's attributes in a series apart.
        return self._run | dict(zip(INSTRUMENTS[name][2], values, strict=True))


def _add(totals: _Values, role: str, model: str, phase: str, bill: Bill) -> None:
    totals["calls"][role, model, phase] += bill.calls
    totals["spend"][role, model, phase] += float(bill.usd)
    for bucket, count in zip(Usage._fields, bill.usage, strict=True):
        totals["tokens"][role, model, bucket] += count
