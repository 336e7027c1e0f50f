"""A chat model as a service. Its payloads and stored replies have one shape for all providers, and need no SDK."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from evaltune.models import clients
from evaltune.models.api import ModelApi, media_in, most_tokens
from evaltune.models.calls import BATCHED, Bill, CallError, Connection, Failure, Fault, MediaPath, WorkerContext
from evaltune.models.chat import Completion, Message, Prompt, ToolRequest
from evaltune.models.json_text import NOT_JSON, is_storable, read_json
from evaltune.models.media_tokens import most_media_tokens
from evaltune.models.providers import PROVIDERS
from evaltune.models.schemas import as_object
from evaltune.models.usage import price_context
from evaltune.spec.cases import Case
from evaltune.spec.identity import digest
from evaltune.spec.schema.model import ModelSpec

_CHARS_PER_TOKEN = 4
# The shortest prefix that any model caches. Marking one that is too short costs nothing.
_SHORTEST_CACHED_TOKENS = 512
# A slow model that thinks writes about this many tokens a second.
_SLOW_TOKENS_PER_SECOND = 20
_FAILED_STOPS = ("refusal", "too_long", "unparseable")
_THINKING = re.compile(r"(?:\s*<(think|thinking|thought)>.*?(?:</\1>|\Z))+\s*", re.DOTALL)


@dataclass(frozen=True)
class ChatApi(ModelApi):
    # Set if `timeout` is only the default, which then grows with the call's `max_tokens`.
    patient: bool = False

    # If so, a call with tools is only shown the schema, and is not held to it.
    schema_disables_tools = False

    @property
    def takes_batches(self) -> bool:  # type: ignore[override]
        return PROVIDERS[self.provider].batches

    @property
    def identity(self) -> Any:
        return (*super().identity, self.api) if self.api else super().identity

    async def open(self, context: WorkerContext) -> Connection:
        return await clients.connect(self, context)

    def encode(self, model: ModelSpec, prompt: Prompt, tuned: Collection[str] = ()) -> dict[str, Any]:
        """`tuned` names the settings that the search moves."""
        payload: dict[str, Any] = {"model": model.name, "max_tokens": model.max_tokens}
        payload |= _sampling(model, tuned)
        payload["messages"] = _encode_messages(prompt.messages, model.name)
        optional = {
            "effort": model.effort,
            "extra_body": model.extra_body,
            "system": prompt.system,
            "tools": [tool._asdict() for tool in prompt.tools],
            "schema": prompt.schema and as_object(prompt.schema),
        }
        payload |= {key: value for key, value in optional.items() if value}
        marks = PROVIDERS[self.provider].marks_cache or model.is_claude
        if marks and prompt.cacheable and _tokens(_prefix(payload, prompt.shared)) >= _SHORTEST_CACHED_TOKENS:
            # How many messages belong to the prefix that all cases share.
            payload["cached"] = prompt.shared
        return payload

    def decode(self, value: Mapping[str, Any]) -> Completion:
        parts, stop = value["parts"], value["stop"]
        written = "".join(part["content"] for part in parts if part["kind"] == "text")
        text = without_thinking(written)
        # A call that was cut off may lack arguments that it would have had.
        calls = [part for part in parts if part["kind"] == "tool-call" and stop == "end"]
        detail = value.get("detail", stop)
        return Completion(
            text=text,
            tool_requests=tuple(
                ToolRequest(call["tool_call_id"], call["tool_name"], _arguments(call.get("args"))) for call in calls
            ),
            native={key: value[key] for key in ("parts", "format_1") if key in value},
            cut_off=stop == "length",
            thought=len(text) < len(written) or "thought" in value,
            failure=Failure(stop, f"the model stopped: {detail}") if stop in _FAILED_STOPS else None,
        )

    async def with_media(self, payload: Mapping[str, Any], path_of: MediaPath) -> Mapping[str, Any]:
        if entries := payload.get("submit"):
            return {**payload, "submit": {key: await self.with_media(each, path_of) for key, each in entries.items()}}
        if not any(media_in(payload)):
            return payload
        messages = [dict(message) for message in payload["messages"]]
        for message in filter(lambda message: "media" in message, messages):
            paths = [await path_of(each["sha"], each["type"]) for each in message["media"]]
            message["media"] = [each | {"path": str(path)} for each, path in zip(message["media"], paths, strict=True)]
        return {**payload, "messages": messages}

    def identifying(self, payload: Mapping[str, Any]) -> Mapping[str, Any]:
        """More room than was asked for, as `Model` gives to one that it has seen think, makes no other call."""
        if "asked_tokens" not in payload:
            return payload
        rest = dict(payload)
        rest["max_tokens"] = rest.pop("asked_tokens")
        return rest

    def time_limit(self, payload: Mapping[str, Any]) -> float:
        needed: float = payload.get("max_tokens", 0) / _SLOW_TOKENS_PER_SECOND
        return max(self.timeout, needed) if self.patient else self.timeout

    def worst_case(self, payload: Mapping[str, Any]) -> Bill:
        bill = super().worst_case(payload)
        if not (extra := payload.get("extra_body")):
            return bill
        most, hour = most_tokens(payload), b'"ttl":"1h"' in orjson.dumps(extra)
        asked = self.tariff.worst_case(most.input, most.output, price_context(extra) | ({"ttl": "1h"} if hour else {}))
        # A call that asks for a cheap tier can be served in the usual one.
        return max(bill, asked, key=lambda each: each.usd)

    def check(self, payload: Mapping[str, Any], value: Mapping[str, Any], case: Case | None) -> None:
        if value.get("stop") == "error":
            raise CallError(Fault.ERROR_REPLY, f"the provider failed while it answered: {value.get('detail')}")

    def warnings(self, payload: Mapping[str, Any], value: Mapping[str, Any]) -> Mapping[str, str]:
        unsent = {setting: f"{self.name} {why}" for setting, why in payload.get("unsent", {}).items()}
        return unsent | dict(value.get("warnings", {}))

    def cached_prefix(self, payload: Mapping[str, Any]) -> str | None:
        if "cached" not in payload or not (self.provider == "anthropic" or "claude" in self.name):
            return None
        prefix = _prefix(payload, payload["cached"])
        shortest = 4096 if "haiku-4" in self.name else _SHORTEST_CACHED_TOKENS
        return digest(self.name, prefix) if _tokens(prefix) >= shortest else None

    def tool_results(self, payload: Mapping[str, Any], value: Mapping[str, Any]) -> Mapping[str, Bill]:
        """Providers count a prompt as a whole, so it is shared out by size."""
        if "tools" not in payload:
            return {}
        sizes: Counter[str] = Counter()
        for result in (result for message in payload["messages"] for result in message.get("results", ())):
            sizes[result["name"]] += len(orjson.dumps(result["content"]))
        whole, prompt = len(orjson.dumps(payload)), value["usage"][:3]
        pricing = {key: value[key] for key in ("context", BATCHED) if key in value}
        return {
            tool: self.bill(pricing | {"usage": [round(tokens * size / whole) for tokens in prompt]})
            for tool, size in sizes.items()
        }


def without_thinking(text: str) -> str:
    """Open models think in the text itself, before the answer. Their template may have written the opening tag."""
    if "<th" not in text and "</think>" not in text:
        return text
    if thinking := _THINKING.match(text):
        return text[thinking.end() :]
    before, closed, after = text.partition("</think>")
    # An answer can be about these tags.
    return after.lstrip() if closed and "<think>" not in before and read_json(text) is NOT_JSON else text


def _sampling(model: ModelSpec, tuned: Collection[str]) -> dict[str, Any]:
    """The settings to send. `droppable` ones go if they are refused: with a warning if they are marked True."""
    written = {*tuned, *(name for name in model.model_fields_set if getattr(model, name) is not None)}
    values = {name: value for name in ("temperature", "top_p") if (value := getattr(model, name)) is not None}
    unsent: dict[str, str] = {}
    if model.refuses_sampling:
        unsent = {name: f"takes no {name}, so it is not sent. Remove it, or use `effort`." for name in values}
    elif model.is_claude and "top_p" in values:
        # At 1, or at temperature 0, top_p changes nothing.
        if model.top_p == 1 or model.temperature == 0:
            del values["top_p"]
        else:
            unsent = {"temperature": "takes temperature or top_p, so only top_p is sent. Remove one."}
    if model.likely_thinks and (model.is_at_openai or model.is_claude) and model.effort != "none":
        # It would probably refuse the default, and a batch would take hours to say so.
        values = {name: value for name, value in values.items() if name in written}
    sent = {name: value for name, value in values.items() if name not in unsent}
    droppable = {name: False for name in (*sent, "max_tokens") if name not in written}
    if model.likely_thinks:
        # Agent files often carry a temperature over from an older model.
        droppable |= {name: True for name in sent if name in written and name not in tuned}
    notes = {"droppable": droppable, "unsent": {name: why for name, why in unsent.items() if name in written}}
    return sent | {key: value for key, value in notes.items() if value}


def _encode_messages(messages: Sequence[Message], model: str) -> list[dict[str, Any]]:
    encoded: list[dict[str, Any]] = []
    for message in messages:
        if message.tool_results:
            # Results are in the order of their calls, whose ids some servers repeat.
            results = zip(message.tool_results, _tools_called(encoded[-1]), strict=True)
            encoded.append({"role": "user", "results": [result._asdict() | {"name": name} for result, name in results]})
        else:
            encoded.append({"role": message.role, **(message.native or {"content": message.text})})
        if message.media:
            encoded[-1]["media"] = [
                {"sha": each.sha, "type": each.type, "size": each.size, "tokens": most_media_tokens(each, model)}
                for each in message.media
            ]
    return encoded


def _tools_called(message: Mapping[str, Any]) -> Iterator[str]:
    return (part["tool_name"] for part in message["parts"] if part["kind"] == "tool-call")


def _arguments(arguments: Any) -> dict[str, Any] | None:
    if not isinstance(arguments, dict):
        try:
            arguments = orjson.loads(arguments or "{}")
        except orjson.JSONDecodeError:
            return None
    return arguments if isinstance(arguments, dict) and is_storable(arguments) else None


def _prefix(payload: Mapping[str, Any], shared: int) -> list[Any]:
    return [payload.get("tools"), payload.get("system"), payload["messages"][:shared]]


def _tokens(prefix: list[Any]) -> int:
    return len(orjson.dumps(prefix)) // _CHARS_PER_TOKEN
