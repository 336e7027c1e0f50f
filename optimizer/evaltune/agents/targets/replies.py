"""What a target returns: a bare answer, or one with usage, tool calls and retrieved text around it."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import orjson

from evaltune.models.calls import CallError, Fault
from evaltune.models.json_text import is_storable
from evaltune.spec.clipping import clipped

MAX_REPLY_BYTES = 16 * 2**20
_MOST_STEPS, _LONGEST_STEP = 24, 4000

ANSWER_KEYS = ("output", "answer", "text", "response")
_EXTRA_KEYS = frozenset({"usage", "tool_calls", "retrieval_context", "retrieved", "steps"})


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


def read_reply(reply: Any, own_fields: Collection[str] = (), truth: Any = None) -> dict[str, Any]:
    """`own_fields` belong to the answer, as do those of `truth`. Raises `ValueError` for a part of the wrong shape."""
    answer, extras = _unwrapped(reply, own_fields, truth)
    _usage(extras.get("usage") or {})
    retrieved = _listed(extras.get("retrieval_context") or extras.get("retrieved"))
    return {
        "text": _text(answer),
        "tools": [_tool(call) for call in _listed(extras.get("tool_calls"))],
        "retrieved": [_text(passage) for passage in retrieved],
        "steps": _steps(extras.get("steps")),
    }


def read_usage(reply: Any, own_fields: Collection[str] = ()) -> dict[str, Any]:
    """The `tokens`, `usd` and `model` that a reply reports, as far as they can be read."""
    if isinstance(reply, dict) and reply.keys() & {*ANSWER_KEYS, "error"} and "usage" not in own_fields:
        with suppress(ValueError):
            # A provider's own reply names the model beside the usage.
            beside = reply.get("model")
            return _usage(reply.get("usage") or {}) | {"model_beside": beside if isinstance(beside, str) else ""}
    return _usage({})


def _unwrapped(reply: Any, own_fields: Collection[str], truth: Any) -> tuple[Any, Mapping[str, Any]]:
    """The answer, and what stands around it. A structured answer is the whole reply."""
    if not (isinstance(reply, dict) and reply.keys() & ANSWER_KEYS):
        return reply, {}
    own = {*own_fields, *(truth if isinstance(truth, dict) else ())}
    extras = {key: reply[key] for key in reply.keys() & _EXTRA_KEYS - own}
    for key in (key for key in ANSWER_KEYS if key in reply):
        # In {"output": {"output": 1}}, the inner one is the answer's field and the outer one wraps it.
        if key not in own or _nesting(reply, key) > max(1, _nesting(truth, key)):
            alone = all(other == key or (other == "error" and other not in own and not reply[other]) for other in reply)
            if key == "output" or alone or extras:
                return reply[key], extras
            break
    return {key: value for key, value in reply.items() if key not in extras}, extras


def _nesting(value: Any, key: str) -> int:
    depth = 0
    while isinstance(value, dict) and key in value:
        value, depth = value[key], depth + 1
    return depth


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
        "model": model if isinstance(model := usage.get("model"), str) else "",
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
    if isinstance(args, str) and is_storable(parsed := parse(args)):
        args = parsed
    return {
        "name": call["name"],
        "args": args if isinstance(args, dict) else {"input": args},
        "result": _text(call.get("result")),
        "error": _text(call.get("error")) or None,
    }


def _steps(steps: Any) -> list[tuple[str, str]]:
    """A list of anything, or a mapping by name."""
    numbered = ((str(number), step) for number, step in enumerate(_listed(steps), 1))
    found = []
    for name, step in islice(steps.items() if isinstance(steps, dict) else numbered, _MOST_STEPS):
        if isinstance(step, dict) and isinstance(step.get("name"), str):
            name, step = step["name"], {key: value for key, value in step.items() if key != "name"}
        found.append((" ".join(name[:80].split()), clipped(_text(step), _LONGEST_STEP)))
    return found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else orjson.dumps(value).decode()
