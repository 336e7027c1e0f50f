"""Turns plain functions and lists into the agent that a file would describe."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

from evaltune.errors import InputError
from evaltune.spec.agent_file import AgentFile, json_schema
from evaltune.spec.case_files.columns import ColumnsBlock
from evaltune.spec.case_files.frames import rows_of
from evaltune.spec.variables import escape, map_texts
from evaltune.user_code.standalone.config import Config
from evaltune.user_code.standalone.grading import Metric, grader_of

Function = Callable[..., Any]

_AXIS_KINDS = frozenset({"numeric", "textual"})
_SETTINGS = ("instructions", "prompt", "demos", "params", "model", "response_format")


class Description(TypedDict, total=False):
    """What goes with an agent that is given as a function. Blocks are those of the agent file."""

    # A data frame, the path of a file, or any iterable of mappings or of (input, ground truth) pairs.
    cases: Iterable[Any] | str | os.PathLike[str]
    columns: ColumnsBlock
    # Instances of metric classes, graders, names such as "equality", or blocks.
    metrics: Sequence[Metric | Function | str | Mapping[str, Any]]
    # A model block, a function from prompt to text, or a block with such a function under `python`.
    judge: Mapping[str, Any] | Function | str
    instructions: str
    prompt: str
    demos: Sequence[Any]
    params: Mapping[str, Any]
    model: Mapping[str, Any]
    # A JSON Schema, or a Pydantic class.
    response_format: Mapping[str, Any] | type
    axes: Mapping[str, Any] | Sequence[str]
    name: str
    # The other keys of `evaluations.optimizer` and of `target`.
    search: Mapping[str, Any]
    target: Mapping[str, Any]
    execution: Mapping[str, Any]


def is_function(agent: Any) -> bool:
    """A function, or one paired with settings of its own."""
    return callable(agent[0] if isinstance(agent, tuple) and len(agent) == 2 else agent)


def describe_agent(agent: Any, given: Mapping[str, Any], proposer: Mapping[str, Any] | None) -> AgentFile:
    function, own = agent if isinstance(agent, tuple) else (agent, {})
    own = map_texts(own.as_dict(), lambda _, text: escape(text)) if isinstance(own, Config) else own
    if not isinstance(own, Mapping) or own.keys() - {*_SETTINGS, "history", "files"}:
        raise InputError(f"A function pairs with a config, or with a mapping of {', '.join(_SETTINGS)}.")
    given = {**given, **own}
    # The cases may come from a file for each split.
    has_split = "split" in _block(given, "search")
    for needed, example in (("cases", '[("2 + 2", "4")]'), ("metrics", '["equality"]')):
        if given.get(needed) is None and not (needed == "cases" and has_split):
            raise InputError(f"An agent that is a function needs `{needed}`, such as {needed}={example}.")
    search = _block(given, "search") | _present(axes=_axes(given.get("axes")), proposer=proposer)
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    instructions = given.get("instructions")
    agent = _present(
        name=given.get("name") or name.strip("<>"),
        target=_block(given, "target") | {"python": function},
        instructions={"inline": instructions} if isinstance(instructions, str) else instructions,
        demos=rows_of(given["demos"], "output") if given.get("demos") else None,
        **{key: given.get(key) for key in ("prompt", "params", "model", "columns", "execution")},
        response_format=json_schema(given.get("response_format")),
        evaluations=_present(**judge_block(given.get("judge")), metrics=_metrics(given["metrics"]), optimizer=search),
    )
    agent, cases = _plain(agent, ""), given.get("cases")
    if cases is None:
        return AgentFile.of(agent)
    if isinstance(cases, str | os.PathLike):
        return AgentFile.of(agent | {"test_cases_file": os.fspath(cases)})
    return AgentFile.of(agent | {"test_cases": cases})


def judge_block(judge: Any) -> dict[str, Any]:
    return {"model" if isinstance(judge, Mapping) and "python" not in judge else "judge": judge}


def functions_in(data: Any) -> Iterator[Function]:
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from functions_in(item)
    elif callable(data):
        yield data


def _present(**keys: Any) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def _block(given: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(block := given.get(key) or {}, Mapping):
        raise InputError(f"`{key}` must be a dict, with the keys of that block of the agent file.")
    return dict(block)


def _metrics(metrics: Any) -> list[Any]:
    blocks: list[Any] = []
    for metric in metrics if isinstance(metrics, list | tuple) else [metrics]:
        if grader_of(metric) is not metric:
            metric = {"type": "code", "grader": metric}
        elif callable(metric):
            name = getattr(getattr(metric, "func", metric), "__name__", type(metric).__name__)
            name = f"metric_{len(blocks) + 1}" if name == "<lambda>" else name
            metric = {"type": "code", "name": name, "grader": metric}
        elif isinstance(metric, str):
            metric = {"type": "code", "grader": metric} if ":" in metric else {"type": "standard", "metric": metric}
        blocks.append(_with_score_method(metric))
    return blocks


def _with_score_method(block: Any) -> Any:
    """If the block's grader is a `Metric`, its method takes its place, and its attributes are the block's defaults."""
    if not isinstance(block, Mapping) or grader_of(metric := block.get("grader")) is metric:
        return block
    name = getattr(metric, "name", None) or type(metric).__name__
    return {"name": name, "judge_calls": getattr(metric, "judge_calls", 0), **block, "grader": grader_of(metric)}


def _axes(axes: Any) -> Any:
    """The `axes` block, from itself, from paths of texts, or from {path: what it may be}."""
    if isinstance(axes, str | list | tuple):
        axes = dict.fromkeys([axes] if isinstance(axes, str) else map(str, axes), str)
    if not isinstance(axes, Mapping) or axes.keys() & _AXIS_KINDS:
        return axes
    block: dict[str, Any] = {}
    for path, span in axes.items():
        if path == "demos":
            block["demos"] = {} if span is str else {"max": span} if isinstance(span, int) else span
        elif span is str:
            path = "instructions.inline" if path == "instructions" else path
            block.setdefault("textual", []).append({"path": path})
        elif isinstance(span, tuple | list):
            whole = all(isinstance(end, int) for end in span)
            kind = "categorical" if isinstance(span, list) else "int" if whole else "float"
            block.setdefault("numeric", []).append({"path": path, "type": kind, "range": span})
        else:
            raise InputError(f"axes: {path}: give (low, high), a list of choices, or `str` for a text to rewrite.")
    return block


def _plain(value: Any, key: str) -> Any:
    """A copy made of what an agent file can hold, and of the functions in their places."""
    if isinstance(value, Mapping):
        if odd := [name for name in value if not isinstance(name, str)]:
            raise InputError(f"{key}: keys must be text, and {odd[0]!r} is not.")
        return {name: _plain(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, key) for item in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    if callable(value) and key.endswith(("python", "grader", "deploy", "judge")) and not key.startswith("params"):
        # These would be written out field by field, state and all.
        has_fields = dataclasses.is_dataclass(value) or hasattr(value, "model_dump")
        return functools.partial(value) if has_fields and not isinstance(value, type) else value
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), key)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise InputError(
        f"{key}: a {type(value).__name__} cannot be written to best.yaml. Use text, numbers, lists and "
        "dicts, and let the function hold any other object."
    )
