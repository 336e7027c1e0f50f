"""report."""

import typer

import optimizer
from optimizer.cli.flags import RunFolder

commands = typer.Typer()


@commands.command()
def report(run: RunFolder) -> None:
    """Rebuild a run's reports, also while it is unfinished or still going."""
    typer.echo(optimizer.build_report(run))
