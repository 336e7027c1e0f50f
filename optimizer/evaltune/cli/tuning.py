"""demo, init, run, eval and compare."""

from pathlib import Path
from typing import Annotated

import typer

import evaltune
from evaltune.cli.flags import RED_VERDICT, Agent, Flags, Json, OutputDir, echo, limits, shared, show, with_flags

commands = typer.Typer()


@commands.command()
@with_flags(shared, limits)
def demo(flags: Flags, json: Json = False) -> None:
    """Tune the bundled ticket router on a small local model. Needs no key."""
    from evaltune.workflows.init import copy_demo

    show(evaltune.optimize(copy_demo(flags["output_dir"] / "demo"), **flags), flags, json=json)


@commands.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")] = Path(),
    cases: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own case file.")] = None,
    target: Annotated[str | None, typer.Option(help='Your own agent: app.py:answer, "node agent.js" or a URL.')] = None,
    sheet: Annotated[str | None, typer.Option(help="The workbook's sheet that holds the cases.")] = None,
    discover: Annotated[bool, typer.Option("--discover", help="Run a few cases to find the agent's prompts.")] = False,
    max_usd: Annotated[float | None, typer.Option(help="The most that --discover spends. Default: 0.50.")] = None,
    output_dir: OutputDir = Path("results/optimizer"),
) -> None:
    """Write a starting project."""
    flags: Flags = {"discover": discover, "max_usd": max_usd, "output_dir": output_dir}
    echo(evaltune.init(folder, cases=cases, target=target, sheet=sheet, announce=echo, **flags))


@commands.command()
def schema() -> None:
    """Print the agent file's JSON Schema, for editors."""
    from evaltune.workflows.init import schema_text

    typer.echo(schema_text(), nl=False)


@commands.command()
@with_flags(shared, limits)
def run(flags: Flags, agent: Agent = Path("agent.yaml"), json: Json = False) -> None:
    """Optimize an agent, or resume a run that was stopped."""
    show(evaltune.optimize(agent, **flags), flags, json=json)


@commands.command("eval")
@with_flags(shared)
def evaluate(flags: Flags, agent: Agent = Path("agent.yaml"), json: Json = False) -> None:
    """Score an agent on all its cases."""
    show(evaltune.evaluate(agent, **flags), flags, json=json)


@commands.command()
@with_flags(shared)
def compare(flags: Flags, a: Path, b: Path, json: Json = False) -> None:
    """Test agent B against agent A, on those of A's cases that neither was tuned on. Exits 3 if B is worse."""
    result = evaltune.compare(a, b, **flags)
    show(result, flags, json=json)
    if result.verdict == "worse":
        raise typer.Exit(RED_VERDICT)
