"""What the gateway must know of a provider's API to meter a call and to put a candidate's settings in."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from evaltune.models.usage import Flavor, metering
from evaltune.spec.paths import Location, value_at

Body = Mapping[str, Any]

SYSTEM_ROLES = ("system", "developer")
_BLANK_LINE = re.compile(r"\r?\n\r?\n")
_DATA = re.compile(r"^data: ?([^\r\n]*)", re.MULTILINE)
_MEDIA = re.compile(r"image|audio|file|document|inline", re.IGNORECASE)


class Text(NamedTuple):
    """One part of a request's messages."""

    role: str
    text: str
    # None for a part that is only described, such as an image or a tool call.
    at: Location | None = None


class Said(NamedTuple):
    text: str
    # Each as `name(arguments)`.
    tool_calls: Sequence[str] = ()
    cut_off: bool = False


class WireFormat:
    name: ClassVar[str]
    flavor: ClassVar[Flavor]
    # A regular expression for the end of the URL's path.
    path: ClassVar[str]
    # Whether it has a prompt, and writes tokens.
    generates: ClassVar[bool] = True

    def model(self, path: str, body: Body) -> str | None:
        """None if this is no call to a model, but to another service that happens to have such a path."""
        return model if isinstance(model := body.get("model"), str) and model else None

    def with_model(self, path: str, body: Body, model: str) -> tuple[str, Body]:
        return path, {**body, "model": model}

    def texts(self, body: Body) -> Iterator[Text]:
        raise NotImplementedError

    def prompts(self, body: Body) -> list[Text]:
        """The texts that can define a step: those of the system prompt, and then the first of the messages."""
        texts = [text for text in self.texts(body) if text.at and text.text.strip()] if self.generates else []
        system = [text for text in texts if text.role in SYSTEM_ROLES]
        return system + [text for text in texts if text.role not in SYSTEM_ROLES][:1]

    def continued(self, body: Body) -> str | None:
        """The id of an earlier reply, if the request names one in place of sending the conversation again."""
        return None

    def temperature_at(self, body: Body) -> Location:
        return ("temperature",)

    def limit_keys(self, body: Body) -> Sequence[Location]:
        """Where the limit on the output can stand."""
        return ()

    def limit(self, body: Body) -> int | None:
        limits = (value_at(body, at, None) for at in self.limit_keys(body))
        return max((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)

    def lowest_limit(self, body: Body) -> int:
        return 0

    def choices(self, body: Body) -> int:
        return 1

    def with_usage(self, body: Body) -> Body:
        """The request, such that its reply reports what it used."""
        return body

    def without_usage(self, reply: str) -> str:
        """The reply as it would have been without `with_usage`."""
        return reply

    def joined(self, events: Sequence[Body]) -> Body:
        """A stream as the reply that it adds up to. Raises `ValueError` if it broke off."""
        raise NotImplementedError

    def said(self, reply: Body) -> Said:
        raise NotImplementedError

    def error(self, reply: Body) -> Any:
        """What a reply that came with a status of success says went wrong."""
        return reply.get("error")

    def metering(self, reply: Body) -> dict[str, Any]:
        return metering(reply, self.flavor)

    def parsed(self, reply: str) -> Body:
        """Streamed or not. Raises `ValueError` for one that is not whole."""
        if reply.lstrip().startswith("{"):
            return dict(json.loads(reply))
        events = json.loads(reply) if reply.lstrip().startswith("[") else [data for _, data in events_of(reply) if data]
        return next((event for event in events if self.error(event)), None) or self.joined(events)


def events_of(stream: str) -> Iterator[tuple[str, Any]]:
    """Each server-sent event as it was written, and its JSON object if it has one."""
    for event in _BLANK_LINE.split(stream):
        data = "\n".join(_DATA.findall(event))
        yield event, json.loads(data) if data.lstrip().startswith("{") else None


def texts_in(role: str, content: Any, at: Location) -> Iterator[Text]:
    """Of a message's content, which is a text or a list of parts."""
    if isinstance(content, str):
        yield Text(role, content, at)
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if isinstance(part, str):
            yield Text(role, part, (*at, index))
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            yield Text(role, part["text"], (*at, index, "text"))
        elif isinstance(part, dict):
            yield Text(role, described(part))


def described(part: Body) -> str:
    """Ids, signatures and the bytes of files would only be noise to a reader."""
    kind = str(part.get("type") or next(iter(part), ""))
    if _MEDIA.search(kind) or "thinking" in kind or kind == "reasoning":
        return f"[{kind}]"
    return as_json({key: value for key, value in part.items() if not re.search(r"id$|ignature|cache_control", key)})


def tool_call(name: Any, arguments: Any) -> str:
    return f"{name}({arguments if isinstance(arguments, str) else as_json(arguments)})"


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
