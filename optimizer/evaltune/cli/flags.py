"""The flags that commands share, declared once, and how results are printed."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import orjson
import typer
from typer import Option

from evaltune.report.escapes import escaped, escaped_json
from evaltune.spec.stored import DEFAULT_OUTPUT

RED_VERDICT = 3

Agent = Annotated[Path, typer.Argument(metavar="AGENT", help="The agent file.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="Its folder, its URL, its id or the start of its id.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
OutputDir = Annotated[str, Option("-o", "--output-dir", help="Where runs are kept: a folder, or a URL such as s3://…")]
# What a command receives for the flags that `with_flags` added: keywords for the Python API.
Flags = Any


def shared(
    workers: Annotated[int | None, Option(min=0, help="How many Ray workers. 0 runs without Ray.")] = None,
    address: Annotated[str | None, Option(help="Join this Ray cluster instead of starting one.")] = None,
    output_dir: OutputDir = DEFAULT_OUTPUT,
    seed: Annotated[int | None, Option(help="Seeds the splits and the search.")] = None,
    max_usd: Annotated[float | None, Option(help="Never spend more dollars than this.")] = None,
    max_calls: Annotated[int | None, Option(help="Never make more billed calls than this.")] = None,
    max_tokens: Annotated[int | None, Option(help="Never use more tokens than this.")] = None,
    max_minutes: Annotated[float | None, Option(help="Stop after this many minutes.")] = None,
    fresh: Annotated[bool, Option("--fresh", help="Start over, and reuse no stored answer.")] = False,
    progress: Annotated[Literal["auto", "plain", "json"], Option(help="How to show progress.")] = "auto",
    quiet: Annotated[bool, Option("-q", "--quiet", help="Show no progress.")] = False,
    verbose: Annotated[bool, Option("-v", "--verbose", hidden=True)] = False,
) -> None: ...


def limits(
    max_cycles: Annotated[int | None, Option(help="The most cycles. A cycle tries each kind of change.")] = None,
    numeric_max_trials: Annotated[int | None, Option(help="The most settings to try in a cycle.")] = None,
    numeric_patience: Annotated[int | None, Option(help="Move on after this many settings with no gain.")] = None,
    textual_max_trials: Annotated[int | None, Option(help="The most rewrites to try in a cycle.")] = None,
    textual_patience: Annotated[int | None, Option(help="Move on after this many rewrites with no gain.")] = None,
) -> None: ...


def with_flags(*groups: Callable[..., None]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the parameters of `groups`, and hands them to it as its `flags` argument."""
    added = [parameter for group in groups for parameter in inspect.signature(group).parameters.values()]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            flags = {parameter.name: given.pop(parameter.name) for parameter in added}
            verbose, quiet = flags.pop("verbose", False), flags.pop("quiet", False)
            if flags.get("progress") == "json":
                flags["progress"] = "json-stderr" if given.get("json") else "json"
            elif quiet or verbose:
                flags["progress"] = None if quiet else "plain"
            command(**given, flags=flags)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "flags"]
        parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in own + added]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def show(result: Any, flags: Flags, *, json: bool = False) -> None:
    """Results go to stdout, unless the event stream has it."""
    if json:
        content = getattr(result, "summary", None) or _fields(result)
        if stored_at := getattr(result, "stored_at", None):
            content = content | {"stored_at": stored_at}
        show_json(content)
    else:
        echo(result, err=flags.get("progress") == "json")


def show_json(content: Any) -> None:
    from evaltune.report.run_folder import address

    text = orjson.dumps(content, default=lambda value: address(value) if isinstance(value, Path) else str(value))
    typer.echo(escaped_json(text.decode()))


def _fields(result: Any) -> dict[str, Any]:
    """The rows are in scores.jsonl."""
    fields = asdict(replace(result, rows=[]) if hasattr(result, "rows") else result)
    return {name: value for name, value in fields.items() if name != "rows"}


def echo(text: object, *, err: bool = False) -> None:
    """Results and errors can quote cases and models."""
    typer.echo(escaped(str(text)), err=err)
