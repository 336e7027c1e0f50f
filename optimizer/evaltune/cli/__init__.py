"""The `evaltune` command: thin wrappers over the functions of `evaltune`."""

import gc
import io
import signal
import sys
from typing import Annotated

import typer

from evaltune import __version__
from evaltune.cli import judges, money, reports, runs, tuning
from evaltune.cli.flags import echo
from evaltune.errors import EvaltuneError

_INTERRUPTED = 130

app = typer.Typer(
    help="Tunes an LLM agent against its eval suite, and proves the gain.",
    epilog="To start: `evaltune init DIR`, and in that folder `plan`, `run` and `apply`.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    # A traceback with local variables could show a key.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (tuning, judges, money, runs, reports):
    app.add_typer(group.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"evaltune {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def _interrupt_once(number: int, _: object) -> None:
    # `timeout` and shells signal both the process and its group. A second one would drop answers in flight.
    signal.signal(number, lambda *_: None)
    signal.raise_signal(signal.SIGINT)


def main() -> None:
    # A large suite is millions of objects that stay, and the default would search them for cycles again and again.
    gc.set_threshold(50_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Set outright, because a shell starts background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _interrupt_once)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, _interrupt_once)
    try:
        app()
    except EvaltuneError as error:
        echo("Error: " * (error.exit_code != _INTERRUPTED) + str(error), err=True)
        sys.exit(error.exit_code)
    except SystemExit as ending:
        if ending.code == _INTERRUPTED:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            command = "the same command without --fresh" if "--fresh" in sys.argv else "the same command"
            print(f"Interrupted. What was paid for is kept, and {command} resumes.", file=sys.stderr)
        raise
    finally:
        # Python would search them once more as it exits.
        gc.freeze()
