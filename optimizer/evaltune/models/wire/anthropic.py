"""Anthropic's Messages API."""

from collections.abc import Iterator, Sequence
from typing import Any

from evaltune.models.wire.wire_format import Body, Said, Text, WireFormat, texts_in, tool_call
from evaltune.spec.paths import Location, value_at


class Messages(WireFormat):
    name = flavor = "anthropic"
    path = r"/v1/messages$"

    def texts(self, body: Body) -> Iterator[Text]:
        yield from texts_in("system", body.get("system"), ("system",))
        for index, message in enumerate(body["messages"]):
            yield from texts_in(message["role"], message.get("content"), ("messages", index, "content"))

    def continued(self, body: Body) -> str | None:
        return (body.get("thread") or {}).get("previous_message_id")

    def limit_keys(self, body: Body) -> Sequence[Location]:
        return [("max_tokens",)]

    def lowest_limit(self, body: Body) -> int:
        return int(value_at(body, ("thinking", "budget_tokens"), 0) or 0) + 1

    def joined(self, events: Sequence[Body]) -> Body:
        message: dict[str, Any] = {}
        blocks: dict[int, dict[str, Any]] = {}
        for event in events:
            match event.get("type"):
                case "message_start":
                    message = dict(event["message"])
                case "content_block_start":
                    blocks[event["index"]] = dict(event["content_block"])
                case "content_block_delta":
                    for key in event["delta"].keys() & {"text", "partial_json"}:
                        block = blocks[event["index"]]
                        block[key] = block.get(key, "") + event["delta"][key]
                case "message_delta":
                    # Its counts are totals, and replace those of the start.
                    counts = {key: count for key, count in (event.get("usage") or {}).items() if count is not None}
                    message |= {**event["delta"], "usage": {**(message.get("usage") or {}), **counts}}
        if not message.get("stop_reason"):
            raise ValueError("the stream broke off")
        return message | {"content": list(blocks.values())}

    def said(self, reply: Body) -> Said:
        blocks = reply["content"]
        return Said(
            "".join(block["text"] for block in blocks if block["type"] == "text"),
            [tool_call(b["name"], b.get("partial_json") or b["input"]) for b in blocks if b["type"] == "tool_use"],
            reply.get("stop_reason") == "max_tokens",
        )
