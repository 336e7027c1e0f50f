"""A run's folder: which one a command means, and who may write to it."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock
import orjson

from evaltune.errors import EvaltuneError, InputError
from evaltune.gateway.ledger import LEDGER
from evaltune.spec.files import read_bytes
from evaltune.spec.stored import MANIFEST, RUN_ID, Shape, parse, read_manifest, url_of

SUMMARY, EVENTS, TRIALS, PAIRS = "summary.json", "events.jsonl", "trials.jsonl", "pairs.jsonl"
STEPS, SUSPECTS = "steps.jsonl", "suspect_labels.jsonl"
EVALS, MEDIA, ACCOUNT, JOURNAL = ".evals", "media", "account.json", "optuna.journal"
LOCK, STATUS = ".lock", ".status.json"
# Marks the folder of a command that is no run, once it has ended.
FINISHED = "finished"
# Each earlier ledger is asked about every new call.
MOST_EARLIER_LEDGERS = 32
# Others take the lock for a moment, to see whether it is held.
_LOCK_SECONDS = 0.3
_NUMBER = int | float
_SUMMARY: Shape = {
    **dict.fromkeys(("run_id", "verdict", "stop_reason", "rule", "goal"), str),
    **dict.fromkeys(("calls", "usd", "trials", "accepted", "cycles", "held_out_seen"), _NUMBER),
    **dict.fromkeys(("patch", "caps", "tokens", "metric_changes"), dict),
    **dict.fromkeys(("candidate_patch", "validation"), dict | None),
    **dict.fromkeys(("tolerance", "cases_to_settle", "train_test_gap"), _NUMBER | None),
    **dict.fromkeys(("quarantined", "pasted_cases"), list),
    "reused": {"calls": _NUMBER},
    "unconfirmed": {"calls": _NUMBER},
    "test": {"cases": int} | dict.fromkeys(("gain", "low", "high"), _NUMBER | None),
    "losses": {"train": dict.fromkeys(("original", "lead"), _NUMBER | None)},
}
_ROWS: dict[str, Shape] = {
    EVENTS: {"event": str, "time": _NUMBER},
    TRIALS: {"trial_id": int},
    PAIRS: {"name": str},
    STEPS: {"name": str},
    SUSPECTS: {"name": str},
}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """An existing run, finished or not."""
        if not read_manifest(path):
            # An output folder or a sweep's folder is an easy slip.
            example = next((run.path for run in runs_in(path)), Path("results/optimizer/<run-id>"))
            raise InputError(f"{address(path)} is not a run folder. Give one such as {address(example)}.")
        return cls(path)

    @property
    def run_id(self) -> str:
        return self.path.name

    @property
    def manifest(self) -> dict[str, Any]:
        return read_manifest(self.path) or {}

    @property
    def summary(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        return self.read_json(SUMMARY, _SUMMARY)

    @property
    def project(self) -> Path:
        return (self.path / str(self.manifest["project"])).resolve()

    def way_to(self, project: Path) -> str:
        """As `project` reads it. A remote folder has no place on this machine to start from."""
        return str(project) if url_of(self.path) else os.path.relpath(project, self.path.resolve())

    def read_json(self, name: str, shape: Shape) -> dict[str, Any] | None:
        path = self.path / name
        return parse(read_bytes(path), shape, path) if path.is_file() else None

    def read_rows(self, name: str) -> list[dict[str, Any]]:
        """A last line that is still being written, or that a kill tore, is left out."""
        path = self.path / name
        lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
        return [parse(line, _ROWS[name], path) for line in lines]

    def write(self, name: str, content: bytes) -> None:
        write_whole(self.path / name, content)

    def write_rows(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self.write(name, b"".join(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows))

    def write_json(self, name: str, value: Mapping[str, Any]) -> None:
        self.write(name, orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))

    @property
    def is_locked(self) -> bool:
        try:
            # Taking the lock would create it, and its folder too.
            (self.path / LOCK).stat()
            with filelock.FileLock(self.path / LOCK, timeout=0):
                return False
        except OSError as error:
            return isinstance(error, filelock.Timeout)

    @contextmanager
    def locked(self, advice: str = "Choose another --output-dir.") -> Iterator[None]:
        """The system holds the lock, so it ends with its process however that dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = filelock.FileLock(self.path / LOCK, thread_local=False).acquire(_LOCK_SECONDS)
        except filelock.Timeout:
            raise EvaltuneError(
                f"Another process is working in {address(self.path)}. Wait for it, or stop it."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. {advice}") from None
        with held:
            for draft in self.path.glob(".*.part"):
                draft.unlink()
            try:
                yield
            finally:
                if all(path.name in (LOCK, STATUS) for path in self.path.iterdir()):
                    shutil.rmtree(self.path)


def address(path: Path) -> str:
    """How users know it."""
    return url_of(path) or str(path)


def write_whole(path: Path, content: bytes) -> None:
    """A reader, or a resume after a kill, finds the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def finishing_now() -> dict[str, str]:
    return {"finished_at": datetime.now(UTC).isoformat(timespec="seconds")}


def finished_at(summary: Mapping[str, Any]) -> datetime:
    return datetime.fromisoformat(summary["finished_at"])


def runs_in(output: Path) -> list[RunFolder]:
    """Newest first."""
    manifests = sorted(output.glob(f"*/{MANIFEST}"), key=lambda path: path.stat().st_mtime_ns, reverse=True)
    return [RunFolder(path.parent) for path in manifests if RUN_ID.fullmatch(path.parent.name)]


def numbered(output: Path, stem: str, mark: str) -> tuple[list[RunFolder], RunFolder]:
    """The folders `stem`, `stem-2` and so on that hold the file `mark`, last first, and the next to be taken."""
    names = (re.fullmatch(rf"{stem}(?:-(\d+))?", path.parent.name) for path in output.glob(f"{stem}*/{mark}"))
    taken = sorted((int(name[1] or 1) for name in names if name), reverse=True)
    following, *found = (RunFolder(output / (stem + f"-{n}" * (n > 1))) for n in (max(taken, default=0) + 1, *taken))
    return found, following


def earlier_ledgers(output: Path, own: Path) -> list[Path]:
    """Of the other runs, evals and sweeps in an output folder."""
    return _nearest([*output.glob(f"*/{LEDGER}"), *output.glob(f"{EVALS}/*/*{LEDGER}")], own)


def swept_ledgers(output: Path, own: Path) -> list[Path]:
    """Of the runs inside sweeps."""
    return _nearest([*output.glob(f"sweep-*/*/{LEDGER}")], own)


def _nearest(ledgers: list[Path], own: Path) -> list[Path]:
    """Those of this fingerprint first, then the newest."""

    def nearness(path: Path) -> tuple[bool, int]:
        return path.parent.name.split("-")[0] == own.name.split("-")[0], path.stat().st_mtime_ns

    others = (path for path in ledgers if path != own / LEDGER)
    return sorted(others, key=nearness, reverse=True)[:MOST_EARLIER_LEDGERS]
