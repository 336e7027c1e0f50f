"""The Optuna storage that the driver and its workers share: a journal file, or a database."""

import asyncio
import contextlib
import importlib
import re
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import optuna
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import BaseJournalBackend, JournalFileBackend
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import NullPool, create_engine
from sqlalchemy.exc import InterfaceError, OperationalError

from evaltune_cluster.errors import ClusterError

T = TypeVar("T")
Record = dict[str, Any]
# Appends records to the driver's journal, and gives those from a position on.
Sync = Callable[[list[Record], int | None], list[Record]]

_CONNECT_SECONDS = 5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_WATCH_SECONDS = 2.0
_DIGITS = 8  # A dashboard prints all that it is given, such as 0.17500000000000004.
_POSTGRES = "postgresql+psycopg://"
# A server that says one of these is up, and waiting will not help.
_REFUSALS = re.compile("authentication failed|no password supplied|does not exist|pg_hba|unable to open database file")


class _StorageDownError(ClusterError):
    """The database cannot be reached now, and may come back."""


class StudyStorage:
    """Opens on first use. A journal then starts empty, because a resumed run rebuilds its study.

    Only the driver's process touches a journal file. Workers reach it through the driver, so they need no
    shared disk, and one that is killed can leave neither a lock nor half a line behind.
    """

    def __init__(
        self, location: Path | str | Sync, max_wait: float = 0, notify: Callable[[str], None] | None = None
    ) -> None:
        """A database that is down is waited for, up to `max_wait` seconds."""
        self.url = location if isinstance(location, str) else None
        self._location, self._max_wait, self._notify = location, max_wait, notify
        self._opening, self._writing = threading.Lock(), threading.Lock()
        self._storage: BaseStorage | None = None
        self._records: list[Record] = []
        self._watcher: asyncio.Task[None] | None = None
        self._said_down = False

    def check(self, *, connect: bool = True) -> None:
        """Raises for a wrong URL or login, but not for an outage. Without `connect`, only for a missing package."""
        with contextlib.suppress(_StorageDownError), self._explained():
            if connect:
                self._open()
            elif _with_driver(self.url or "").startswith(_POSTGRES):
                importlib.import_module("psycopg")

    async def wait_until_up(self) -> None:
        if self.url:
            await self._use(lambda storage: cast(RDBStorage, storage).engine.connect().close())

    async def new_study(self, name: str, objective: str) -> int:
        """The id of an empty study that minimizes, in place of any other of that name."""

        def create(storage: BaseStorage) -> int:
            with contextlib.suppress(KeyError):
                optuna.delete_study(study_name=name, storage=storage)
            # Not `catch_warnings`, which the threads of a sweep would undo for each other.
            warnings.filterwarnings("ignore", ".*set_metric_names is experimental")
            optuna.create_study(study_name=name, storage=storage).set_metric_names([objective])
            return storage.get_study_id_from_name(name)

        if self.url and not self._watcher:
            self._watcher = asyncio.create_task(self._watch())
        return await self._use(create)

    async def add_trial(self, study: int, trial: FrozenTrial) -> int:
        """Its id in the whole storage."""
        if trial.value is not None:
            trial.value = round(trial.value, _DIGITS)
        return await self._use(lambda storage: storage.create_new_trial(study, trial))

    async def params(self, trial: int) -> dict[str, Any]:
        return await self._use(lambda storage: storage.get_trial_params(trial))

    async def update(
        self,
        trial: int,
        attributes: Mapping[str, Any],
        *,
        step: tuple[int, float] | None = None,
        end: tuple[TrialState, float | None] | None = None,
    ) -> None:
        """Sets user attributes, then an intermediate value, then the final state and value."""

        def write(storage: BaseStorage) -> None:
            # A write whose confirmation was lost is made again.
            with contextlib.suppress(optuna.exceptions.UpdateFinishedTrialError):
                for key, value in attributes.items():
                    storage.set_trial_user_attr(trial, key, value)
                if step:
                    storage.set_trial_intermediate_value(trial, step[0], round(step[1], _DIGITS))
                if end:
                    storage.set_trial_state_values(trial, end[0], None if end[1] is None else [round(end[1], _DIGITS)])

        await self._use(write)

    def sync_journal(self, records: list[Record], start: int | None) -> list[Record]:
        with self._writing:
            if records:
                JournalFileBackend(str(self._location), lock_obj=threading.Lock()).append_logs(records)  # type: ignore[arg-type]
                self._records += records
            return [] if start is None else self._records[start:]

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if isinstance(self._storage, RDBStorage):
            self._storage.remove_session()
            self._storage.engine.dispose()

    async def _watch(self) -> None:
        """Workers wait for a database in silence, so the driver looks too, to tell the user why nothing moves."""
        with contextlib.suppress(ClusterError):
            while True:
                await asyncio.sleep(_WATCH_SECONDS)
                await self.wait_until_up()

    async def _use(self, work: Callable[[BaseStorage], T]) -> T:
        def attempt() -> T:
            with self._explained():
                return work(self._open())

        deadline, pause = time.monotonic() + self._max_wait, _FIRST_PAUSE
        while True:
            try:
                result = await asyncio.to_thread(attempt)
                self._said_down = False
                return result
            except _StorageDownError as error:
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"{error} It was down for {self._max_wait:g} s (execution.max_outage)."
                    ) from None
                if self._notify and not self._said_down:
                    self._said_down = True
                    self._notify(f"{error} Waiting for it, for up to {self._max_wait:g} s (execution.max_outage).")
            await asyncio.sleep(min(pause, max(0.0, deadline - time.monotonic())))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _open(self) -> BaseStorage:
        with self._opening:
            location = self._location
            if self._storage is None and isinstance(location, str):
                self._storage = _open_database(_with_driver(location))
            elif self._storage is None:
                if isinstance(location, Path):
                    location.parent.mkdir(parents=True, exist_ok=True)
                    location.write_bytes(b"")
                self._storage = JournalStorage(_Journal(location if callable(location) else self.sync_journal))
            return self._storage

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ClusterError:
            raise
        except Exception as error:
            causes: list[BaseException] = [error]
            while cause := causes[-1].__cause__:
                causes.append(cause)
            unreachable = any(isinstance(cause, OperationalError | InterfaceError) for cause in causes)
            kind = _StorageDownError if unreachable and not _REFUSALS.search(str(causes[-1])) else ClusterError
            # `from None`: the original may quote the URL.
            raise kind(self._explain(causes[-1])) from None

    def _explain(self, error: BaseException) -> str:
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        if self.url is None:
            return f"Cannot write the study journal {self._location}: {cause}."
        scheme, _, rest = self.url.partition("://")
        login, _, server = rest.partition("?")[0].rpartition("@")
        for password in (login.partition(":")[2], *re.findall(r"password=([^&]*)", rest)):
            cause = cause.replace(password, "***") if password else cause
        if isinstance(error, ImportError):
            cause = f"{error.name} is not installed. For PostgreSQL, install evaltune with its 'postgres' extra"
        return f"Cannot use the study storage {scheme}://{server}: {cause}."


class _Journal(BaseJournalBackend):
    def __init__(self, sync: Sync) -> None:
        self._sync = sync

    def read_logs(self, log_number_from: int) -> list[Record]:
        return self._sync([], log_number_from)

    def append_logs(self, logs: list[Record]) -> None:
        self._sync(logs, None)


def _with_driver(url: str) -> str:
    if re.search(r"[@/?].*@", url.partition("://")[2]) and not url.startswith("sqlite"):
        # It is unclear where the password ends, and a part of it would be looked up and quoted as the host.
        raise ClusterError("Cannot use the study storage. Write @, / and ? in its password as %40, %2F and %3F.")
    return re.sub(r"^postgres(ql)?://", _POSTGRES, url)


def _open_database(url: str) -> RDBStorage:
    # A connection can idle through a long textual phase, and the server may have dropped it.
    engine: dict[str, Any] = {"pool_pre_ping": True}
    if not url.startswith("postgresql"):
        return RDBStorage(url, engine_kwargs=engine)
    if "connect_timeout=" not in url:
        engine["connect_args"] = {"connect_timeout": _CONNECT_SECONDS}
    # Runs that meet an empty database at once take turns, so that only the first creates its tables.
    with create_engine(url, poolclass=NullPool, **engine).begin() as connection:
        connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('evaltune'))")
        return RDBStorage(url, engine_kwargs=engine)
