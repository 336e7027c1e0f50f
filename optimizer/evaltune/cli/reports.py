"""report."""

import typer

import evaltune
from evaltune.cli.flags import RunFolder

commands = typer.Typer()


@commands.command()
def report(run: RunFolder) -> None:
    """Rebuild a run's reports, also while it is unfinished or still going."""
    typer.echo(evaltune.build_report(run))
