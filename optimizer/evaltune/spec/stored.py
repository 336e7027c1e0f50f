"""Reads the JSON that a run stored. It may be damaged, or another program's file of the same name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orjson

from evaltune.errors import InputError
from evaltune.spec.files import read_bytes

FORMAT = 2
DEFAULT_OUTPUT = "results/optimizer"
# Marks a run folder, and says where the project of the agent files in it lies.
MANIFEST = "run.json"
REPORTS = ("report.md", "report.html")
# The local copy of a remote output folder has such a name, and holds the URL in such a file.
COPY_PREFIX, URL_FILE = "evaltune-copy-", ".url"
RUN_ID = re.compile(r"[0-9a-f]{12}(-\d+)?")

# By key: the value's type, or its own shape.
Shape = Mapping[str, Any]
_MANIFEST: Shape = {
    "format": int,
    "agent": str,
    "project": str,
    "file": str | None,
    "sources": {"agent": str},
    "parts": {"metrics": str},
    "original": dict,
    "matrix": list,
}


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None if this is not a run's folder."""
    if not (path := folder / MANIFEST).is_file():
        return None
    try:
        return parse(read_bytes(path), _MANIFEST, path)
    except InputError:
        if RUN_ID.fullmatch(folder.resolve().name):
            raise
        return None


def is_run_folder(folder: Path) -> bool:
    """Also one that is damaged."""
    return (folder / MANIFEST).is_file() and bool(RUN_ID.fullmatch(folder.name) or read_manifest(folder))


def parse(content: bytes, shape: Shape, path: Path) -> dict[str, Any]:
    try:
        value: dict[str, Any] = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        raise damaged(path, error.msg) from None
    if isinstance(value, dict) and isinstance(version := value.get("format"), int) and version > FORMAT:
        folder = url_of(path.parent) or path.parent
        raise InputError(f"{folder} has format {version}, and this evaltune reads up to {FORMAT}. Upgrade it.")
    if flaw := _flaw(value, shape, ()):
        raise damaged(path, flaw)
    return value


def url_of(path: Path) -> str | None:
    """Where it really lies, if it is part of a local copy."""
    for folder in (path, *path.parents):
        if folder.name.startswith(COPY_PREFIX) and (folder / URL_FILE).is_file():
            return "/".join([(folder / URL_FILE).read_text("utf-8"), *path.relative_to(folder).parts])
    return None


def damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"{url_of(path) or path} is damaged ({cause}). Restore it, or move its folder away and run again."
    )


def _flaw(value: Any, shape: Any, keys: tuple[str, ...]) -> str | None:
    if not isinstance(value, dict if isinstance(shape, dict) else shape):
        return f"{'.'.join(keys) or 'its content'} is of the wrong type"
    for key, inner in shape.items() if isinstance(shape, dict) else ():
        if flaw := _flaw(value[key], inner, (*keys, key)) if key in value else f"{'.'.join((*keys, key))} is missing":
            return flaw
    return None
