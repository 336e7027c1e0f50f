"""Progress: JSON lines for programs, and plain lines for people, with a live panel beneath on a terminal."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import orjson

from evaltune import events
from evaltune.errors import counted
from evaltune.events import DetailEvent, Event, Listener
from evaltune.report.status import Status
from evaltune.report.wording import OUTCOMES, clipped, points, printable, shown_value, step_of

JSON_STYLES = ("json", "json-stderr")
_SECONDS_BETWEEN_PLAIN_STATUS = 15
_LONGEST_SUMMARY, _LONGEST_ERROR = 90, 240


@contextmanager
def progress(style: str | None) -> Iterator[list[Listener]]:
    """The listener for a value of `--progress`, if it has one."""
    if style in JSON_STYLES:
        yield [_json_lines(sys.stdout if style == "json" else sys.stderr)]
    elif style == "auto" and sys.stderr.isatty():
        with _live(Status()) as listener:
            yield [listener]
    else:
        yield [_plain(Status())] if style else []


def _json_lines(stream: TextIO) -> Listener:
    def write(event: Event) -> None:
        # A finished run has nothing to say but its result, and says it each time.
        if not isinstance(event, DetailEvent) and (not event.replayed or isinstance(event, events.RunCompleted)):
            # Written in ASCII: some readers end a line at U+2028, and some pipes are not UTF-8.
            print(json.dumps(orjson.loads(orjson.dumps(event.as_json()))), file=stream, flush=True)

    return write


@contextmanager
def _live(status: Status) -> Iterator[Listener]:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True)

    def show(event: Event) -> None:
        status.update(event)
        if line := describe(event):
            one_row = isinstance(event, events.TrialCompleted) and not event.error
            console.print(Text(line, _style(event)), no_wrap=one_row, overflow="ellipsis" if one_row else "fold")

    with Live(
        console=console,
        get_renderable=lambda: Group(*status.panel()),
        refresh_per_second=5,
        transient=True,
        redirect_stdout=False,
    ):
        yield show


def describe(event: Event) -> str | None:
    match event:
        case DetailEvent() | Event(replayed=True):
            return None
        case events.Notice():
            line = "Warning: " * event.warning + event.message
        case events.RunStarted():
            line = f"{'Resuming' if event.resumed else 'Starting'} run {event.run_id} of {event.agent}"
        case events.Calibrated(min_delta=None):
            judges = event.judges or {}
            line = "Judges: " + ", ".join(f"{n} {'passed' if j['passed'] else 'failed'}" for n, j in judges.items())
        case events.Calibrated():
            line = f"Judges passed calibration; min_delta is {event.min_delta:.3f}"
        case events.BaselineCompleted():
            line = f"Baseline: loss {event.loss:.3f} on {counted(event.cases, 'case')}"
        case events.PhaseStarted():
            line = f"Cycle {event.cycle + 1}, {event.phase} phase"
        case events.TrialCompleted():
            line = _trial_line(event)
        case events.GateCompleted():
            # No interval: it is two-sided, so it can include 0 beside a pass.
            result = f"{points(event.gain)} points on {counted(event.cases, 'case')}, "
            result += f"one-sided p = {event.p_value:.2g} against a level of {event.alpha:.3g}"
            line = f"Gate {'passed' if event.passed else 'not passed'}: {result}"
            line += "".join(f"; red guard: {guard['name']}" for guard in event.guards if guard["red"])
        case _:
            return None
    return printable(line).rstrip()


def _trial_line(trial: events.TrialCompleted) -> str:
    values = (
        f"{path.removeprefix('model.').removeprefix('steps.')} {shown_value(value, path)}"
        for path, value in trial.params.items()
    )
    change = ", ".join(values)
    if trial.phase != "numeric" and trial.edit_summary:
        step = step_of(trial.textual_axis or "")
        change = f"{step}: {trial.edit_summary}" if step else trial.edit_summary
    error = clipped(trial.error or "", _LONGEST_ERROR)
    if trial.gain is None:
        result = error or clipped(change, _LONGEST_SUMMARY)
    else:
        result = f"{points(trial.gain):>6} on {counted(trial.cases, 'case'):>9}  {change}"
        result = clipped(result, _LONGEST_SUMMARY) + f"  Error: {error}" * bool(error)
    return f"  {trial.trial_id:>3}  {OUTCOMES[trial.outcome]:<12} {result}"


def _style(event: Event) -> str:
    match event:
        case events.Notice(warning=True) | events.GateCompleted(passed=False):
            return "yellow"
        case events.TrialCompleted(accepted=True) | events.GateCompleted():
            return "green"
    return {events.PhaseStarted: "bold", events.TrialCompleted: "dim"}.get(type(event), "")


def _plain(status: Status) -> Listener:
    shown = time.monotonic()

    def show(event: Event) -> None:
        nonlocal shown
        status.update(event)
        line = describe(event)
        if line is None and time.monotonic() - shown > _SECONDS_BETWEEN_PLAIN_STATUS:
            line = f"  {status}"
        if line:
            shown = time.monotonic()
            print(line, file=sys.stderr, flush=True)

    return show
