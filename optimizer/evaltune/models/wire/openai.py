"""OpenAI's Chat Completions, Responses and embeddings, and the servers that imitate them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from evaltune.models.wire.wire_format import Body, Said, Text, WireFormat, described, events_of, texts_in, tool_call
from evaltune.spec.paths import Location


class ChatCompletions(WireFormat):
    name = flavor = "chat"
    path = r"/chat/completions$"

    def model(self, path: str, body: Body) -> str | None:
        # Azure's older API has it in the path alone.
        return super().model(path, body) or _deployment(path)

    def with_model(self, path: str, body: Body, model: str) -> tuple[str, Body]:
        if deployment := _deployment(path):
            path = path.replace(f"/deployments/{deployment}/", f"/deployments/{model}/")
        return super().with_model(path, body, model)

    def texts(self, body: Body) -> Iterator[Text]:
        for index, message in enumerate(body["messages"]):
            yield from texts_in(message["role"], message.get("content"), ("messages", index, "content"))
            yield from (Text(message["role"], call) for call in _tool_calls(message))

    def limit_keys(self, body: Body) -> Sequence[Location]:
        return [("max_tokens",), ("max_completion_tokens",)]

    def choices(self, body: Body) -> int:
        return int(body.get("n") or 1)

    def with_usage(self, body: Body) -> Body:
        options = body.get("stream_options") or {}
        if not body.get("stream") or options.get("include_usage"):
            return body
        return {**body, "stream_options": {**options, "include_usage": True}}

    def without_usage(self, reply: str) -> str:
        """A program that reads `chunk.choices[0]` would crash on the chunk that has none."""
        kept = (text for text, data in events_of(reply) if not (data and data.get("usage") and not data.get("choices")))
        return "\n\n".join(kept)

    def joined(self, events: Sequence[Body]) -> Body:
        whole: dict[str, Any] = {}
        text = ""
        stops: dict[int, str | None] = {}
        calls: dict[Any, dict[str, str]] = defaultdict(lambda: {"name": "", "arguments": ""})
        for chunk in events:
            whole |= {key: value for key, value in chunk.items() if value}
            for choice in chunk.get("choices") or ():
                number, delta = choice.get("index") or 0, choice.get("delta") or {}
                stops[number] = choice.get("finish_reason") or stops.get(number)
                if number == 0:
                    text += _text(delta.get("content"))
                    for call in delta.get("tool_calls") or ():
                        for key in ("name", "arguments"):
                            calls[call.get("index", call.get("id"))][key] += call.get("function", {}).get(key) or ""
        if not (any(stops.values()) or whole.get("usage")):
            raise ValueError("the stream broke off")
        message = {"content": text, "tool_calls": [{"function": call} for call in calls.values()]}
        return whole | {"choices": [{"message": message, "finish_reason": stop} for stop in stops.values()]}

    def said(self, reply: Body) -> Said:
        message = reply["choices"][0]["message"]
        cut_off = any(choice.get("finish_reason") == "length" for choice in reply["choices"])
        return Said(_text(message.get("content")) or message.get("refusal") or "", _tool_calls(message), cut_off)

    def error(self, reply: Body) -> Any:
        failed = (choice for choice in reply.get("choices") or () if choice.get("finish_reason") == "error")
        return reply.get("error") or next((choice.get("error") or "finish_reason: error" for choice in failed), None)


class Responses(WireFormat):
    name = flavor = "responses"
    path = r"/responses$"

    def model(self, path: str, body: Body) -> str | None:
        # A call in the background is answered at another path, later.
        return None if body.get("background") else super().model(path, body)

    def texts(self, body: Body) -> Iterator[Text]:
        yield from texts_in("system", body.get("instructions"), ("instructions",))
        if not isinstance(items := body.get("input"), list):
            yield from texts_in("user", items, ("input",))
            return
        for index, item in enumerate(items):
            if "role" in item:
                yield from texts_in(item["role"], item.get("content"), ("input", index, "content"))
            else:
                yield Text("tool" if "output" in item else "assistant", described(item))

    def continued(self, body: Body) -> str | None:
        return body.get("previous_response_id")

    def limit_keys(self, body: Body) -> Sequence[Location]:
        return [("max_output_tokens",)]

    def joined(self, events: Sequence[Body]) -> Body:
        for event in events:
            if event.get("type") in ("response.completed", "response.incomplete"):
                done = [each["item"] for each in events if each.get("type") == "response.output_item.done"]
                return {**event["response"], "output": event["response"].get("output") or done}
        raise ValueError("the stream broke off")

    def said(self, reply: Body) -> Said:
        items = reply["output"]
        parts = [part for item in items if item["type"] == "message" for part in item.get("content") or ()]
        return Said(
            "".join(part.get("text") or part.get("refusal") or "" for part in parts),
            [tool_call(item["name"], item["arguments"]) for item in items if item["type"] == "function_call"],
            (reply.get("incomplete_details") or {}).get("reason") == "max_output_tokens",
        )

    def error(self, reply: Body) -> Any:
        in_stream = reply if reply.get("type") == "error" else (reply.get("response") or {}).get("error")
        return reply.get("error") or in_stream


class Embeddings(WireFormat):
    name = flavor = "embeddings"
    path = r"/embeddings$"
    generates = False

    def model(self, path: str, body: Body) -> str | None:
        return super().model(path, body) or _deployment(path)

    def texts(self, body: Body) -> Iterator[Text]:
        return texts_in("input", body["input"], ("input",))

    def said(self, reply: Body) -> Said:
        return Said("[embeddings]")


def _deployment(path: str) -> str | None:
    return path.partition("/deployments/")[2].partition("/")[0] or None


def _text(content: Any) -> str:
    """Some servers send parts, with the model's thinking among them."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return content or ""


def _tool_calls(message: Body) -> list[str]:
    functions = (call.get("function") or call.get("custom") or {} for call in message.get("tool_calls") or ())
    return [tool_call(each.get("name"), each.get("arguments") or each.get("input") or {}) for each in functions]
