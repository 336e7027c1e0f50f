"""What a reply of Ollama or llama.cpp shows, when they are reached as if they were OpenAI."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import orjson

from evaltune.models.calls import SLOTS, CallError, Fault
from evaltune.models.usage import metering

# One is answered while the next waits. More would only queue in the server, where waiting counts against the time-out.
FEW_CALLS = 2
_LLAMA_CPP_SLOTS = 4
# Ollama chooses one of these by the machine's memory.
OLLAMA_CONTEXTS = (4096, 32_768, 262_144)
# Tokenizers split text at about these places before they do anything else, so each piece is a token or more.
_PIECE = re.compile(r"[^\W\d]+|\d{1,3}|(?<!\S)[^\w\s]+(?!\S)")
_CERTAIN_SHARE = 0.9
_SHORTEST_CUT = 1500
_BYTES_PER_TOKEN = 3
_CONTEXT_FIX = "Start Ollama with a higher OLLAMA_CONTEXT_LENGTH."


def is_ollama(reply: Mapping[str, Any]) -> bool:
    return reply.get("system_fingerprint") == "fp_ollama"


def check_tools(reply: Mapping[str, Any], request: Mapping[str, Any]) -> None:
    if is_ollama(reply) and "tools" in request and "schema" in request:
        raise CallError(
            Fault.FATAL,
            "this server is Ollama, which calls no tool beside a `response_format`. Write `provider: ollama`.",
        )


def server_notes(reply: Mapping[str, Any], texts: Iterable[str]) -> dict[str, Any]:
    """What to store with a reply to a prompt of these `texts`. Raises `CallError` if Ollama read only a part of it."""
    if not is_ollama(reply):
        timings = reply.get("timings")
        return {SLOTS: _LLAMA_CPP_SLOTS} if isinstance(timings, Mapping) and "predicted_n" in timings else {}
    if not (used := metering(reply, "chat")):
        return {SLOTS: FEW_CALLS}
    read, text = sum(used["usage"][:3]), "\n".join(texts)
    # It drops whole messages, oldest first. If that is not enough, it keeps exactly the end that fits.
    if read in OLLAMA_CONTEXTS or _CERTAIN_SHARE * len(_PIECE.findall(text)) > max(read, _SHORTEST_CUT):
        message = f"Ollama cut the prompt to {read} tokens, to fit its context length. {_CONTEXT_FIX}"
        body = orjson.dumps({"error": {"message": message, "code": "context_length_exceeded"}}).decode()
        raise CallError(Fault.REJECTED, f"HTTP 400: {body}", value=used | {SLOTS: FEW_CALLS})
    if read < OLLAMA_CONTEXTS[0] < len(text.encode(errors="replace")) // _BYTES_PER_TOKEN:
        warning = (
            f"A prompt is near the {OLLAMA_CONTEXTS[0]:,} tokens of Ollama's usual context. Beyond its context, "
            f"Ollama drops early messages, and a small loss does not show in its reply. {_CONTEXT_FIX}"
        )
        return {SLOTS: FEW_CALLS, "warnings": {"context": warning}}
    return {SLOTS: FEW_CALLS}
