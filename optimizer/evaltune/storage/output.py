"""The output folder of a command. If it is a URL, the command works in a local copy of the folders that concern it."""

import atexit
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path

from evaltune.errors import EvaltuneError, InputError
from evaltune.gateway.ledger import Replica
from evaltune.report.run_folder import EVALS, MEDIA, MOST_EARLIER_LEDGERS, SUMMARY, RunFolder
from evaltune.report.sweep_folder import SWEEP_MANIFEST, SWEEP_SUMMARY
from evaltune.spec.stored import COPY_PREFIX, MANIFEST, RUN_ID, URL_FILE
from evaltune.storage.change_log import LOG, ChangeLog, TakenOverError
from evaltune.storage.file_store import FileStore, StorageError, is_url
from evaltune.storage.folder_copy import FolderCopy
from evaltune.storage.shipper import Shipper
from evaltune.storage.status import SWEEP, RunStatus, read_status

# Enough to tell on which cases a run tuned its agent.
_RECORDS = (MANIFEST, SUMMARY, SWEEP_SUMMARY, "splits.json")


def open_output(location: str | os.PathLike[str]) -> "Output":
    return RemoteOutput(location) if is_url(location) else Output(location)


class Output:
    # For the ledgers of the folder that this process holds.
    replica: Replica | None = None

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._location = location

    @cached_property
    def store(self) -> FileStore:
        return FileStore(self._location)

    @cached_property
    def path(self) -> Path:
        """Where the command reads and writes."""
        return Path(os.path.expanduser(self._location))

    def fetch(self, agents: Collection[str], stem: str = "") -> None:
        """Makes ready the earlier work on these agents, and each folder whose name starts with `stem`."""
        for log in (log for pattern in ("*", f"{EVALS}/*") for log in self.path.glob(f"{pattern}/{LOG}")):
            name = self.name_of(log.parent)
            if not ChangeLog(self.store, name).is_closed() and _concerns(read_status(self.store, name), agents):
                raise InputError(
                    f"A job with a URL as its output has not closed {log.parent}, so its ledger is incomplete. "
                    f"Give this folder as a URL too: -o file://{self.path.resolve()}"
                )

    def fetch_folder(self, name: str) -> RunFolder:
        """Makes one folder ready for reading."""
        return RunFolder(self.path / name)

    def publish(self, *files: Path) -> None:
        """For files that were written without holding their folder."""

    def keep(self) -> None:
        """`path` is to outlast this process."""

    @contextmanager
    def holding(self, folder: RunFolder, max_outage: float, others: Sequence[RunFolder] = ()) -> Iterator[None]:
        """No other process works in the folder meanwhile. `others` are those that count against the same cap."""
        with folder.locked():
            yield

    @contextmanager
    def changing(self, name: str, max_outage: float) -> Iterator[RunFolder]:
        """For work in a folder inside a run's, which takes its own lock."""
        yield RunFolder(self.path / name)

    def inside(self, path: Path) -> "Output":
        """A folder within the one that is held."""
        inner = Output(path)
        inner.replica = self.replica
        return inner

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()


class RemoteOutput(Output):
    def __init__(self, location: str | os.PathLike[str]) -> None:
        super().__init__(location)
        self._copies: dict[str, FolderCopy] = {}
        self._recorded: set[str] = set()
        # The locks of the folders in which other jobs work, held here on their behalf.
        self._in_use: dict[str, ExitStack] = {}
        # The copies that no result points to.
        self._spare: set[Path] = set()
        # A program may run for days, and call evaltune many times.
        weakref.finalize(self, _tidy, self._in_use, self._spare)

    @cached_property
    def path(self) -> Path:
        # A new one each time, so that the remote folder is the only truth.
        location, path = self.store.location, Path(tempfile.mkdtemp(prefix=COPY_PREFIX))
        (path / URL_FILE).write_text(location, "utf-8")
        self._remove = atexit.register(partial(shutil.rmtree, path, ignore_errors=True))
        return path

    def fetch(self, agents: Collection[str], stem: str = "") -> None:
        statuses = self._statuses
        newest = sorted(statuses, key=lambda name: status.updated if (status := statuses[name]) else 0, reverse=True)
        own = {name: status for name in newest if (status := statuses[name]) and _concerns(status, agents)}
        meant = {name for name in statuses if stem and name.startswith(stem)}
        whole = {*[*own][:MOST_EARLIER_LEDGERS], *meant}
        # A cap is kept from the last run, however many evals came after it.
        whole |= {*{status.job: name for name, status in reversed(own.items()) if status.state != "running"}.values()}
        # All that was spent under one cap must be known.
        accounts = {status.account for name in whole if (status := statuses[name]) and status.account}
        whole |= {name for name, status in statuses.items() if status and status.account in accounts}
        rest = [name for name in own if name not in whole | self._recorded and not name.startswith(EVALS)]
        _ = self.path
        self.store.each(lambda name: self._fetch_whole(name, statuses[name]), whole - self._copies.keys())
        self.store.each(self._fetch_records, [name for name in rest if name not in self._copies])
        self._spare -= {self.path / name for name in meant}

    def fetch_folder(self, name: str) -> RunFolder:
        top, _, inner = name.partition("/")
        if inner:
            # Of a sweep, one run and the sweep's own files.
            FolderCopy(self.store, top, self.path).download(
                lambda file: file in (SWEEP_MANIFEST, SWEEP_SUMMARY) or file.startswith(f"{inner}/")
            )
        elif top not in self._copies:
            self._copies[top] = copy = FolderCopy(self.store, top, self.path)
            copy.download(lambda _: True)
        self._spare.discard(self.path / top)
        return RunFolder(self.path / name)

    def publish(self, *files: Path) -> None:
        self.store.each(lambda file: self.store.write(self.name_of(file), file), files)

    def keep(self) -> None:
        _ = self.path
        atexit.unregister(self._remove)

    @contextmanager
    def holding(self, folder: RunFolder, max_outage: float, others: Sequence[RunFolder] = ()) -> Iterator[None]:
        self._spare.discard(folder.path)
        with ExitStack() as stack:
            # A job that has only fallen silent in one of them must not go on to spend the same money.
            for other in others:
                stack.enter_context(self._claimed(other, max_outage))
            self.replica = stack.enter_context(self._claimed(folder, max_outage))
            stack.callback(setattr, self, "replica", None)
            with folder.locked():
                yield
            self._publish_media(folder.path.parent / MEDIA)

    @contextmanager
    def changing(self, name: str, max_outage: float) -> Iterator[RunFolder]:
        top = name.partition("/")[0]
        self._fetch_whole(top, None)
        with self.holding(RunFolder(self.path / top), max_outage):
            yield RunFolder(self.path / name)

    @contextmanager
    def _claimed(self, folder: RunFolder, max_outage: float) -> Iterator[Shipper]:
        name = self.name_of(folder.path)
        if name in self._in_use:
            raise self._taken(name)
        shipper = Shipper(self._copies.setdefault(name, FolderCopy(self.store, name, self.path)), max_outage)
        try:
            shipper.open()
        except TakenOverError:
            raise self._taken(name) from None
        except StorageError as error:
            raise InputError(f"{error} Nothing was spent.") from None
        try:
            yield shipper
        except BaseException as cause:
            try:
                shipper.close()
            except EvaltuneError as error:
                # The error that is on its way says more, but promises that all is kept.
                if error.args != cause.args:
                    logging.getLogger("evaltune").warning("%s The last answers may be lost.", error.args[0])
            raise
        shipper.close()

    @cached_property
    def _statuses(self) -> dict[str, RunStatus | None]:
        store = self.store
        try:
            names = work_folders(store) + [f"{EVALS}/{name}" for name in store.names(EVALS) if name != MEDIA]
            return dict(zip(names, store.each(lambda name: read_status(store, name), names), strict=True))
        except StorageError as error:
            raise InputError(f"{error} Nothing was spent.") from None

    def _fetch_whole(self, name: str, status: RunStatus | None) -> None:
        copy = FolderCopy(self.store, name, self.path)
        # A job that was given the same folder by its path has no log.
        in_use = bool((mounted := self.store.mounted) and RunFolder(mounted / name).is_locked) or copy.log.is_in_use()
        copy.download(lambda _: True, settled=not in_use, time=status.updated if status else None)
        if in_use:
            self._in_use[name] = stack = ExitStack()
            stack.enter_context(RunFolder(copy.path).locked())
        self._copies[name] = copy
        self._spare.add(copy.path)

    def _fetch_records(self, name: str) -> None:
        FolderCopy(self.store, name, self.path).download(lambda file: file.endswith(_RECORDS), time=1)
        self._recorded.add(name)
        self._spare.add(self.path / name)

    def _publish_media(self, folder: Path) -> None:
        if folder.is_dir():
            # They are named by their content.
            stored = set(self.store.names(self.name_of(folder)))
            self.publish(*(file for file in folder.iterdir() if file.name not in stored))

    def _taken(self, name: str) -> EvaltuneError:
        status = read_status(self.store, name)
        who = f" ({status.user} on {status.host})" if status and status.host else ""
        return EvaltuneError(f"Another job{who} is working in {self.store.address(name)}. Wait for it, or stop it.")


def _tidy(locks: dict[str, ExitStack], copies: set[Path]) -> None:
    for stack in locks.values():
        stack.close()
    for path in copies:
        shutil.rmtree(path, ignore_errors=True)


def _concerns(status: RunStatus | None, agents: Collection[str]) -> bool:
    return bool(status and (status.agents is None or {*status.agents} & {*agents}))


def is_work_folder(name: str) -> bool:
    """Whether a run or a sweep can have this name."""
    return bool(RUN_ID.fullmatch(name.removeprefix(SWEEP)))


def work_folders(store: FileStore) -> list[str]:
    return list(filter(is_work_folder, store.names()))
