"""Anthropic's Messages API, also as Vertex serves it."""

import json

from tests.support.providers.exchange import Message, Refused, ToolCall, pieces, seal, text_of, unanswered, unknown
from tests.support.providers.schemas import outside_anthropic

_FIELDS = {"model", "messages", "max_tokens", "system", "stream", "tools", "tool_choice", "thinking", "output_config"}
_FIELDS |= {"temperature", "top_p", "top_k", "stop_sequences", "metadata", "cache_control", "service_tier", "speed"}
_FIELDS |= {"container", "diagnostics", "inference_geo", "context_management", "mcp_servers", "anthropic_version"}
# From this version of the API on, no model takes sampling settings.
_WITHOUT_SAMPLING = "2026-10-21"
_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def read(request):
    body = request.body
    if name := unknown(body, _FIELDS):
        raise Refused(f"{name}: Extra inputs are not permitted")
    for name in ("max_tokens", "messages"):
        if name not in body:
            raise Refused(f"{name}: Field required")
    version = request.headers.get("anthropic-version", "") if request.provider == "anthropic" else ""
    if version >= _WITHOUT_SAMPLING and (name := min(body.keys() & {"temperature", "top_p", "top_k"}, default="")):
        raise Refused(f"{name}: Extra inputs are not permitted")
    request.system = text_of(body.get("system"))
    request.temperature, request.limit = body.get("temperature"), body["max_tokens"]
    request.tools = {tool["name"]: tool.get("input_schema") for tool in body.get("tools", ())}
    request.schema = (body.get("output_config", {}).get("format") or {}).get("schema")
    for index, message in enumerate(body["messages"]):
        request.messages += _turns(index, message)
    if lost := unanswered(request.messages):
        raise Refused(f"`tool_use` ids were found without `tool_result` blocks immediately after: {lost}.")
    strict = [tool["input_schema"] for tool in body.get("tools", ()) if tool.get("strict")]
    for schema in filter(None, [request.schema, *strict]):
        if fault := outside_anthropic(schema):
            raise Refused(f"output_config.format.schema: {fault}")
    forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    check_claude(request, body.get("thinking", {}), body.get("top_p"), forced)


def check_claude(request, thinking, top_p, forced):
    """The rules of the model itself, wherever it is hosted."""
    traits, temperature = request.traits, request.temperature
    if (request.limit or 0) > traits.max_output:
        raise Refused(
            f"max_tokens: {request.limit} > {traits.max_output}, which is the maximum allowed number of output "
            f"tokens for {request.model}"
        )
    if temperature is not None and not 0 <= temperature <= 1:
        raise Refused("temperature: range: 0..1")
    if traits.reasons and (temperature not in (None, 1) or top_p is not None):
        raise Refused(f"`{'top_p' if temperature in (None, 1) else 'temperature'}` is deprecated for this model.")
    if temperature is not None and top_p is not None:
        raise Refused("`temperature` and `top_p` cannot both be specified for this model. Please use only one.")
    if thinking.get("type") in ("enabled", "adaptive") and temperature not in (None, 1):
        raise Refused("`temperature` may only be set to 1 when thinking is enabled.")
    if thinking.get("type") != "enabled":
        return
    if traits.reasons:
        raise Refused('"thinking.type.enabled" is not supported for this model. Use "thinking.type.adaptive".')
    if thinking["budget_tokens"] < 1024:
        raise Refused("thinking.enabled.budget_tokens: Input should be greater than or equal to 1024")
    if request.limit is not None and request.limit <= thinking["budget_tokens"]:
        raise Refused("`max_tokens` must be greater than `thinking.budget_tokens`.")
    if forced:
        raise Refused("Thinking may not be enabled when tool_choice forces tool use.")


def check_thinking(index, calls, thoughts):
    """`thoughts` has the text and signature of each thinking block in the message that holds `calls`."""
    if any(signature != seal(text) for text, signature in thoughts):
        raise Refused(f"messages.{index}.content.0: Invalid `signature` in `thinking` block")
    if not thoughts and any(call.came_with_thinking for call in calls):
        raise Refused(
            f"messages.{index}.content.0.type: Expected `thinking` or `redacted_thinking`, but found `tool_use`."
        )


def _turns(index, message):
    role, content = message["role"], message["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if role not in ("user", "assistant"):
        raise Refused(f"messages.{index}: role '{role}' is not supported on this model")
    if not blocks or any(block["type"] == "text" and not block["text"].strip() for block in blocks):
        raise Refused(f"messages.{index}: text content blocks must be non-empty")
    calls = tuple(
        ToolCall(block["name"], block["input"], block["id"]) for block in blocks if block["type"] == "tool_use"
    )
    check_thinking(index, calls, [(b["thinking"], b.get("signature")) for b in blocks if b["type"] == "thinking"])
    results = [block for block in blocks if block["type"] == "tool_result"]
    turns = [Message("tool", text_of(block.get("content")), call_id=block["tool_use_id"]) for block in results]
    return turns + [Message(role, text_of(blocks), calls)] * (len(results) < len(blocks))


def reply(request, say):
    fresh, written, read, output = say.usage
    content = [{"type": "thinking", "thinking": say.thinking, "signature": seal(say.thinking)}] * bool(say.thinking)
    content += [{"type": "text", "text": say.text}] * bool(say.text)
    content += [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in say.tools]
    stops = {"end": "tool_use" if say.tools else "end_turn", "length": "max_tokens", "refusal": "refusal"}
    usage = {
        "input_tokens": fresh,
        "cache_creation_input_tokens": written,
        "cache_read_input_tokens": read,
        "cache_creation": {"ephemeral_5m_input_tokens": written, "ephemeral_1h_input_tokens": 0},
        "output_tokens": output,
        "service_tier": "standard",
    }
    identity = {"id": f"msg_{request.id}", "type": "message", "role": "assistant", "model": request.model}
    return identity | {"content": content, "stop_reason": stops[say.stop], "stop_sequence": None, "usage": usage}


def events(request, say):
    whole = reply(request, say)
    start = whole | {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 1}}
    yield {"type": "message_start", "message": start}
    yield {"type": "ping"}
    for index, block in enumerate(whole["content"]):
        kind = block["type"]
        if kind == "tool_use":
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in pieces(json.dumps(block["input"]))]
        else:
            empty = {name: "" for name in block if name != "type"}
            deltas = [{"type": f"{kind}_delta", kind: part} for part in pieces(block[kind])]
        if kind == "thinking":
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    delta = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": say.usage[3]}}
    yield {"type": "message_stop"}


def error(request, fail):
    usual = {401: "invalid x-api-key", 404: f"model: {request.model}", 529: "Overloaded"}
    usual[429] = "This request would exceed your organization's rate limit of 50 requests per minute."
    found = {"type": _ERRORS.get(fail.status, "api_error"), "message": usual.get(fail.status, "Internal server error")}
    if fail.lasting:
        found["message"] = "Your organization has reached its monthly spend limit."
    if code := fail.code or ("enforced_spend_limit_reached" if fail.lasting else None):
        found["details"] = {"error_code": code}
    found["message"] = fail.message or found["message"]
    return fail.status, {"type": "error", "error": found, "request_id": f"req_{request.id}"}, {}
