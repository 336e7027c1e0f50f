"""Chat Completions, as OpenAI, Azure, Ollama, vLLM and the local model serve it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from evaltune.models.api import ModelApi, SdkConnection
from evaltune.models.calls import Failure, WorkerContext
from evaltune.models.chat import Completion, Message, Prompt, ToolRequest
from evaltune.models.json_text import is_storable
from evaltune.models.local import label_grammar
from evaltune.models.schemas import as_object, is_strict, labels_of
from evaltune.spec.schema.model import ModelSpec

KEY_VARIABLES = {"openai": "OPENAI_API_KEY", "azure_openai": "AZURE_OPENAI_API_KEY", "ollama": "OLLAMA_API_KEY"}


@dataclass(frozen=True)
class OpenAiApi(ModelApi):
    async def open(self, context: WorkerContext) -> SdkConnection:
        import openai

        variable = KEY_VARIABLES.get(self.tariff.provider, "")
        key = self.key(context, variable)
        if key is None and (self.base_url is None or self.tariff.provider == "azure_openai"):
            raise self.missing_key(variable)
        client = openai.AsyncOpenAI(
            # The SDK insists on a key, which a server of one's own may not want.
            api_key=key or "none",
            base_url=self.base_url,
            max_retries=0,
            timeout=None,
            http_client=openai.DefaultAioHttpClient(),
        )
        return SdkConnection(openai, client, "/chat/completions", _condense)

    def encode(self, model: ModelSpec, prompt: Prompt) -> dict[str, Any]:
        messages = [{"role": "system", "content": prompt.system}] if prompt.system else []
        messages += [entry for message in prompt.messages for entry in _encode_message(message)]
        # Servers that only imitate OpenAI may ignore the newer key, and then nothing bounds the cost.
        hosted = self.base_url is None or model.provider == "azure_openai" or not model.takes_sampling
        limit = "max_completion_tokens" if hosted else "max_tokens"
        body: dict[str, Any] = {"model": model.name, "messages": messages, limit: model.max_tokens}
        if model.takes_sampling:
            body["temperature"] = model.temperature
            if model.top_p is not None:
                body["top_p"] = model.top_p
        if model.effort:
            body["reasoning_effort"] = model.effort
        if prompt.tools:
            body["tools"] = [{"type": "function", "function": tool._asdict()} for tool in prompt.tools]
        if model.provider == "local" and (labels := labels_of(prompt.schema)):
            # Small models lose much accuracy when the label has to stand inside JSON.
            body["grammar"] = label_grammar(labels)
        elif prompt.schema:
            schema = as_object(prompt.schema)
            described = {"name": "response", "schema": schema, "strict": is_strict(schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": described}
        return body

    def decode(self, value: Mapping[str, Any]) -> Completion:
        message, stop = value["message"], value["stop"]
        refusal = message.get("refusal") or ("filtered by the provider" if stop == "content_filter" else None)
        return Completion(
            text=message.get("content") or "",
            tool_requests=tuple(
                ToolRequest(call["id"], call["function"]["name"], _arguments(call["function"]["arguments"]))
                for call in message.get("tool_calls", ())
            ),
            native=message,
            cut_off=stop == "length",
            failure=Failure("refusal", refusal) if refusal else None,
        )

    def tool_texts(self, payload: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        names: dict[str, str] = {}
        for message in payload["messages"]:
            names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
            if message["role"] == "tool":
                yield names[message["tool_call_id"]], message["content"]


def _condense(completion: Mapping[str, Any]) -> dict[str, Any]:
    choice, usage = completion["choices"][0], completion.get("usage") or {}
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    message = choice["message"]
    if isinstance(parts := message.get("content"), list):
        # Some servers send parts, with the model's thinking among them.
        message = message | {"content": "".join(part["text"] for part in parts if part.get("type") == "text")}
    return {
        "message": {key: message[key] for key in ("content", "refusal", "tool_calls") if message.get(key)},
        "stop": choice.get("finish_reason"),
        "usage": [(usage.get("prompt_tokens") or 0) - cached, 0, cached, usage.get("completion_tokens") or 0],
    }


def _encode_message(message: Message) -> list[dict[str, Any]]:
    results = [{"role": "tool", "tool_call_id": r.id, "content": r.content} for r in message.tool_results]
    return results or [{"role": message.role, **(message.native or {"content": message.text})}]


def _arguments(text: str) -> dict[str, Any] | None:
    try:
        arguments = orjson.loads(text or "{}")
    except orjson.JSONDecodeError:
        return None
    return arguments if isinstance(arguments, dict) and is_storable(arguments) else None
