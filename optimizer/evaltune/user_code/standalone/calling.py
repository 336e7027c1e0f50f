"""How each kind of function is called, and how what it returns or raises becomes JSON."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import json
import os
import textwrap
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, cast

from .config import Config
from .grading import GraderContext, ReplyNeeded, grader_arguments, verdict
from .signatures import parameters_schema, typed_arguments
from .templates import filled_settings

Finish = Callable[[Any], dict[str, Any]]

_MAX_MESSAGE_CHARS = 700
_MAX_CAUSES = 10
_CONFIG_NAMES = ("config", "cfg")


def begin(function: Any, kind: str, payload: dict[str, Any]) -> tuple[Any, Finish]:
    """Calls the function. What it returns, once awaited, goes through the second item."""
    if payload.get("check"):
        return {"problem": _signature_problem(function, kind, payload.get("inputs"))}, dict
    if payload.get("describe"):
        return {"parameters": parameters_schema(function)}, plain
    if kind == "tool":
        keywords = typed_arguments(function, payload["arguments"])
        return function(**keywords), lambda result: {"result": _text(result), "error": None}
    if kind == "grader":
        arguments, keywords = grader_arguments(function, payload)
        return function(*arguments, **keywords), lambda result: plain(verdict(result))
    if kind == "judge":
        return function(payload["prompt"]), lambda reply: {"text": _text(reply)}
    if kind == "deploy":
        return function(Config.of(payload)), lambda _: {}
    config = Config.of(filled_settings(payload, payload["input"]))

    def finish(reply: Any) -> dict[str, Any]:
        # A streaming agent yields its answer in pieces.
        reply = "".join(reply) if isinstance(reply, Iterator) else reply
        return {"reply": plain(reply), "read": config.fields_read()}

    arguments, keywords = _target_arguments(function, payload["input"], config)
    # Among several turns, a function may keep the history itself.
    unseen = "files" if payload.get("files") else "history" if payload.get("history") and payload["turns"] == 1 else ""
    if unseen and not any(each is config for each in (*arguments, *keywords.values())):
        return {
            "problem": f"it has no `config` parameter, and so cannot see the case's `config.{unseen}`. Add one."
        }, dict
    return function(*arguments, **keywords), finish


def _target_arguments(function: Any, given: Any, config: Config | None) -> tuple[list[Any], dict[str, Any]]:
    """In `answer(question, top_k=3)`, the second parameter is not for the config."""
    parameters: list[inspect.Parameter] = []
    with suppress(TypeError, ValueError):
        parameters = list(inspect.signature(function).parameters.values())
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    for_config = {name: config for name in _CONFIG_NAMES if name in names and name != parameters[0].name}
    if isinstance(given, dict):
        if given.keys() <= set(names):
            return [], {**for_config, **given}
        if taken := [each.name for each in parameters[1:] if each.name in given]:
            raise TypeError(
                f"it takes the input '{taken[0]}' by name, but not '{min(given.keys() - set(names))}'. "
                "Give it a parameter for each input, or one for them all"
            )
    if for_config:
        return [given], for_config
    has_default = len(parameters) > 1 and parameters[1].default is not parameters[1].empty
    return [given, config] if _accepts(function, 2) and not has_default else [given], {}


def plain(value: Any) -> Any:
    """A copy that any JSON library can write: no NaN, no lone surrogate, no integer past 64 bits."""
    text = json.dumps(value, default=_as_json, ensure_ascii=False).encode(errors="replace")
    return json.loads(text, parse_constant=str, parse_int=_small_int)


def shortened(text: str) -> str:
    """By whole words, because half of a key would not be recognized and removed."""
    return textwrap.shorten(text[: 10 * _MAX_MESSAGE_CHARS], _MAX_MESSAGE_CHARS)


def describe_error(error: BaseException) -> dict[str, Any]:
    causes = list(_causes(error))
    # Without the lines' text, because opening a source file would count as the code's own use of it.
    stack = traceback.StackSummary.extract(traceback.walk_tb(error.__traceback__), lookup_lines=False)
    frames = [frame for frame in stack if not frame.filename.startswith((os.path.dirname(__file__), "<frozen"))]
    # The innermost line that the user wrote says more than one deep in a library.
    own = [frame for frame in frames if frame.filename.startswith(os.getcwd())]
    own = [frame for frame in own if "site-packages" not in frame.filename] or frames[:1]
    misspelt = isinstance(getattr(error, "obj", None), GraderContext)
    described = {
        "message": shortened(f"{type(error).__name__}: {error}"),
        "place": f"{os.path.basename(own[-1].filename)}, line {own[-1].lineno}" if own else None,
        "classes": sorted({base.__name__ for cause in causes for base in type(cause).__mro__}),
        "http": next(filter(None, map(_http_reply, causes)), None),
        "prompt": next((cause.args[0] for cause in causes if isinstance(cause, ReplyNeeded)), None),
        # No answer can cause these.
        "bug": misspelt or type(error) in (NameError, ImportError, ModuleNotFoundError),
    }
    return dict(plain(described))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_CAUSES):
        if error is None:
            return
        yield error
        # By name, since before Python 3.11 a library supplies the class.
        is_group = any(base.__name__ == "BaseExceptionGroup" for base in type(error).__mro__)
        grouped = cast(Any, error).exceptions[0] if is_group else None
        error = grouped or error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _http_reply(error: BaseException) -> dict[str, Any] | None:
    """Where the model SDKs, httpx, requests, aiohttp and urllib keep the status."""
    for holder in (getattr(error, "response", None), error):
        status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
        if isinstance(status, int) and 400 <= status < 600:
            headers = getattr(holder, "headers", None) or {}
            waits = {k.lower(): v for k, v in headers.items() if k.lower().startswith("retry-after")}
            return {"status": status, "headers": waits}
    return None


def _signature_problem(function: Any, kind: str, inputs: list[str] | None) -> str | None:
    if not callable(function):
        return "it is not a function" + ", and has no `score` method" * (kind == "grader")
    if kind == "target":
        try:
            arguments, keywords = _target_arguments(function, dict.fromkeys(inputs) if inputs else "", None)
        except TypeError as error:
            return str(error)
        by_name = f", or ({', '.join(inputs)})" if inputs else ""
        return None if _accepts(function, len(arguments), **keywords) else f"a target takes (input, config){by_name}"
    if kind == "judge" and not _accepts(function, 1):
        return "a judge takes (prompt)"
    if kind == "deploy" and not _accepts(function, 1):
        return "a deploy hook takes (config)"
    if kind == "grader":
        try:
            grader_arguments(function, {})
        except TypeError as error:
            return str(error)
    return None


def _accepts(function: Any, count: int, /, **keywords: Any) -> bool:
    with suppress(TypeError, ValueError):
        return bool(inspect.signature(function).bind(*range(count), **keywords))
    return False


def _text(result: Any) -> str:
    if isinstance(result, (dict, list)):
        with suppress(TypeError, ValueError):
            return json.dumps(plain(result), ensure_ascii=False)
    return str(plain(str(result)))


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    # Pydantic's models and NumPy's values.
    for method in ("model_dump", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _small_int(digits: str) -> int | str:
    return int(digits) if len(digits.lstrip("-")) < 19 else digits
