"""The local copy of one remote folder, and which of its files differ from the remote ones."""

import os
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from evaltune.errors import EvaltuneError
from evaltune.gateway.ledger import LEDGER, Write, restore
from evaltune.report.run_folder import ACCOUNT, FINISHED, LOCK, STATUS, SUMMARY
from evaltune.report.sweep_folder import SWEEP_SUMMARY
from evaltune.storage.change_log import LOG, ChangeLog
from evaltune.storage.file_store import FileStore
from evaltune.storage.stop_requests import STOP

# Once one of these is there, its folder counts as complete.
_FINAL = (SUMMARY, SWEEP_SUMMARY, FINISHED)
_WAL = f"{LEDGER}-wal"
_TRANSIENT = (LOCK, ".part", _WAL, f"{LEDGER}-shm", f"{LEDGER}-journal")

# A file's size and time, by its name in the folder.
Stamps = dict[str, tuple[int, int]]


class FolderCopy:
    def __init__(self, store: FileStore, name: str, root: Path) -> None:
        self.store, self.name, self.path = store, name, root / name
        self.log = ChangeLog(store, name)
        # As each file was when it last equalled the remote one.
        self._synced: Stamps = {}

    def download(self, wanted: Callable[[str], bool], *, settled: bool = False, time: float | None = None) -> None:
        """Runs are put in order by their files' times. An account keeps its own, and the rest get `time`."""
        ledgers: dict[str, list[Write]] = defaultdict(list)
        # Before the files: if they are newer than the log, they hold its changes.
        for ledger, write in self.log.read(settled=settled):
            ledgers[ledger].append(write)
        names = [*filter(wanted, self.store.files(self.name))]
        names = [name for name in names if _is_kept(name) or (settled and name.endswith(_WAL))]
        self.store.each(lambda name: self._download(name, time), names)
        self._synced |= self._stamps(names)
        for name in names:
            if name.endswith(_WAL):
                # The folder of a killed local run was copied here. Restoring merges SQLite's own log too.
                ledgers.setdefault(name.removesuffix("-wal"), [])
        for ledger, writes in ledgers.items():
            if wanted(ledger) and (self.path / ledger).resolve().is_relative_to(self.path.resolve()):
                restore(self.path / ledger, writes)
                self.mark_changed(ledger)

    def mark_changed(self, ledger: str) -> None:
        """A ledger's changes may lie in SQLite's log, and then its own file looks the same."""
        self._synced[ledger] = (-1, -1)

    def require_ledgers(self) -> None:
        """The log may be cleared only if the local copy still has all that is in it."""
        if any(name.endswith(LEDGER) and not (self.path / name).exists() for name in self._synced):
            raise EvaltuneError(f"The local copy in {self.path} was deleted.")

    def changed(self, folders: Collection[Path] | None = None) -> Stamps:
        """The files that differ: those directly in `folders`, or else all."""
        found = self.path.rglob("*") if folders is None else (path for each in folders for path in each.iterdir())
        names = (path.relative_to(self.path).as_posix() for path in found if path.is_file())
        # The final files first, so that all that was written before them is seen too.
        stamps = self._stamps(sorted(filter(_is_kept, names), key=is_final, reverse=True))
        return {name: stamp for name, stamp in stamps.items() if stamp != self._synced.get(name)}

    def upload(self, files: Stamps) -> None:
        """Those that say that the work is done go last: summaries, then statuses, and a run's before its sweep's."""
        statuses = {name: stamp for name, stamp in files.items() if name.endswith(STATUS)}
        rest = {name: stamp for name, stamp in files.items() if name not in statuses}
        self.store.each(self._upload, [name for name in rest if not is_final(name)])
        for name in sorted(filter(is_final, rest), key=lambda name: -name.count("/")):
            self._upload(name)
        self._synced |= rest
        self.store.each(lambda name: self._upload_status(name, statuses[name]), statuses)

    def remove_deleted(self) -> None:
        for name in [name for name in self._synced if name.endswith(_WAL) or not (self.path / name).exists()]:
            if self.store.read(remote := f"{self.name}/{name}") is not None:
                self.store.remove([remote])
            del self._synced[name]

    def _download(self, name: str, time: float | None) -> None:
        remote = f"{self.name}/{name}"
        time = (name.endswith(ACCOUNT) and self.store.modified(remote)) or time
        if self.store.download(remote, self.path / name) and time:
            os.utime(self.path / name, (time, time))

    def _upload(self, name: str) -> None:
        if not name.endswith(LEDGER):
            # Read at once, because it may be growing.
            with suppress(FileNotFoundError):
                self.store.write(f"{self.name}/{name}", (self.path / name).read_bytes())
            return
        with TemporaryDirectory() as folder:
            snapshot = Path(folder, LEDGER)
            with closing(sqlite3.connect(self.path / name)) as source, closing(sqlite3.connect(snapshot)) as target:
                source.backup(target)
            self.store.write(f"{self.name}/{name}", snapshot)

    def _upload_status(self, name: str, stamp: tuple[int, int]) -> None:
        with suppress(FileNotFoundError):
            content = (self.path / name).read_bytes()
            # The work may have finished just now.
            if not any(map(is_final, self.changed([(self.path / name).parent]))):
                self.store.write(f"{self.name}/{name}", content)
                self._synced[name] = stamp

    def _stamps(self, names: Iterable[str]) -> Stamps:
        stamps = {}
        for name in names:
            with suppress(FileNotFoundError):
                found = (self.path / name).stat()
                stamps[name] = found.st_size, found.st_mtime_ns
        return stamps


def _is_kept(name: str) -> bool:
    return not name.endswith(_TRANSIENT) and name.partition("/")[0] not in (LOG, STOP)


def is_final(name: str) -> bool:
    return name.rpartition("/")[2] in _FINAL
