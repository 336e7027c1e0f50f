"""The files of a project that workers on other machines need."""

import os
from collections.abc import Iterator
from pathlib import Path

from evaltune.spec.stored import is_run_folder

_SKIPPED_FOLDERS = frozenset({"__pycache__", "node_modules"})
# A virtual environment, or a conda one.
_SKIPPED_MARKERS = frozenset({"pyvenv.cfg", "conda-meta"})


def project_files(root: Path) -> Iterator[Path]:
    """Git-ignored files too. Hidden ones and `.env` files never leave the driver."""
    for folder, names in _walk(root):
        for path in (folder / name for name in sorted(names)):
            if path.is_file() and not (_is_private(path) or _is_private(path.resolve())):
                yield path


def project_folders(root: Path) -> Iterator[Path]:
    return (folder for folder, _ in _walk(root))


def _walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    for folder, folders, names in os.walk(root, followlinks=True):
        if Path(folder) != root and (_SKIPPED_MARKERS.intersection(names + folders) or is_run_folder(Path(folder))):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if name not in _SKIPPED_FOLDERS and name[0] != ".")
        yield Path(folder), names


def _is_private(path: Path) -> bool:
    return path.name.startswith(".") or path.suffix == ".env"
