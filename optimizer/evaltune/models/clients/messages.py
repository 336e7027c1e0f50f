"""From a payload to pydantic-ai's messages, and from its response to a value that can be stored."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic_ai.messages import (
    BinaryContent,
    CachePoint,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition
from pydantic_core import to_jsonable_python

from evaltune.models.clients.client import Request
from evaltune.models.json_text import is_storable
from evaltune.models.schemas import is_closable

_PARTS: dict[str, Any] = {"text": TextPart, "thinking": ThinkingPart, "tool-call": ToolCallPart}
# All that a provider needs to get a part back unchanged, such as the signature of its thinking.
_FIELDS = ("content", "tool_name", "args", "tool_call_id", "id", "signature", "provider_name", "provider_details")
_RANDOM_ID = "pyd_ai_"
_STOPS = {"length": "length", "content_filter": "refusal", "error": "unparseable"}
# By the provider's own word, where the library's says too little.
_OWN_STOPS = {"model_context_window_exceeded": "too_long", "model_length": "length"}


def messages_of(request: Request, model: Model) -> list[ModelMessage]:
    messages: list[ModelMessage] = []
    pending: list[Any] = [SystemPromptPart(request["system"])] if "system" in request else []
    for number, message in enumerate(request["messages"]):
        if message["role"] == "assistant":
            stored = message.get("parts") or [{"kind": "text", "content": message.get("content", "")}]
            parts = [_PARTS[part["kind"]](**{key: part[key] for key in _FIELDS if key in part}) for part in stored]
            messages.append(ModelResponse(parts, model_name=model.model_name, provider_name=model.system))
            continue
        if "results" in message:
            pending += map(_tool_return, message["results"])
        elif "media" in message or (number and number == request.get("cached")):
            mark = [CachePoint()] if number and number == request.get("cached") else []
            media = [_binary(each) for each in message.get("media", ())]
            pending.append(UserPromptPart([*mark, *media, *filter(None, [message["content"]])]))
        else:
            pending.append(UserPromptPart(message["content"]))
        messages.append(ModelRequest(pending))
        pending = []
    return messages


def parameters_of(request: Request) -> ModelRequestParameters:
    # Strict tools would change their schemas. The toolbox checks the arguments.
    tools = [
        ToolDefinition(
            name=tool["name"], description=tool["description"], parameters_json_schema=tool["parameters"], strict=False
        )
        for tool in request.get("tools", ())
    ]
    if "schema" not in request:
        return ModelRequestParameters(function_tools=tools)
    # Left to itself, the library closes every object, so that some schemas would admit no answer.
    output = OutputObjectDefinition(
        request["schema"], "response", strict=None if is_closable(request["schema"]) else False
    )
    return ModelRequestParameters(function_tools=tools, output_mode="native", output_object=output)


def value_of(response: ModelResponse, turn: int) -> dict[str, Any]:
    parts = list(_stored_parts(response, turn))
    if not is_storable(parts):
        return {"parts": [], "stop": "unparseable", "detail": "arguments_nested_too_deeply"}
    details = response.provider_details or {}
    own = details.get("finish_reason")
    stop = _OWN_STOPS.get(own or "") or _STOPS.get(response.finish_reason or "", "end")
    value: dict[str, Any] = {"parts": parts, "stop": stop}
    if stop not in ("end", "length"):
        value["detail"] = str(details.get("refusal") or details.get("block_reason") or own or response.finish_reason)
    counts = response.usage.details
    if counts.get("reasoning_tokens") or counts.get("thoughts_tokens") or any(p["kind"] == "thinking" for p in parts):
        value["thought"] = True
    return value


def _stored_parts(response: ModelResponse, turn: int) -> Iterator[dict[str, Any]]:
    for number, part in enumerate(response.parts):
        if part.part_kind not in _PARTS:
            continue
        stored = {key: found for key in _FIELDS if (found := getattr(part, key, None)) is not None}
        if stored.get("tool_call_id", "").startswith(_RANDOM_ID):
            stored["tool_call_id"] = f"call_{turn}_{number}"
        if "provider_details" in stored:
            stored["provider_details"] = to_jsonable_python(stored["provider_details"])
        yield {"kind": part.part_kind, **stored}


def _binary(media: Mapping[str, Any]) -> BinaryContent:
    return BinaryContent(Path(media["path"]).read_bytes(), media_type=media["type"])


def _tool_return(result: Mapping[str, Any]) -> ToolReturnPart:
    outcome: Any = "failed" if result["is_error"] else "success"
    return ToolReturnPart(result["name"], result["content"], result["id"], outcome=outcome)
