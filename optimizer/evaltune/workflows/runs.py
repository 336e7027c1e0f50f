"""`runs`: the runs and sweeps in an output folder, and how each stands."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from evaltune.errors import InputError
from evaltune.report.wording import aligned, clipped, dollars, points, printable, saved
from evaltune.spec.stored import DEFAULT_OUTPUT
from evaltune.storage.file_store import FileStore
from evaltune.storage.locate import Located, Place
from evaltune.storage.output import work_folders
from evaltune.storage.status import RunStatus, State, read_status, sweep_runs

_LONGEST_NAME, _LONGEST_NOTE = 40, 60


@dataclass(frozen=True)
class RunInfo:
    id: str
    # `run` or `sweep`.
    kind: str
    # The agent's or the sweep's. For a run of a sweep, its matrix values.
    name: str
    state: State
    # A path or a URL.
    folder: str
    # The id of the sweep that it is a run of.
    sweep: str | None
    verdict: str | None
    # On the test cases, if the run improved the agent. Only a goal of cost or latency has a saving.
    gain: float | None
    saving: float | None
    calls: int
    usd: float
    caps: Mapping[str, float]
    # What it is doing, while it runs.
    stage: str | None
    # Why it stopped or failed.
    error: str | None
    updated_at: datetime | None
    user: str | None
    host: str | None

    @property
    def spent(self) -> str:
        calls = f"{self.calls:,}" + (f" of {self.caps['max_calls']:,.0f}" if "max_calls" in self.caps else "")
        if "max_usd" in self.caps:
            return f"{dollars(self.usd)} of {dollars(self.caps['max_usd'])}, {calls} calls"
        return f"{dollars(self.usd)}, " * bool(self.usd) + f"{calls} calls"

    @property
    def note(self) -> str:
        if self.state == "finished" and self.saving is not None:
            return f"{self.verdict}, {saved(self.saving)}"
        if self.state == "finished":
            return f"{self.verdict} {'' if self.gain is None else points(self.gain)}".strip()
        return self.stage or self.error or self.verdict or ""


def runs(output_dir: Place = DEFAULT_OUTPUT) -> list[RunInfo]:
    """The latest first, and each sweep's runs after it. It only reads."""
    store = FileStore(output_dir)
    groups = [group for group in store.each(lambda name: _described(store, name), work_folders(store)) if group]
    groups.sort(key=lambda group: group[0][1].updated, reverse=True)
    return [_info(store, name, status) for group in groups for name, status in group]


def run_info(found: Located, before: RunStatus | None = None) -> tuple[RunInfo, RunStatus]:
    """`before` is how it stood at the last look."""
    store = found.output.store
    status = dict(_described(store, found.top, only=found.name)).get(found.name)
    if before and not status:
        # Work that ends before its first call leaves no folder.
        status = replace(before, state="stopped", stage=None, error="It ended before it had begun.")
    if status:
        return _info(store, found.name, status), status
    raise InputError(f"{found.address} is not a run or a sweep. `evaltune runs` lists them.")


def runs_table(found: Sequence[RunInfo]) -> str:
    rows = [["id", "name", "state", "spent", "updated", "by", "result"], *map(_cells, found)]
    return "\n".join(aligned(rows))


def _cells(info: RunInfo) -> list[str]:
    updated = f"{info.updated_at.astimezone():%Y-%m-%d %H:%M}" if info.updated_at else ""
    name, user, note = (printable(" ".join(text.split())) for text in (info.name, info.user or "", info.note))
    run_id = "  " * bool(info.sweep) + info.id
    return [run_id, clipped(name, _LONGEST_NAME), info.state, info.spent, updated, user, clipped(note, _LONGEST_NOTE)]


def _described(store: FileStore, name: str, only: str | None = None) -> list[tuple[str, RunStatus]]:
    """The folder, and if it is a sweep's, its runs or `only` one of them."""
    if not (status := read_status(store, name)):
        return []
    if status.job != "sweep" or only == name:
        return [(name, status)]
    return [(name, status), *_runs_of(store, name, status, only)]


def _runs_of(store: FileStore, name: str, sweep: RunStatus, only: str | None) -> Iterator[tuple[str, RunStatus]]:
    labels = {f"{name}/{run_id}": label for run_id, label in sweep_runs(store, name).items()}
    wanted = [folder for folder in labels if only in (None, folder)]
    for folder, found in zip(wanted, store.each(lambda folder: read_status(store, folder), wanted), strict=True):
        status = found or RunStatus(job="run", name="", state="waiting", updated=0)
        own_caps = {key: cap for key, cap in status.caps.items() if cap != sweep.caps.get(key)}
        change: dict[str, Any] = {"name": labels[folder] or status.name, "caps": own_caps}
        if status.state == "waiting" and sweep.state != "running":
            change["state"] = "stopped"
        elif status.state == "stopped" and sweep.state == "running" and status.process != sweep.process:
            # The sweep was resumed, and will get to it.
            change |= {"state": "waiting", "error": None}
        yield folder, replace(status, **change)


def _info(store: FileStore, name: str, status: RunStatus) -> RunInfo:
    sweep, _, run_id = name.rpartition("/")
    same = ("name", "state", "verdict", "gain", "saving", "calls", "usd", "caps", "stage", "error", "user", "host")
    return RunInfo(
        id=run_id,
        kind=status.job,
        folder=store.address(name),
        sweep=sweep or None,
        updated_at=datetime.fromtimestamp(int(status.updated), UTC) if status.updated else None,
        **{key: getattr(status, key) for key in same},
    )
