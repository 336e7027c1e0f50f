"""plan, sweep, apply and canary."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import evaltune
from evaltune.cli.flags import RED_VERDICT, Agent, Flags, Json, OutputDir, Run, echo, limits, shared, show, with_flags
from evaltune.errors import InputError
from evaltune.spec.stored import DEFAULT_OUTPUT

if TYPE_CHECKING:
    from evaltune.workflows.apply import Change

_SWEEP_HELP = "A YAML file: {agents: [agent.yaml], matrix: {model.name: [a, b]}, budget: {max_usd: 20}}."
_LOG_HELP = (
    "Live traffic as JSON lines or CSV. A row has cohort (control or canary), input, output and, where a metric "
    "needs it, ground_truth. Default: the file that the agent file's `canary: {log: ...}` names."
)

commands = typer.Typer()


@commands.command()
@with_flags(shared, limits)
def plan(
    flags: Flags,
    agent: Agent = Path("agent.yaml"),
    pilot: Annotated[bool, typer.Option("--pilot", help="Measure on a few cases, which costs a little.")] = False,
    json: Json = False,
) -> None:
    """Estimate what a run would cost and could prove.

    It also checks the agent file and the cases. Without --pilot, it spends nothing.
    """
    show(evaltune.plan(agent, pilot=pilot, **flags), flags, json=json)


@commands.command()
@with_flags(shared, limits)
def sweep(
    flags: Flags,
    file: Annotated[Path, typer.Argument(metavar="SWEEP", help=_SWEEP_HELP)] = Path("sweep.yaml"),
    json: Json = False,
) -> None:
    """Tune several agents or settings under one budget.

    The same command resumes a sweep that was stopped.
    """
    show(evaltune.sweep(file, **flags), flags, json=json)


@commands.command()
def apply(
    run: Run,
    candidate: Annotated[bool, typer.Option("--candidate", help="Use the lead that was not proven.")] = False,
    yes: Annotated[bool, typer.Option("-y", "--yes", help="Do not ask.")] = False,
    output_dir: OutputDir = DEFAULT_OUTPUT,
) -> None:
    """Write a run's result into your files.

    It first shows the diff and the evidence, and asks. Each old file is kept as NAME.bak.
    """

    def approve(change: "Change") -> bool:
        echo(f"{change.diff}\n\n{change.evidence}")
        if yes:
            return True
        typer.echo("Apply this? [y/N]: ", nl=False, err=True)
        answer = sys.stdin.readline() if sys.stdin else ""
        if not (answer and sys.stdin.isatty()):
            typer.echo(err=True)
        if not answer:
            raise InputError("Nothing was changed, because nobody answered. Add --yes to apply without being asked.")
        return answer.strip().lower() in ("y", "yes")

    change = evaltune.apply(run, candidate=candidate, output_dir=output_dir, approve=approve)
    echo(change)
    if change.files and not change.applied:
        raise typer.Exit(1)


@commands.command()
@with_flags(shared)
def canary(
    flags: Flags,
    run: Run,
    log: Annotated[Path | None, typer.Argument(metavar="LOG", help=_LOG_HELP)] = None,
    named_log: Annotated[Path | None, typer.Option("--log", hidden=True)] = None,
    json: Json = False,
) -> None:
    """Check a run's result on logged live traffic.

    The verdict is promote, wait or roll back. Exits 3 on roll back.
    """
    result = evaltune.canary(run, log or named_log, **flags)
    show(result, flags, json=json)
    if result.verdict == "roll back":
        raise typer.Exit(RED_VERDICT)
