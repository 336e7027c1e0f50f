"""Which caps a command runs under, and what has already been spent against them.

A cap holds until the user gives another. Work that an edit cut off, or whose cap was raised, goes on in a new folder
under the same *account*, and all of an account's folders together stay under its cap.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from evaltune.errors import EvaltuneError, InputError, counted
from evaltune.events import Events
from evaltune.gateway.budget import NOTHING, Spend
from evaltune.gateway.ledger import LEDGER, Ledger
from evaltune.report.run_folder import ACCOUNT, EVALS, EVENTS, FINISHED, SUMMARY, RunFolder, address
from evaltune.report.sweep_folder import SWEEP_SHAPE, SWEEP_SUMMARY
from evaltune.report.wording import dollars
from evaltune.run.options import BUDGET, Options
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.paths import value_at
from evaltune.spec.schema.search import CAP_KEYS
from evaltune.spec.stored import url_of
from evaltune.spec.variables import expand_text
from evaltune.storage.output import Output

# Where `ray job submit` unpacks its copy of a project.
RAY_UPLOADS = "working_dir_files"
_SHAPE = {"job": str, "source": str, "id": str, "caps": dict, "written": dict | None}


@dataclass(frozen=True)
class Account:
    """The content of account.json."""

    job: str
    # Names the file that the command was given, and stays the same when that file is edited.
    source: str
    id: str
    caps: Mapping[str, float]
    # The caps as that file wrote them, for telling whether the user has changed one. None if that is not known.
    written: Mapping[str, str] | None
    # Lower caps that were given after the work had finished. They hold for the work that follows.
    lowered: Mapping[str, float] | None = None

    @property
    def latest(self) -> "Account":
        return replace(self, caps=self.lowered or self.caps, lowered=None)


@dataclass(frozen=True)
class Request:
    """The caps that a command was given."""

    job: str
    source: str
    # With the flags laid over the file's.
    caps: Mapping[str, float]
    flags: Sequence[str]
    written: Mapping[str, str]

    @classmethod
    def of(cls, job: str, file: AgentFile, options: Options) -> "Request":
        caps = file.spec.evaluations.optimizer.budget.caps
        written = written_caps(value_at(file.own_keys, BUDGET), file.environment)
        return cls(job, source_name(file.path, file.spec.name, options.output), caps, list(options.cap_flags), written)

    def new_account(self, last: Account | None = None) -> Account:
        """It keeps those caps of the `last` one that are lower than the file's."""
        kept = self.continuing(last).caps if last else {}
        caps = {key: min(self.caps.get(key, cap), cap) for key, cap in {**self.caps, **kept}.items()}
        return Account(self.job, self.source, uuid4().hex, caps, self.written)

    def continuing(self, account: Account) -> Account:
        caps = dict(self.caps)
        for key, cap in account.caps.items():
            if key in self.flags:
                continue
            if account.written is None:
                caps[key] = min(cap, caps.get(key, cap))
            elif key not in self.written or self.written[key] == account.written.get(key):
                caps[key] = cap
        return replace(account, source=self.source, caps=caps, written=self.written)


@dataclass(frozen=True)
class Allotment:
    """Where a command works, and with how much."""

    folder: RunFolder
    account: Account
    request: Request
    # The account's other folders, and what they have spent.
    others: Sequence[RunFolder] = ()
    carried: Spend = NOTHING

    @property
    def caps(self) -> Mapping[str, float]:
        return self.account.caps

    def save(self) -> None:
        if busy := next((other for other in self.others if other.is_locked), None):
            raise EvaltuneError(
                f"Another process is working in {address(busy.path)}, under the same cap. Wait for it, or stop it."
            )
        self.folder.write_json(ACCOUNT, asdict(self.account))

    def save_lowered(self, output: Output) -> None:
        """For work that is only read back."""
        if (stored := _account_of(self.folder)) and stored.lowered != self.account.lowered:
            self.folder.write_json(ACCOUNT, asdict(self.account))
            output.publish(self.folder.path / ACCOUNT)

    def carried_by(self, run_id: str) -> Spend:
        """The part of `carried` that this run has spent in earlier sweeps."""
        return _paid_in(self.others, f"{run_id}/{LEDGER}")

    def notes(self) -> Iterator[str]:
        """Why there is less to spend than the command and the file say."""
        for key, cap in self.caps.items():
            if cap != self.request.caps.get(key):
                yield f"{key} stays at {cap:g}, as given before. To change it, pass --{key.replace('_', '-')}."
        if self.caps and self.carried.calls:
            yield self._carried_sentence

    def explain(self, events: Events) -> None:
        for note in self.notes():
            events.notice(note)

    def require(self, least: Spend) -> None:
        """Refuses to start where too little of a cap is left."""
        for key, cap in self.caps.items():
            needed, carried = (getattr(amount, key.removeprefix("max_")) for amount in (least, self.carried))
            if carried and cap - carried < needed:
                raise InputError(f"Too little of {key} ({cap:g}) is left for a new run. {self.advice(key)}")

    def advice(self, cap: str) -> str:
        return f"{self._carried_sentence} " * bool(self.carried.calls) + f"Raise it with --{cap.replace('_', '-')}."

    @property
    def _carried_sentence(self) -> str:
        spent = f"{counted(int(self.carried.calls), 'call')} and {dollars(self.carried.usd)}"
        names = ", ".join(other.run_id for other in self.others)
        return f"The {spent} that {names} spent still count against the cap (--fresh starts with all of it)."


class History:
    """The folders in which a command has worked on one file, newest first."""

    def __init__(self, request: Request, output: Path, folders: Sequence[RunFolder] | None = None) -> None:
        self._request = request
        self._accounts: dict[RunFolder, Account] = {}
        for folder in sorted(_folders_in(output) if folders is None else folders, key=_last_used, reverse=True):
            with suppress(InputError):
                if (account := _account_of(folder)) and account.job == request.job:
                    self._accounts[folder] = account

    @property
    def last(self) -> RunFolder | None:
        """Not one that another process is working in, which the user runs beside this one."""
        same = (folder for folder, account in self._accounts.items() if account.source == self._request.source)
        return next((folder for folder in same if not folder.is_locked), None)

    def resume(self, folder: RunFolder, following: RunFolder | None = None) -> Allotment:
        """`folder` has done this very work. If it has finished and a cap was raised, `following` goes on."""
        if not (own := self._accounts.get(folder) or _account_of(folder)):
            return self._allot(folder, self._request.new_account())
        if not is_finished(folder):
            newest = next((account for account in self._accounts.values() if account.id == own.id), own)
            return self._allot(folder, self._request.continuing(newest))
        account = self._request.continuing(own.latest)
        if following and any(account.caps.get(key, float("inf")) > cap for key, cap in own.caps.items()):
            return self._allot(following, account)
        return Allotment(
            folder, replace(own, lowered=None if account.caps == own.caps else account.caps), self._request
        )

    def start(self, folder: RunFolder, *, fresh: bool, same_work: bool = False, keep_caps: bool = True) -> Allotment:
        """`same_work` says that the last run would be paid for again, so its spending counts even if it finished."""
        if not (last := self.last):
            return self._allot(folder, self._request.new_account())
        account, finished = self._accounts[last].latest, is_finished(last)
        if fresh or (finished and not same_work):
            return self._allot(folder, self._request.new_account(account if keep_caps or not finished else None))
        return self._allot(folder, self._request.continuing(account))

    def _allot(self, folder: RunFolder, account: Account) -> Allotment:
        others = [other for other, theirs in self._accounts.items() if theirs.id == account.id and other != folder]
        # A sweep has a ledger for each of its runs.
        return Allotment(folder, account, self._request, others, _paid_in(others, LEDGER, f"*/{LEDGER}"))


def _paid_in(folders: Sequence[RunFolder], *patterns: str) -> Spend:
    paid = NOTHING
    for path in (path for folder in folders for pattern in patterns for path in folder.path.glob(pattern)):
        with closing(Ledger.read_only(path)) as ledger:
            paid = paid.plus(Spend.of(ledger.total("paid", "open")))
    return paid


def written_caps(block: Any, environment: Mapping[str, str]) -> dict[str, str]:
    """A cap that is written as null is lifted, unlike one that is left out."""
    written = block if isinstance(block, Mapping) else {}
    return {key: expand_text(str(written[key]), environment, key) for key in CAP_KEYS if key in written}


def source_name(path: Path | None, name: str, output: Path) -> str:
    """It survives a move of the project with its results, and a new upload to a cluster."""
    place = path.resolve() if path else Path.cwd() / f"<{name}>"
    if RAY_UPLOADS in place.parts or url_of(output):
        return f"job/{name}/{place.name}"
    return os.path.relpath(place, output.resolve())


def is_finished(folder: RunFolder) -> bool:
    if summary := folder.read_json(SWEEP_SUMMARY, SWEEP_SHAPE):
        return bool(summary["complete"])
    return any((folder.path / name).exists() for name in (SUMMARY, FINISHED))


def _folders_in(output: Path) -> Iterator[RunFolder]:
    return (RunFolder(path.parent) for pattern in ("*", f"{EVALS}/*") for path in output.glob(f"{pattern}/{LEDGER}"))


def _last_used(folder: RunFolder) -> int:
    paths = (folder.path / name for name in (ACCOUNT, LEDGER))
    return next((path.stat().st_mtime_ns for path in paths if path.exists()), 0)


def _account_of(folder: RunFolder) -> Account | None:
    if stored := folder.read_json(ACCOUNT, _SHAPE):
        return Account(**{key: stored[key] for key in _SHAPE}, lowered=stored.get("lowered"))
    if not (manifest := folder.manifest) or manifest["format"] > 1:
        return None
    # A run of format 1 logged its caps, and shared its id's first part with those that raised them.
    caps: dict[str, float] = next(
        (row["caps"] for row in reversed(folder.read_rows(EVENTS)) if row["event"] == "run_started"), {}
    )
    path = folder.project / (manifest["file"] or f"<{manifest['agent']}>")
    return Account("run", source_name(path, manifest["agent"], folder.path.parent), folder.run_id[:12], caps, None)
