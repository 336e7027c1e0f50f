"""Keeps a remote folder up to date while this process works in the local copy."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

from evaltune.errors import EvaltuneError, RunStoppedError
from evaltune.gateway.ledger import LEDGER, Write
from evaltune.report.run_folder import EVENTS, JOURNAL, STATUS, TRIALS
from evaltune.storage import change_log
from evaltune.storage.change_log import Change, TakenOverError
from evaltune.storage.file_store import StorageError
from evaltune.storage.folder_copy import FolderCopy, Stamps, is_final

# A resume rebuilds these, so they can wait for the heartbeat. Any other file goes before the next change of a ledger.
_UNHURRIED = (EVENTS, TRIALS, JOURNAL, STATUS)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0
# How long a command that is ending waits for a file system that is down.
_CLOSING_SECONDS = 30.0


class Shipper:
    """The `Replica` of the folder's ledgers. One request carries the writes of all who wait."""

    def __init__(self, copy: FolderCopy, max_outage: float) -> None:
        self._copy, self._log, self._max_outage = copy, copy.log, max_outage
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._changes: list[Change] = []
        self._shipped: Future[None] = _running()
        self._failure: EvaltuneError | None = None
        self._closing = self._has_ledger = False
        self._thread = threading.Thread(target=self._work, name="shipper", daemon=True)

    def open(self) -> None:
        self._is_new = self._log.is_new and not self._copy.store.names(self._copy.name)
        self._log.claim()
        self._upload(self._copy.changed())
        # Only now: a file that vanishes later was lost, not removed.
        self._copy.remove_deleted()
        self._log.checkpoint(release=False)
        self._thread.start()

    def ship(self, ledger: Path, writes: Sequence[Write], *, at_once: bool) -> "Future[None]":
        name = ledger.relative_to(self._copy.path).as_posix()
        with self._lock:
            self._has_ledger = True
            self._changes += [(name, write) for write in writes]
            if at_once:
                self._wake.set()
            return self._shipped

    def close(self) -> None:
        """Once the ledgers are closed."""
        self._closing, self._max_outage = True, min(self._max_outage, _CLOSING_SECONDS)
        self._wake.set()
        self._thread.join()
        if self._failure:
            raise self._failure

    def _work(self) -> None:
        beat, last = time.monotonic(), False
        try:
            while not last:
                self._wake.wait(beat - time.monotonic())
                with self._lock:
                    self._wake.clear()
                    last, changes, shipped = self._closing, self._changes, self._shipped
                    self._changes, self._shipped = [], _running()
                if is_due := time.monotonic() >= beat:
                    beat = time.monotonic() + change_log.HEARTBEAT_SECONDS
                self._send(changes, everything=is_due)
                shipped.set_result(None)
            if self._is_new and not (self._has_ledger or self._copy.path.exists()):
                # It never started, as with a missing key.
                self._copy.store.remove([self._copy.name], recursive=True)
            else:
                self._copy.require_ledgers()
                self._upload(self._copy.changed())
                self._patiently(partial(self._log.checkpoint, release=True))
        except Exception as error:
            self._failure = self._explained(error)
            for future in (shipped, self._shipped):
                if not future.done():
                    future.set_exception(self._failure)

    def _send(self, changes: list[Change], *, everything: bool) -> None:
        ledgers = {ledger for ledger, _ in changes}
        for ledger in ledgers:
            self._copy.mark_changed(ledger)
        found = self._copy.changed(None if everything else {(self._copy.path / each).parent for each in ledgers})
        if any(map(is_final, found)):
            # Finished work is never resumed, so nothing would rebuild what is missing.
            found = self._copy.changed()
        files = {name: stamp for name, stamp in found.items() if not name.endswith(LEDGER)}
        if at_once := not all(name.endswith(_UNHURRIED) for name in files):
            # A process that was taken over learns it here, before it overwrites a file.
            self._append([])
            self._upload(files)
        self._append(changes)
        if everything and not at_once:
            self._upload(files)

    def _append(self, changes: list[Change]) -> None:
        self._patiently(partial(self._log.append, changes))

    def _upload(self, files: Stamps) -> None:
        def upload() -> None:
            with ThreadPoolExecutor(1) as pool:
                uploading = pool.submit(self._copy.upload, files)
                # A large ledger can take longer than the silence after which another job takes over.
                while wait([uploading], change_log.HEARTBEAT_SECONDS).not_done:
                    self._append([])
                uploading.result()

        if files:
            self._patiently(upload, before_retry=partial(self._append, []))

    def _patiently(self, request: Callable[[], None], before_retry: Callable[[], None] = lambda: None) -> None:
        began, pause = time.monotonic(), _FIRST_PAUSE
        while True:
            try:
                return request()
            except StorageError as error:
                if time.monotonic() - began > self._max_outage:
                    raise
                if pause == _FIRST_PAUSE:
                    logging.getLogger("evaltune").warning("%s No call is made until it works again.", error)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            before_retry()

    def _explained(self, error: Exception) -> EvaltuneError:
        if isinstance(error, TakenOverError):
            return RunStoppedError(f"This job was silent for too long, and another has taken over {error}.")
        return RunStoppedError(str(error) if isinstance(error, EvaltuneError) else f"Cannot ship the run: {error!r}.")


def _running() -> "Future[None]":
    """Many wait for it, so none of them may cancel it."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
