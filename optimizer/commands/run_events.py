"""The events that open and close a process's work on a run."""

from collections.abc import Mapping
from typing import Any

from optimizer.commands.options import Options
from optimizer.commands.project import Project
from optimizer.errors import InputError
from optimizer.events import Events
from optimizer.report.journal import history
from optimizer.report.run_folder import RunFolder, runs_in
from optimizer.rollouts.dispatcher import Dispatcher
from optimizer.spec.splits import Splits

_RESULT_FIELDS = ("run_id", "verdict", "stop_reason", "accepted", "cycles", "calls", "usd", "tokens", "test", "losses")


def announce_start(
    dispatcher: Dispatcher, folder: RunFolder, project: Project, splits: Splits, *, sweep: str | None, resumed: bool
) -> None:
    events, spec, paid = dispatcher.events, project.search, dispatcher.budget.paid
    events.emit(
        "run_started",
        run_id=folder.run_id,
        agent=project.spec.name,
        sweep=sweep,
        resumed=resumed,
        max_cycles=spec.max_cycles,
        axes=spec.axes.model_dump(),
        loss_weights=dict(project.scorecard.loss.weights),
        cases={name: len(cases) for name, cases in vars(splits).items()},
        caps=spec.budget.caps,
        calls=int(paid.calls),
        usd=paid.usd,
        tokens=dispatcher.ledger.total("paid", "open").usage._asdict(),
        folder=str(folder.path),
        stopped_at=events.stopped_at,
        **history(dispatcher.ledger),
    )


def explain_new_run(events: Events, folder: RunFolder, options: Options) -> None:
    """Says why the agent's latest run is not the one that goes on."""
    own = folder.manifest
    for other in runs_in(options.output):
        try:
            theirs = other.manifest
        except InputError:
            continue
        if other != folder and theirs.get("agent") == own["agent"]:
            changed = [name for name, part in own["parts"].items() if theirs["parts"].get(name) != part]
            cause = f"changed: {', '.join(changed)}" if changed else "--fresh" if options.fresh else "a cap was raised"
            events.notice(f"This is a new run beside {other.run_id} ({cause}).")
            return


def announce_end(events: Events, folder: RunFolder, summary: Mapping[str, Any]) -> None:
    train = summary["losses"]["train"]
    events.emit(
        "run_completed",
        **{key: summary[key] for key in _RESULT_FIELDS},
        baseline_loss=train["original"],
        best_loss=train["lead" if summary["patch"] else "original"],
        artifacts={path.name: str(path) for path in sorted(folder.path.iterdir()) if path.name[0] != "."},
    )
