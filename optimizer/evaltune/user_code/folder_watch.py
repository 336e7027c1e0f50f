"""Notes which of a project's files a program in any language reads and writes. Only Linux can show that."""

import asyncio
import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaltune.models.calls import Connection, WorkerContext
from evaltune.spec.project_files import project_folders
from evaltune.user_code.standalone.audit import FILE, WRITTEN, source_of

# The kernel does not say who wrote. A file that was read and then saved less often was edited by a person.
_WRITES_OF_A_CACHE = 3
SCRIPTS = frozenset({".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".pl", ".php", ".go", ".jar", ".R"})


class FolderWatch:
    def __init__(self, root: Path, argv: Iterable[str], context: WorkerContext) -> None:
        """The program and the scripts in `argv` count wherever they lie, and on any system."""
        self._root, self._seen = root, context.seen
        self._noted: set[tuple[str, str]] = set()
        self._writes: Counter[str] = Counter()
        self._folders: dict[int, Path] = {}
        self._inotify: Any = None
        for number, word in enumerate(argv):
            if (not number or Path(word).suffix in SCRIPTS) and os.path.isfile(root / word):
                self._note(FILE, word)
        # Which of its variables it reads cannot be seen.
        self._note(FILE, ".env")

    def start(self) -> None:
        if sys.platform != "linux" or self._inotify:
            return
        from inotify_simple import INotify, flags

        self._inotify = INotify()
        mask = flags.ACCESS | flags.CLOSE_NOWRITE | flags.MODIFY | flags.MOVED_TO
        for folder in project_folders(self._root):
            for watched in (folder, folder / "__pycache__"):
                with suppress(OSError):
                    self._folders[self._inotify.add_watch(watched, mask)] = watched
        # Walking the folders has listed them all.
        self._inotify.read(timeout=0)
        asyncio.get_running_loop().add_reader(self._inotify.fileno(), self.collect)

    def collect(self) -> None:
        if not self._inotify:
            return
        from inotify_simple import flags

        written = set()
        for event in self._inotify.read(timeout=0):
            if not (event.name and event.wd in self._folders) or event.mask & flags.ISDIR:
                continue
            name = os.path.relpath(source_of(str(self._folders[event.wd] / event.name)), self._root)
            if not event.mask & (flags.MODIFY | flags.MOVED_TO):
                self._note(FILE, name)
            elif name not in written and Path(name).suffix not in SCRIPTS:
                written.add(name)
                self._writes[name] += 1
                if (FILE, name) not in self._noted or self._writes[name] >= _WRITES_OF_A_CACHE:
                    self._note(WRITTEN, name)

    def close(self) -> None:
        if self._inotify:
            asyncio.get_running_loop().remove_reader(self._inotify.fileno())
            self._inotify.close()

    def _note(self, kind: str, name: str) -> None:
        if (kind, name) not in self._noted:
            self._noted.add((kind, name))
            self._seen.append((kind, name.encode(errors="replace").decode()))


@dataclass(frozen=True)
class Watched:
    """A connection to a program. The watch starts with the first call, after the worker's other code was imported."""

    inner: Connection
    watch: FolderWatch

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        self.watch.start()
        try:
            return await self.inner.send(payload, attempt)
        finally:
            self.watch.collect()

    async def aclose(self) -> None:
        self.watch.close()
        await self.inner.aclose()
