"""demo, init, run, eval and compare."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import evaltune
from evaltune.cli.flags import RED_VERDICT, Agent, Flags, Json, OutputDir, echo, limits, shared, show, with_flags
from evaltune.errors import InputError
from evaltune.spec.stored import DEFAULT_OUTPUT

_SIDE_HELP = "An agent file, or a run's folder, URL or id."
_INTERPRETER_HELP = "The Python or virtual environment that runs your function. Default: the project's .venv."

commands = typer.Typer()


def _column(flag: str, content: str) -> object:
    return typer.Option(flag, metavar="COLUMN", help=f"The column, or path into a row, that holds {content}.")


@commands.command()
@with_flags(shared, limits)
def demo(flags: Flags, json: Json = False) -> None:
    """Tune the bundled ticket router on a small local model. Needs no key."""
    from evaltune.storage.file_store import is_url
    from evaltune.workflows.init import copy_demo

    folder = Path(DEFAULT_OUTPUT if is_url(flags["output_dir"]) else flags["output_dir"]) / "demo"
    show(evaltune.optimize(copy_demo(folder), **flags), flags, json=json)


@commands.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write it.")] = Path(),
    cases: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own case file.")] = None,
    target: Annotated[str | None, typer.Option(help='Your own agent: app.py:answer, "node agent.js" or a URL.')] = None,
    interpreter: Annotated[str | None, typer.Option(metavar="PYTHON", help=_INTERPRETER_HELP)] = None,
    sheet: Annotated[str | None, typer.Option(help="The workbook's sheet that holds the cases.")] = None,
    inputs: Annotated[list[str] | None, _column("--input", "an input. Repeat it for several")] = None,
    ground_truth: Annotated[str | None, _column("--ground-truth", "the expected answer")] = None,
    any_of: Annotated[str | None, _column("--any-of", "a list of answers, each of which is right")] = None,
    files: Annotated[str | None, _column("--files", "images or PDFs")] = None,
    discover: Annotated[bool, typer.Option("--discover", help="Run a few cases to find the agent's prompts.")] = False,
    max_usd: Annotated[float | None, typer.Option(help="The most that --discover spends. Default: 0.50.")] = None,
    output_dir: OutputDir = DEFAULT_OUTPUT,
) -> None:
    """Write an agent file to start from.

    With no flag, this is an example project with cases. For your own program:

    \b
    evaltune init --cases cases.csv --target app.py:answer --discover
    """
    flags: Flags = {"interpreter": interpreter, "discover": discover, "max_usd": max_usd, "output_dir": output_dir}
    flags |= {"inputs": inputs or (), "ground_truth": ground_truth, "any_of": any_of, "files": files}
    echo(evaltune.init(folder, cases=cases, target=target, sheet=sheet, announce=echo, **flags))


@commands.command()
def schema() -> None:
    """Print the agent file's JSON Schema, for editors."""
    from evaltune.workflows.init import schema_text

    typer.echo(schema_text(), nl=False)


@commands.command()
@with_flags(shared, limits)
def run(flags: Flags, agent: Agent = Path("agent.yaml"), json: Json = False) -> None:
    """Tune an agent, or resume a run that was stopped.

    It changes none of your files. `evaltune apply` puts the result in place.
    """
    show(evaltune.optimize(agent, **flags), flags, json=json)


@commands.command("eval")
@with_flags(shared)
def evaluate(flags: Flags, agent: Agent = Path("agent.yaml"), json: Json = False) -> None:
    """Score an agent on all its cases."""
    show(evaltune.evaluate(agent, **flags), flags, json=json)


@commands.command()
@with_flags(shared)
def compare(
    flags: Flags,
    a: Annotated[str, typer.Argument(metavar="A", help=_SIDE_HELP)],
    b: Annotated[str, typer.Argument(metavar="B", help=_SIDE_HELP)],
    require: Annotated[Literal["better", "same"] | None, typer.Option(help="Exit 3 unless B is at least this.")] = None,
    reuse: Annotated[bool, typer.Option("--reuse", help="Use what earlier comparisons with --reuse paid for.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the result for a pull request.")] = False,
    json: Json = False,
) -> None:
    """Test whether agent B is better or worse than A.

    Both answer those of A's cases that neither was tuned on. Exits 3 if B is worse.
    """
    if markdown and json:
        raise InputError("--markdown and --json both print the result. Give one: report.md is written either way.")
    result = evaltune.compare(a, b, reuse=reuse, **flags)
    show(result.markdown if markdown else result, flags, json=json)
    if result.verdict == "worse" or (require and result.verdict not in ("better", require)):
        raise typer.Exit(RED_VERDICT)
