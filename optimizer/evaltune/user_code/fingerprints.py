"""Hashes of the files, folders, variables and values that the user's code depends on. None covers a key."""

import hashlib
import io
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from dotenv import dotenv_values

from evaltune.gateway.ledger import LEDGER
from evaltune.models.catalog import Catalog
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.credentials import credentials_in, is_credential, is_secret_name, replaced, without_credentials
from evaltune.spec.identity import digest
from evaltune.spec.stored import is_run_folder
from evaltune.user_code.interpreter import Installation, Interpreter
from evaltune.user_code.standalone.audit import (
    ENVIRONMENT,
    FILE,
    FOLDER,
    INSTALLED,
    INTERPRETER,
    PACKAGE,
    TESTED,
    VARIABLE,
    is_hidden_outside,
)
from evaltune.user_code.standalone.tables import table_hashes
from evaltune.user_code.values import Reachable

VALUE, TABLE, ABSENT = "value", "table", "absent"
_PROCESS = uuid4().hex
# A larger file is data, and is not searched for keys.
_LARGEST_TEXT = 2**20
_MAX_FOLDER_DEPTH = 12
_LOGIN_FILES = frozenset({".netrc", ".pgpass", ".ssh", ".gnupg", ".pem"})


class Item(NamedTuple):
    kind: str
    name: str

    def __str__(self) -> str:
        if self.kind == VALUE:
            return f"`{self.name}`" if self.name else "a function"
        if self.kind == INTERPRETER:
            return "the Python interpreter"
        return f"the {self.kind} {self.name}" if self.kind in (VARIABLE, FOLDER, TABLE, PACKAGE) else self.name


class Code:
    """One piece of the user's code, as it stands now."""

    def __init__(
        self, name: str, file: AgentFile, function: Any = None, interpreter: Interpreter | None = None
    ) -> None:
        self.name, self.file, self.function, self._interpreter = name, file, function, interpreter
        self._files: dict[Path, str] = {}
        self._tables: dict[Path, dict[str, str]] = {}

    @cached_property
    def values(self) -> Reachable | None:
        """From before it first ran."""
        return self.values_now()

    @cached_property
    def _installation(self) -> Installation | None:
        """None for evaltune's own."""
        if not self._interpreter:
            return None
        environment = self.file.environment
        return Installation.of(self._interpreter.locate(self.file.root, environment), environment)

    @cached_property
    def _package_versions(self) -> dict[str, set[str]]:
        return self._installation.package_versions() if self._installation else {}

    def values_now(self) -> Reachable | None:
        keys = {value for name, value in self.file.environment.items() if is_credential(name, value)}
        if self.function is None:
            return None
        return Reachable(self.function, lambda text: "" if text in keys else without_credentials(text))

    def path(self, item: Item) -> Path:
        if item.kind == INSTALLED:
            folders = self._installation.path if self._installation else sys.path
            return next((path for folder in folders if (path := Path(folder, item.name)).is_file()), Path(item.name))
        return Path(os.path.normpath(self.file.root / item.name))

    def fingerprints(self, item: Item, outputs: Collection[str]) -> set[str]:
        """It is unchanged if any of these was recorded. `outputs` are the paths that the code writes."""
        if item.kind != VALUE:
            return {self.fingerprint(item, outputs)}
        if not self.values or item.name not in self.values.hashes:
            return {ABSENT}
        return {self.values.hashes[item.name], same_object(self.values.values[item.name])}

    def fingerprint(self, item: Item, outputs: Collection[str] = ()) -> str:
        if item.kind == VARIABLE:
            return _variable(item.name, self.file.environment.get(item.name))
        if item.kind == ENVIRONMENT:
            return ""
        if item.kind == INTERPRETER:
            return self._installation.version if self._installation else "evaltune"
        if item.kind == PACKAGE:
            return " ".join(sorted(self._package_versions.get(item.name, ()))) or ABSENT
        path = self.path(item)
        if item.kind == TESTED:
            return "present" if os.path.exists(path) else ABSENT
        if item.kind == TABLE:
            if path.parent not in self._tables:
                self._tables[path.parent] = table_hashes(path.parent, _without_keys)
            return self._tables[path.parent].get(path.name, ABSENT)
        if item.kind == FOLDER:
            names = (name for name in _listing(path) if os.path.normpath(f"{item.name}/{name}") not in outputs)
            return digest(sorted(map(ascii, names)))
        assert item.kind in (FILE, INSTALLED)
        if path not in self._files:
            self._files[path] = _file(path, self.file.root)
        return self._files[path]


def codes_of(catalogs: Sequence[Catalog]) -> dict[object, Code]:
    """By service."""
    found: dict[object, Code] = {}
    for number, catalog in enumerate(catalogs):
        named: dict[str, Code] = {}
        for service in catalog.services:
            if code := service.user_code:
                name = digest(number, service.identity)
                new = Code(name, catalog.file, code.function, code.interpreter)
                found.setdefault(service, named.setdefault(name, new))
    return found


def same_object(value: Any) -> str:
    """Stands for whatever this log, cache or counter comes to hold in this process."""
    return digest(_PROCESS, None if isinstance(value, int | float | str | None) else id(value))


def _listing(folder: Path, depth: int = 0) -> Iterator[str]:
    """Its files, and the subfolders with a file somewhere in them. What evaltune or Python put there is left out."""
    with suppress(OSError):
        if depth > _MAX_FOLDER_DEPTH or (folder / LEDGER).exists() or is_run_folder(folder):
            return
        for entry in folder.glob("[!.]*"):
            if entry.is_file():
                if entry.suffix != ".bak":
                    yield entry.name
            elif entry.name != "__pycache__" and any(_listing(entry, depth + 1)):
                yield entry.name


def _without_keys(settings: str) -> str:
    """Also without those that only their name gives away, as in `password = x`."""
    settings = settings.replace(" = ", "=")
    return replaced(settings, credentials_in(settings), "")


def _variable(name: str, value: str | None) -> str:
    return ABSENT if value is None or is_credential(name, value) else digest(ascii(without_credentials(value)))


def _file(path: Path, root: Path) -> str:
    if path.name.startswith(".env") or path.suffix == ".env":
        text = path.read_text(errors="replace") if path.is_file() else ""
        settings = {name: _variable(name, value) for name, value in dotenv_values(stream=io.StringIO(text)).items()}
        return digest({name: value for name, value in settings.items() if value != ABSENT})
    if not (path.is_file() and os.access(path, os.R_OK)):
        return ABSENT
    if is_hidden_outside(str(path), str(root)) and path.stat().st_size <= _LARGEST_TEXT:
        # This is where people keep their logins.
        text = path.read_text("latin-1").strip()
        is_login = is_secret_name(path.stem) or not _LOGIN_FILES.isdisjoint([*path.parts, path.suffix])
        is_one_key = len(text.split()) == 1 and text[0] not in "{[" and is_credential("key", text)
        return "" if is_login or is_one_key else digest(_without_keys(text))
    with path.open("rb") as file:
        if path.stat().st_size > _LARGEST_TEXT:
            return hashlib.file_digest(file, "sha256").hexdigest()
        return hashlib.sha256(without_credentials(file.read().decode("latin-1")).encode("latin-1")).hexdigest()
