"""What a target returns: a bare answer, or one with usage, tool calls and retrieved text around it."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import orjson

from optimizer.models.calls import CallError, Fault

MAX_REPLY_BYTES = 16 * 2**20

_ANSWER_KEYS = ("output", "answer", "text", "response")
_EXTRA_KEYS = frozenset({"usage", "tool_calls", "retrieval_context", "retrieved"})


async def read_limited(stream: Any) -> bytes:
    data = bytearray()
    while chunk := await stream.read(2**16):
        data += chunk
        if len(data) > MAX_REPLY_BYTES:
            raise CallError(Fault.CRASH, f"its reply is longer than {MAX_REPLY_BYTES >> 20} MiB")
    return bytes(data)


def parse(text: str) -> Any:
    """Anything but a JSON object or string stays as written, so that `1.50` is not read as `1.5`."""
    if text.lstrip().startswith(("{", '"')):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(text)
    return text


def read_reply(reply: Any, own_fields: Collection[str] = ()) -> dict[str, Any]:
    """`own_fields` are known to belong to the answer. Raises `ValueError` for a part that has the wrong shape."""
    key = _answer_key(reply, own_fields)
    answer, extras = (reply[key], reply) if key else (reply, {})
    retrieved = _listed(extras.get("retrieval_context") or extras.get("retrieved"))
    return {
        "text": _text(answer),
        "tools": [_tool(call) for call in _listed(extras.get("tool_calls"))],
        "retrieved": [_text(passage) for passage in retrieved],
        **_usage(extras.get("usage") or {}),
    }


def _answer_key(reply: Any, own_fields: Collection[str]) -> str | None:
    """None if the whole reply is the answer, as a structured answer is."""
    if not isinstance(reply, dict):
        return None
    key = next((key for key in _ANSWER_KEYS if key in reply and key not in own_fields), None)
    return key if key == "output" or len(reply) == 1 or reply.keys() & _EXTRA_KEYS else None


def _usage(usage: Any) -> dict[str, Any]:
    if not isinstance(usage, dict):
        raise ValueError("`usage` must be a mapping, such as {input_tokens: 120, output_tokens: 8}")
    fresh = _amount(usage, "input_tokens", "prompt_tokens")
    output = _amount(usage, "output_tokens", "completion_tokens")
    # OpenAI counts cached tokens inside the input, and Anthropic beside it.
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    inside = min(fresh or 0, _amount(details, "cached_tokens") or 0) if isinstance(details, dict) else 0
    written = _amount(usage, "cache_creation_input_tokens") or 0
    read = _amount(usage, "cache_read_input_tokens") or inside
    counts = ((fresh or 0) - inside, written, read, output or 0)
    return {
        "tokens": None if fresh is None and output is None else [int(count) for count in counts],
        "usd": _amount(usage, "usd", "cost_usd", "cost"),
        "model": _text(usage.get("model")),
    }


def _amount(fields: Mapping[str, Any], *names: str) -> float | None:
    for name in names:
        if (amount := fields.get(name)) is not None:
            # A Decimal arrives as text.
            with suppress(TypeError, ValueError):
                if 0 <= float(amount) < 1e15:
                    return float(amount)
            raise ValueError(f"`{name}` must be a number, 0 or more, and not {str(amount)[:60]!r}")
    return None


def _tool(call: Any) -> dict[str, Any]:
    call = {"name": call} if isinstance(call, str) else call
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call | call["function"]
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("each of `tool_calls` needs a `name`, and may have `args` and `result`")
    args = call.get("args") or call.get("arguments") or call.get("input") or {}
    args = parse(args) if isinstance(args, str) else args
    return {
        "name": call["name"],
        "args": args if isinstance(args, dict) else {"input": args},
        "result": _text(call.get("result")),
        "error": _text(call.get("error")) or None,
    }


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else orjson.dumps(value).decode()
