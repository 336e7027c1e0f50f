"""Progress: JSON lines for programs, and plain lines for people, with a live panel beneath on a terminal."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, TextIO

import orjson

from evaltune import events
from evaltune.errors import counted
from evaltune.events import DetailEvent, Event, Listener
from evaltune.report.status import Status
from evaltune.report.wording import OUTCOMES, clipped, points, printable, saved, shown_value, step_of

if TYPE_CHECKING:
    from rich.console import Console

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


@contextmanager
def following(*, json: bool) -> Iterator[tuple[Listener, Callable[[str], None]]]:
    """For work in another process: a listener for its events, and a function that shows how it stands."""
    if json:
        yield _json_lines(sys.stdout), lambda _: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with (console := Console(stderr=True)).status("") as spinner:
            yield partial(_print_event, console), lambda line: spinner.update(Text(printable(line)))
    else:
        lines = _PlainLines()
        yield lambda event: lines.show(describe(event)), lambda line: lines.show_status(lambda: printable(line))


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

    console = Console(stderr=True)

    def show(event: Event) -> None:
        status.update(event)
        _print_event(console, event)

    with Live(
        console=console,
        get_renderable=lambda: Group(*status.panel()),
        refresh_per_second=5,
        transient=True,
        redirect_stdout=False,
    ):
        yield show


def _print_event(console: "Console", event: Event) -> None:
    from rich.text import Text

    if line := describe(event):
        one_row = isinstance(event, events.TrialCompleted) and not event.error
        console.print(Text(line, _style(event)), no_wrap=one_row, overflow="ellipsis" if one_row else "fold")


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
            result = f"{saved(event.saving)}, " if event.saving is not None else ""
            result += f"{points(event.gain)} points on {counted(event.cases, 'case')}, "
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
        change = change if trial.saving is None else f"{saved(trial.saving)}  {change}"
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


class _PlainLines:
    def __init__(self) -> None:
        self._shown = time.monotonic()

    def show(self, line: str | None) -> None:
        if line:
            self._shown = time.monotonic()
            print(line, file=sys.stderr, flush=True)

    def show_status(self, status: Callable[[], str]) -> None:
        """Only after a silence."""
        if time.monotonic() - self._shown > _SECONDS_BETWEEN_PLAIN_STATUS:
            self.show(f"  {status()}")


def _plain(status: Status) -> Listener:
    lines = _PlainLines()

    def show(event: Event) -> None:
        status.update(event)
        lines.show(describe(event))
        lines.show_status(status.__str__)

    return show
