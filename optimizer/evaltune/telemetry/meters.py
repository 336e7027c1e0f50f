"""Turns the event stream into metrics.

The SDK's instruments cost tens of microseconds for each measurement, and a call makes several. So the
run only adds to plain numbers here, and the channel's thread turns them into data points.
"""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import add
from typing import Any

from opentelemetry.sdk.metrics import export as otel
from opentelemetry.sdk.resources import Resource

from evaltune.events import CLOSING_EVENTS, Event
from evaltune.models.calls import Bill, Fault, Usage
from evaltune.telemetry.attributes import public_name
from evaltune.telemetry.spans import SCOPE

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
_CUMULATIVE = otel.AggregationTemporality.CUMULATIVE

Labels = tuple[str, ...]


class Meters:
    def __init__(self, start: Event, resource: Resource) -> None:
        data = start.data
        self._resource, self._started = resource, start.time
        self._run = {key: str(data[key]) for key in ("run_id", "agent", "sweep") if data.get(key)}
        self._caps, self._minutes_before = data["caps"], data["minutes"]
        self._values: dict[str, dict[Labels, float]] = {name: defaultdict(int) for name in INSTRUMENTS}
        # The count in each bucket, and then the sum.
        self._durations: dict[str, dict[Labels, list[float]]] = {"call.duration": {}, "trial.duration": {}}
        # Calls, the four buckets of tokens and dollars, starting from what earlier processes paid.
        self._paid = _totals(data["paid"])
        # What the caps count beyond that: the reservations that earlier processes left open.
        self._open = {
            f"max_{unit}": (start.spent or {}).get(unit, 0) - sum(row[unit] for row in data["paid"])
            for unit in ("calls", "usd")
        }
        self._trials_started: dict[int, float] = {}
        self._progressed, self._workers = start.time, 0
        self._set("active", 1)

    def __call__(self, event: Event) -> None:
        if event.name == "call":
            self._on_call(event)
        elif event.name == "settled":
            self._paid, self._open = _totals(event.data["paid"]), {}
        elif event.name in CLOSING_EVENTS:
            self._workers = 0
            self._on_result(event.data.get("losses", {}))
            self._set("active", 0)
        elif event.name not in ("rollout", "notice"):
            self._progressed = max(self._progressed, event.time)
            self._on_step(event)

    def collect(self) -> otel.MetricsData:
        now = time.time()
        self._add_up(now)
        times = int(self._started * 1e9), int(now * 1e9)
        metrics = []
        for name, (kind, unit, _, description) in INSTRUMENTS.items():
            if kind == "histogram":
                data: Any = otel.Histogram(list(self._histograms(name, *times)), _CUMULATIVE)
            else:
                values = self._values[name].copy()
                points = [otel.NumberDataPoint(self._labels(name, k), *times, v) for k, v in values.items()]
                data = otel.Sum(points, _CUMULATIVE, True) if kind == "counter" else otel.Gauge(points)
                for key in values if name == "trial.loss" else ():
                    del self._values[name][key]
            if data.data_points:
                metrics.append(otel.Metric(f"evaltune.{name}", description, unit, data))
        return otel.MetricsData([otel.ResourceMetrics(self._resource, [otel.ScopeMetrics(SCOPE, metrics, "")], "")])

    def _on_call(self, event: Event) -> None:
        data = event.data
        call, outcome, attempts = data["call"], data["outcome"], self._values["attempts"]
        model, self._workers = public_name(call.service.name), data["workers"]
        if (model, "ok") not in attempts:
            # `rate` misses the first step of a series that is born above zero, as in a burst of failures.
            attempts.update({(model, result): 0 for result in _RESULTS})
        attempts[model, outcome.fault.value if outcome.fault else "ok"] += 1
        if data["bill"].calls:
            _pay(self._paid, (call.role, model, data["scope"].phase), data["bill"])
        if not outcome.fault:
            self._progressed = event.time
            self._time("call.duration", (call.role, model), outcome.seconds)

    def _on_step(self, event: Event) -> None:
        name, data = event.name, event.data
        if name == "baseline":
            self._set("baseline_loss", data["loss"])
            self._on_lead(data["loss"])
        elif name == "trial_started":
            self._trials_started[data["trial_id"]] = event.time
        elif name == "trial":
            self._on_trial(event)
        elif name == "cycle_completed":
            self._values["cycles"][()] += 1
            self._on_lead(data["best_loss"])
        elif name in ("gate", "test"):
            self._set("improvement", data["gain"], "test" if name == "test" else "validation")
        elif name == "judge_drift":
            for metric, drift in data["drift"].items():
                self._set("judge.drift", drift, metric)

    def _on_trial(self, event: Event) -> None:
        data, started = event.data, self._trials_started.pop(event.data["trial_id"])
        self._values["trials"][data["phase"], data["outcome"]] += 1
        # The time between two processes is no part of a trial.
        started = started if event.replayed else max(started, self._started)
        self._time("trial.duration", (data["phase"],), max(0.0, event.time - started))
        if not event.replayed:
            self._set("trial.loss", data["loss"], data["phase"], str(data["trial_id"] % SLOTS))
        self._on_lead(data["best_loss"])

    def _on_lead(self, loss: float) -> None:
        self._set("best_loss", loss)
        self._set("improvement", self._values["baseline_loss"].get((), loss) - loss, "train")

    def _on_result(self, losses: Mapping[str, Any]) -> None:
        if (train := losses.get("train")) and None not in train.values():
            self._set("baseline_loss", train["original"])
            self._on_lead(train["lead"])

    def _set(self, name: str, value: float | None, *labels: str) -> None:
        if value is not None:
            self._values[name][labels] = value

    def _time(self, name: str, labels: Labels, seconds: float) -> None:
        series = self._durations[name]
        counts = series.get(labels) or series.setdefault(labels, [0] * (len(_BOUNDS) + 2))
        counts[bisect_left(_BOUNDS, seconds)] += 1
        counts[-1] += seconds

    def _add_up(self, now: float) -> None:
        values, tokens = self._values, defaultdict[Labels, float](int)
        for (role, model, phase), (calls, *usage, usd) in self._paid.copy().items():
            values["calls"][role, model, phase], values["spend"][role, model, phase] = calls, usd
            for bucket, count in zip(Usage._fields, usage, strict=True):
                tokens[role, model, bucket] += count
        values["tokens"] = tokens
        used = {
            "max_usd": sum(values["spend"].values()),
            "max_calls": sum(values["calls"].values()),
            "max_tokens": sum(tokens.values()),
            "max_minutes": self._minutes_before + (now - self._started) / 60,
        }
        for cap, limit in self._caps.items():
            self._set("budget.limit", float(limit), cap)
            self._set("budget.used", float(used[cap] + self._open.get(cap, 0)), cap)
        self._set("workers", self._workers)
        self._set("last_progress", self._progressed)

    def _histograms(self, name: str, start: int, now: int) -> Iterator[otel.HistogramDataPoint]:
        for labels, (*counts, total) in self._durations[name].copy().items():
            buckets = list(map(int, counts))
            yield otel.HistogramDataPoint(
                self._labels(name, labels), start, now, sum(buckets), total, buckets, _BOUNDS, None, None
            )

    def _labels(self, name: str, values: Sequence[str]) -> dict[str, str]:
        # On each point, because Prometheus keeps a resource's attributes in a series apart.
        return self._run | dict(zip(INSTRUMENTS[name][2], values, strict=True))


def _totals(rows: Sequence[Mapping[str, Any]]) -> dict[Labels, list[float]]:
    paid: dict[Labels, list[float]] = {}
    for row in rows:
        bill = Bill(row["calls"], Usage(**row["tokens"]), row["usd"])
        _pay(paid, (row["role"], public_name(row["service"]), row["phase"]), bill)
    return paid


def _pay(paid: dict[Labels, list[float]], purpose: Labels, bill: Bill) -> None:
    sums = paid.get(purpose) or paid.setdefault(purpose, [0, 0, 0, 0, 0, 0.0])
    sums[:] = map(add, sums, (bill.calls, *bill.usage, bill.usd))
