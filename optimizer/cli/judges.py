"""calibrate."""

import typer

commands = typer.Typer()
