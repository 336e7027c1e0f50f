"""`expected_tools` as a metric, matched by HoloDeck's rules."""

import math
import re
from typing import Any

from optimizer.agents.answer import ToolUse
from optimizer.errors import counted
from optimizer.metrics.metric import Attempt, Grade, Metric
from optimizer.models.calls import Caller
from optimizer.spec.cases import ExpectedTool, Turn

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?%?")


class ExpectedTools(Metric):
    """The share of a turn's expected tools that were called. Order and further calls do not matter."""

    truth_is_an_answer = False

    def applies(self, turn: Turn) -> bool:
        return bool(turn.expected_tools)

    def check(self, turn: Turn) -> str | None:
        for tool in turn.expected_tools or ():
            for name, wanted in (tool.args or {}).items():
                try:
                    if _rule(wanted) == "regex":
                        re.compile(str(wanted["regex"]))
                except re.error as error:
                    return f"expects {tool.name} with a `regex` for '{name}' that is not one ({error}). Fix it"
        return None

    async def grade(self, attempt: Attempt, caller: Caller) -> Grade:
        expected = attempt.turn.expected_tools or ()
        misses = [miss for tool in expected if (miss := _miss(tool, attempt.answer.tools))]
        return Grade(1 - len(misses) / len(expected), "; ".join(misses))


def _miss(tool: ExpectedTool, uses: tuple[ToolUse, ...]) -> str | None:
    named = [use for use in uses if tool.name in (f"mcp__{use.server}__{use.name}" if use.server else use.name)]
    wanted = tool.args or {}
    found = sum(all(key in use.args and _matches(wanted[key], use.args[key]) for key in wanted) for use in named)
    if found >= tool.count:
        return None
    if found:
        return f"{tool.name} was called {found} of {counted(tool.count, 'time')}"
    return f"{tool.name} was not called" + (f" with {wanted}" if named else "")


def _rule(wanted: Any) -> str | None:
    only_key = next(iter(wanted)) if isinstance(wanted, dict) and len(wanted) == 1 else None
    return only_key if only_key in ("fuzzy", "regex") else None


def _matches(wanted: Any, given: Any) -> bool:
    match _rule(wanted):
        case "regex":
            return bool(re.fullmatch(str(wanted["regex"]), str(given)))
        case "fuzzy":
            a, b = _loosely(wanted["fuzzy"]), _loosely(given)
            if isinstance(a, float) and isinstance(b, float):
                return math.isclose(a, b, rel_tol=0, abs_tol=1e-9)
            return a == b
    return _equal(wanted, given)


def _loosely(value: Any) -> str | float:
    text = " ".join(re.sub(r"[,_]", "", str(value)).casefold().split())
    if _NUMBER.fullmatch(number := text.replace(" ", "")):
        return float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
    return text


def _equal(a: Any, b: Any) -> bool:
    """As in Python, except that true is not 1."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_equal, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    return isinstance(a, bool) == isinstance(b, bool) and bool(a == b)
