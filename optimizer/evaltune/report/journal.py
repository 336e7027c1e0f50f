"""Appends the run's events to events.jsonl, and its trials to trials.jsonl."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import orjson

from evaltune.events import DetailEvent, Event, Events, TrialCompleted
from evaltune.gateway.events import CallsSettled
from evaltune.gateway.ledger import Ledger, State
from evaltune.report.run_folder import EVENTS, TRIALS, RunFolder
from evaltune.report.spending import amounts


def history(ledger: Ledger) -> dict[str, Any]:
    """What a process that joins a run tells its listeners, so that their totals carry on from there."""
    return {
        "started_at": ledger.decide("started_at", lambda: datetime.now(UTC).isoformat()),
        "minutes": ledger.spent()[0].minutes,
        # Without the open reservations, which a batch may yet settle for less: a total must never fall.
        "paid": _by_purpose(ledger, "paid"),
    }


def announce_settled(events: Events, ledger: Ledger) -> None:
    events.emit(CallsSettled(paid=_by_purpose(ledger, "paid", "open")))


def _by_purpose(ledger: Ledger, *states: State) -> list[dict[str, Any]]:
    return [
        {"role": purpose.role, "service": purpose.service, "phase": purpose.phase, **amounts(bill)}
        for purpose, bill in ledger.totals_by_purpose(*states).items()
    ]


class Journal:
    def __init__(self, folder: RunFolder, files: Sequence[str] = (EVENTS, TRIALS)) -> None:
        self._folder = folder
        for name in files:
            with (folder.path / name).open("a+b") as file:
                file.seek(0)
                # A kill can tear the last line.
                file.truncate(file.read().rfind(b"\n") + 1)
        self._logged_trials = {row["trial_id"] for row in folder.read_rows(TRIALS)}

    def __call__(self, event: Event) -> None:
        if isinstance(event, TrialCompleted) and event.trial_id not in self._logged_trials:
            self._append(TRIALS, event.data)
        if not isinstance(event, DetailEvent) and not event.replayed:
            self._append(EVENTS, event.as_json())

    def _append(self, name: str, row: Mapping[str, Any]) -> None:
        with (self._folder.path / name).open("ab") as file:
            file.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))
