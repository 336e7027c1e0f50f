"""The Optuna storage that the driver and its workers share: a journal file, or a database."""

from __future__ import annotations

import contextlib
import importlib
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import BaseJournalBackend, JournalFileBackend

from cluster.pool import ClusterError

Record = dict[str, Any]
_CONNECT_SECONDS = 5
_POSTGRES = "postgresql+psycopg://"


class StudyStorage:
    """Opens on first use. A journal then starts empty, because a resumed run rebuilds its studies.

    Only the driver's process touches a journal file. Workers send their records to it, so they need
    no shared disk, and one that is killed can leave neither a lock nor half a line behind.
    """

    def __init__(self, location: Path | str) -> None:
        self.url = location if isinstance(location, str) and "://" in location else None
        self._path = None if self.url else Path(location).absolute()
        self._opening = threading.Lock()
        self._storage: BaseStorage | None = None
        self._journal: BaseJournalBackend | None = None

    def check(self, *, connect: bool = True) -> None:
        """Without `connect`, only that the extra that it needs is installed."""
        with self._explained():
            if connect:
                self._open()
            elif _with_driver(self.url or "").startswith(_POSTGRES):
                importlib.import_module("psycopg")

    def new_study(self, name: str) -> optuna.Study:
        """An empty study that minimizes, in place of any other of that name."""
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            with self._explained():
                storage = self._open()
                with contextlib.suppress(KeyError):
                    optuna.delete_study(study_name=name, storage=storage)
                return optuna.create_study(study_name=name, storage=storage, direction="minimize")
        finally:
            optuna.logging.set_verbosity(verbosity)

    def trial_id(self, trial: optuna.Trial) -> int:
        """The id that names `trial` in the whole storage; its number is unique only in its study."""
        with self._explained():
            storage = self._open()
            study = storage.get_study_id_from_name(trial.study.study_name)
            return storage.get_trial_id_from_study_id_trial_number(study, trial.number)

    def annotate(self, key: str, values: Mapping[int, Any]) -> None:
        """Set the user attribute `key` of each trial id, unless that trial has ended."""
        with self._explained():
            for trial, value in values.items():
                with contextlib.suppress(optuna.exceptions.UpdateFinishedTrialError):
                    self._open().set_trial_user_attr(trial, key, value)

    def append(self, records: list[Record]) -> None:
        """Add what a worker wrote to its `Outbox` to the journal."""
        if records and self._journal:
            with self._explained():
                self._journal.append_logs(records)

    def close(self) -> None:
        if isinstance(self._storage, RDBStorage):
            self._storage.remove_session()
            self._storage.engine.dispose()

    def _open(self) -> BaseStorage:
        with self._opening:
            if self._storage is None and self._path:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_bytes(b"")
                self._journal = JournalFileBackend(str(self._path), lock_obj=threading.Lock())  # type: ignore[arg-type]
                self._storage = JournalStorage(self._journal)
            elif self._storage is None:
                self._storage = _open_database(_with_driver(str(self.url)))
            return self._storage

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ClusterError:
            raise
        except Exception as error:
            # `from None`: the original may quote the URL.
            raise ClusterError(self._explain(error)) from None

    def _explain(self, error: BaseException) -> str:
        while error.__cause__:
            error = error.__cause__
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        if self.url is None:
            return f"Cannot write the study journal {self._path}: {cause}."
        scheme, _, rest = self.url.partition("://")
        login, _, server = rest.partition("?")[0].rpartition("@")
        for password in (login.partition(":")[2], *re.findall(r"password=([^&]*)", rest)):
            cause = cause.replace(password, "***") if password else cause
        if isinstance(error, ImportError):
            cause = f"{error.name} is not installed. For PostgreSQL, install evaltune with its 'postgres' extra"
        return f"Cannot use the study storage {scheme}://{server}: {cause}."


class Outbox(BaseJournalBackend):
    """A worker's end of the journal: it collects records for the driver's file."""

    def __init__(self) -> None:
        self.records: list[Record] = []

    def read_logs(self, log_number_from: int) -> Iterable[Record]:
        return ()

    def append_logs(self, logs: list[Record]) -> None:
        self.records += logs


class WorkerStorage:
    """A worker's way to the shared storage."""

    def __init__(self) -> None:
        self._databases: dict[str, StudyStorage] = {}

    def annotate(self, url: str | None, key: str, values: Mapping[int, Any]) -> list[Record]:
        """Write to the database at `url`; or, with none, return the records for the driver's journal."""
        if url:
            self._databases.setdefault(url, StudyStorage(url)).annotate(key, values)
            return []
        outbox = Outbox()
        journal = JournalStorage(outbox)
        for trial, value in values.items():
            journal.set_trial_user_attr(trial, key, value)
        return outbox.records


def _with_driver(url: str) -> str:
    if re.search(r"[@/?].*@", url.partition("://")[2]) and not url.startswith("sqlite"):
        # It is unclear where the password ends, and a part of it would be looked up and quoted as the host.
        raise ClusterError("Cannot use the study storage. Write @, / and ? in its password as %40, %2F and %3F.")
    return re.sub(r"^postgres(ql)?://", _POSTGRES, url)


def _open_database(url: str) -> RDBStorage:
    # A connection can idle through a long textual phase, and the server may have dropped it.
    engine: dict[str, Any] = {"pool_pre_ping": True}
    if url.startswith("postgresql") and "connect_timeout=" not in url:
        engine["connect_args"] = {"connect_timeout": _CONNECT_SECONDS}
    try:
        return RDBStorage(url, engine_kwargs=engine)
    except Exception:
        # Runs that meet an empty database at once race to create its tables; the loser finds them there.
        return RDBStorage(url, engine_kwargs=engine)
