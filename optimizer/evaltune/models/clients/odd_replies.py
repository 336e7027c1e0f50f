"""Replies that say success and are no ordinary answer: a failure inside, or a shape that the library refuses."""

import math
from collections.abc import Mapping
from typing import Any

import orjson

from evaltune.models.calls import CallError, Fault
from evaltune.models.http_faults import status_error
from evaltune.models.usage import Flavor

_ERROR_STOPS = ("error", "insufficient_system_resource")
_ERROR_STATUSES = {"rate_limit_error": 429, "rate_limit_exceeded": 429, "overloaded_error": 529, "invalid_prompt": 400}
_CUT_OFF = ("max_tokens", "length", "MAX_TOKENS", "max_output_tokens")
# The way to a reply's pieces of text, and to its stop reason. None stands for each item of a list.
_PATHS: dict[Flavor, tuple[tuple[str | None, ...], ...]] = {
    "anthropic": (("content", None), ("stop_reason",)),
    "responses": (("output", None, "content", None), ("incomplete_details", "reason")),
    "gemini": (("candidates", None, "content", "parts", None), ("candidates", None, "finishReason")),
    "bedrock": (("output", "message", "content", None), ("stopReason",)),
    "chat": (("choices", None, "message", "content", None), ("choices", None, "finish_reason")),
}


def failure_in(reply: Mapping[str, Any]) -> Any:
    """What a gateway such as OpenRouter reports, after it has sent the status 200."""
    for holder in (reply, *_at(reply, ("choices", None))):
        if isinstance(holder, Mapping) and (holder.get("error") or holder.get("finish_reason") in _ERROR_STOPS):
            return holder.get("error") or holder["finish_reason"]
    return None


def unbilled_error(failure: Any) -> CallError:
    text = orjson.dumps(failure).decode()
    code = (failure.get("code") or failure.get("type")) if isinstance(failure, Mapping) else None
    status = code if isinstance(code, int) and code >= 400 else _ERROR_STATUSES.get(str(code))
    return status_error(status, text, {}) if status else CallError(Fault.ERROR_REPLY, f"HTTP 200: {text}")


def visible_tokens(reply: Mapping[str, Any]) -> float:
    """What a server that imitates OpenAI calls the output. Gemini leaves its thinking out of that."""
    return next((count for count in _at(reply, ("usage", "completion_tokens")) if isinstance(count, int)), math.inf)


def repaired_chat(reply: Mapping[str, Any]) -> bytes | None:
    """Servers that imitate OpenAI leave out fields that nobody reads, and write others in their own way."""
    if not (messages := [found for found in _at(reply, ("choices", None, "message")) if isinstance(found, Mapping)]):
        return None
    message = {key: messages[0].get(key) for key in ("content", "refusal", "reasoning_content")}
    message["tool_calls"] = [
        {"id": str(call.get("id") or ""), "function": _function(call["function"])}
        for call in _at(messages[0], ("tool_calls", None))
        if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping)
    ]
    stop = str(next(iter(_at(reply, _PATHS["chat"][1])), "stop"))
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": stop}
    fields = {"id": "repaired", "object": "chat.completion", "created": 0, "model": "", "provider": ""}
    return orjson.dumps(fields | {"choices": [choice | {"native_finish_reason": stop}]})


def salvaged(reply: Mapping[str, Any], flavor: Flavor, problem: str) -> dict[str, Any]:
    """The text of a reply that the library could not read."""
    pieces, stop = (_at(reply, path) for path in _PATHS[flavor])
    texts = [
        piece["text"]
        for piece in pieces
        if isinstance(piece, Mapping) and isinstance(piece.get("text"), str)
        if not piece.get("thought") and piece.get("type") != "reasoning_text"
    ]
    parts = [{"kind": "text", "content": text} for text in texts]
    if any(reason in _CUT_OFF for reason in stop):
        return {"parts": parts, "stop": "length"}
    return {"parts": parts, "stop": "end"} if parts else {"parts": [], "stop": "unparseable", "detail": problem}


def _function(function: Mapping[str, Any]) -> dict[str, str]:
    arguments = function.get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
    return {"name": str(function.get("name")), "arguments": text}


def _at(value: Any, path: tuple[str | None, ...]) -> list[Any]:
    if not path:
        return [] if value is None else [value]
    if path[0] is None:
        return [found for item in value for found in _at(item, path[1:])] if isinstance(value, list) else []
    return _at(value.get(path[0]), path[1:]) if isinstance(value, Mapping) else []
