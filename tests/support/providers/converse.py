"""Bedrock's Converse API."""

import json

from tests.support.providers.exchange import Message, Refused, ToolCall, seal, text_of, unanswered, unknown
from tests.support.providers.messages import check_claude, check_thinking
from tests.support.providers.schemas import outside_anthropic

_FIELDS = {"messages", "system", "inferenceConfig", "toolConfig", "outputConfig", "additionalModelRequestFields"}
_FIELDS |= {"guardrailConfig", "requestMetadata", "performanceConfig", "serviceTier", "promptVariables"}
_FIELDS |= {"additionalModelResponseFieldPaths", "projectIdentifier"}
_CLAUDE_FIELDS = {"thinking", "output_config", "top_k", "anthropic_beta", "metadata", "context_management"}
_ERRORS = {
    400: ("ValidationException", "The request is not valid."),
    401: ("UnrecognizedClientException", "The security token included in the request is invalid."),
    403: ("AccessDeniedException", "You don't have access to the model with the specified model ID."),
    404: ("ValidationException", "The provided model identifier is invalid."),
    429: ("ThrottlingException", "Too many requests, please wait before trying again."),
    503: ("ServiceUnavailableException", "Bedrock is unable to process your request."),
}


def read(request):
    body = request.body
    settings, extra = body.get("inferenceConfig", {}), body.get("additionalModelRequestFields") or {}
    if name := unknown(body, _FIELDS) or unknown(extra, _CLAUDE_FIELDS):
        raise Refused(f"The model returned the following errors: {name}: Extra inputs are not permitted")
    request.system = text_of(body.get("system"))
    request.temperature, request.limit = settings.get("temperature"), settings.get("maxTokens")
    config = body.get("toolConfig", {})
    specs = [tool["toolSpec"] for tool in config.get("tools", ()) if "toolSpec" in tool]
    request.tools = {spec["name"]: spec["inputSchema"]["json"] for spec in specs}
    if wanted := body.get("outputConfig", {}).get("textFormat"):
        request.schema = json.loads(wanted["structure"]["jsonSchema"]["schema"])
    roles = [message["role"] for message in body.get("messages", ())]
    if roles[:1] != ["user"]:
        raise Refused("A conversation must start with a user message.")
    for index, message in enumerate(body["messages"]):
        request.messages += _turns(index, message)
    if lost := unanswered(request.messages):
        raise Refused(f"Expected toolResult blocks for the following Ids: {lost}")
    if request.results and not specs:
        raise Refused("The toolConfig field must be defined when using toolUse and toolResult content blocks.")
    for schema in filter(
        None, [request.schema, *(request.tools[spec["name"]] for spec in specs if spec.get("strict"))]
    ):
        if fault := outside_anthropic(schema, lengths=True):
            raise Refused(f"The model returned the following errors: output_config.format.schema: {fault}")
    forced = bool(config.get("toolChoice", {}).keys() & {"any", "tool"})
    check_claude(request, extra.get("thinking", {}), settings.get("topP"), forced)


def _turns(index, message):
    blocks = [block for block in message["content"] if "cachePoint" not in block]
    if not blocks or any(not block.get("text", "text").strip() for block in blocks):
        raise Refused(f"The text field in the ContentBlock object at messages.{index}.content.0 is blank.")
    uses = [block["toolUse"] for block in blocks if "toolUse" in block]
    calls = tuple(ToolCall(use["name"], use["input"], use["toolUseId"]) for use in uses)
    thoughts = [block["reasoningContent"]["reasoningText"] for block in blocks if "reasoningContent" in block]
    check_thinking(index, calls, [(thought["text"], thought.get("signature")) for thought in thoughts])
    results = [block["toolResult"] for block in blocks if "toolResult" in block]
    turns = [Message("tool", _result(result["content"]), call_id=result["toolUseId"]) for result in results]
    return turns + [Message(message["role"], text_of(blocks), calls)] * (len(results) < len(blocks))


def _result(content):
    return "".join(json.dumps(block["json"]) if "json" in block else block.get("text", "") for block in content)


def reply(request, say):
    thought = {"text": say.thinking, "signature": seal(say.thinking)}
    content = [{"reasoningContent": {"reasoningText": thought}}] * bool(say.thinking)
    content += [{"text": say.text}] * bool(say.text)
    content += [{"toolUse": {"toolUseId": call.id, "name": call.name, "input": call.arguments}} for call in say.tools]
    stops = {"end": "tool_use" if say.tools else "end_turn", "length": "max_tokens", "refusal": "content_filtered"}
    names = ("inputTokens", "cacheWriteInputTokens", "cacheReadInputTokens", "outputTokens", "totalTokens")
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": stops[say.stop],
        "usage": dict(zip(names, (*say.usage, sum(say.usage)), strict=True)),
        "metrics": {"latencyMs": 1},
    }


def error(request, fail):
    kind, message = _ERRORS.get(fail.status, ("InternalServerException", "The server encountered an internal error."))
    if fail.lasting:
        message = "Too many tokens per day, please wait before trying again."
    status = {401: 403, 404: 400}.get(fail.status, fail.status)
    return status, {"message": fail.message or message}, {"x-amzn-ErrorType": fail.code or kind}
