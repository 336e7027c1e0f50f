"""`init` and `demo`: copies of the bundled projects."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from evaltune.errors import InputError
from evaltune.spec.schema.for_editors import agent_schema
from evaltune.workflows.first_agent_file import wire

_EXAMPLES = Path(__file__).parents[1] / "examples"
_CASES, _SCHEMA = "cases.csv", "agent.schema.json"


@dataclass(frozen=True)
class NewProject:
    agent: Path
    written: list[Path]
    notes: list[str]

    def __str__(self) -> str:
        next_step = (
            f"Put your key in {self.agent.with_name('.env')}, then: evaltune plan {shlex.quote(str(self.agent))}"
        )
        return "\n".join([*(f"Wrote {path}" for path in self.written), *self.notes, next_step])


def init(
    folder: str | Path = ".", *, cases: str | Path | None = None, target: str | None = None, sheet: str | None = None
) -> NewProject:
    """Writes a starting project, around the user's own `cases` and `target` if given. It never replaces a file."""
    if sheet and not cases:
        raise InputError("--sheet names a sheet of your workbook. Give that with --cases.")
    folder = Path(folder)
    files, agent, notes = _files("starter", folder), folder / "agent.yaml", []
    if cases:
        del files[folder / _CASES]
    if cases or target:
        source, copy = (Path(cases), None) if cases else (_EXAMPLES / "starter" / _CASES, _CASES)
        text, guesses = wire(folder, source, target, sheet, copy)
        files[agent], notes = text.encode(), [*guesses, "Put your prompt under `instructions` in agent.yaml."]
    files[agent] = f"# yaml-language-server: $schema={_SCHEMA}\n".encode() + files[agent]
    files[folder / _SCHEMA] = schema_text().encode()
    if taken := [str(path) for path in files if path.exists() and path.name in (agent.name, _CASES)]:
        raise InputError(f"{', '.join(taken)} would be replaced. Give `evaltune init` a new folder.")
    return NewProject(agent, _write_missing(files), notes)


def schema_text() -> str:
    return json.dumps(agent_schema(), indent=2) + "\n"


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
