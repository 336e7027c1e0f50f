"""OpenAI's Chat Completions, also as Azure, OpenRouter, DeepSeek, Gemini and self-hosted servers speak it."""

import json
import re

from tests.support.providers import gemini
from tests.support.providers.exchange import Message, Refused, ToolCall, pieces, seal, text_of, unanswered, unknown
from tests.support.providers.schemas import outside_openai

OPENAI = ("openai", "azure_openai")
_FIELDS = {"model", "messages", "stream", "stream_options", "tools", "tool_choice", "parallel_tool_calls", "n", "stop"}
_FIELDS |= {"temperature", "top_p", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "top_logprobs"}
_FIELDS |= {"max_tokens", "max_completion_tokens", "reasoning_effort", "response_format", "seed", "verbosity", "user"}
_FIELDS |= {"metadata", "store", "service_tier", "safety_identifier", "prediction", "modalities", "audio", "functions"}
_FIELDS |= {"function_call", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "moderation"}
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def read(request):
    body = request.body
    if not body.get("messages"):
        raise Refused("Missing required parameter: 'messages'.", "messages", "missing_required_parameter")
    prompts = [message for message in body["messages"] if message["role"] in ("system", "developer")]
    request.system = "\n".join(text_of(message["content"]) for message in prompts)
    request.messages = [_turn(request, message) for message in body["messages"] if message not in prompts]
    request.temperature = body.get("temperature")
    # DeepSeek ignores what it does not know, and so answers at any length.
    newer = None if request.provider == "deepseek" else body.get("max_completion_tokens")
    request.limit = newer or body.get("max_tokens")
    functions = [tool["function"] for tool in body.get("tools") or ()]
    request.tools = {function["name"]: function.get("parameters") for function in functions}
    wanted = body.get("response_format") or {}
    request.schema = wanted.get("json_schema", {}).get("schema")
    if lost := unanswered(request.messages):
        raise Refused(f"An assistant message with 'tool_calls' must be followed by tool messages: {lost}", "messages")
    if request.provider == "deepseek":
        if request.schema:
            raise Refused("This response_format type is unavailable now")
        if any(message["role"] == "developer" for message in prompts):
            raise Refused("messages[0].role: unknown variant `developer`", status=422)
    if request.provider in OPENAI:
        _check_chat(request)
        check_openai(request, body.get("reasoning_effort"), functions, wanted | wanted.get("json_schema", {}))


def _check_chat(request):
    body, traits = request.body, request.traits
    check_fields(body, _FIELDS)
    if "max_tokens" in body and traits.reasons:
        message = "Unsupported parameter: 'max_tokens' is not supported with this model."
        raise Refused(f"{message} Use 'max_completion_tokens' instead.", "max_tokens", "unsupported_parameter")
    if (request.limit or 0) > traits.max_output:
        message = f"This model supports at most {traits.max_output} completion tokens"
        raise Refused(f"max_tokens is too large: {request.limit}. {message}.", "max_tokens", "invalid_value")
    if "stream_options" in body and not request.stream:
        raise Refused("The 'stream_options' parameter is only allowed when 'stream' is enabled.", "stream_options")
    if request.tools and traits.tools_need_responses and body.get("reasoning_effort") != "none":
        raise Refused(
            f"Function tools with reasoning_effort are not supported for {request.model} in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
            "reasoning_effort",
        )


def check_fields(body, known):
    if name := unknown(body, known):
        raise Refused(f"Unknown parameter: '{name}'.", name, "unknown_parameter")


def check_openai(request, effort, functions, wanted):
    """The rules that both of OpenAI's APIs share. `wanted` is the format of the answer."""
    body, temperature = request.body, request.temperature
    if temperature is not None and not 0 <= temperature <= 2:
        raise Refused(f"Invalid 'temperature': Expected a value from 0 to 2, but got {temperature}.", "temperature")
    if request.traits.reasons and effort != "none":
        if temperature not in (None, 1) and request.api == "chat":
            message = f"Unsupported value: 'temperature' does not support {temperature} with this model."
            raise Refused(f"{message} Only the default (1) value is supported.", "temperature", "unsupported_value")
        for name in ("temperature", "top_p"):
            if body.get(name) not in (None, 1):
                raise _unsupported(name)
    if effort and not request.traits.reasons:
        raise _unsupported("reasoning_effort" if request.api == "chat" else "reasoning.effort")
    if (
        not functions
        and request.api == "chat"
        and (name := min(body.keys() & {"tool_choice", "parallel_tool_calls"}, default=""))
    ):
        raise Refused(f"Invalid value for '{name}': '{name}' is only allowed when 'tools' are specified.", name)
    if wanted.get("type") == "json_object" and "json" not in request.text.lower():
        raise Refused("'messages' must contain the word 'json' in some form, to use 'json_object'.", "messages")
    schemas = [("function", "tools", function, function.get("parameters")) for function in functions]
    if request.schema is not None:
        schemas.append(("response_format", "response_format", wanted, request.schema))
    for kind, param, holder, schema in schemas:
        if not _NAME.fullmatch(holder.get("name", "")):
            raise Refused(f"Invalid '{param}.name': string does not match pattern.", param, "invalid_value")
        if schema is not None and (fault := outside_openai(schema, holder.get("strict"))):
            raise Refused(f"Invalid schema for {kind} '{holder['name']}': {fault}", param)


def _unsupported(name):
    return Refused(f"Unsupported parameter: '{name}' is not supported with this model.", name, "unsupported_parameter")


def _turn(request, message):
    sent = message.get("tool_calls") or ()
    calls = tuple(ToolCall(c["function"]["name"], json.loads(c["function"]["arguments"]), c["id"]) for c in sent)
    if any(call.came_with_thinking for call in calls):
        details = message.get("reasoning_details") or [{}]
        if request.provider == "deepseek" and not message.get("reasoning_content"):
            raise Refused("The `reasoning_content` in the thinking mode must be passed back to the API.")
        if request.provider == "openrouter" and details[0].get("signature") != seal(details[0].get("text") or ""):
            raise Refused("Provider returned error: reasoning_details must be preserved in a tool loop.")
        if request.provider == "gemini" and not sent[0].get("extra_content", {}).get("google"):
            raise Refused(gemini.UNSIGNED)
    return Message(message["role"], text_of(message.get("content")), calls, message.get("tool_call_id", ""))


def reply(request, say):
    provider = request.provider
    message = {"role": "assistant", "content": say.text or (None if say.tools else ""), "refusal": None}
    stop = {"end": "tool_calls" if say.tools else "stop", "length": "length", "refusal": "content_filter"}[say.stop]
    if say.stop == "refusal" and provider == "openai":
        message, stop = message | {"content": None, "refusal": say.text or "I can't help with that."}, "stop"
    if say.tools:
        message["tool_calls"] = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for name, arguments, id_ in say.tools
        ]
    if say.thinking:
        _add_thinking(provider, message, say)
    choice = {"index": 0, "message": message, "finish_reason": stop, "logprobs": None}
    whole = {"id": f"chatcmpl-{request.id}", "object": "chat.completion", "created": 1, "model": request.model}
    if provider == "openrouter":
        whole["provider"], choice["native_finish_reason"] = "Anthropic", stop
    return whole | {"choices": [choice], "usage": _usage(request, say)}


def _add_thinking(provider, message, say):
    """OpenAI's own API only counts it."""
    if provider == "deepseek":
        message["reasoning_content"] = say.thinking
    elif provider == "openrouter":
        detail = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0, "text": say.thinking}
        message |= {"reasoning": say.thinking, "reasoning_details": [detail | {"signature": seal(say.thinking)}]}
    elif provider == "compatible":
        closed = say.text or say.stop != "length"
        message["content"] = f"<think>{say.thinking}" + (f"</think>\n\n{say.text}" if closed else "")
    elif provider == "gemini" and say.tools:
        message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": seal(say.thinking)}}


def _usage(request, say):
    _, written, read, output = say.usage
    usage = {"prompt_tokens": say.prompt_tokens, "completion_tokens": output, "total_tokens": sum(say.usage)}
    usage["prompt_tokens_details"] = {"cached_tokens": read} | ({"cache_write_tokens": written} if written else {})
    if request.provider == "gemini":
        return usage | {"completion_tokens": output - say.thinking_tokens}
    if request.provider == "deepseek":
        usage |= {"prompt_cache_hit_tokens": read, "prompt_cache_miss_tokens": say.prompt_tokens - read}
    if request.provider == "openrouter":
        usage |= {"cost": request.usd, "is_byok": False, "cost_details": {"upstream_inference_cost": request.usd}}
    return usage | {"completion_tokens_details": {"reasoning_tokens": say.thinking_tokens}}


def events(request, say):
    whole = reply(request, say)
    (choice,), usage = whole.pop("choices"), whole.pop("usage")
    message, whole["object"] = choice["message"], "chat.completion.chunk"
    deltas = [{"role": "assistant", "content": ""}]
    for name in ("reasoning_content", "reasoning", "content", "refusal"):
        deltas += [{name: part} for part in pieces(message.get(name) or "")]
    if "reasoning_details" in message:
        deltas.insert(1, {"reasoning_details": message["reasoning_details"]})
    for index, call in enumerate(message.get("tool_calls", ())):
        deltas.append({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]})
        for part in pieces(call["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": part}}]})
    for delta in deltas:
        yield whole | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield whole | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if request.provider == "openrouter" or (request.body.get("stream_options") or {}).get("include_usage"):
        yield whole | {"choices": [], "usage": usage}
    yield "[DONE]"


def error(request, fail):
    if request.provider == "gemini":
        status, body, headers = gemini.error(request, fail)
        return status, [body], headers
    if request.provider == "openrouter":
        return _openrouter_error(request, fail)
    if fail.lasting and request.provider == "deepseek":
        return 402, {"error": {"message": "Insufficient Balance", "type": "unknown_error", "code": None}}, {}
    usual = {
        401: ("invalid_request_error", "invalid_api_key", "Incorrect API key provided."),
        404: ("invalid_request_error", "model_not_found", f"The model `{request.model}` does not exist."),
        429: ("requests", "rate_limit_exceeded", f"Rate limit reached for {request.model} on requests per min (RPM)."),
    }
    if fail.lasting:
        message = "You exceeded your current quota, please check your plan and billing details."
        usual[429] = ("insufficient_quota", "insufficient_quota", message)
    other = ("server_error" if fail.status >= 500 else "invalid_request_error", None, "The server had an error.")
    kind, code, message = usual.get(fail.status, other)
    found = {"message": fail.message or message, "type": kind, "param": fail.param, "code": fail.code or code}
    return fail.status, {"error": found}, {}


def _openrouter_error(request, fail):
    """`Fail(200)` is a model that failed after OpenRouter had begun to reply."""
    if fail.lasting:
        return 402, {"error": {"code": 402, "message": "Insufficient credits. Add more in your settings."}}, {}
    found = {"code": 502 if fail.status == 200 else fail.status, "message": fail.message or "Provider returned error"}
    if fail.status != 200:
        return fail.status, {"error": found}, {}
    choice = {"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": "error", "error": found}
    whole = {"id": f"gen-{request.id}", "object": "chat.completion", "created": 1, "model": request.model}
    return 200, whole | {"provider": "Anthropic", "choices": [choice | {"native_finish_reason": "error"}]}, {}
