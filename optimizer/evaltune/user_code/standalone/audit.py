"""Notes which files, folders and environment variables the user's code uses, through Python's audit events."""

from __future__ import annotations

import json
import os
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, wraps
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any
from urllib.parse import unquote

from .tables import table_hashes

# What was seen, beside its path or name. A library's variable counts only if `.env` sets it.
FILE, FOLDER, WRITTEN, INSTALLED = "file", "folder", "written", "installed"
VARIABLE, LIBRARY_VARIABLE = "variable", "library variable"
# A path that was tested for, a copy of all variables, and a database's tables as they were before it was opened.
TESTED, ENVIRONMENT, TABLES = "tested", "environment", "tables"
# The Python that runs it, and a file or folder of its `site-packages`.
INTERPRETER, PACKAGE = "interpreter", "package"

_LIBRARIES = (
    *(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib")),
    # This package, which may be installed in place.
    os.path.join(os.path.abspath(os.path.join(__file__, *[os.pardir] * 3)), ""),
)
_STANDARD = (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/run/", "/var/run/", "/lib/")
_WRITING = os.O_WRONLY | os.O_APPEND | os.O_TRUNC | os.O_EXCL

# In a child process one audit sees every thread. Beside other code, it sees only the calls that set it.
current: ContextVar[Audit | None] = ContextVar("audit", default=None)
_whole_process: list[Audit] = []


class Audit:
    def __init__(self, root: str, *, whole_process: bool = False, packages: bool = False) -> None:
        self._packages = packages
        self._root = os.path.join(root, "")
        self._temporary = os.path.join(tempfile.gettempdir(), "")
        self._seen: set[tuple[str, str]] = set()
        self._new: list[tuple[str, str]] = []
        # Opened in a way that may or may not write, such as a database. With each one's state at first.
        self._maybe_written: dict[str, object] = {}
        self._lock = threading.RLock()
        # Where the whole environment was last copied, which is no use of any one variable.
        self._copied_at: tuple[int, int] | None = None
        _install()
        if whole_process:
            _whole_process.append(self)

    def take(self) -> list[tuple[str, str]]:
        """What is new since the last time."""
        with self._lock:
            for path in [path for path, state in self._maybe_written.items() if _file_state(path) != state]:
                del self._maybe_written[path]
                self._note_path(WRITTEN, path)
            new, self._new = self._new, []
        return new

    def note_package(self, name: str) -> None:
        """An installed package is a library, unless the user's function lives in it."""
        package = name.partition(".")[0]
        for key, module in list(sys.modules.items()):
            path = getattr(module, "__dict__", {}).get("__file__")
            if key.partition(".")[0] == package and path and is_library(path):
                self.note(INSTALLED, package + path.rpartition(os.sep + package)[2])

    def on_open(self, path: Any, mode: str | None, flags: int) -> None:
        if flags & os.O_RDWR and not flags & _WRITING:
            self.on_read_or_write(path)
        else:
            self._note_path(WRITTEN if flags & _WRITING else FILE, path)

    def on_read_or_write(self, path: Any) -> None:
        if path := self._note_path(FILE, path):
            self._maybe_written[path] = _file_state(path)

    def on_database(self, path: Any) -> None:
        if (name := os.fsdecode(path)).startswith("file:"):
            name = unquote(name.removeprefix("file:").partition("?")[0])
        # Other threads wait here, so that none writes before the tables are hashed.
        with self._lock:
            if new := self._note_path(FILE, name):
                self._maybe_written[new] = _file_state(new)
                self.note(TABLES, json.dumps([os.path.relpath(new, self._root), table_hashes(new)]))

    def on_program(self, program: Any, arguments: Any, folder: Any, _: Any) -> None:
        words = arguments if isinstance(arguments, (list, tuple)) else [arguments]
        for word in (part for whole in words for part in (whole, *os.fsdecode(whole).split()[:32])):
            if os.path.isfile(path := os.path.join(os.fsdecode(folder or ""), os.fsdecode(word))):
                self.on_read_or_write(path)

    def on_rename(self, source: Any, destination: Any, *_: Any) -> None:
        self._note_path(WRITTEN, source)
        self._note_path(WRITTEN, destination)

    def on_remove(self, path: Any, *_: Any) -> None:
        self._note_path(WRITTEN, path)

    def on_new_folder(self, path: Any, *_: Any) -> None:
        if not os.path.exists(path):
            self._note_path(WRITTEN, path)

    def on_test(self, path: Any) -> None:
        self._note_path(TESTED, path)

    def on_listing(self, path: Any) -> None:
        # The import system lists every folder on the path.
        if not any("importlib" in frame.f_code.co_filename for frame in _callers(4)):
            self._note_path(FOLDER, path or os.curdir)

    def on_variable(self, name: str, frame: FrameType) -> None:
        while frame.f_code.co_name in ("get", "getenv", "__contains__") and frame.f_back:
            if not is_library(frame.f_code.co_filename):
                break
            frame = frame.f_back
        own = not is_library(frame.f_code.co_filename) and self._copied_at != (id(frame), frame.f_lineno)
        self.note(VARIABLE if own else LIBRARY_VARIABLE, name)

    def on_environment(self) -> None:
        frame = next((frame for frame in _callers(5) if not is_library(frame.f_code.co_filename)), None)
        self._copied_at = frame and (id(frame), frame.f_lineno)
        if _is_own_call():
            self.note(ENVIRONMENT, "")

    def _note_path(self, kind: str, given: Any) -> str | None:
        """The absolute path, if it is new and the user's."""
        if isinstance(given, int):
            return None
        path = source_of(os.path.abspath(os.fsdecode(given)))
        if is_library(path):
            name = path.partition("-packages" + os.sep)[2].partition(os.sep)[0]
            if self._packages and name and path.endswith(".py"):
                self.note(PACKAGE, name)
            return None
        # A case's own image, which its id covers. The folder is the `MediaStore`'s.
        if f"{os.sep}evaltune-media-" in path:
            return None
        if os.path.join(path, "").startswith(self._root):
            name = os.path.relpath(path, self._root)
        elif path.startswith(_SYSTEM):
            return None
        elif is_hidden_outside(path, self._root):
            # Libraries keep their caches and logins in such folders.
            name = os.path.relpath(path, self._root)
            if not (_is_own_call() or (kind == WRITTEN and (FILE, name) in self._seen)):
                return None
        elif kind == WRITTEN and os.path.join(os.path.dirname(path), "") == self._temporary:
            self._seen.add((FILE, os.path.relpath(path, self._root)))
            return None
        else:
            name = os.path.relpath(path, self._root)
        # Python's own cache of a module says nothing about the module.
        if kind == WRITTEN and "__pycache__" in os.fsdecode(given):
            return None
        return path if self.note(kind, name) else None

    def note(self, kind: str, name: str) -> bool:
        with self._lock:
            if new := (kind, name) not in self._seen:
                self._seen.add((kind, name))
                self._new.append((kind, name.encode(errors="replace").decode()))
        return new


_HANDLERS: dict[str, Any] = {
    "open": Audit.on_open,
    "sqlite3.connect": Audit.on_database,
    "subprocess.Popen": Audit.on_program,
    "os.rename": Audit.on_rename,
    "os.remove": Audit.on_remove,
    "os.mkdir": Audit.on_new_folder,
    "os.listdir": Audit.on_listing,
    "os.scandir": Audit.on_listing,
}


def is_library(path: str | None) -> bool:
    return path is None or path.startswith((*_LIBRARIES, "<frozen")) or "-packages" + os.sep in path


def is_hidden_outside(path: str, root: str) -> bool:
    """Whether it is outside the project, and hidden or in a hidden folder, such as `~/.config`."""
    shared = os.path.commonpath([path, root])
    return shared != os.path.normpath(root) and f"{os.sep}." in path[len(shared) :]


def source_of(path: str) -> str:
    """Python opens a module's cached bytecode in place of its source."""
    if path.endswith(".pyc"):
        with suppress(ValueError):
            return source_from_cache(path)
    return path


def _active() -> Audit | None:
    return _whole_process[0] if _whole_process else current.get()


@cache
def _install() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if (handler := _HANDLERS.get(event)) and (audit := _active()):
            # An argument that is wrong is for the call itself to refuse.
            with suppress(TypeError, ValueError, OSError):
                handler(audit, *arguments)

    # Reading a variable raises no audit event.
    class Environment(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            if isinstance(name, str) and (audit := _active()):
                audit.on_variable(name, sys._getframe(1))
            return super().__getitem__(name)

        def __iter__(self) -> Any:
            if audit := _active():
                audit.on_environment()
            return super().__iter__()

    sys.addaudithook(hook)
    os.environ.__class__ = Environment
    # Nor does testing for a file.
    for owner, names in ((os.path, ("exists", "isfile", "isdir")), (Path, ("exists", "is_file", "is_dir"))):
        for name in names:
            setattr(owner, name, test := _noting_tests(getattr(owner, name)))
            # Where pickle looks for it.
            test.__module__ = getattr(owner, "__module__", owner.__name__)


def _noting_tests(test: Callable[..., bool]) -> Callable[..., bool]:
    @wraps(test)
    def noting(*arguments: Any, **options: Any) -> bool:
        if arguments and (audit := _active()) and not is_library(sys._getframe(1).f_code.co_filename):
            with suppress(TypeError, ValueError, OSError):
                audit.on_test(arguments[0])
        return test(*arguments, **options)

    return noting


def _is_own_call() -> bool:
    """Whether the user's code asks, by itself or through the standard library."""
    for frame in _callers(16):
        if not (file := frame.f_code.co_filename).startswith(_STANDARD) or "-packages" + os.sep in file:
            return not is_library(file)
    return False


def _callers(most: int) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame and most:
        if frame.f_code.co_filename != __file__:
            most -= 1
            yield frame
        frame = frame.f_back


def _file_state(path: str) -> object:
    """Changes with any write, also one to a database's log."""
    found = [os.stat(name) for name in (path, f"{path}-wal") if os.path.exists(name)]
    return [(status.st_size, status.st_mtime_ns) for status in found if status.st_size]
