"""Reads recorded exchanges with hosted models. It imports nothing of the product's, which is checked against it."""

import json
import re
from collections import defaultdict
from typing import Any, NamedTuple

_APIS = {
    "anthropic": r"/v1/messages$",
    "chat": r"/chat/completions$",
    "responses": r"/responses$",
    "gemini": r":(generateContent|streamGenerateContent)$",
}


class Reading(NamedTuple):
    text: str = ""
    # (name, arguments) of each tool that the caller is to run.
    tool_calls: tuple = ()
    # end, length or refusal.
    stop: str | None = None
    # Fresh input, cache write, cache read and output. None if the reply gives no count.
    tokens: tuple | None = None
    # Only where the provider states it.
    usd: float | None = None
    # rejected, throttled, wrong model, error in the reply, or no answer.
    failure: str | None = None


class Recording(NamedTuple):
    name: str
    path: str
    request: dict
    status: int
    reply: Any

    @property
    def api(self):
        """None for a request that is no call to a model."""
        return next((api for api, path in _APIS.items() if re.search(path, self.path)), None)

    @property
    def provider(self):
        if self.api in ("anthropic", "gemini"):
            return self.api
        return {"api": "openrouter", "openai": "azure_openai"}.get(self.path.split("/")[1], "openai")

    @property
    def model(self):
        return self.request.get("model") or self.path.rpartition("/")[2].partition(":")[0]

    @property
    def body(self):
        return self.reply if isinstance(self.reply, str) else json.dumps(self.reply)

    @property
    def events(self):
        lines = re.split(r"\r?\n", self.reply) if isinstance(self.reply, str) else ()
        return [json.loads(line[5:]) for line in lines if re.match(r"data: ?\{", line)]

    def reading(self):
        if self.status != 200:
            return Reading(failure={400: "rejected", 404: "wrong model", 429: "throttled"}[self.status])
        events = self.events
        if any(event.get("error") for event in events):
            return Reading(failure="error in the reply")
        read, join = _READERS[self.api]
        reply = join(events) if events else self.reply
        if not isinstance(reply, dict) or not reply.keys() & {"content", "choices", "output", "candidates"}:
            return Reading(failure="no answer")
        return read(reply)


def recordings(folder):
    for file in sorted(folder.glob("*.jsonl")):
        with file.open(encoding="utf-8") as lines:
            for row in map(json.loads, lines):
                path = row["path"].partition("?")[0]
                yield Recording(row["name"], path, row["request"] or {}, row["status"], row["reply"])


def _anthropic(reply):
    blocks, usage = reply["content"], reply["usage"]
    names = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
    # The totals leave out an advisor's tokens, which are billed too.
    billed = [usage, *(each for each in usage.get("iterations") or () if each["type"] != "message")]
    return Reading(
        "".join(block["text"] for block in blocks if block["type"] == "text"),
        tuple((block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"),
        {"end_turn": "end", "tool_use": "end", "max_tokens": "length", "refusal": "refusal"}[reply["stop_reason"]],
        tuple(sum(each.get(name) or 0 for each in billed) for name in names),
    )


def _join_anthropic(events):
    deltas = defaultdict(list)
    for event in events:
        if event["type"] == "content_block_delta":
            deltas[event["index"]].append(event["delta"])
    blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
    for index, block in enumerate(blocks):
        block["text"] = "".join(delta.get("text", "") for delta in deltas[index])
        block["input"] = json.loads("".join(delta.get("partial_json", "") for delta in deltas[index]) or "{}")
    (last,) = (event for event in events if event["type"] == "message_delta")
    return last["delta"] | {"content": blocks, "usage": events[0]["message"]["usage"] | last["usage"]}


def _openai_bill(usage, prompt):
    if not usage or not usage["total_tokens"]:
        return None, None
    details = usage.get(f"{prompt}_details") or {}
    written, read = details.get("cache_write_tokens") or 0, details.get("cached_tokens") or 0
    usd = usage.get("cost")
    if usage.get("is_byok"):
        usd += usage["cost_details"]["upstream_inference_cost"]
    return (usage[prompt] - written - read, written, read, usage["total_tokens"] - usage[prompt]), usd


def _chat(reply):
    (choice,) = reply["choices"]
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    stop = {"stop": "end", "tool_calls": "end", "length": "length", "content_filter": "refusal"}[
        choice["finish_reason"]
    ]
    return Reading(
        message.get("content") or "",
        tuple((function["name"], json.loads(function.get("arguments") or "{}")) for function in functions),
        "refusal" if message.get("refusal") else stop,
        *_openai_bill(reply.get("usage"), "prompt_tokens"),
    )


def _join_chat(events):
    choices = [choice for event in events for choice in event["choices"]]
    functions = defaultdict(lambda: defaultdict(str))
    for call in (call for choice in choices for call in choice["delta"].get("tool_calls") or ()):
        for key, part in call["function"].items():
            functions[call["index"]][key] += part or ""
    message = {
        "content": "".join(choice["delta"].get("content") or "" for choice in choices),
        "tool_calls": [{"function": function} for function in functions.values()],
    }
    stop = [choice["finish_reason"] for choice in choices if choice.get("finish_reason")][-1]
    usage = next((event["usage"] for event in reversed(events) if event.get("usage")), None)
    return {"choices": [{"message": message, "finish_reason": stop}], "usage": usage}


def _responses(reply):
    items = reply["output"]
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    stop = "length" if reply["status"] == "incomplete" else "end"
    return Reading(
        "".join(part.get("text") or "" for part in parts),
        tuple((item["name"], json.loads(item["arguments"])) for item in items if item["type"] == "function_call"),
        "refusal" if any(part["type"] == "refusal" for part in parts) else stop,
        *_openai_bill(reply.get("usage"), "input_tokens"),
    )


def _gemini(reply):
    (candidate,), usage = reply["candidates"], reply["usageMetadata"]
    parts = candidate.get("content", {}).get("parts", ())
    read, output = (
        usage.get("cachedContentTokenCount", 0),
        usage.get("candidatesTokenCount", 0) + usage.get("thoughtsTokenCount", 0),
    )
    return Reading(
        "".join(part.get("text", "") for part in parts if not part.get("thought")),
        tuple((part["functionCall"]["name"], part["functionCall"]["args"]) for part in parts if "functionCall" in part),
        {"STOP": "end", "MAX_TOKENS": "length", "SAFETY": "refusal"}[candidate["finishReason"]],
        (usage["totalTokenCount"] - read - output, 0, read, output),
    )


def _join_gemini(events):
    parts = [part for event in events for part in event["candidates"][0].get("content", {}).get("parts", ())]
    return events[-1] | {"candidates": [events[-1]["candidates"][0] | {"content": {"parts": parts}}]}


_READERS = {
    "anthropic": (_anthropic, _join_anthropic),
    "chat": (_chat, _join_chat),
    "responses": (_responses, lambda events: events[-1]["response"]),
    "gemini": (_gemini, _join_gemini),
}
