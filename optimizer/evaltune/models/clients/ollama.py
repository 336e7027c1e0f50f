"""Ollama's own API. Its Chat Completions, which pydantic-ai speaks, cut a long prompt and take no context size."""

import re
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import openai
import orjson

from evaltune.models.api import InvalidReplies, ModelApi, most_tokens, unmetered
from evaltune.models.calls import CallError, Connection, Fault, WorkerContext
from evaltune.models.clients.exchange import merged
from evaltune.models.clients.openai_sdk import sdk_client
from evaltune.models.http_faults import sdk_faults
from evaltune.models.json_text import is_storable
from evaltune.models.own_servers import OLLAMA_CONTEXTS
from evaltune.models.schemas import with_schema_shown

_THINK = {"none": False, "minimal": "low", "xhigh": "high"}
_OPTIONS = {"max_tokens": "num_predict", "temperature": "temperature", "top_p": "top_p"}
_BYTES_PER_TOKEN = 3
_DIGIT = re.compile(rb"\d")
_TOO_LONG = re.compile("exceeds the context length|longer than the context length")
_IMAGE_TOKENS = 2000
_NO_ROUTE = re.compile(r"HTTP 40[45]:")
_NO_MODEL = re.compile(r"HTTP 404: .*model .* not found")
_NO_MEMORY = re.compile("requires more system memory|out of memory|unable to allocate")
_REFUSED = {
    "does not support thinking": "Remove `effort`.",
    "does not support tools": "Remove the tools, or name a model that calls tools.",
    "invalid JSON schema in format": "Simplify `response_format`.",
}


async def connect(api: ModelApi, context: WorkerContext) -> Connection:
    return OllamaConnection(api, context)


class OllamaConnection:
    def __init__(self, api: ModelApi, context: WorkerContext) -> None:
        self._api, self._context, self._sdk = api, context, sdk_client(api, context)
        self._url = (api.base_url or "").removesuffix("/v1") + "/api"
        self._invalid = InvalidReplies()
        # The context that an earlier call was seen to need.
        self._needed = 0
        # Set for a gateway that passes on only Chat Completions.
        self._compatible: Connection | None = None

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        request = dict(payload)
        if "schema" in request:
            # Ollama holds the output to a schema, but does not show it to the model. No tool call fits one.
            request["system"] = with_schema_shown(request.get("system", ""), request["schema"])
            if "tools" in request:
                del request["schema"]
        if not self._compatible:
            try:
                return await self._chat(request)
            except CallError as error:
                if _NO_MODEL.search(error.message) or not _NO_ROUTE.search(error.message) or self._invalid.answered:
                    raise self._with_advice(error) from None
            from evaltune.models.clients import openai as chat

            self._compatible = self._compatible or await chat.connect(self._api, self._context)
        return await self._compatible.send(request, attempt)

    async def aclose(self) -> None:
        await self._sdk.close()
        if self._compatible:
            await self._compatible.aclose()

    async def _chat(self, request: Mapping[str, Any]) -> dict[str, Any]:
        body = merged(_body(request), self._api.extra_body(request) or {})
        if "num_ctx" in body["options"]:
            return self._read(request, await self._post(body))
        # Each change of size loads the model again, so all workers keep to the size at which it is loaded.
        loaded = await self._loaded_context()
        size = max(loaded, self._needed)
        if (likely := _likely_tokens(body)) > (size or OLLAMA_CONTEXTS[0]):
            size = _round_up(likely)
        while True:
            sized = merged(body, {"options": {"num_ctx": size}}) if size else body
            try:
                value = self._read(request, await self._post(sized))
                break
            except CallError as error:
                # A refusal comes before any work. Ollama itself holds the size to the model's limit.
                size = size or await self._loaded_context() or OLLAMA_CONTEXTS[0]
                if not _TOO_LONG.search(error.message) or size >= sum(most_tokens(request)):
                    raise
                size = _round_up(max(size + 1, likely))
        used = sum(value["usage"])
        if value["stop"] == "length" and value["usage"][-1] < request["max_tokens"] and used >= size:
            self._needed = _round_up(used + request["max_tokens"])
            raise CallError(Fault.CUT, "its context filled up. The next try gets a larger one", value=value)
        return value

    async def _post(self, body: Mapping[str, Any]) -> bytes:
        with sdk_faults(openai, sent=orjson.dumps(body).decode()):
            options: Any = {"follow_redirects": False}
            return await self._sdk.post(f"{self._url}/chat", body=body, cast_to=bytes, options=options)

    async def _loaded_context(self) -> int:
        """0 if the model is not loaded, or the server does not say."""
        names = (self._api.name.lower(), f"{self._api.name.lower()}:latest")
        with suppress(openai.APIError, ValueError, LookupError, TypeError, AttributeError):
            listed = await self._sdk.get(f"{self._url}/ps", cast_to=bytes, options={"follow_redirects": False})
            return max(int(m["context_length"]) for m in orjson.loads(listed)["models"] if m["name"].lower() in names)
        return 0

    def _read(self, request: Mapping[str, Any], body: bytes) -> dict[str, Any]:
        try:
            reply = orjson.loads(body)
            parts = list(_parts(reply["message"], len(request["messages"])))
            usage = [int(reply.get("prompt_eval_count", 0)), 0, 0, int(reply.get("eval_count", 0))]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._invalid.error(body) from None
        self._invalid.answered = True
        if reply.get("done") is False:
            raise CallError(Fault.CUT, "Ollama broke off its answer")
        value: dict[str, Any] = {"parts": parts, "stop": "length" if reply.get("done_reason") == "length" else "end"}
        if not is_storable(parts):
            value = {"parts": [], "stop": "unparseable", "detail": "arguments_nested_too_deeply"}
        if reply["message"].get("thinking"):
            value["thought"] = True
        if reply.get("remote_host") and self._api.tariff.is_free:
            fix = "Give it a price under evaluations.optimizer.budget.prices."
            value["warnings"] = {"price": f"{self._api.name} runs in Ollama's cloud, but counts as free. {fix}"}
        return value | ({"usage": usage} if any(usage) else unmetered(request))

    def _with_advice(self, error: CallError) -> CallError:
        message, name = error.message, self._api.name
        status = message[message.find("HTTP ") :]
        if _NO_MODEL.search(message):
            return CallError(
                Fault.FATAL, f"Ollama has no such model. Check `name`, or run `ollama pull {name}`. {status}"
            )
        if "cloud is disabled" in message:
            return CallError(Fault.FATAL, f"Switch Ollama's cloud on, or name a model of this machine. {status}")
        if "signin_url" in message:
            return CallError(Fault.FATAL, f"A cloud model needs an account. Run `ollama signin`. {status}")
        if _NO_MEMORY.search(message):
            advice = "Name a smaller model, free some memory, or shorten the prompt and max_tokens."
            return CallError(Fault.SERVER_ERROR, f"{advice} {message}")
        if advice := next((fix for words, fix in _REFUSED.items() if words in message), ""):
            return CallError(Fault.REJECTED, f"{advice} {message}")
        if error.fault == Fault.UNAVAILABLE and "HTTP " not in message:
            return CallError(error.fault, f"{message}. Is `ollama serve` running there?")
        return self._api.with_key_source(error)


def _body(request: Mapping[str, Any]) -> dict[str, Any]:
    body = {
        "model": request["model"],
        "messages": list(_messages(request)),
        "options": {theirs: request[ours] for ours, theirs in _OPTIONS.items() if ours in request},
        "stream": False,
        # Otherwise it drops the start of a prompt that does not fit, and does so again when the answer does not.
        "truncate": False,
        "shift": False,
    }
    if "tools" in request:
        body["tools"] = [{"type": "function", "function": tool} for tool in request["tools"]]
    if "schema" in request:
        body["format"] = request["schema"]
    if effort := request.get("effort"):
        body["think"] = _THINK.get(effort, effort)
    return body


def _messages(request: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    if "system" in request:
        yield {"role": "system", "content": request["system"]}
    for message in request["messages"]:
        if "results" in message:
            for result in message["results"]:
                yield {
                    "role": "tool",
                    "content": result["content"],
                    "tool_name": result["name"],
                    "tool_call_id": result["id"],
                }
        elif "parts" in message:
            yield _assistant(message["parts"])
        else:
            images = [b64encode(Path(each["path"]).read_bytes()).decode() for each in message.get("media", ())]
            said = {"role": message["role"], "content": message.get("content", "")}
            yield said | ({"images": images} if images else {})


def _assistant(parts: list[Mapping[str, Any]]) -> dict[str, Any]:
    text, thinking = ("".join(p["content"] for p in parts if p["kind"] == kind) for kind in ("text", "thinking"))
    calls = [
        {"id": part["tool_call_id"], "function": {"name": part["tool_name"], "arguments": _arguments(part.get("args"))}}
        for part in parts
        if part["kind"] == "tool-call"
    ]
    return {"role": "assistant", "content": text, "thinking": thinking, "tool_calls": calls}


def _arguments(stored: Any) -> Any:
    """An answer that came through Chat Completions has them as JSON text."""
    with suppress(orjson.JSONDecodeError):
        stored = orjson.loads(stored) if isinstance(stored, str) else stored
    return stored if isinstance(stored, dict) else {}


def _parts(message: Mapping[str, Any], turn: int) -> Iterator[dict[str, Any]]:
    for kind, key in (("thinking", "thinking"), ("text", "content")):
        if message.get(key):
            yield {"kind": kind, "content": str(message[key])}
    for number, call in enumerate(message.get("tool_calls") or ()):
        name, arguments = str(call["function"]["name"]), call["function"].get("arguments") or {}
        yield {"kind": "tool-call", "tool_call_id": f"call_{turn}_{number}", "tool_name": name, "args": arguments}


def _likely_tokens(body: Mapping[str, Any]) -> int:
    """Of the prompt and the answer. The worst case would take three times the memory."""
    messages = [{key: value for key, value in message.items() if key != "images"} for message in body["messages"]]
    prompt = orjson.dumps([messages, body.get("tools")])
    digits = len(_DIGIT.findall(prompt))
    images = _IMAGE_TOKENS * sum(len(message.get("images", ())) for message in body["messages"])
    return images + digits + (len(prompt) - digits) // _BYTES_PER_TOKEN + int(body["options"]["num_predict"])


def _round_up(tokens: int) -> int:
    return 1 << (tokens - 1).bit_length()
