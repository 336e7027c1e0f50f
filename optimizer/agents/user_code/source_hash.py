"""A hash of a module and of the project's own modules that it imports, found without running any."""

import ast
import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from optimizer.agents.user_code.standalone.serve import package_root
from optimizer.errors import InputError
from optimizer.spec.identity import digest


def source_hash(module: str, root: Path) -> str:
    return digest(sorted(hashlib.sha256(source).hexdigest() for source in sources(module, root)))


def sources(module: str, root: Path) -> list[bytes]:
    """`module` is a file's path or a dotted name."""
    # A `src` folder that is installed in place, or on PYTHONPATH, is the project's too.
    inside = [Path(entry) for entry in sys.path if Path(entry).is_relative_to(root)]
    folders = [root, *(folder for folder in inside if not folder.is_relative_to(sys.prefix))]
    if module.endswith(".py"):
        path = Path(os.path.abspath(root / module))
        if not path.is_file():
            raise InputError(f"there is no file {path}. Paths start at the agent file's folder.")
        top = package_root(path)
        packages = [
            *_files_of(Path(module).parent.parts, [root]),
            *_files_of(path.parent.relative_to(top).parts, [top]),
        ]
        return _with_imports([*packages, path], [root, path.parent, *folders, top])
    parts = module.split(".")
    if not all(part.isidentifier() for part in parts):
        raise InputError("write it as `file.py:function` or `package.module:function`.")
    files = list(_files_of(parts, folders)) or list(_installed_files(parts))
    if not any(parts[-1] in (file.stem, file.parent.name) for file in files):
        raise InputError(f"there is no {root.joinpath(*parts)}.py, and no such module is installed.")
    return _with_imports(files, folders)


def _installed_files(parts: Sequence[str]) -> Iterator[Path]:
    # For a name with no dot, `find_spec` imports nothing.
    if spec := find_spec(parts[0]):
        places = spec.submodule_search_locations or [spec.origin or ""]
        yield from _files_of(parts, [Path(place).parent for place in places])


def _with_imports(files: list[Path], folders: Sequence[Path]) -> list[bytes]:
    found: dict[Path, bytes] = {}
    while files:
        if (file := files.pop()) not in found:
            found[file] = file.read_bytes()
            files += _imported(file, found[file], folders)
    return list(found.values())


def _imported(file: Path, source: bytes, folders: Sequence[Path]) -> Iterator[Path]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        # Importing it reports this, with its line.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name.split("."), folders)
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[node.level - 1 : node.level] if node.level else folders
            for alias in node.names:
                yield from _files_of([*filter(None, (node.module or "").split(".")), alias.name], start)


def _files_of(parts: Sequence[str], folders: Sequence[Path]) -> Iterator[Path]:
    """The files that importing a dotted name runs."""
    for folder in folders:
        for length in range(1, len(parts) + 1):
            stem = folder.joinpath(*parts[:length])
            yield from filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py")))
