"""Finds a call's answer in a ledger of format 1, whose keys and replies were in each provider's own shape."""

from collections.abc import Iterator, Mapping
from typing import Any

import orjson

from evaltune.models.api import media_in
from evaltune.models.calls import BATCHED, UNMETERED, Call
from evaltune.models.chat_api import ChatApi
from evaltune.models.schemas import is_object
from evaltune.spec.identity import digest
from evaltune.spec.schema.model import is_openai_reasoning

_STOPS = {"max_tokens": "length", "length": "length", "model_context_window_exceeded": "too_long"}
_STOPS |= dict.fromkeys(("refusal", "content_filter"), "refusal")
_STOPS |= dict.fromkeys(("arguments_nested_too_deeply", "schema_enforcement_failed"), "unparseable")
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "uniqueItems"}
_BOUNDS |= {"minLength", "maxLength", "minItems", "maxItems"}
_MAPS, _HOLDERS = ("properties", "$defs", "definitions"), ("items", "anyOf", "allOf", "oneOf")
_CACHE_MARK = {"cache_control": {"type": "ephemeral"}}


def old_keys(call: Call, salt: object) -> list[str]:
    """Those under which format 1 may have stored this call's answer."""
    if not (isinstance(api := call.service, ChatApi) and "messages" in call.payload) or any(media_in(call.payload)):
        return []
    payload = api.identifying(call.payload)
    bodies = _anthropic(payload) if api.provider == "anthropic" else [_chat(api, payload)]
    return [digest(api.identity, None, body, call.variant, None if call.shared else salt) for body in bodies]


def new_value(call: Call, value: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(call.service, ChatApi) or value.keys().isdisjoint({"content", "message"}):
        return value
    if "content" in value:
        old = value["content"]
        parts = [part for block in old for part in _anthropic_part(block)]
    else:
        old = value["message"]
        parts = [{"kind": "text", "content": old["content"]}] if "content" in old else []
        for used in old.get("tool_calls", ()):
            parts.append(_tool_call(used["id"], used["function"]["name"], used["function"]["arguments"]))
    stop = "refusal" if isinstance(old, dict) and "refusal" in old else _STOPS.get(value["stop"], "end")
    kept = {key: value[key] for key in ("usage", BATCHED, UNMETERED) if key in value}
    # The next call of its conversation held the old form, so that call's key needs it.
    return {"parts": parts, "stop": stop, "format_1": old, **kept}


def _anthropic(payload: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    body = {key: payload[key] for key in ("model", "max_tokens", "system", "temperature", "top_p") if key in payload}
    body["messages"] = messages = []
    for message in payload["messages"]:
        results = [
            {"type": "tool_result", "tool_use_id": each["id"], "content": each["content"], "is_error": each["is_error"]}
            for each in message.get("results", ())
        ]
        content = results or message.get("format_1") or message.get("content")
        messages.append({"role": message["role"], "content": content})
    if "tools" in payload:
        body["tools"] = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in payload["tools"]
        ]
    output = {"effort": payload["effort"]} if "effort" in payload else {}
    if "schema" in payload:
        output["format"] = {"type": "json_schema", "schema": _closed(payload["schema"])}
    body |= ({"output_config": output} if output else {}) | payload.get("extra_body", {})
    yield orjson.loads(orjson.dumps(body))
    if (shared := payload.get("cached")) is not None:
        holder, key = (messages[shared - 1], "content") if shared else (body, "system")
        if key in holder:
            holder[key] = [{"type": "text", "text": holder[key], **_CACHE_MARK}]
        else:
            body["tools"][-1] |= _CACHE_MARK
        yield body


def _chat(api: ChatApi, payload: Mapping[str, Any]) -> dict[str, Any]:
    messages = [{"role": "system", "content": payload["system"]}] if "system" in payload else []
    for message in payload["messages"]:
        results = [
            {"role": "tool", "tool_call_id": r["id"], "content": r["content"]} for r in message.get("results", ())
        ]
        messages += results or [
            {"role": message["role"], **message.get("format_1", {"content": message.get("content")})}
        ]
    reasons = api.provider not in ("ollama", "local") and is_openai_reasoning(api.name)
    hosted = api.base_url is None or api.provider == "azure_openai" or reasons
    limit = "max_completion_tokens" if hosted else "max_tokens"
    body = {"model": payload["model"], "messages": messages, limit: payload["max_tokens"]}
    body |= {key: payload[key] for key in ("temperature", "top_p") if key in payload and not reasons}
    if "effort" in payload:
        body["reasoning_effort"] = payload["effort"]
    if "tools" in payload:
        body["tools"] = [{"type": "function", "function": tool} for tool in payload["tools"]]
    if schema := payload.get("schema"):
        described = {"name": "response", "schema": schema, "strict": _is_strict(schema)}
        body["response_format"] = {"type": "json_schema", "json_schema": described}
    # Of all that can be there, format 1 sent only the local model's grammar.
    return {**body, **payload.get("extra_body", {})}


def _anthropic_part(block: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    thinking = {"kind": "thinking", "provider_name": "anthropic"}
    match block["type"]:
        case "text":
            yield {"kind": "text", "content": block["text"]}
        case "tool_use":
            yield _tool_call(block["id"], block["name"], block["input"])
        case "thinking":
            yield thinking | {"content": block["thinking"], "signature": block.get("signature")}
        case "redacted_thinking":
            yield thinking | {"content": "", "id": "redacted_thinking", "signature": block["data"]}


def _tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"kind": "tool-call", "tool_call_id": call_id, "tool_name": name, "args": arguments}


def _closed(schema: Any) -> Any:
    if not isinstance(schema, Mapping):
        return [_closed(item) for item in schema] if isinstance(schema, list) else schema
    result: dict[str, Any] = {}
    for key, value in schema.items():
        if key in _MAPS:
            result[key] = {name: _closed(child) for name, child in value.items()}
        elif key not in _BOUNDS:
            result["anyOf" if key == "oneOf" else key] = _closed(value) if key in _HOLDERS else value
    if bounds := ", ".join(f"{key}: {schema[key]}" for key in schema if key in _BOUNDS):
        result["description"] = f"{schema.get('description', '')} ({bounds})".lstrip()
    return result | ({"additionalProperties": False} if is_object(schema) else {})


def _is_strict(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return not isinstance(schema, list) or all(map(_is_strict, schema))
    all_required = set(schema.get("required", ())) == set(schema.get("properties", ()))
    if is_object(schema) and not (schema.get("additionalProperties") is False and all_required):
        return False
    children = [child for key in _MAPS for child in schema.get(key, {}).values()]
    return _is_strict(children + [schema[key] for key in _HOLDERS if key in schema])
