"""`init` and `demo`: copies of the bundled projects."""

import json
import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from evaltune.errors import InputError
from evaltune.spec.schema.for_editors import agent_schema
from evaltune.spec.stored import DEFAULT_OUTPUT
from evaltune.workflows.column_choice import Choice
from evaltune.workflows.first_agent_file import Tuning, Wiring

_EXAMPLES = Path(__file__).parents[1] / "examples"
_CASES, _SCHEMA = "cases.csv", "agent.schema.json"


@dataclass(frozen=True)
class NewProject:
    agent: Path
    written: list[Path]
    notes: list[str]
    # Whether its program was seen to work with the keys that are there.
    discovered: bool = False

    def __str__(self) -> str:
        agent = shlex.quote(str(self.agent))
        next_step = f"Put your key in {self.agent.with_name('.env')}, then: evaltune plan {agent}"
        next_step = f"Next: evaltune run {agent}" if self.discovered else next_step
        return "\n".join([*(f"Wrote {path}" for path in self.written), *self.notes, next_step])


def init(
    folder: str | Path = ".",
    *,
    cases: str | Path | None = None,
    target: str | None = None,
    interpreter: str | None = None,
    sheet: str | None = None,
    inputs: str | Sequence[str] = (),
    ground_truth: str | None = None,
    any_of: str | None = None,
    files: str | None = None,
    discover: bool = False,
    max_usd: float | None = None,
    output_dir: str | Path = DEFAULT_OUTPUT,
    announce: Callable[[str], None] = lambda _: None,
) -> NewProject:
    """Writes a starting project, around the user's own `cases` and `target` if given. It never replaces a file.

    `inputs`, `ground_truth`, `any_of` and `files` name columns of the cases, where their own names do not tell.
    `interpreter` is the Python or virtual environment of a target that is a function.
    With `discover`, it runs the target on a few cases to find its steps. `announce` is first told what that may cost.
    """
    _check_flags(cases, target, sheet, discover=discover, max_usd=max_usd)
    if interpreter and not target:
        raise InputError("--interpreter is the Python of your own function. Give that with --target.")
    choice = Choice([inputs] if isinstance(inputs, str) else inputs, ground_truth, any_of, files)
    if any(choice) and not cases:
        raise InputError("--input, --ground-truth, --any-of and --files name columns. Give their file with --cases.")
    folder = Path(folder)
    written, agent, notes = _files("starter", folder), folder / "agent.yaml", []
    if cases:
        del written[folder / _CASES]
    if taken := [str(path) for path in written if path.exists() and path.name in (agent.name, _CASES)]:
        raise InputError(
            f"{', '.join(taken)} would be replaced. To start over, delete or rename {'them' if taken[1:] else 'it'}, "
            "or give `evaltune init` a new folder."
        )
    if cases or target:
        source, copy = (Path(cases), None) if cases else (_EXAMPLES / "starter" / _CASES, _CASES)
        wiring = Wiring(folder, source, target, sheet, copy, choice, unchanged=discover, interpreter=interpreter)
        found = None
        if discover:
            found = _discover(folder, wiring, output_dir, max_usd, announce)
            del written[folder / ".env.example"]
        written[agent] = wiring.agent_file(found).encode()
        notes = [*wiring.guesses, *(found.notes if found else _advice(wiring, agent))]
    written[agent] = f"# yaml-language-server: $schema={_SCHEMA}\n".encode() + written[agent]
    written[folder / _SCHEMA] = schema_text().encode()
    return NewProject(agent, _write_missing(written), notes, discover)


def _check_flags(
    cases: object, target: str | None, sheet: str | None, *, discover: bool, max_usd: float | None
) -> None:
    if sheet and not cases:
        raise InputError("--sheet names a sheet of your workbook. Give that with --cases.")
    if max_usd is not None and not (discover and 0 < max_usd < math.inf):
        raise InputError("--max-usd is the cap of --discover, in dollars above 0. Nothing else here spends anything.")
    if discover and not (cases and target):
        raise InputError("--discover runs your program on your cases. Give them with --target and --cases.")
    if discover and target and target.startswith(("http://", "https://")):
        raise InputError(
            "--discover cannot see the model calls behind a URL. Give the function or the command that makes them."
        )


def _advice(wiring: Wiring, agent: Path) -> Iterator[str]:
    if wiring.system:
        yield "The conversations' system message is now `instructions`."
    else:
        yield f"Put your prompt under `instructions` in {agent}."
    if wiring.settings["target"] and wiring.has_media:
        yield "Your agent finds each case's images and PDFs in `files`, beside the instructions."
    if wiring.settings["target"] and "http" not in wiring.settings["target"]:
        yield "Your program must take its prompt from there. To tune it as it is, give `init` the flag --discover."


def _discover(
    folder: Path, wiring: Wiring, output_dir: str | Path, max_usd: float | None, announce: Callable[[str], None]
) -> Tuning:
    # Imported here, because the plain `init` should start fast.
    from evaltune.run.blocking import finish
    from evaltune.run.options import Options
    from evaltune.workflows.discovery.blocks import tuning
    from evaltune.workflows.discovery.probe import probe

    # The program runs in this folder.
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    with _writing():
        folder.mkdir(parents=True, exist_ok=True)
    try:
        options = Options.of({"workers": 0, "output_dir": output_dir})
        return tuning(finish(probe(folder, wiring.settings, options, max_usd, announce)))
    except BaseException:
        for path in made:
            with suppress(OSError):
                path.rmdir()
        raise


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
    with _writing():
        for path in missing:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files[path])
    return missing


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {error.filename}: {error.strerror}. Choose another folder.") from None
