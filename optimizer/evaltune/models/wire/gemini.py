"""Gemini's own API, as Google AI Studio and Vertex serve it. It takes each key in two spellings."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from evaltune.models.wire.wire_format import Body, Said, Text, WireFormat, texts_in, tool_call
from evaltune.spec.paths import Location, value_at

_MODEL = re.compile(r"(?<=/models/)[^/]+(?=:\w+$)")


class GenerateContent(WireFormat):
    name = "gemini"
    flavor = "gemini"
    path = r"/models/[^/]+:(generateContent|streamGenerateContent)$"

    def model(self, path: str, body: Body) -> str | None:
        return found[0] if (found := _MODEL.search(path)) else None

    def with_model(self, path: str, body: Body, model: str) -> tuple[str, Body]:
        return _MODEL.sub(lambda _: model.removeprefix("models/"), path), body

    def texts(self, body: Body) -> Iterator[Text]:
        yield from _texts("system", body, (_spelling(body, "systemInstruction"),))
        if not isinstance(body["contents"], list):
            yield from _texts("user", body, ("contents",))
            return
        for index, content in enumerate(body["contents"]):
            yield from _texts(content.get("role") or "user", body, ("contents", index))

    def temperature_at(self, body: Body) -> Location:
        return _setting(body, "temperature")

    def limit_keys(self, body: Body) -> Sequence[Location]:
        return [_setting(body, "maxOutputTokens")]

    def choices(self, body: Body) -> int:
        return int(value_at(body, _setting(body, "candidateCount"), None) or 1)

    def joined(self, events: Sequence[Body]) -> Body:
        whole = {key: value for event in events for key, value in event.items()}
        candidates = [candidate for event in events for candidate in event.get("candidates") or ()]
        stops = [candidate["finishReason"] for candidate in candidates if candidate.get("finishReason")]
        if not (stops or whole.get("promptFeedback", {}).get("blockReason")):
            raise ValueError("the stream broke off")
        parts = [part for candidate in candidates if not candidate.get("index") for part in _parts(candidate)]
        return whole | {"candidates": [{"content": {"parts": parts}, "finishReason": stop} for stop in stops]}

    def said(self, reply: Body) -> Said:
        candidates = reply.get("candidates") or [{}]
        calls = [part["functionCall"] for part in _parts(candidates[0]) if "functionCall" in part]
        return Said(
            "".join(part.get("text", "") for part in _parts(candidates[0]) if not part.get("thought")),
            [tool_call(call.get("name"), call.get("args") or {}) for call in calls],
            any(candidate.get("finishReason") == "MAX_TOKENS" for candidate in candidates),
        )


class GeminiEmbeddings(GenerateContent):
    name = "gemini embeddings"
    path = r"/models/[^/]+:(embedContent|batchEmbedContents)$"
    generates = False

    def texts(self, body: Body) -> Iterator[Text]:
        for request in body.get("requests") or [body]:
            yield from _texts("input", request, ("content",))

    def limit_keys(self, body: Body) -> Sequence[Location]:
        return ()

    def said(self, reply: Body) -> Said:
        return Said("[embeddings]")


def _spelling(holder: Body, key: str) -> str:
    snake = re.sub(r"[A-Z]", lambda letter: f"_{letter[0].lower()}", key)
    return snake if snake in holder else key


def _setting(body: Body, key: str) -> Location:
    config = _spelling(body, "generationConfig")
    return config, _spelling(body.get(config) or {}, key)


def _texts(role: str, body: Body, content: Location) -> Iterator[Text]:
    if isinstance(parts := value_at(body, (*content, "parts"), None), dict):
        return texts_in(role, parts.get("text"), (*content, "parts", "text"))
    return texts_in(role, parts, (*content, "parts"))


def _parts(candidate: Body) -> Any:
    return (candidate.get("content") or {}).get("parts") or ()
