"""Requests and replies in words that belong to no provider."""

import base64
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tests.support.providers.models import Model

CHARACTERS_A_TOKEN = 4
# Marks the ids of tool calls that came with thinking, so that the server needs no memory to ask for it back.
_THOUGHT = "thought"


class ToolCall(NamedTuple):
    name: str
    arguments: dict
    id: str = ""

    @property
    def came_with_thinking(self):
        return _THOUGHT in self.id


@dataclass
class Message:
    # user, assistant or tool.
    role: str
    text: str = ""
    calls: tuple = ()
    # For a tool's result.
    call_id: str = ""


@dataclass
class Request:
    # anthropic, openai, azure_openai, openrouter, deepseek, compatible, gemini, vertex or bedrock.
    provider: str
    # anthropic, chat, responses, embeddings, gemini or bedrock.
    api: str
    path: str
    headers: Mapping
    body: dict
    model: str = ""
    traits: Model = None
    system: str = ""
    messages: list = field(default_factory=list)
    # Each tool's parameters, by its name.
    tools: dict = field(default_factory=dict)
    schema: dict | None = None
    temperature: float | None = None
    limit: int | None = None
    stream: bool = False
    # Set once the server has replied. Usage is fresh input, cache write, cache read and output.
    status: int | None = None
    refusal: str | None = None
    usage: tuple | None = None
    usd: float = 0.0

    @property
    def input(self):
        """The last thing that the user said."""
        return next((message.text for message in reversed(self.messages) if message.role == "user"), "")

    @property
    def results(self):
        return [message.text for message in self.messages if message.role == "tool"]

    @property
    def text(self):
        return "\n".join([self.system, *(message.text for message in self.messages)])

    @property
    def role(self):
        """critic, applier or agent. Judges count as agents here."""
        return "critic" if '"gradient"' in self.system else "applier" if '"new_text"' in self.system else "agent"

    @property
    def key(self):
        return json.dumps([self.model, self.body], sort_keys=True)

    @property
    def id(self):
        return hashlib.sha256(self.key.encode()).hexdigest()[:16]

    @property
    def prompt_tokens(self):
        calls = [call[:2] for message in self.messages for call in message.calls]
        return tokens(self.text + "".join(json.dumps(part) for part in (self.tools, self.schema, calls) if part))


@dataclass
class Say:
    """An answer with more to it than its text. A behaviour may also return a str, or a dict for JSON."""

    text: str = ""
    thinking: str = ""
    # (name, arguments) for each tool to call.
    tools: tuple = ()
    # end, length or refusal.
    stop: str = "end"
    # The shares of the prompt that are written to the cache, and read from it.
    written: float = 0.0
    cached: float = 0.0
    # Fresh input, cache write, cache read and output, in place of the server's own count.
    usage: tuple | None = None
    delay: float = 0.0

    @property
    def thinking_tokens(self):
        return min(tokens(self.thinking), self.usage[3])

    @property
    def prompt_tokens(self):
        return sum(self.usage[:3])


@dataclass
class Fail:
    """An error in the provider's own shape. A 429 passes, unless it is `lasting`: then the account has run dry."""

    status: int
    message: str = ""
    lasting: bool = False
    retry_after: float | None = None
    headers: dict = field(default_factory=dict)
    code: str | None = None
    param: str | None = None


class Refused(Exception):
    """The real provider would not take this request."""

    def __init__(self, message, param=None, code=None, status=400):
        super().__init__(message)
        self.fail = Fail(status, message, code=code, param=param)


def as_served(request, say):
    """What is left of an answer within the output limit, with its usage and the ids of its tool calls."""
    mark = _THOUGHT if say.thinking else ""
    calls = tuple(ToolCall(*tool[:2], f"call_{mark}{request.id}{i}") for i, tool in enumerate(say.tools))
    output = max(1, tokens(say.thinking) + tokens(say.text) + sum(tokens(json.dumps(call[:2])) for call in calls))
    say = replace(say, tools=calls)
    if request.limit is not None and output > request.limit:
        output, room = request.limit, request.limit * CHARACTERS_A_TOKEN
        text = say.text[: max(0, room - tokens(say.thinking) * CHARACTERS_A_TOKEN)]
        say = replace(say, thinking=say.thinking[:room], text=text, tools=(), stop="length")
    prompt = request.prompt_tokens
    written = int(prompt * say.written) if request.traits.cache_write else 0
    read = int(prompt * say.cached)
    return replace(say, usage=say.usage or (prompt - written - read, written, read, output))


def tokens(text):
    return -(-len(text) // CHARACTERS_A_TOKEN)


def seal(thinking):
    """Stands in for a signature, or for encrypted reasoning."""
    return base64.b64encode(hashlib.sha256(thinking.encode()).hexdigest()[:24].encode()).decode()


def pieces(text):
    """A text as a stream delivers it."""
    size = max(5, len(text) // 4)
    return [text[start : start + size] for start in range(0, len(text), size)]


def text_of(content):
    if isinstance(content, list):
        return "".join(block.get("text") or "" for block in content)
    return content or ""


def unknown(body, known):
    return next((name for name in body if name not in known), None)


def unanswered(messages):
    """The id of a tool call that has no result, or of a result that has no call."""
    calls = {call.id for message in messages for call in message.calls}
    return min(calls ^ {message.call_id for message in messages if message.role == "tool"}, default=None)
