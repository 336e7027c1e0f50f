"""report."""

import typer

import evaltune
from evaltune.cli.flags import OutputDir, Run
from evaltune.spec.stored import DEFAULT_OUTPUT

commands = typer.Typer()


@commands.command()
def report(run: Run, output_dir: OutputDir = DEFAULT_OUTPUT) -> None:
    """Write a run's or a sweep's reports again.

    The run may be unfinished, or still going.
    """
    typer.echo(evaltune.build_report(run, output_dir=output_dir))
