"""`init` and `demo`: copies of the bundled projects."""

from pathlib import Path

from optimizer.errors import InputError

_EXAMPLES = Path(__file__).parents[1] / "examples"


def init(folder: str | Path = ".") -> list[Path]:
    """Writes a starting project. It never replaces a file."""
    files = _files("starter", Path(folder))
    if taken := [str(path) for path in files if path.exists() and path.name != ".gitignore"]:
        raise InputError(f"{', '.join(taken)} would be replaced. Give `evaltune init` a new folder.")
    return _write_missing(files)


def copy_demo(folder: Path) -> Path:
    """The path of the demo's agent file. Files that are there already stay, so a user's edits count."""
    _write_missing(_files("demo", folder))
    return folder / "agent.yaml"


def _files(example: str, folder: Path) -> dict[Path, bytes]:
    return {folder / path.name: path.read_bytes() for path in sorted((_EXAMPLES / example).iterdir())}


def _write_missing(files: dict[Path, bytes]) -> list[Path]:
    missing = [path for path in files if not path.exists()]
    try:
        for path in missing:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files[path])
    except OSError as error:
        raise InputError(f"Cannot write {error.filename}: {error.strerror}. Choose another folder.") from None
    return missing
