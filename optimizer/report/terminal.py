"""Progress for people: plain lines, with a live status line beneath them on a terminal."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import orjson

from optimizer.events import DETAIL_EVENTS, Event, Listener
from optimizer.report.wording import dollars, gain_with_interval, points

_SECONDS_BETWEEN_PLAIN_STATUS = 15
_LONGEST_SUMMARY = 90


def json_lines(stream: TextIO) -> Listener:
    def write(event: Event) -> None:
        if event.name not in DETAIL_EVENTS and not event.replayed:
            print(orjson.dumps(event.as_json()).decode(), file=stream, flush=True)

    return write


@contextmanager
def progress_display(*, live: bool) -> Iterator[Listener]:
    status = _Status()
    if not live:
        yield lambda event: _show_plain(event, status)
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True)

    def show(event: Event) -> None:
        status.update(event)
        if line := describe(event):
            good = event.data.get("accepted") is True or event.data.get("passed")
            console.print(
                Text(line, style="yellow" if event.data.get("warning") else "green" if good else "")
            )

    with Live(
        console=console,
        get_renderable=lambda: Text(str(status), style="cyan"),
        transient=True,
        redirect_stdout=False,
    ):
        yield show


def describe(event: Event) -> str | None:
    data = event.data
    match None if event.replayed else event.name:
        case "notice":
            line = "Warning: " * data["warning"] + data["message"]
        case "run_started":
            line = f"{'Resuming' if data['resumed'] else 'Starting'} run {data['run_id']} of {data['agent']}"
        case "baseline":
            line = f"Baseline: loss {data['loss']:.3f} on {data['cases']:,} cases"
        case "phase_started":
            line = f"Cycle {data['cycle'] + 1}, {data['phase']} phase"
        case "trial":
            result = (
                data["error"] or ""
                if data["gain"] is None
                else f"{points(data['gain'])} on {data['cases']} cases"
            )
            summary = (data["edit_summary"] or "")[:_LONGEST_SUMMARY]
            line = f"  {data['trial_id']:>3} {data['outcome']:<8} {result:<18}  {summary}"
        case "gate":
            verdict = "passed" if data["passed"] else "not passed"
            line = f"Gate {verdict}: {gain_with_interval(data)} on {data['cases']:,} cases, p = {data['p_value']:.2g}"
        case _:
            return None
    # A model wrote some of this, and must not be able to steer the terminal.
    return "".join(char if char.isprintable() else " " for char in line).rstrip()


class _Status:
    def __init__(self) -> None:
        self.started = self.shown = time.monotonic()
        self.stage, self.loss = "starting", None
        self.calls = self.retries = self.rollouts = self.of = 0
        self.usd = 0.0

    def update(self, event: Event) -> None:
        data = event.data
        if event.name == "call":
            self.calls += data["bill"].calls
            self.usd += data["bill"].usd
            self.retries += data["outcome"].fault is not None
        elif event.name == "rollout":
            self.stage = data["scope"].phase
            self.rollouts, self.of = data["done"], data["of"]
        elif event.name == "run_started":
            self.calls, self.usd = data["calls"], data["usd"]
        elif event.name == "propose_started":
            self.stage, self.of = f"{data['phase']}: proposing", 0
        elif event.name in ("baseline", "trial"):
            self.loss = data.get("best_loss", data["loss"])

    def __str__(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self.started), 60)
        parts = [f"{minutes}:{seconds:02}", self.stage + f" {self.rollouts:,}/{self.of:,}" * bool(self.of)]
        parts += [f"lead's loss {self.loss:.3f}"] if self.loss is not None else []
        parts += [f"{self.calls:,} calls", dollars(self.usd)]
        return " · ".join(parts + [f"{self.retries:,} failed tries"] * bool(self.retries))


def _show_plain(event: Event, status: _Status) -> None:
    status.update(event)
    line = None if event.name in DETAIL_EVENTS else describe(event)
    if line is None and time.monotonic() - status.shown > _SECONDS_BETWEEN_PLAIN_STATUS:
        line = f"  {status}"
    if line:
        status.shown = time.monotonic()
        print(line, file=sys.stderr, flush=True)
