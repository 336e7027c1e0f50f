"""A run's folder: which one a command means, and who may write to it."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import orjson

from optimizer.errors import EvaltuneError, InputError
from optimizer.rollouts.ledger import LEDGER
from optimizer.spec.agent_file import MANIFEST

FORMAT = 1
SUMMARY, EVENTS, TRIALS, PAIRS = "summary.json", "events.jsonl", "trials.jsonl", "pairs.jsonl"
EVALS = ".evals"
# Each earlier ledger is asked about every new call.
_MOST_EARLIER_LEDGERS = 32
# Other programs write a run.json too.
_RUN_ID = re.compile(r"[0-9a-f]{12}(-\d+)?")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """An existing run, finished or not."""
        if not (path / MANIFEST).is_file():
            # An output folder or a sweep's folder is an easy slip.
            example = next((run.path for run in runs_in(path)), "results/optimizer/<run-id>")
            raise InputError(f"{path} is not a run folder. Give one such as {example}.")
        folder = cls(path)
        if (version := folder.manifest["format"]) > FORMAT:
            raise InputError(f"{path} has format {version}, and this evaltune reads up to {FORMAT}. Upgrade it.")
        return folder

    @property
    def run_id(self) -> str:
        return self.path.name

    @property
    def manifest(self) -> dict[str, Any]:
        return self.read_json(MANIFEST) or {}

    @property
    def summary(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        return self.read_json(SUMMARY)

    @property
    def project(self) -> Path:
        return (self.path / str(self.manifest["project"])).resolve()

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.path / name
        try:
            return orjson.loads(path.read_bytes()) if path.is_file() else None
        except orjson.JSONDecodeError as error:
            raise InputError(f"{path} is damaged ({error}). Restore it, or remove its folder.") from None

    def read_rows(self, name: str) -> list[dict[str, Any]]:
        """A last line that is still being written, or that a kill tore, is left out."""
        path = self.path / name
        return list(map(orjson.loads, path.read_bytes().split(b"\n")[:-1])) if path.is_file() else []

    def write(self, name: str, content: bytes) -> None:
        write_whole(self.path / name, content)

    def write_json(self, name: str, value: Mapping[str, Any]) -> None:
        self.write(name, orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system holds the lock, so it ends with its process however that dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = filelock.FileLock(self.path / ".lock", thread_local=False).acquire(timeout=0)
        except filelock.Timeout:
            raise EvaltuneError(f"Another process is working in {self.path}. Wait for it, or stop it.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another --output-dir.") from None
        with held:
            for draft in self.path.glob(".*.part"):
                draft.unlink()
            try:
                yield
            finally:
                if all(path.name == ".lock" for path in self.path.iterdir()):
                    shutil.rmtree(self.path)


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


def runs_in(output: Path) -> list[RunFolder]:
    """Newest first."""
    manifests = sorted(output.glob(f"*/{MANIFEST}"), key=lambda path: path.stat().st_mtime_ns, reverse=True)
    return [RunFolder(path.parent) for path in manifests if _RUN_ID.fullmatch(path.parent.name)]


def choose_folder(output: Path, fingerprint: str, caps: Mapping[str, float], *, fresh: bool) -> RunFolder:
    """This fingerprint's latest run, unless it is final and a cap was raised, or a fresh one is wanted."""

    def numbered(number: int) -> RunFolder:
        return RunFolder(output / (fingerprint if number == 1 else f"{fingerprint}-{number}"))

    names = (re.fullmatch(rf"{fingerprint}(?:-(\d+))?", run.run_id) for run in runs_in(output))
    taken = [int(name[1] or 1) for name in names if name]
    if not taken:
        return numbered(1)
    latest = RunFolder.open(numbered(max(taken)).path)
    summary = latest.summary
    raised = summary is not None and any(caps.get(key, float("inf")) > old for key, old in summary["caps"].items())
    return numbered(max(taken) + 1) if fresh or raised else latest


def earlier_ledgers(output: Path, own: Path) -> list[Path]:
    """Of the other runs and evals in an output folder: those of this fingerprint first, then the newest."""

    def nearness(path: Path) -> tuple[bool, int]:
        return path.parent.name.split("-")[0] == own.name.split("-")[0], path.stat().st_mtime_ns

    found = [*output.glob(f"*/{LEDGER}"), *output.glob(f"{EVALS}/*/*{LEDGER}")]
    others = (path for path in found if path != own / LEDGER)
    return sorted(others, key=nearness, reverse=True)[:_MOST_EARLIER_LEDGERS]
