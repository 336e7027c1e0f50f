"""The files under a local folder or an fsspec URL, by their names from there."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from glob import has_magic
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

from evaltune.errors import EvaltuneError, InputError
from evaltune.extras import install_advice

T = TypeVar("T")
R = TypeVar("R")

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
# What pathlib makes of a URL.
_BROKEN_URL = re.compile(r"(s3a?|gc?s|az|abfss?|file|https?|sftp|hdfs):/(?!/)")
# A password, which may hold a slash, and a query, which may hold a token.
_SECRETS = re.compile(r":/+[^/:@]*(:(?!//|\d+/).*)@|(\?.*=.*)")
_REQUESTS_AT_ONCE = 16
# By themselves, the SDKs wait for minutes on a server that hangs.
_CREATE_SECONDS, _SLOWEST_BYTES_A_SECOND = 20.0, 50_000


class StorageError(EvaltuneError):
    """The output's file system cannot be reached, or refuses."""


def is_url(location: str | os.PathLike[str]) -> bool:
    text = os.fspath(location)
    if _BROKEN_URL.match(text):
        text = _without_secrets(text, text)
        raise InputError(f"{text} is a URL that has lost a slash. Write {text.replace(':/', '://', 1)}, as a string.")
    return bool(_URL.match(text))


def _without_secrets(text: str, url: str) -> str:
    for found in _SECRETS.finditer(url):
        text = text.replace(f"{found[1]}@", "@") if found[1] else text.replace(found[2], "")
    return text


def _close_in_own_loop(close: Callable[[Any, Any], None], loop: Any, client: Any) -> None:
    """s3fs closes a collected client in whatever loop is running then, which fails with a traceback."""
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        close(loop, client)
    else:
        loop.call_soon_threadsafe(close, loop, client)


class FileStore:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        from fsspec.implementations.local import LocalFileSystem

        self.is_remote = is_url(location)
        self._given = text = os.fspath(location)
        self._fs: Any
        if self.is_remote:
            # For messages and files, so without a password.
            self.location = _without_secrets(text, text).rstrip("/")
            self._fs, self._root = self._open(text)
        else:
            self.location = os.path.expanduser(text)
            self._fs, self._root = LocalFileSystem(), os.path.abspath(self.location)
        # An object store has no folders, and shows an object only once it is whole.
        self._has_objects = bool(self._fs.async_impl)
        # Where this machine has it, as with file://.
        self.mounted = Path(self._root) if isinstance(self._fs, LocalFileSystem) else None

    def address(self, name: str) -> str:
        return posixpath.join(self.location, name).removesuffix("/")

    def names(self, folder: str = "") -> list[str]:
        """What lies directly in it. Nothing if it does not exist."""
        with self._explained("read"):
            try:
                paths = self._fs.ls(self._path(folder), detail=False)
            except (FileNotFoundError, NotADirectoryError):
                return []
        inside = (path.rstrip("/") for path in paths)
        return [posixpath.basename(path) for path in inside if path != self._path(folder)]

    def files(self, folder: str) -> list[str]:
        """All below it, by their names from there."""
        with self._explained("read"):
            paths = self._fs.find(top := self._path(folder))
        names = (path[len(top) + 1 :] for path in paths if not path.endswith("/"))
        # An object's key can be anything, and these become local paths.
        return [name for name in names if not {"", ".", ".."}.intersection(name.split("/"))]

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes | None:
        with self._explained("read"):
            try:
                return bytes(self._fs.cat_file(self._path(name), start=start, end=end))
            except (FileNotFoundError, NotADirectoryError):
                return None

    def size(self, name: str) -> int:
        with self._explained("read"):
            try:
                return int(self._fs.size(self._path(name)))
            except FileNotFoundError:
                return 0

    def modified(self, name: str) -> float:
        """In seconds since 1970. 0 if it is not known."""
        with self._explained("read"):
            try:
                return float(self._fs.modified(self._path(name)).timestamp())
            except (FileNotFoundError, NotImplementedError):
                return 0.0

    def download(self, name: str, to: Path) -> bool:
        """False if it is gone."""
        with self._explained("read"):
            to.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._fs.get_file(self._path(name), str(to))
            except FileNotFoundError:
                return False
        return True

    def write(self, name: str, content: bytes | Path) -> None:
        """A reader finds the old file or the new one."""
        path = draft = self._path(name)
        with self._explained("write to"):
            if not self._has_objects:
                self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
                draft = posixpath.join(posixpath.dirname(path), f".{uuid4().hex}.part")
            if isinstance(content, Path):
                self._fs.put_file(str(content), draft)
            else:
                self._fs.pipe_file(draft, content)
            if draft != path:
                self._fs.mv(draft, path)

    def create(self, name: str, content: bytes) -> bool:
        """Writes it only if it does not exist, in one step. False if it does."""
        path, is_own = self._path(name), False
        with self._explained("write to"):
            try:
                if self._has_objects:
                    seconds = _CREATE_SECONDS + len(content) / _SLOWEST_BYTES_A_SECOND
                    self._fs.pipe_file(path, content, mode="create", timeout=seconds)
                else:
                    self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
                    with self._fs.open(path, "xb") as file:
                        is_own = True
                        file.write(content)
            except TimeoutError:
                raise TimeoutError("it does not answer") from None
            except Exception:
                # Each server has its own error for a name that is taken.
                if is_own or not self._fs.isfile(path):
                    raise
                return False
        return True

    def remove(self, names: Sequence[str], *, recursive: bool = False) -> None:
        if names:
            with self._explained("delete from"):
                self._fs.rm([self._path(name) for name in names], recursive=recursive)

    def each(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """At once, where each is a request."""
        if not self.is_remote:
            return list(map(work, items))
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(work, items))

    def _open(self, url: str) -> tuple[Any, str]:
        import fsspec

        if url.startswith("s3") and self.location != url.rstrip("/"):
            raise InputError(
                f"{self.location}: an S3 URL takes no key. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        try:
            fs, root = fsspec.url_to_fs(url, skip_instance_cache=True)
        except ImportError as error:
            fix = install_advice("s3") if url.startswith("s3") else str(error)
            raise InputError(f"{self.location} needs a package that is not installed. {fix}") from None
        except Exception as error:
            cause = _without_secrets(str(error), url)
            raise InputError(f"Cannot open {self.location}: {cause}. Give a folder, or s3://bucket/prefix.") from None
        if not root.strip("/") or has_magic(root):
            raise InputError(f"{self.location} must name one folder, without * ? or [, as in s3://bucket/prefix.")
        # Other machines write there too.
        fs.dircache.use_listings_cache = False
        if hasattr(fs, "max_concurrency"):
            # Otherwise s3fs asks for each file's size before it reads it.
            fs.max_concurrency = 1
        if url.startswith("s3"):
            fs.close_session = partial(_close_in_own_loop, fs.close_session)
        return fs, root.rstrip("/")

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name) if name else self._root

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Each file system raises the errors of its own SDK.
            cause = _without_secrets(str(error), self._given).rstrip(".") or type(error).__name__
            fix = "that it exists, and your credentials and endpoint" if self.is_remote else "its permissions"
            raise StorageError(f"Cannot {action} {self.location}: {cause}. Check {fix}.") from None
