"""The numbered entries in a remote folder's `.log`. They hold its ledgers' latest changes, and say who works there.

An entry is created only if its number is free. A process takes a folder over by creating the next entry, so the
one before it can write no more. No clock decides that: clocks only say when taking over is worth trying.
"""

import gzip
import json
import logging
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any
from uuid import uuid4

from evaltune.errors import EvaltuneError
from evaltune.gateway.ledger import Write
from evaltune.spec.stored import damaged
from evaltune.storage.file_store import FileStore, StorageError

LOG = ".log"
# A process at work adds an entry at least this often, and counts as gone after that much silence.
HEARTBEAT_SECONDS, SILENCE_SECONDS = 3.0, 15.0
# No two machines' clocks should differ by this much.
_LONG_AGO = 300.0
_ENTRIES_TO_MERGE = 256

# A ledger's name in the folder, and one write to it.
Change = tuple[str, Write]


class TakenOverError(EvaltuneError):
    """Another process has written the next entry."""


@dataclass(frozen=True)
class _Entry:
    changes: list[Change] = field(default_factory=list)
    # The first entry of a process.
    claim: bool = False
    # It is never removed, because it shuts out a process that has not left.
    fence: bool = False
    # The folder's files hold all earlier changes.
    checkpoint: bool = False
    # The last entry of a process.
    release: bool = False
    writer: str = ""
    time: float = field(default_factory=time.time)


class ChangeLog:
    def __init__(self, store: FileStore, folder: str) -> None:
        self._store, self._folder, self._writer = store, folder, uuid4().hex
        self._last, self._released = -1, False
        self._removable: list[int] = []
        # The latest entries, which the next merge replaces.
        self._recent: dict[int, list[Change]] = {}
        self._unconfirmed = -1, b""
        self._server_checks = True

    @property
    def is_new(self) -> bool:
        return self._last < 0

    def is_closed(self) -> bool:
        """Whether the folder's files hold everything."""
        return bool((last := self._latest(self._numbers())) and last.release)

    def is_in_use(self) -> bool:
        """Watches for a heartbeat, unless the last process has left or is long gone."""
        began, numbers = time.monotonic(), self._numbers()
        last = self._latest(numbers)
        if last and (last.release or time.time() - last.time > _LONG_AGO):
            return False
        said = False
        while (waited := time.monotonic() - began) < SILENCE_SECONDS:
            time.sleep(HEARTBEAT_SECONDS / 10)
            if (now := self._numbers())[-1:] != numbers[-1:]:
                return not ((last := self._latest(now)) and last.release)
            if waited > 1.5 * HEARTBEAT_SECONDS and not said:
                message = "%s was not closed. Waiting %.0f s to be sure that no other job works there."
                logging.getLogger("evaltune").warning(message, self._address, SILENCE_SECONDS - waited)
                said = True
        return False

    def read(self, *, settled: bool) -> list[Change]:
        """The changes since the last checkpoint. Unless it is `settled`, a process may be merging entries."""
        numbers = self._numbers()
        entries = self._store.each(self._entry, numbers)
        self._last = max(numbers, default=-1)
        self._released = any(entry and entry.release for entry in entries[-1:])
        self._removable = [n for n, entry in zip(numbers, entries, strict=True) if not (entry and entry.fence)]
        for (entry, following), number in zip(pairwise(entries), numbers, strict=False):
            # A kill can tear a process's last entry, on which nothing has relied.
            if settled and not entry and following and not following.claim:
                raise damaged(Path(self._name(number)), f"it cannot be read from {self._store.location}")
        changes: list[Change] = []
        for entry in filter(None, entries):
            if entry.checkpoint:
                changes.clear()
            changes += entry.changes
        return changes

    def claim(self) -> None:
        """Raises unless the log is still as `read` found it."""
        claim = _Entry(claim=True, fence=not self._released, writer=self._writer)
        self._create(claim)
        # The number may have been free only because it was merged away.
        if self._numbers()[-1] != self._last:
            raise TakenOverError(self._address)
        # Some S3 servers ignore the condition, and then it takes a second request.
        self._server_checks = not self._store.create(self._name(self._last), _encode(claim))
        self._removable += [] if claim.fence else [self._last]

    def append(self, changes: list[Change]) -> None:
        """After a `StorageError`, call it again with the same changes."""
        merged = self._recent if len(self._recent) >= _ENTRIES_TO_MERGE else {}
        # Writes only set values, so it does no harm if a reader also finds the entries that were merged.
        self._create(_Entry([change for part in (*merged.values(), changes) for change in part], writer=self._writer))
        if merged:
            self._remove(list(merged))
            self._removable.append(self._last)
            self._recent = {}
        else:
            self._recent[self._last] = changes

    def checkpoint(self, *, release: bool) -> None:
        self._create(_Entry(checkpoint=True, release=release, writer=self._writer))
        self._remove([*self._removable, *self._recent])
        self._removable, self._recent, self._released = [self._last], {}, release

    def _create(self, entry: _Entry) -> None:
        number = self._last + 1
        # A request whose reply was lost may have been carried out, so the same bytes go again.
        is_retry = self._unconfirmed[0] == number
        if not is_retry:
            self._unconfirmed = number, _encode(entry)
        name, content = self._name(number), self._unconfirmed[1]
        is_free = self._server_checks or not self._store.size(name)
        if not (is_free and self._store.create(name, content)) and (found := self._store.read(name)) != content:
            if is_retry and content.startswith(found or b"") and number == self._numbers()[-1]:
                # This process tore it, on a full disk for instance.
                self._store.write(name, content)
            else:
                raise TakenOverError(self._address)
        self._last = number

    def _remove(self, numbers: list[int]) -> None:
        # What stays only costs space.
        with suppress(StorageError):
            self._store.remove([self._name(number) for number in numbers])

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in self._store.names(f"{self._folder}/{LOG}") if name.isdecimal())

    def _latest(self, numbers: list[int]) -> _Entry | None:
        return self._entry(numbers[-1]) if numbers else _Entry(release=True)

    def _entry(self, number: int) -> _Entry | None:
        """None if it is gone or torn."""
        try:
            stored = json.loads(gzip.decompress(self._store.read(self._name(number)) or b""), object_hook=_blob)
            return _Entry(**stored)
        except (ValueError, TypeError, EOFError, OSError, zlib.error):
            return None

    def _name(self, number: int) -> str:
        return f"{self._folder}/{LOG}/{number:010}"

    @property
    def _address(self) -> str:
        return self._store.address(self._folder)


def _encode(entry: _Entry) -> bytes:
    # A ledger's blobs are JSON, so they are text.
    return gzip.compress(json.dumps(vars(entry), default=lambda blob: {"blob": blob.decode()}).encode(), 1)


def _blob(value: dict[str, Any]) -> Any:
    return value["blob"].encode() if "blob" in value else value
