"""OpenAI's Responses API, also as Azure speaks it. The server stores no responses."""

import json

from tests.support.providers.chat import check_fields, check_openai, error
from tests.support.providers.exchange import Message, Refused, ToolCall, pieces, seal, text_of, unanswered

__all__ = ["error", "events", "read", "reply"]

_FIELDS = {"model", "input", "instructions", "stream", "stream_options", "tools", "tool_choice", "parallel_tool_calls"}
_FIELDS |= {"temperature", "top_p", "top_logprobs", "max_output_tokens", "max_tool_calls", "reasoning", "text", "user"}
_FIELDS |= {"include", "store", "metadata", "service_tier", "safety_identifier", "truncation", "background", "prompt"}
_FIELDS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "context_management", "moderation"}
_FIELDS |= {"previous_response_id", "conversation"}


def read(request):
    body = request.body
    check_fields(body, _FIELDS)
    items = [{"role": "user", "content": body["input"]}] if isinstance(body.get("input"), str) else body.get("input")
    if not items:
        raise Refused("Missing required parameter: 'input'.", "input", "missing_required_parameter")
    if earlier := body.get("previous_response_id"):
        raise Refused(f"Previous response with id '{earlier}' not found.", "previous_response_id")
    prompts = [item for item in items if item.get("role") in ("system", "developer")]
    request.system = "\n".join(filter(None, [body.get("instructions"), *(text_of(p["content"]) for p in prompts)]))
    request.messages = _turns([item for item in items if item not in prompts], body.get("store") is not False)
    request.temperature, request.limit = body.get("temperature"), body.get("max_output_tokens")
    functions = [tool for tool in body.get("tools") or () if tool["type"] == "function"]
    if any("name" not in function for function in functions):
        raise Refused("Missing required parameter: 'tools[0].name'.", "tools[0].name", "missing_required_parameter")
    request.tools = {function["name"]: function.get("parameters") for function in functions}
    wanted = (body.get("text") or {}).get("format") or {}
    request.schema = wanted.get("schema")
    if request.limit is not None and request.limit < 16:
        message = f"integer below minimum value. Expected a value >= 16, but got {request.limit} instead."
        raise Refused(f"Invalid 'max_output_tokens': {message}", "max_output_tokens", "integer_below_min_value")
    if "reasoning.encrypted_content" in (body.get("include") or ()) and not request.traits.reasons:
        raise Refused("Encrypted content is not supported with this model.", "include")
    if lost := unanswered(request.messages):
        raise Refused(f"No tool output found for function call {lost}.", "input")
    check_openai(request, (body.get("reasoning") or {}).get("effort"), functions, wanted)


def _turns(items, stored):
    turns, reasoned = [], False
    for item, following in zip(items, [*items[1:], {"role": "user"}], strict=True):
        match item.get("type", "message"):
            case "reasoning":
                _check_reasoning(item, following, stored)
                reasoned = True
            case "function_call":
                call = ToolCall(item["name"], json.loads(item["arguments"]), item["call_id"])
                # OpenAI lets this pass if the call's own id is left out too, and the model loses its reasoning.
                if call.came_with_thinking and not reasoned:
                    message = "of type 'function_call' was provided without its required 'reasoning' item."
                    raise Refused(f"Item '{call.id}' {message}", "input")
                if not turns or turns[-1].role != "assistant":
                    turns.append(Message("assistant"))
                turns[-1].calls += (call,)
            case "function_call_output":
                turns.append(Message("tool", text_of(item["output"]), call_id=item["call_id"]))
                reasoned = False
            case "message":
                turns.append(Message(item["role"], text_of(item["content"])))
    return turns


def _check_reasoning(item, following, stored):
    name, encrypted = item.get("id", ""), item.get("encrypted_content")
    if following.get("role") == "user":
        raise Refused(f"Item '{name}' of type 'reasoning' was provided without its required following item.", "input")
    if encrypted and encrypted != seal(name):
        raise Refused(f"The encrypted content for item {name} could not be verified.", code="invalid_encrypted_content")
    if not encrypted and not stored:
        message = f"Item with id '{name}' not found. Items are not persisted when `store` is set to false."
        raise Refused(message, "input", status=404)


def reply(request, say):
    body, output = request.body, []
    status = "incomplete" if say.stop == "length" else "completed"
    if say.thinking:
        summary = [{"type": "summary_text", "text": say.thinking}] * bool((body.get("reasoning") or {}).get("summary"))
        output.append({"type": "reasoning", "id": f"rs_{request.id}", "summary": summary})
        if "reasoning.encrypted_content" in (body.get("include") or ()):
            output[0]["encrypted_content"] = seal(output[0]["id"])
    if say.text or say.stop == "refusal":
        part = {"type": "output_text", "text": say.text, "annotations": [], "logprobs": []}
        if say.stop == "refusal":
            part = {"type": "refusal", "refusal": say.text or "I can't help with that."}
        output.append(
            {"type": "message", "id": f"msg_{request.id}", "role": "assistant", "status": status, "content": [part]}
        )
    for index, (name, arguments, call_id) in enumerate(say.tools):
        call = {"type": "function_call", "id": f"fc_{request.id}{index}", "call_id": call_id, "status": "completed"}
        output.append(call | {"name": name, "arguments": json.dumps(arguments)})
    usage = {
        "input_tokens": say.prompt_tokens,
        "input_tokens_details": {"cache_write_tokens": say.usage[1], "cached_tokens": say.usage[2]},
        "output_tokens": say.usage[3],
        "output_tokens_details": {"reasoning_tokens": say.thinking_tokens},
        "total_tokens": sum(say.usage),
    }
    return {
        "id": f"resp_{request.id}",
        "object": "response",
        "created_at": 1,
        "model": request.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if say.stop == "length" else None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": body.get("tools") or [],
        "service_tier": "default",
        "usage": usage,
    }


def events(request, say):
    for number, (kind, event) in enumerate(_events(reply(request, say))):
        yield {"type": f"response.{kind}", "sequence_number": number} | event


def _events(whole):
    begun = whole | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(whole["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty = {name: type(item[name])() for name in ("content", "arguments", "summary") if name in item}
        yield "output_item.added", {"output_index": index, "item": item | empty}
        if "arguments" in item:
            yield from _deltas("function_call_arguments", place, "arguments", item["arguments"])
        for part in item.get("summary", ()):
            yield from _part("reasoning_summary_part", "reasoning_summary_text", place | {"summary_index": 0}, part)
        for part in item.get("content", ()):
            yield from _part("content_part", part["type"], place | {"content_index": 0, "logprobs": []}, part)
        yield "output_item.done", {"output_index": index, "item": item}
    yield whole["status"], {"response": whole}


def _part(holder, kind, place, part):
    name = "refusal" if "refusal" in part else "text"
    yield f"{holder}.added", place | {"part": part | {name: ""}}
    yield from _deltas(kind, place, name, part[name])
    yield f"{holder}.done", place | {"part": part}


def _deltas(kind, place, name, text):
    yield from ((f"{kind}.delta", place | {"delta": part}) for part in pieces(text))
    yield f"{kind}.done", place | {name: text}
