"""The events that open and close a process's work on a run."""

from collections.abc import Mapping
from typing import Any

from evaltune.events import Events, RunCompleted, RunStarted
from evaltune.gateway.gateway import Gateway
from evaltune.report.journal import history
from evaltune.report.run_folder import RunFolder, address
from evaltune.run.identity import Changes
from evaltune.run.project import Project
from evaltune.run.session import SweepSlot
from evaltune.spec.splits import Splits

_RESULT_FIELDS = ("run_id", "verdict", "stop_reason", "accepted", "cycles", "calls", "usd", "tokens", "test", "losses")


def announce_start(
    gateway: Gateway, folder: RunFolder, project: Project, splits: Splits, slot: SweepSlot | None, *, resumed: bool
) -> None:
    events, spec, paid = gateway.events, project.search, gateway.budget.paid
    started = RunStarted(
        run_id=folder.run_id,
        agent=project.spec.name,
        sweep=slot.sweep if slot else None,
        variant=slot.variant if slot else None,
        resumed=resumed,
        max_cycles=spec.max_cycles,
        axes=spec.axes.model_dump(),
        loss_weights=dict(project.scorecard.loss.weights),
        cases={name: len(cases) for name, cases in vars(splits).items()},
        caps=slot.own_caps if slot else spec.budget.caps,
        calls=int(paid.calls),
        usd=paid.usd,
        tokens=gateway.ledger.total("paid", "open").usage._asdict(),
        folder=address(folder.path),
        stopped_at=events.stopped_at,
        **history(gateway.ledger),
    )
    events.emit(started)


def explain_new_run(events: Events, last: RunFolder, changes: Changes, *, fresh: bool) -> None:
    """Says why the agent's latest run is not the one that goes on."""
    cause = f"changed: {changes}" if changes else "--fresh" if fresh else "a cap was raised"
    events.notice(f"This is a new run beside {last.run_id} ({cause}).{changes.details}")


def announce_end(events: Events, folder: RunFolder, summary: Mapping[str, Any]) -> None:
    train = summary["losses"]["train"]
    completed = RunCompleted(
        **{key: summary[key] for key in _RESULT_FIELDS},
        baseline_loss=train["original"],
        best_loss=train["lead" if summary["patch"] else "original"],
        artifacts={path.name: address(path) for path in sorted(folder.path.iterdir()) if path.name[0] != "."},
    )
    events.emit(completed)
