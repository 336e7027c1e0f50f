"""calibrate."""

from pathlib import Path

import typer

import evaltune
from evaltune.cli.flags import RED_VERDICT, Agent, Flags, Json, shared, show, with_flags

commands = typer.Typer()


@commands.command()
@with_flags(shared)
def calibrate(flags: Flags, agent: Agent = Path("agent.yaml"), json: Json = False) -> None:
    """Measure an agent's judges. Exits 3 if one cannot be trusted."""
    result = evaltune.calibrate(agent, **flags)
    show(result, flags, json=json)
    if not result.passed:
        raise typer.Exit(RED_VERDICT)
