"""A sweep's own metrics: its cap, its runs' verdicts and its winners. Each run sends the rest by itself."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from evaltune import events
from evaltune.telemetry.meters import INSTRUMENTS
from evaltune.telemetry.sweep_source import SweepSource

# name: (unit, description). All are gauges.
_OF_RUNS = {
    "sweep.verdict": ("{run}", "1 for the run's verdict or state, and 0 for the others"),
    "sweep.winner": ("{run}", "1 for a winner of the sweep, and 0 for its other runs"),
    "sweep.validation_loss": ("{loss}", "The loss of what the run ships, in the sweep's final"),
}
_OF_SWEEP = ("budget.limit", "budget.used", "active", "last_progress")
# Each is always sent, because a series that is no longer sent still shows its last value.
_VERDICTS = ("unfinished", "improved", "unproven", "unchanged", "stopped", "failed")

_Points = Iterator[tuple[float, Mapping[str, str]]]


@dataclass(frozen=True)
class _Result:
    verdict: str
    is_winner: bool | None = None
    loss: float | None = None


class SweepMeters:
    def __init__(self, start: events.SweepStarted, meter: Meter, source: SweepSource) -> None:
        self._caps, self._source = start.caps, source
        self._sweep = {"sweep": start.sweep, "sweep_id": str(start.run_id)}
        self._results: dict[str, _Result] = {}
        self._active, self._last_progress, self._paid = 1, start.time, source.used()._replace(minutes=0)
        for name, (unit, description) in (_OF_RUNS | {n: INSTRUMENTS[n][1::2] for n in _OF_SWEEP}).items():
            meter.create_observable_gauge(f"evaltune.{name}", [partial(self._observe, name)], unit, description)

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.SweepRunChanged():
                self._results[str(event.run_id)] = _Result(event.verdict or event.state)
                self._last_progress = event.time
            case events.SweepCompleted(summary=summary):
                winners = {pick["winner"] for pick in summary["picks"]}
                for row in (row for row in summary["runs"] if row["run_id"]):
                    loss = row["final"]["loss"] if row["final"] else None
                    self._results[row["run_id"]] = _Result(
                        row["verdict"] or row["state"], row["run_id"] in winners, loss
                    )
                self._active = 0
            case events.Failed():
                self._active = 0

    def _observe(self, name: str, _: CallbackOptions) -> Iterator[Observation]:
        """Runs on the exporting thread, so it reads copies."""
        for value, labels in self._of_runs(name) if name in _OF_RUNS else self._of_sweep(name):
            yield Observation(value, self._sweep | dict(labels))

    def _of_sweep(self, name: str) -> _Points:
        # Under the names and labels of a run's, so that the same alerts watch both.
        own, used = {"run_id": self._sweep["sweep_id"], "agent": self._sweep["sweep"]}, self._source.used()
        if (paid := used._replace(minutes=0)) != self._paid:
            self._paid, self._last_progress = paid, time.time()
        if name in ("active", "last_progress"):
            yield self._active if name == "active" else self._last_progress, own
            return
        for cap, limit in self._caps.items():
            yield (
                float(limit if name == "budget.limit" else getattr(used, cap.removeprefix("max_"))),
                own | {"cap": cap},
            )

    def _of_runs(self, name: str) -> _Points:
        for run_id, result in dict(self._results).items():
            run = {"run_id": run_id, "variant": self._source.variants[run_id]}
            if name == "sweep.verdict":
                verdict = result.verdict if result.verdict in _VERDICTS else "unfinished"
                yield from ((int(each == verdict), run | {"verdict": each}) for each in _VERDICTS)
            elif (value := result.is_winner if name == "sweep.winner" else result.loss) is not None:
                yield float(value), run
