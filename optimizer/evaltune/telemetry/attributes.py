"""All that a span may say. Fields are copied by name, so that no text can slip in with a new one."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from evaltune.errors import InputError, counted
from evaltune.events import Event, TrialStarted
from evaltune.gateway.events import CallAttempted
from evaltune.gateway.proxy.recorded_api import RecordedApi
from evaltune.models.api import ModelApi
from evaltune.models.calls import Call
from evaltune.models.wire import FORMATS
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.paths import value_at
from evaltune.spec.redactor import Redactor

Attributes = dict[str, str | bool | int | float]

_FIELDS = (
    *("run_id", "agent", "sweep", "variant", "resumed", "cycle", "phase", "wave", "look", "trial_id", "outcome"),
    *("verdict", "stop_reason", "accepted", "passed", "quarantined", "trials", "proposals", "cycles"),
    *("loss", "baseline_loss", "best_loss", "gain", "gain_error", "low", "high", "p_value", "alpha"),
    *("cases", "failed", "calls", "usd"),
)
_WORD = re.compile(r"[A-Za-z0-9_.:/@+-]{1,48}")
_LONGEST_LINE = 200
_PROVIDERS = {
    "azure_openai": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
}
_WIRE_PROVIDERS = {"anthropic": "anthropic", "gemini": "gemini"}
_OPERATIONS = {"tool": "execute_tool", "agent": "invoke_agent"}
_SETTINGS = ("temperature", "top_p", "max_tokens")


def figures(event: Event) -> Attributes:
    data = event.data
    return {f"evaltune.{key}": data[key] for key in _FIELDS if isinstance(data.get(key), str | int | float)}


@cache
def public_name(service: str) -> str:
    """Of an address, only the host: a path can be a key."""
    return urlsplit(service).netloc if "://" in service else service


def public_value(path: str, value: Any, choices: Sequence[Any], redact: Redactor) -> str | bool | int | float:
    """A setting's value if it is a number or one short word, and else its place among `choices` or its size."""
    if isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    if isinstance(value, list | dict):
        return counted(len(value), "item")
    text = "null" if value is None else str(value)
    if _WORD.fullmatch(text) and redact(text) == text and "instructions" not in path.split("."):
        return text
    return f"choice {choices.index(value) + 1}" if value in choices else counted(len(text), "character")


def public_cell(values: Mapping[str, Any], matrix: Mapping[str, Sequence[Any]], file: AgentFile) -> dict[str, Any]:
    """One run's matrix values. A block goes by its name, if it has one of its own."""
    redact = Redactor(file.environment, file.secrets)

    def name_of(value: Any) -> Any:
        return value.get("name", value) if isinstance(value, dict) else value

    def public(path: str) -> Any:
        uses = Counter(repr(name_of(value)) for value in matrix[path])

        def plain(value: Any) -> Any:
            named = name_of(value) if uses[repr(name_of(value))] == 1 else value
            # As text it is no single word, so it becomes a choice.
            return repr(named) if isinstance(named, list | dict) else named

        return public_value(path, plain(values[path]), [*map(plain, matrix[path])], redact)

    return {path: public(path) for path in values}


class ChangeDescriber:
    """Says which axes a trial moved and how, without the words: a model's own summary can quote them."""

    def __init__(self, file: AgentFile) -> None:
        self._file, self._redact = file, Redactor(file.environment, file.secrets)
        axes = file.spec.evaluations.optimizer.axes
        self._texts = {axis.path for axis in axes.textual}
        self._choices = {axis.path: axis.range for axis in axes.numeric if axis.type == "categorical"}
        self.lead: Mapping[str, Any] = {}

    def describe(self, trial: TrialStarted) -> Attributes:
        changes = trial.params
        shown = {
            path: public_value(path, value, self._choices.get(path, []), self._redact)
            for path, value in changes.items()
        }
        line = "; ".join(
            f"{path}: {self._edit(path, changes[path])}"
            if path in self._texts
            else f"{path} = {value:.4g}"
            if isinstance(value, float)
            else f"{path} = {value}"
            for path, value in shown.items()
        )
        return {
            "evaltune.axis": (", ".join(changes) or trial.textual_axis or "")[:_LONGEST_LINE],
            "evaltune.change": line[:_LONGEST_LINE] or "none",
            **{f"evaltune.param.{path}": value for path, value in shown.items() if path not in self._texts},
        }

    def _edit(self, path: str, value: Any) -> str:
        try:
            old, new = str(self.lead[path] if path in self.lead else self._file.value(path)), str(value)
        except InputError:
            return "rewritten"
        before, after = Counter(old.split()), Counter(new.split())
        words = f"+{(after - before).total()} -{(before - after).total()} words"
        return f"{words}, {len(old):,} to {counted(len(new), 'character')}"


def describe_call(event: CallAttempted) -> tuple[str, Attributes]:
    """A span's name and attributes in the GenAI conventions. No other span has `gen_ai.usage`."""
    call, outcome, bill = event.call, event.outcome, event.bill
    service, shown = call.service, public_name(call.service.name)
    found: Attributes = {"evaltune.role": call.role}
    if outcome.fault:
        found["error.type"] = outcome.fault.value
    if isinstance(service, RecordedApi):
        found |= _recorded_request(service, call)
        name = f"{found['gen_ai.operation.name']} {found['gen_ai.request.model']}"
    elif not isinstance(service, ModelApi):
        if operation := _OPERATIONS.get(call.role):
            found["gen_ai.operation.name"] = operation
            found["gen_ai.tool.name" if call.role == "tool" else "gen_ai.agent.name"] = shown
        name = f"{operation or call.role} {shown}"
    else:
        operation, provider = "embeddings" if call.role == "embedding" else "chat", service.tariff.provider
        found["gen_ai.operation.name"] = operation
        found["gen_ai.provider.name"] = _PROVIDERS.get(provider, provider)
        found["gen_ai.request.model"] = service.name
        found |= {f"gen_ai.request.{key}": call.payload[key] for key in _SETTINGS if key in call.payload}
        name = f"{operation} {service.name}"
    # The bill of a call that was lost is its worst case, and no usage that anybody reported.
    if bill.tokens and not outcome.fault:
        usage = bill.usage
        found["gen_ai.usage.input_tokens"] = usage.input + usage.cache_read + usage.cache_write
        found["gen_ai.usage.output_tokens"] = usage.output
        if usage.cache_read or usage.cache_write:
            found["gen_ai.usage.cache_read.input_tokens"] = usage.cache_read
            found["gen_ai.usage.cache_write.input_tokens"] = usage.cache_write
    if bill.usd:
        found["evaltune.call.usd"] = bill.usd
    return name, found


def _recorded_request(service: RecordedApi, call: Call) -> Attributes:
    """Of a model call that the user's program made."""
    wire = FORMATS[service.address.wire]
    provider = (service.tariff and service.tariff.provider) or _WIRE_PROVIDERS.get(wire.name.split()[0], "openai")
    found: Attributes = {
        "gen_ai.operation.name": "chat" if wire.generates else "embeddings",
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": service.name,
    }
    body = json.loads(call.payload["request"])
    settings = {"temperature": value_at(body, wire.temperature_at(body)), "max_tokens": call.payload["limit"]}
    found |= {f"gen_ai.request.{key}": value for key, value in settings.items() if isinstance(value, int | float)}
    return found | {"evaltune.step": call.step} if call.step else found
