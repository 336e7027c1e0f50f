"""Anthropic's Messages API."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from evaltune.errors import InputError
from evaltune.models.anthropic_batches import BatchingConnection
from evaltune.models.api import ModelApi, SdkConnection
from evaltune.models.calls import Failure, WorkerContext
from evaltune.models.chat import Completion, Message, Prompt, ToolRequest
from evaltune.models.json_text import is_storable
from evaltune.models.schemas import as_object, closed
from evaltune.spec.identity import digest
from evaltune.spec.schema.model import ModelSpec

_CACHE_MARK = {"cache_control": {"type": "ephemeral"}}
_CHARS_PER_TOKEN = 4
# The shortest prefix that any model caches. Marking one that is too short costs nothing.
_SHORTEST_CACHED_TOKENS = 512
_FAILED_STOPS = {
    "refusal": "refusal",
    "arguments_nested_too_deeply": "unparseable",
    "schema_enforcement_failed": "unparseable",
    "model_context_window_exceeded": "too_long",
}


@dataclass(frozen=True)
class AnthropicApi(ModelApi):
    takes_batches = True

    async def open(self, context: WorkerContext) -> SdkConnection:
        import anthropic
        import httpx2

        key = self.key(context, "ANTHROPIC_API_KEY")
        if self.api_key and not key:
            # The SDK would send whatever other credentials it finds, perhaps to someone else's endpoint.
            raise InputError(f"api_key of {self.name}: {self.api_key} is empty. Export the key, or put it in .env.")
        client = anthropic.AsyncAnthropic(
            api_key=key,
            auth_token=None if key else context.environment.get("ANTHROPIC_AUTH_TOKEN"),
            base_url=self.base_url,
            max_retries=0,
            timeout=None,
            open_telemetry=False,
            http_client=anthropic.DefaultAioHttpClient(),
        )
        if not (client.api_key or client.auth_token or client.credentials):
            await client.close()
            raise self.missing_key("ANTHROPIC_API_KEY")
        # The SDK builds its error types on first use. That would hold up the first 429, and the limiter with it.
        refusal = httpx2.Response(429, request=httpx2.Request("POST", client.base_url))
        anthropic.APIStatusError("", response=refusal, body={"error": {"type": "rate_limit_error"}})
        return BatchingConnection(anthropic, client, "/v1/messages", condense)

    def encode(self, model: ModelSpec, prompt: Prompt) -> dict[str, Any]:
        messages = [_encode_message(message) for message in prompt.messages]
        body: dict[str, Any] = {"model": model.name, "max_tokens": model.max_tokens, "messages": messages}
        if prompt.system:
            body["system"] = prompt.system
        if prompt.tools:
            body["tools"] = [
                {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
                for tool in prompt.tools
            ]
        if model.takes_sampling:
            # These models refuse a request that has both. At 1, or at temperature 0, top_p changes nothing.
            by_temperature = model.top_p in (None, 1) or model.temperature == 0
            body |= {"temperature": model.temperature} if by_temperature else {"top_p": model.top_p}
        output: dict[str, Any] = {"effort": model.effort} if model.effort else {}
        if prompt.schema:
            output["format"] = {"type": "json_schema", "schema": closed(as_object(prompt.schema))}
        if output:
            body["output_config"] = output
        _mark_shared_prefix(body, prompt.shared)
        return body

    def decode(self, value: Mapping[str, Any]) -> Completion:
        blocks, stop = value["content"], value["stop"]
        failure = Failure(_FAILED_STOPS[stop], f"the model stopped: {stop}") if stop in _FAILED_STOPS else None
        return Completion(
            text="".join(block["text"] for block in blocks if block["type"] == "text"),
            tool_requests=tuple(
                ToolRequest(block["id"], block["name"], block["input"])
                for block in blocks
                if block["type"] == "tool_use" and stop == "tool_use"
            ),
            native=blocks,
            cut_off=stop == "max_tokens",
            failure=failure,
        )

    def tool_texts(self, payload: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        names = {}
        for message in payload["messages"]:
            for block in message["content"] if isinstance(message["content"], list) else ():
                if block["type"] == "tool_use":
                    names[block["id"]] = block["name"]
                elif block["type"] == "tool_result":
                    yield names[block["tool_use_id"]], block["content"]

    def cached_prefix(self, payload: Mapping[str, Any]) -> str | None:
        messages = payload["messages"]
        marked = [i for i, message in enumerate(messages) if _is_marked(message["content"])]
        if not marked and not _is_marked(payload.get("system") or payload.get("tools")):
            return None
        prefix = _prefix(payload, marked[0] + 1 if marked else 0)
        shortest = 4096 if "haiku-4" in self.name else _SHORTEST_CACHED_TOKENS
        return digest(self.name, prefix) if _tokens(prefix) >= shortest else None


def condense(message: Mapping[str, Any]) -> dict[str, Any]:
    usage = message.get("usage") or {}
    buckets = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
    blocks = [block for block in message["content"] if block["type"]]
    storable = is_storable(blocks)
    return {
        "content": blocks if storable else [],
        "stop": message.get("stop_reason") if storable else "arguments_nested_too_deeply",
        "usage": [usage.get(bucket) or 0 for bucket in buckets],
    }


def _encode_message(message: Message) -> dict[str, Any]:
    results = [
        {"type": "tool_result", "tool_use_id": result.id, "content": result.content, "is_error": result.is_error}
        for result in message.tool_results
    ]
    return {"role": message.role, "content": results or message.native or message.text}


def _mark_shared_prefix(body: dict[str, Any], shared: int) -> None:
    """Marks the end of what all cases share. The SDK's own marker would cache each question instead."""
    if _tokens(_prefix(body, shared)) < _SHORTEST_CACHED_TOKENS:
        return
    holder, key = (body["messages"][shared - 1], "content") if shared else (body, "system")
    if key in holder:
        holder[key] = [{"type": "text", "text": holder[key], **_CACHE_MARK}]
    else:
        body["tools"][-1] |= _CACHE_MARK


def _prefix(body: Mapping[str, Any], shared: int) -> list[Any]:
    return [body.get("tools"), body.get("system"), body["messages"][:shared]]


def _tokens(prefix: list[Any]) -> int:
    return len(orjson.dumps(prefix)) // _CHARS_PER_TOKEN


def _is_marked(content: Any) -> bool:
    return isinstance(content, list) and "cache_control" in content[-1]
