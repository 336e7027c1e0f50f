"""What a grader is given and may return. The dataclasses and their fields are named as in HoloDeck."""

from __future__ import annotations

import importlib.util
import inspect
import math
import sys
import textwrap
import types
from abc import abstractmethod
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from typing import Any, Protocol, Union

_HOLODECK_MODULE = "holodeck.lib.test_runner.code_grader"
_ARGUMENTS = {
    "input": "turn_input",
    "inputs": "inputs",
    "output": "agent_response",
    "answer": "agent_response",
    "expected": "ground_truth",
    "ground_truth": "ground_truth",
}


class ReplyNeeded(BaseException):
    """Ends a grader at a prompt that the judge has yet to answer. The grader's own `except Exception` lets it pass."""


@dataclass(frozen=True)
class ToolInvocation:
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    bytes: int = 0
    duration_ms: int | None = None
    error: str | None = None


@dataclass(frozen=True)
class GraderContext:
    turn_input: str = ""
    agent_response: str = ""
    ground_truth: str | None = None
    tool_invocations: tuple[ToolInvocation, ...] = ()
    retrieval_context: tuple[str, ...] | None = None
    turn_index: int = 0
    test_case_name: str | None = None
    turn_config: dict[str, Any] = field(default_factory=dict)
    # What `ask` returns, in order.
    replies: InitVar[Iterable[str]] = ()
    # The named inputs, of which `turn_input` is the JSON.
    inputs: dict[str, Any] = field(default_factory=dict)
    # The logged messages before the input. Each has `role` and `content`.
    history: Sequence[dict[str, str]] = ()
    # Every right answer, if the case lists several.
    any_of: Sequence[str] = ()

    def __post_init__(self, replies: Iterable[str]) -> None:
        vars(self)["replies"] = iter(replies)

    def ask(self, prompt: str) -> str:
        """The judge's reply. The grader stops at each new prompt, and runs again from its start with the reply."""
        for reply in vars(self)["replies"]:
            return str(reply)
        raise ReplyNeeded(str(prompt))


@dataclass(frozen=True)
class GraderResult:
    score: float
    passed: bool | None = None
    reason: str | None = None
    details: dict[str, Any] | None = None


Score = Union[float, GraderResult, Mapping[str, Any]]


class Metric(Protocol):
    """A metric of your own. Subclass this, or write any class with such a `score`.

    An instance may also have a `name`, and `judge_calls` if it uses `ctx.ask`.
    """

    @abstractmethod
    def score(self, ctx: GraderContext, /) -> Score | Awaitable[Score]:
        """From 0 to 1, for one answer. It may be async, and is called for several answers at once."""


def grader_of(metric: Any) -> Any:
    """The `score` method of a `Metric`. Anything else is returned as it is."""
    # An object that can be called is itself the grader, unless it says that it is a `Metric`.
    declared = any(base.__name__ == "Metric" for base in type(metric).__mro__)
    return metric.score if (declared or not callable(metric)) and callable(getattr(metric, "score", None)) else metric


def stand_in_for_holodeck() -> None:
    """Lets a grader import its two classes from HoloDeck where that is not installed."""
    if importlib.util.find_spec("holodeck"):
        return
    parts = _HOLODECK_MODULE.split(".")
    for length in range(1, len(parts) + 1):
        name = ".".join(parts[:length])
        module = sys.modules[name] = types.ModuleType(name)
        module.__path__ = []
        if length > 1:
            setattr(sys.modules[name.rpartition(".")[0]], parts[length - 1], module)
    vars(module).update(GraderContext=GraderContext, GraderResult=GraderResult)


def grader_arguments(function: Any, payload: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The context, or those of its fields that the function asks for by name."""
    tools = tuple(ToolInvocation(**tool) for tool in payload.get("tool_invocations", ()))
    retrieved = tuple(payload.get("retrieval_context", ())) or None
    context = GraderContext(**{**payload, "tool_invocations": tools, "retrieval_context": retrieved})
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = {parameter.name for parameter in named if parameter.default is parameter.empty}
    if required and required <= _ARGUMENTS.keys():
        fields = {**_ARGUMENTS, "input": "inputs"} if context.inputs else _ARGUMENTS
        return [], {p.name: getattr(context, fields[p.name]) for p in named if p.name in fields}
    if len(required) > 1 or not parameters:
        raise TypeError("a grader takes (ctx), or arguments named `output`, `expected` and `input`")
    return [context], {}


def verdict(result: Any) -> dict[str, Any]:
    """`{score, reason}`, or `{invalid}` with what was returned."""
    fields = result if isinstance(result, Mapping) else {}
    if hasattr(result, "score"):
        fields = {name: getattr(result, name, None) for name in ("score", "passed", "reason")}
    score = fields.get("score", fields.get("passed")) if fields else result
    try:
        number = math.nan if isinstance(score, (str, bytes)) else float(score)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    # Rounded, because a sum of weights can come to 1.0000000000000002.
    if not 0 <= round(number, 9) <= 1:
        return {"invalid": textwrap.shorten(repr(result), 200)}
    return {"score": min(1.0, max(0.0, number)), "reason": str(fields.get("reason") or "")}
