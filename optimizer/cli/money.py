"""plan, sweep, apply and canary."""

import typer

commands = typer.Typer()
