"""How a run or sweep stands, as the process at work writes it and as others read it."""

import getpass
import os
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import orjson

from evaltune.errors import InputError
from evaltune.report.run_folder import EVENTS, STATUS, SUMMARY, RunFolder
from evaltune.report.sweep_folder import SWEEP_MANIFEST, SWEEP_SHAPE, SWEEP_SUMMARY
from evaltune.spec.stored import MANIFEST, RUN_ID, Shape, parse
from evaltune.storage.file_store import FileStore

SWEEP = "sweep-"
# A process that has not written its status for this long has been killed.
_STALE_SECONDS = 30.0
_NUMBER = int | float
_STATUS: Shape = {
    **dict.fromkeys(("job", "name", "state"), str),
    **dict.fromkeys(("updated", "calls", "usd"), _NUMBER),
    "caps": dict,
}
_SUMMARY: Shape = {"agent": str, "verdict": str, "calls": _NUMBER, "usd": _NUMBER, "caps": dict, "test": dict}

State = Literal["running", "waiting", "finished", "stopped", "failed"]


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    # `run`, `sweep`, or a command such as `eval`.
    job: str
    name: str
    state: State = "running"
    # When it was last worked on, in seconds since 1970.
    updated: float = field(default_factory=time.time)
    # Who works there, or last did.
    user: str | None = None
    host: str | None = None
    process: str | None = None
    # The agents' names and the account, by which a command finds the folders that concern it. None: not known.
    agents: Sequence[str] | None = None
    account: str | None = None
    caps: Mapping[str, float] = field(default_factory=dict)
    calls: int = 0
    usd: float = 0.0
    stage: str | None = None
    verdict: str | None = None
    # On the test cases, if the run improved the agent. Only a goal of cost or latency has a saving.
    gain: float | None = None
    saving: float | None = None
    error: str | None = None

    def with_result(self, summary: Mapping[str, Any]) -> "RunStatus":
        """`summary` is the content of summary.json or sweep.json."""
        ended = replace(self, calls=int(summary["calls"]), usd=summary["usd"], caps=summary["caps"], stage=None)
        if "runs" in summary:
            improved = sum(row.get("verdict") == "improved" for row in summary["runs"])
            verdict = f"{improved} of {len(summary['runs'])} improved"
            return replace(ended, state="finished" if summary["complete"] else "stopped", verdict=verdict)
        ended = replace(ended, state="finished", verdict=summary["verdict"])
        if summary["verdict"] != "improved":
            return ended
        return replace(ended, gain=summary["test"].get("gain"), saving=summary.get("saving"))


def this_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        # A container's user often has no name.
        return str(os.getuid())


def read_status(store: FileStore, folder: str) -> RunStatus | None:
    """None if `folder` holds no work of evaltune's. A damaged one has failed."""
    try:
        status = stored_status(store, folder)
        if status and (status.state == "finished" or (status.state == "running" and _is_alive(store, folder, status))):
            return status
        status = _from_results(store, folder, status)
    except InputError as error:
        return RunStatus(job=_job_of(folder), name="", state="failed", updated=0, error=str(error))
    if status and status.state == "running" and status.process:
        return replace(status, state="stopped", stage=None, error="Its process was killed, or its machine was lost.")
    return status


def stored_status(store: FileStore, folder: str) -> RunStatus | None:
    try:
        stored = _read(store, folder, STATUS, _STATUS)
    except InputError:
        # It is not synced to disk, so a power cut can leave it empty.
        return None
    return RunStatus(**{f.name: stored[f.name] for f in fields(RunStatus) if f.name in stored}) if stored else None


def _is_alive(store: FileStore, folder: str, status: RunStatus) -> bool:
    if not store.is_remote and (status.host, status.user) == (socket.gethostname(), this_user()):
        return RunFolder(Path(store.address(folder))).is_locked
    return time.time() - status.updated < _STALE_SECONDS


def _from_results(store: FileStore, folder: str, status: RunStatus | None) -> RunStatus | None:
    """For a process that was killed at its very end, and for version 0.1.0, which wrote no status."""
    job = _job_of(folder)
    name, shape = (SWEEP_SUMMARY, SWEEP_SHAPE) if job == "sweep" else (SUMMARY, _SUMMARY)
    summary = _read(store, folder, name, shape)
    if status:
        return status.with_result(summary) if summary and summary.get("complete", True) else status
    if summary:
        agents = None if job == "sweep" else [summary["agent"]]
        own_name, updated = summary.get("agent") or summary.get("sweep", ""), store.modified(f"{folder}/{name}")
        return RunStatus(job=job, name=own_name, agents=agents, updated=updated).with_result(summary)
    manifest = _read(store, folder, MANIFEST, {"agent": str})
    if not (manifest or (job == "sweep" and store.names(folder))):
        return None
    at_work = not store.is_remote and RunFolder(Path(store.address(folder))).is_locked
    # The last line may be torn.
    lines = (store.read(f"{folder}/{EVENTS}") or b"").split(b"\n")[:-1]
    rows = (parse(line, {}, Path(folder, EVENTS)) for line in reversed(lines))
    spent: Mapping[str, Any] = next((row["spent"] for row in rows if "spent" in row), {})
    return RunStatus(
        job=job,
        name=manifest["agent"] if manifest else "",
        agents=[manifest["agent"]] if manifest else None,
        state="running" if at_work else "stopped",
        updated=store.modified(f"{folder}/{EVENTS}"),
        calls=spent.get("calls", 0),
        usd=spent.get("usd", 0.0),
    )


def sweep_runs(store: FileStore, sweep: str) -> dict[str, str]:
    """The labels by id, also of the runs that have had no turn yet."""
    with suppress(InputError, KeyError, TypeError):
        for name in (SWEEP_MANIFEST, SWEEP_SUMMARY):
            if stored := _read(store, sweep, name, {"runs": list}):
                return {row["run_id"]: row["label"] for row in stored["runs"] if row["run_id"]}
    return dict.fromkeys(filter(RUN_ID.fullmatch, store.names(sweep)), "")


def write_status(folder: Path, status: RunStatus) -> None:
    """Not synced to disk: it is written every second, and nothing depends on it."""
    draft = folder / f"{STATUS}.part"
    draft.write_bytes(orjson.dumps(status))
    draft.replace(folder / STATUS)


def _job_of(folder: str) -> str:
    return "sweep" if folder.rpartition("/")[2].startswith(SWEEP) else "run"


def _read(store: FileStore, folder: str, name: str, shape: Shape) -> dict[str, Any] | None:
    content = store.read(f"{folder}/{name}")
    return None if content is None else parse(content, shape, Path(folder, name))
