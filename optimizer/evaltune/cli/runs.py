"""runs, watch and stop."""

from typing import Annotated

import typer

import evaltune
from evaltune.cli.flags import Json, OutputDir, Run, echo, show, show_json
from evaltune.errors import EvaltuneError
from evaltune.spec.stored import DEFAULT_OUTPUT

commands = typer.Typer()


class _WatchEndedError(EvaltuneError):
    exit_code = 130


@commands.command()
def runs(
    output_dir: OutputDir = DEFAULT_OUTPUT,
    json: Annotated[bool, typer.Option("--json", help="Print them as one JSON list.")] = False,
) -> None:
    """List the runs and sweeps, the latest first."""
    from evaltune.storage.file_store import FileStore
    from evaltune.workflows.runs import runs_table

    found = evaltune.runs(output_dir)
    if json:
        show_json(found)
    else:
        nothing = f"There is no run in {FileStore(output_dir).location}. If they are elsewhere, add -o."
        echo(runs_table(found) if found else nothing)


@commands.command()
def watch(
    run: Run,
    output_dir: OutputDir = DEFAULT_OUTPUT,
    json: Annotated[bool, typer.Option("--json", help="Print its events as JSON lines.")] = False,
) -> None:
    """Follow a run or sweep to its end. Ctrl-C ends only the watching."""
    from evaltune.report.terminal import following

    try:
        with following(json=json) as (on_event, show_status):
            result = evaltune.watch(
                run,
                output_dir=output_dir,
                on_event=on_event,
                on_status=lambda info: show_status(f"{info.stage or info.state} · {info.spent}"),
            )
    except KeyboardInterrupt:
        # Not 0, which a script takes to mean that the run has finished.
        raise _WatchEndedError("Stopped watching. The run itself goes on.") from None
    show(result, {"progress": "json" if json else None})


@commands.command()
def stop(
    run: Run,
    output_dir: OutputDir = DEFAULT_OUTPUT,
    wait: Annotated[bool, typer.Option(help="Wait until the answers in flight are kept.")] = True,
    json: Json = False,
) -> None:
    """Stop a run, a sweep, or one run of a sweep. The command that started it resumes it."""
    info = evaltune.stop(run, output_dir=output_dir, wait=wait)
    sentences = {
        "running": "was asked to stop.",
        "waiting": "is waiting for its turn in the sweep, and will stop then.",
        "stopped": f"has stopped, after {info.spent}. The command that started it resumes it.",
    }
    if json:
        show_json(info)
    else:
        echo(f"{info.id} {sentences.get(info.state, f'has already {info.state}.')}")
