"""Turns the event stream into one tree of spans for the whole life of a run.

Spans are written after the fact, from the times in the events. Their ids follow from the run and the
place in it, so a resume closes the very spans that a killed process left open.
"""

import random
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags

from evaltune.events import CLOSING_EVENTS, Event
from evaltune.spec.identity import digest
from evaltune.telemetry.attributes import Attributes, Changes, describe_call, figures
from evaltune.telemetry.outbox import Outbox

SCOPE = InstrumentationScope("evaltune")

# Tempo refuses a trace over 5 MB, and a span takes about 300 bytes. Later rollouts get linked traces.
MOST_DETAIL_IN_TRACE = 4000
# Rollouts and calls all get spans at first, and then this many a second, which bounds what tracing costs.
BURST, SPANS_A_SECOND = 2000, 40
_MOST_CALLS_OF_ROLLOUT = 200

# The event that opens a span: its name and its depth. Opening one closes any that is as deep.
_OPENERS = {
    "baseline_started": ("baseline", 1),
    "cycle_started": ("cycle", 1),
    "phase_started": ("phase", 2),
    "gate_started": ("gate", 2),
    "test_started": ("test", 1),
    "propose_started": ("propose", 3),
}
_CLOSERS = {
    "baseline": "baseline",
    "cycle_completed": "cycle",
    "phase_completed": "phase",
    "gate": "gate",
    "test": "test",
    "proposed": "propose",
}
_SAMPLED, _FINE = TraceFlags(TraceFlags.SAMPLED), Status()


class _Origin(Resource):
    """The encoder hashes each span's resource, which the SDK does by writing it out as JSON."""

    def __hash__(self) -> int:
        return id(self)


@dataclass
class _Open:
    name: str
    depth: int
    place: tuple[Any, ...]
    started: float
    attributes: Attributes
    parent: "_Open | None"


class Spans:
    def __init__(self, start: Event, resource: Resource, outbox: Outbox, changes: Changes, rate: float) -> None:
        data = start.data
        self._outbox, self._changes, self._rate = outbox, changes, rate
        self._origins = {"driver": _Origin(resource.attributes)}
        is_run = start.name == "run_started"
        # A one-off command keeps no log to pick its spans up from, so each process has its own trace.
        self.trace_id = int(digest(data["run_id"], data["started_at"] if is_run else start.time), 16)
        self._stops: Sequence[float] = data.get("stopped_at", ())
        self._run: Attributes = {"evaltune.run_id": data["run_id"]}
        if is_run:
            outbox.keep_receipts(Path(data["folder"]))
        began = min(start.time, datetime.fromisoformat(data["started_at"]).timestamp()) if is_run else start.time
        self._stack = [_Open(data.get("job", "run"), 0, (), began, figures(data), None)]
        self._trials: dict[int, _Open] = {}
        # The calls of each rollout under way, or None if it is not sampled.
        self._rollouts: dict[int, list[Event] | None] = {}
        self._in_trace = 2 * sum(row["calls"] for row in data["paid"]) if is_run else 0
        self._allowance, self._allowance_at = float(BURST), start.time
        # The search's own random numbers must not depend on whether it is traced.
        self._random = random.Random()

    def __call__(self, event: Event) -> None:
        name, data = event.name, event.data
        if name == "call":
            self._on_call(event)
        elif name == "rollout":
            if 2 * data["of"] > BURST:
                # The burst keeps small runs whole. A pass that it cannot cover is sampled evenly instead.
                self._allowance = min(self._allowance, SPANS_A_SECOND)
            if calls := self._rollouts.pop(data["scope"].rollout, None):
                self._write_rollout(calls, data["started"], event.time)
        elif name in _OPENERS:
            self._open(*_OPENERS[name], event)
        elif name in _CLOSERS:
            self._close(_CLOSERS[name], event)
        elif name == "trial_started":
            attributes = figures(data) | self._changes.of(data)
            trial = _Open("trial", 3, (data["trial_id"],), event.time, attributes, self._stack[-1])
            self._trials[data["trial_id"]] = trial
        elif name == "trial":
            self._write(self._trials.pop(data["trial_id"]), event.time, figures(data))
            if data["accepted"]:
                self._changes.lead = data["patch"]
        elif name in CLOSING_EVENTS:
            self._end(event)

    def _open(self, name: str, depth: int, event: Event) -> None:
        while self._stack[-1].depth >= depth:
            self._write(self._stack.pop(), event.time, {})
        place = tuple(event.data.get(key) for key in ("cycle", "phase", "wave", "look"))
        self._stack.append(_Open(name, depth, place, event.time, figures(event.data), self._stack[-1]))

    def _close(self, name: str, event: Event) -> None:
        if all(span.name != name for span in self._stack):
            # The last look can judge a sample that an earlier one has paid for.
            self._open(*_OPENERS[f"{name}_started"], event)
        self._write_cut_rollouts(event.time)
        while (span := self._stack.pop()).name != name:
            self._write(span, event.time, {})
        self._write(span, event.time, figures(event.data))

    def _end(self, event: Event) -> None:
        self._write_cut_rollouts(event.time)
        error = event.data["kind"] if event.name == "error" else None
        # Unless the run is over these stay open: the resume that logs a trial gives it its one span.
        for trial in self._trials.values() if event.name == "run_completed" else ():
            trial.name = "abandoned"
            self._write(trial, event.time, {})
        while self._stack:
            span = self._stack.pop()
            result = figures(event.data) if not self._stack else {}
            self._write(span, event.time, result | ({"error.type": error} if error else {}))

    def _context(self, span: _Open, at: float) -> SpanContext:
        """A stop closes the spans above the trials, so what carries on after it needs new ids."""
        name = ("trial",) if span.name in ("trial", "abandoned") else (span.name, bisect_left(self._stops, at))
        return self._ids(self.trace_id, int(digest(str(self.trace_id), name, span.place)[:16], 16))

    def _write(self, span: _Open, ended: float, result: Attributes) -> None:
        stops = [] if span.name == "trial" else [stop for stop in self._stops if stop < ended]
        parent = self._context(span.parent, ended) if span.parent else None
        if span.parent is None and stops:
            parent = self._context(span, stops[0])
        attributes = self._run | span.attributes | result
        self._outbox.keep(
            self._span(
                f"evaltune.{span.name}",
                self._context(span, ended),
                parent,
                (max([span.started, *stops]), ended),
                attributes,
            )
        )

    def _on_call(self, event: Event) -> None:
        number = event.data["scope"].rollout
        if number is None:
            if event.data["call"].role == "proposer" or self._admits(event.time):
                self._allowance -= 1
                trace_id, parent, links = self._attach(event, 1)
                self._outbox.offer([self._call_span(event, trace_id, parent, links)])
            return
        if number not in self._rollouts:
            self._rollouts[number] = [] if self._admits(event.time) else None
        if (calls := self._rollouts[number]) is not None and len(calls) < _MOST_CALLS_OF_ROLLOUT:
            self._allowance -= 1 if calls else 2
            calls.append(event)

    def _admits(self, now: float) -> bool:
        self._allowance = min(BURST, self._allowance + SPANS_A_SECOND * (now - self._allowance_at))
        self._allowance_at = now
        return self._allowance > 0 and self._random.random() < self._rate

    def _attach(self, call: Event, count: int) -> tuple[int, SpanContext | None, list[Link]]:
        """Where `count` spans of detail go: beneath their trial, or in a trace that links to it."""
        owner = self._context(self._trials.get(call.data["scope"].trial_id) or self._stack[-1], call.time)
        self._in_trace += count
        if self._in_trace <= MOST_DETAIL_IN_TRACE:
            return self.trace_id, owner, []
        return self._random.getrandbits(128), None, [Link(owner)]

    def _write_cut_rollouts(self, now: float) -> None:
        for calls in filter(None, self._rollouts.values()):
            self._write_rollout(calls, calls[0].time - calls[0].data["outcome"].seconds, now)
        self._rollouts.clear()

    def _write_rollout(self, calls: Sequence[Event], started: float, ended: float) -> None:
        scope = calls[0].data["scope"]
        trace_id, parent, links = self._attach(calls[0], 1 + len(calls))
        own = self._ids(trace_id, self._random.getrandbits(64))
        attributes = self._run | {"evaltune.phase": scope.phase, "evaltune.case_id": scope.case.id}
        if scope.trial_id:
            attributes["evaltune.trial_id"] = scope.trial_id
        rollout = self._span("evaltune.rollout", own, parent, (started, ended), attributes, links=links)
        self._outbox.offer([rollout, *(self._call_span(call, trace_id, own, ()) for call in calls)])

    def _call_span(
        self, event: Event, trace_id: int, parent: SpanContext | None, links: Sequence[Link]
    ) -> ReadableSpan:
        outcome = event.data["outcome"]
        name, attributes = describe_call(event.data["call"], outcome, event.data["bill"])
        # A worker that was lost reports no times.
        started = outcome.started or event.time
        own = self._ids(trace_id, self._random.getrandbits(64))
        times = started, started + outcome.seconds
        return self._span(name, own, parent, times, attributes, links=links, worker=outcome.worker or "driver")

    def _span(
        self,
        name: str,
        own: SpanContext,
        parent: SpanContext | None,
        times: tuple[float, float],
        attributes: Attributes,
        *,
        links: Sequence[Link] = (),
        worker: str | None = None,
    ) -> ReadableSpan:
        if worker and worker not in self._origins:
            actor = {"service.instance.id": worker}
            self._origins[worker] = _Origin({**self._origins["driver"].attributes, **actor})
        return ReadableSpan(
            name,
            own,
            parent,
            self._origins[worker or "driver"],
            attributes,
            links=links,
            kind=SpanKind.CLIENT if worker else SpanKind.INTERNAL,
            status=Status(StatusCode.ERROR) if "error.type" in attributes else _FINE,
            start_time=int(times[0] * 1e9),
            end_time=int(max(times) * 1e9),
            instrumentation_scope=SCOPE,
        )

    @staticmethod
    def _ids(trace_id: int, span_id: int) -> SpanContext:
        return SpanContext(trace_id, span_id, is_remote=False, trace_flags=_SAMPLED)
