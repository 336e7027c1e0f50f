"""Gemini's generateContent, also as Vertex speaks it."""

import json
import re

from tests.support.providers.exchange import Message, Refused, ToolCall, pieces, seal, unknown
from tests.support.providers.schemas import dangling, outside_openapi

UNSIGNED = "Function call is missing a thought_signature in functionCall parts. This is required for tools to work."
_FIELDS = {"contents", "systemInstruction", "generationConfig", "tools", "toolConfig", "safetySettings", "labels"}
_FIELDS |= {"cachedContent", "serviceTier", "model"}
_SETTINGS = {"temperature", "topP", "topK", "seed", "maxOutputTokens", "stopSequences", "candidateCount", "logprobs"}
_SETTINGS |= {"presencePenalty", "frequencyPenalty", "responseLogprobs", "mediaResolution", "thinkingConfig"}
_SETTINGS |= {"responseMimeType", "responseSchema", "responseJsonSchema", "responseModalities", "responseFormat"}
_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}


def read(request):
    body = _camel(request.body)
    settings = _camel(body.get("generationConfig", {}))
    if name := unknown(body, _FIELDS) or unknown(settings, _SETTINGS):
        raise Refused(f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.')
    if not body.get("contents"):
        raise Refused("* GenerateContentRequest.contents: contents is not specified")
    request.system = "\n".join(part["text"] for part in body.get("systemInstruction", {}).get("parts", ()))
    for content in body["contents"]:
        request.messages += _turns(request, content)
    if sum(len(message.calls) for message in request.messages) != len(request.results):
        raise Refused(
            "Please ensure that the number of function response parts is equal to the number of function calls."
        )
    request.temperature, request.limit = settings.get("temperature"), settings.get("maxOutputTokens")
    functions = [
        _camel(each) for tool in body.get("tools", ()) for each in _camel(tool).get("functionDeclarations", ())
    ]
    request.tools = {each["name"]: each.get("parametersJsonSchema") or each.get("parameters") for each in functions}
    request.schema = settings.get("responseJsonSchema") or settings.get("responseSchema")
    older = [settings.get("responseSchema"), *(function.get("parameters") for function in functions)]
    if fault := outside_openapi(older) or dangling(request.schema):
        raise Refused(fault)
    _check_settings(request, settings)


def _check_settings(request, settings):
    as_json = settings.get("responseMimeType") == "application/json"
    if not 0 <= (request.temperature or 0) <= 2:
        raise Refused(
            "* GenerateContentRequest.generation_config.temperature: temperature must be in the range [0.0, 2.0]."
        )
    if request.schema and not as_json:
        raise Refused("Response schema with a response mime type 'text/plain' is unsupported.")
    if "gemini-2" in request.model:
        if as_json and request.tools:
            raise Refused("Function calling with a response mime type: 'application/json' is unsupported")
        if "thinkingLevel" in _camel(settings.get("thinkingConfig", {})):
            raise Refused("Thinking level is not supported for this model.")


def _turns(request, content):
    parts = [_camel(part) for part in content.get("parts", ())]
    if not parts:
        raise Refused("* GenerateContentRequest.contents.parts: contents.parts must not be empty.")
    if content.get("role", "user") not in ("user", "model"):
        raise Refused("Please use a valid role: user, model.")
    calling = [part for part in parts if "functionCall" in part]
    calls = tuple(ToolCall(c["name"], c.get("args", {}), c.get("id", "")) for c in (p["functionCall"] for p in calling))
    if calls and request.traits.reasons and calling[0].get("thoughtSignature") != seal(calls[0].name):
        # Google documents stand-ins that skip this check, at the cost of the model's reasoning. They do not pass here.
        raise Refused(UNSIGNED)
    results = [part["functionResponse"] for part in parts if "functionResponse" in part]
    turns = [Message("tool", _result(each["response"]), call_id=each.get("id", "")) for each in results]
    text = "".join(part.get("text", "") for part in parts if not part.get("thought"))
    role = "assistant" if content.get("role") == "model" else "user"
    return turns + [Message(role, text, calls)] * (len(results) < len(parts))


def _result(response):
    """A result must be an object, so clients put a text under a key of their choice."""
    values = list(response.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else json.dumps(response)


def _camel(fields):
    """Google takes both spellings of a field."""
    return {re.sub(r"_(.)", lambda found: found[1].upper(), name): value for name, value in fields.items()}


def reply(request, say):
    shown = _camel(_camel(_camel(request.body).get("generationConfig", {})).get("thinkingConfig", {}))
    parts = [{"text": say.thinking, "thought": True}] * bool(say.thinking and shown.get("includeThoughts"))
    parts += [{"text": say.text}] * bool(say.text)
    calls = [{"functionCall": {"name": name, "args": arguments}} for name, arguments, _ in say.tools]
    if calls and request.traits.reasons:
        calls[0]["thoughtSignature"] = seal(say.tools[0].name)
    candidate = {"index": 0, "finishReason": {"end": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"}[say.stop]}
    if say.stop != "refusal":
        candidate["content"] = {"role": "model"} | ({"parts": parts + calls} if parts or calls else {})
    counts = {
        "promptTokenCount": say.prompt_tokens,
        "cachedContentTokenCount": say.usage[2],
        "candidatesTokenCount": say.usage[3] - say.thinking_tokens,
        "thoughtsTokenCount": say.thinking_tokens,
        "totalTokenCount": sum(say.usage),
        "promptTokensDetails": [{"modality": "TEXT", "tokenCount": say.prompt_tokens}],
    }
    tier = {"trafficType": "ON_DEMAND"} if request.provider == "vertex" else {"serviceTier": "standard"}
    usage = {name: count for name, count in counts.items() if count} | tier
    return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": request.model, "responseId": request.id}


def events(request, say):
    whole = reply(request, say)
    (candidate,) = whole["candidates"]
    parts = []
    for part in candidate.get("content", {}).get("parts", ()):
        parts += [part | {"text": text} for text in pieces(part["text"])] if "text" in part else [part]
    so_far = {"promptTokenCount": say.prompt_tokens, "totalTokenCount": say.prompt_tokens}
    for part in parts[:-1]:
        yield whole | {
            "candidates": [{"index": 0, "content": {"role": "model", "parts": [part]}}],
            "usageMetadata": so_far,
        }
    yield whole | {"candidates": [candidate | ({"content": {"role": "model", "parts": parts[-1:]}} if parts else {})]}


def error(request, fail):
    """A 429 has the same words whether the minute's quota is used up or the day's. Only its details differ."""
    status, details = fail.status, []
    message = {404: f"models/{request.model} is not found for API version v1beta."}.get(status, "An internal error.")
    if status == 401 and request.provider == "gemini":
        status, message = 400, "API key not valid. Please pass a valid API key."
        details = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "API_KEY_INVALID"}]
    elif status == 401:
        message = "Request had invalid authentication credentials."
    elif status == 429 and request.provider == "vertex" and not fail.lasting:
        message = "Resource exhausted. Please try again later."
    elif status == 429:
        wait = 45 if fail.retry_after is None else fail.retry_after
        message = (
            f"You exceeded your current quota, please check your plan and billing details.\nPlease retry in {wait}s."
        )
        quota = f"GenerateRequestsPer{'Day' if fail.lasting else 'Minute'}PerProjectPerModel"
        details = [
            {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": quota}]},
            {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{wait}s"},
        ]
    found = {"code": status, "message": fail.message or message, "status": _STATUSES.get(status, "INTERNAL")}
    return status, {"error": found | ({"details": details} if details else {})}, {}
