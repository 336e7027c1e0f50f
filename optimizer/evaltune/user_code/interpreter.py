"""Which Python runs the user's code, where that is not evaltune's own, and what is installed in it."""

import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

_VENV = ".venv"
_PROJECT_MARKERS = (".git", "pyproject.toml", "setup.py", "requirements.txt", "Pipfile")
_DESCRIBE = "import sys; sys.path[:] = filter(None, sys.path); import json; print(json.dumps([sys.version, sys.path]))"
_SECONDS_TO_DESCRIBE = 60


class Interpreter(NamedTuple):
    # A program or a virtual environment, from the agent file's folder. Or a name on the PATH.
    name: str
    # Whether the user wrote it. Otherwise it is the project's `.venv`.
    written: bool

    @classmethod
    def of(cls, written: str | None, root: Path) -> "Interpreter | None":
        """None stands for evaltune's own."""
        if written:
            return cls(written, True)
        venv = _project_venv(root)
        return cls(os.path.relpath(venv, root), False) if venv and not venv.samefile(sys.prefix) else None

    def locate(self, root: Path, environment: Mapping[str, str]) -> Path | None:
        """Links are not followed, since a virtual environment's Python is a link out of it."""
        path = Path(os.path.abspath(root / os.path.expanduser(self.name)))
        on_path = None if os.sep in self.name or not self.written else self.name
        for program in filter(None, [path, path / "bin" / "python", on_path]):
            if found := shutil.which(program, path=environment.get("PATH")):
                return Path(os.path.abspath(found))
        return None

    @property
    def advice(self) -> str:
        if self.written:
            return "Correct `interpreter`, whose path starts at the agent file's folder"
        return f"Make {self.name} again, or name another Python under `target`, as in `interpreter: {sys.executable}`"


class Installation(NamedTuple):
    version: str
    path: list[str]

    @classmethod
    def of(cls, program: Path | None, environment: Mapping[str, str]) -> "Installation":
        """Empty if it does not run here. The worker that needs it reports that."""
        with suppress(OSError, ValueError, IndexError, subprocess.TimeoutExpired):
            if program:
                said = subprocess.run(
                    [program, "-B", "-c", _DESCRIBE],
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    env=activated(program, environment),
                    timeout=_SECONDS_TO_DESCRIBE,
                )
                version, path = json.loads(said.stdout.splitlines()[-1])
                return cls(version.split()[0], path)
        return cls("", [])

    def package_versions(self) -> dict[str, set[str]]:
        """By the name of a file or folder in `site-packages`, which several distributions may share."""
        found = defaultdict(set)
        for each in distributions(path=self.path):
            version = each.version
            for name in {line.partition(",")[0].split("/")[0] for line in (each.read_text("RECORD") or "").split()}:
                found[name].add(version)
        return found


def activated(program: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """So that the programs which the user's code starts come from the same environment."""
    kept = {name: value for name, value in environment.items() if name not in ("PYTHONHOME", "VIRTUAL_ENV")}
    if (program.parent.parent / "pyvenv.cfg").is_file():
        kept["VIRTUAL_ENV"] = str(program.parent.parent)
    return kept | {"PATH": f"{program.parent}{os.pathsep}{environment.get('PATH', os.defpath)}"}


def _project_venv(root: Path) -> Path | None:
    """Beside the agent file, or at the top of the project that holds it."""
    for folder in (root, *root.parents):
        venv = folder / _VENV
        if folder == root and os.path.isdir(venv):
            return venv
        if str(folder) == os.path.expanduser("~"):
            break
        is_project = any(os.path.exists(folder / name) for name in _PROJECT_MARKERS)
        # In a shared folder such as /tmp, anyone could have put one there.
        if is_project and os.path.isdir(venv) and venv.lstat().st_uid in (0, os.getuid(), root.stat().st_uid):
            return venv
        if os.path.exists(folder / ".git"):
            break
    return None
