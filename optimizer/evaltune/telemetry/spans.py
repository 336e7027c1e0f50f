"""Turns the event stream into one tree of spans for the whole life of a run.

Spans are written after the fact, from the times in the events. Their ids follow from the run and the
place in it, so a resume closes the very spans that a killed process left open.
"""

import random
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Link, NonRecordingSpan, SpanContext, SpanKind, StatusCode, Tracer, set_span_in_context

from evaltune import events
from evaltune.gateway.events import CallAttempted, RolloutCompleted
from evaltune.spec.identity import digest
from evaltune.telemetry.attributes import Attributes, ChangeDescriber, describe_call, figures
from evaltune.telemetry.exporters import capturing_logs

# Tempo refuses a trace over 5 MB, and a span takes about 300 bytes. Later rollouts get linked traces.
MOST_DETAIL_IN_TRACE = 4000
# Rollouts and calls all get spans at first, and then this many a second, which bounds what tracing costs.
BURST, SPANS_A_SECOND = 2000, 40
_MOST_CALLS_OF_ROLLOUT = 200

# The events that open and close a span, its name and its depth. Opening one closes any that is as deep.
_STEPS = (
    (events.BaselineStarted, events.BaselineCompleted, "baseline", 1),
    (events.CycleStarted, events.CycleCompleted, "cycle", 1),
    (events.PhaseStarted, events.PhaseCompleted, "phase", 2),
    (events.GateStarted, events.GateCompleted, "gate", 2),
    (events.TestStarted, events.TestCompleted, "test", 1),
    (events.ProposeStarted, events.ProposeCompleted, "propose", 3),
)


class _Ids(IdGenerator):
    """Random ids, except where `stable` is set. The global generator is left to the user's code."""

    def __init__(self) -> None:
        self.random = random.Random()
        self.stable: SpanContext | None = None

    def generate_trace_id(self) -> int:
        return self.stable.trace_id if self.stable else self.random.getrandbits(128)

    def generate_span_id(self) -> int:
        return self.stable.span_id if self.stable else self.random.getrandbits(64)


@dataclass
class _Open:
    name: str
    depth: int
    place: tuple[Any, ...]
    started: float
    attributes: Attributes
    parent: "_Open | None"


class Spans:
    def __init__(
        self,
        start: events.RunStarted | events.JobStarted,
        resource: Resource,
        steps: SpanProcessor,
        detail: SpanProcessor,
        changes: ChangeDescriber,
        rate: float,
    ) -> None:
        """`steps` takes the spans of the search, and `detail` those of rollouts and calls."""
        self._resource, self._steps, self._detail, self._changes, self._rate = resource, steps, detail, changes, rate
        self._ids = _Ids()
        self._tracers: dict[tuple[SpanProcessor, str | None], Tracer] = {}
        self._run: Attributes = {"evaltune.run_id": str(start.run_id)}
        if isinstance(start, events.RunStarted):
            name, began = "run", min(start.time, datetime.fromisoformat(start.started_at).timestamp())
            self._trace_id, self._stops = int(digest(start.run_id, start.started_at), 16), start.stopped_at
            self._in_trace = 2 * sum(row["calls"] for row in start.paid)
        else:
            # A one-off command keeps no log to pick its spans up from, so each process has its own trace.
            name, began = start.job, start.time
            self._trace_id, self._stops, self._in_trace = int(digest(start.run_id, start.time), 16), (), 0
        self._stack = [_Open(name, 0, (), began, figures(start), None)]
        self._trials: dict[int | None, _Open] = {}
        # The calls of each rollout under way, or None if it is not sampled.
        self._rollouts: dict[int | None, list[CallAttempted] | None] = {}
        self._allowance, self._allowance_at = float(BURST), start.time

    def __call__(self, event: events.Event) -> None:
        match event:
            case CallAttempted():
                self._on_call(event)
            case RolloutCompleted():
                if 2 * event.of > BURST:
                    # The burst keeps small runs whole. A pass that it cannot cover is sampled evenly instead.
                    self._allowance = min(self._allowance, SPANS_A_SECOND)
                if calls := self._rollouts.pop(event.scope.rollout, None):
                    self._write_rollout(calls, event.started, event.time)
            case events.TrialStarted(trial_id=number):
                attributes = figures(event) | self._changes.describe(event)
                self._trials[number] = _Open("trial", 3, (number,), event.time, attributes, self._stack[-1])
            case events.TrialCompleted():
                self._write(self._trials.pop(event.trial_id), event.time, figures(event))
                if event.accepted:
                    self._changes.lead = event.patch
            case events.RunCompleted() | events.JobCompleted() | events.RunPaused() | events.Failed():
                self._end(event)
            case _:
                for opening, closing, name, depth in _STEPS:
                    if isinstance(event, opening):
                        self._open(name, depth, event)
                    elif isinstance(event, closing):
                        self._close(name, depth, event)

    def _open(self, name: str, depth: int, event: events.Event) -> None:
        while self._stack[-1].depth >= depth:
            self._write(self._stack.pop(), event.time, {})
        place = tuple(map(event.data.get, ("cycle", "phase", "wave", "look")))
        self._stack.append(_Open(name, depth, place, event.time, figures(event), self._stack[-1]))

    def _close(self, name: str, depth: int, event: events.Event) -> None:
        if all(span.name != name for span in self._stack):
            # The last look can judge a sample that an earlier one has paid for.
            self._open(name, depth, event)
        self._write_cut_rollouts(event.time)
        while (span := self._stack.pop()).name != name:
            self._write(span, event.time, {})
        self._write(span, event.time, figures(event))

    def _end(self, event: events.Event) -> None:
        self._write_cut_rollouts(event.time)
        error: Attributes = {"error.type": event.kind} if isinstance(event, events.Failed) else {}
        # Unless the run is over these stay open: the resume that logs a trial gives it its one span.
        for trial in self._trials.values() if isinstance(event, events.RunCompleted) else ():
            trial.name = "abandoned"
            self._write(trial, event.time, {})
        while self._stack:
            span = self._stack.pop()
            self._write(span, event.time, error if self._stack else figures(event) | error)

    def _context(self, span: _Open, at: float) -> SpanContext:
        """A stop closes the spans above the trials, so what carries on after it needs new ids."""
        name = ("trial",) if span.name in ("trial", "abandoned") else (span.name, bisect_left(self._stops, at))
        span_id = int(digest(str(self._trace_id), name, span.place)[:16], 16)
        return SpanContext(self._trace_id, span_id, is_remote=False)

    def _write(self, span: _Open, ended: float, result: Attributes) -> None:
        stops = [] if span.name == "trial" else [stop for stop in self._stops if stop < ended]
        parent = self._context(span.parent, ended) if span.parent else None
        if span.parent is None and stops:
            parent = self._context(span, stops[0])
        times, attributes = (max([span.started, *stops]), ended), self._run | span.attributes | result
        self._send(f"evaltune.{span.name}", times, attributes, parent, stable=self._context(span, ended))

    def _on_call(self, event: CallAttempted) -> None:
        number = event.scope.rollout
        if number is None:
            if event.call.role == "proposer" or self._admits(event.time):
                self._allowance -= 1
                self._write_call(event, *self._attach(event, 1))
            return
        if number not in self._rollouts:
            self._rollouts[number] = [] if self._admits(event.time) else None
        if (calls := self._rollouts[number]) is not None and len(calls) < _MOST_CALLS_OF_ROLLOUT:
            self._allowance -= 1 if calls else 2
            calls.append(event)

    def _admits(self, now: float) -> bool:
        self._allowance = min(BURST, self._allowance + SPANS_A_SECOND * (now - self._allowance_at))
        self._allowance_at = now
        return self._allowance > 0 and self._ids.random.random() < self._rate

    def _attach(self, call: CallAttempted, count: int) -> tuple[SpanContext | None, list[Link]]:
        """The parent and links of `count` spans of detail: beneath their trial, or in a trace that links to it."""
        owner = self._context(self._trials.get(call.scope.trial_id) or self._stack[-1], call.time)
        self._in_trace += count
        return (owner, []) if self._in_trace <= MOST_DETAIL_IN_TRACE else (None, [Link(owner)])

    def _write_cut_rollouts(self, now: float) -> None:
        for calls in filter(None, self._rollouts.values()):
            self._write_rollout(calls, calls[0].time - calls[0].outcome.seconds, now)
        self._rollouts.clear()

    def _write_rollout(self, calls: Sequence[CallAttempted], started: float, ended: float) -> None:
        scope = calls[0].scope
        assert scope.case
        attributes = self._run | {"evaltune.phase": scope.phase, "evaltune.case_id": scope.case.id}
        if scope.trial_id:
            attributes["evaltune.trial_id"] = scope.trial_id
        rollout = self._send("evaltune.rollout", (started, ended), attributes, *self._attach(calls[0], 1 + len(calls)))
        for call in calls:
            self._write_call(call, rollout)

    def _write_call(self, event: CallAttempted, parent: SpanContext | None, links: Sequence[Link] = ()) -> None:
        name, attributes = describe_call(event)
        # A worker that was lost reports no times.
        started = event.outcome.started or event.time
        times = started, started + event.outcome.seconds
        self._send(name, times, attributes, parent, links, kind=SpanKind.CLIENT, worker=event.outcome.worker)

    def _send(
        self,
        name: str,
        times: tuple[float, float],
        attributes: Attributes,
        parent: SpanContext | None,
        links: Sequence[Link] = (),
        *,
        stable: SpanContext | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
        worker: str | None = None,
    ) -> SpanContext:
        self._ids.stable = stable
        # Never the current context, which can hold a span of the user's.
        context = set_span_in_context(NonRecordingSpan(parent), Context()) if parent else Context()
        tracer = self._tracer(self._steps if stable else self._detail, worker)
        span = tracer.start_span(name, context, kind, attributes, links, start_time=int(times[0] * 1e9))
        if "error.type" in attributes:
            span.set_status(StatusCode.ERROR)
        with capturing_logs([]):
            span.end(int(max(times) * 1e9))
        return span.get_span_context()

    def _tracer(self, processor: SpanProcessor, worker: str | None) -> Tracer:
        """A provider has one resource, so each worker needs its own."""
        if (processor, worker) not in self._tracers:
            resource = self._resource.merge(Resource({"service.instance.id": worker} if worker else {}))
            provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False, id_generator=self._ids)
            provider.add_span_processor(processor)
            self._tracers[processor, worker] = provider.get_tracer("evaltune")
        return self._tracers[processor, worker]
