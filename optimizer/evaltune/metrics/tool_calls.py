"""`expected_tools` as a metric, matched by HoloDeck's rules."""

import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any

from evaltune.agents.answer import ToolUse
from evaltune.errors import counted
from evaltune.metrics.metric import Attempt, BaseMetric, Grade
from evaltune.metrics.tokens import read_number, without_thousands_separators
from evaltune.models.calls import Caller
from evaltune.models.json_text import canonical_json
from evaltune.spec import patterns
from evaltune.spec.cases import ExpectedTool, Turn

# Between digits they stay, since 1,5 is not 15.
_SEPARATORS = re.compile(r"(?<!\d)[,_]|[,_](?!\d)")


class ExpectedTools(BaseMetric):
    """The share of a turn's expected tools that were called. Order and further calls do not matter."""

    truth_is_an_answer = False

    def __init__(self, functions: Collection[str]) -> None:
        self._functions = functions

    def applies(self, turn: Turn) -> bool:
        return bool(turn.expected_tools)

    def check(self, turn: Turn) -> str | None:
        for tool in turn.expected_tools or ():
            for name, wanted in (tool.args or {}).items():
                if _rule(wanted) == "regex" and (error := patterns.syntax_error(str(wanted["regex"]))):
                    return f"expects {tool.name} with a `regex` for '{name}' that is not one ({error}). Fix it"
        return None

    async def grade(self, attempt: Attempt, caller: Caller) -> Grade:
        expected = attempt.turn.expected_tools or ()
        misses = [miss for tool in expected if (miss := _miss(tool, self._uses(tool, attempt)))]
        return Grade(1 - len(misses) / len(expected), "; ".join(misses))

    def _uses(self, tool: ExpectedTool, attempt: Attempt) -> list[ToolUse]:
        uses = attempt.answer.tools
        # If the agent has both, a call of `cancel_order` is no call of `order`.
        if tool.name in self._functions:
            return [use for use in uses if use.name == tool.name]
        return [use for use in uses if tool.name in (f"mcp__{use.server}__{use.name}" if use.server else use.name)]


def _miss(tool: ExpectedTool, named: list[ToolUse]) -> str | None:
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
            spellings = (str(given), _text(given))
            return any(patterns.matches(str(wanted["regex"]), text, whole=True) for text in spellings)
        case "fuzzy":
            return _loosely(wanted["fuzzy"]) == _loosely(given)
    return canonical_json(wanted) == canonical_json(given)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else canonical_json(value)


def _loosely(value: Any) -> str | Decimal:
    if isinstance(value, dict | list):
        return canonical_json(value, _loose_text)
    text = _loose_text(_text(value))
    number = read_number(text, percent=True, separators=True)
    return text if number is None else number


def _loose_text(text: str) -> str:
    return " ".join(_SEPARATORS.sub("", without_thousands_separators(text)).casefold().split())
