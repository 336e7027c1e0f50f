"""A loopback server that speaks Anthropic's and OpenAI's APIs, and answers as a test tells it to."""

import asyncio
import inspect
import json
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class Request:
    """One call, in the same words for both APIs."""

    body: dict
    headers: dict
    path: str
    arrived: float = field(default_factory=time.time)
    # Set once an answer has been sent.
    usage: tuple | None = None

    @property
    def model(self):
        return self.body["model"]

    @property
    def system(self):
        own = [_text(message["content"]) for message in self.body["messages"] if message["role"] == "system"]
        return _text(self.body.get("system", "")) + "".join(own)

    @property
    def turns(self):
        """The text of each message after the system prompt."""
        return [_text(m.get("content") or "") for m in self.body["messages"] if m["role"] != "system"]

    @property
    def input(self):
        return self.turns[-1]

    @property
    def text(self):
        return "\n".join([self.system, *self.turns])

    @property
    def schema(self):
        anthropic = self.body.get("output_config", {}).get("format", {}).get("schema")
        return anthropic or self.body.get("response_format", {}).get("json_schema", {}).get("schema")

    @property
    def role(self):
        """critic, applier or agent. Judges count as agents here."""
        return "critic" if '"gradient"' in self.system else "applier" if '"new_text"' in self.system else "agent"

    @property
    def key(self):
        return json.dumps(self.body, sort_keys=True)


@dataclass
class Say:
    """An answer with more to it than its text. A handler may also return a str, or a dict for JSON."""

    text: str = ""
    # end, length or refusal.
    stop: str = "end"
    # Fresh input, cache write, cache read, output. By default a token is four characters.
    usage: tuple | None = None
    # (name, arguments) for each tool to call.
    tools: tuple = ()
    delay: float = 0.0


@dataclass
class Fail:
    status: int
    message: str = "failed"
    headers: dict = field(default_factory=dict)
    code: str | None = None


CUT = object()
HANG = Say(delay=3600)


class ModelServer:
    """`handler` takes a `Request`, may be async, and may return a raw response. `routes` adds routes."""

    def __init__(self, handler=None, *, host="127.0.0.1", port=0, routes=()):
        self.handler = handler
        self.requests = []
        self.in_flight = self.most_in_flight = 0
        self._host, self._port, self._routes = host, port, routes
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def answered(self):
        return [request for request in self.requests if request.usage]

    def of_role(self, role):
        return [request for request in self.requests if request.role == role]

    def repeated(self):
        """How many answers were to a request that had been answered before."""
        return sum(count - 1 for count in Counter(request.key for request in self.answered).values())

    async def _start(self):
        app = web.Application(client_max_size=2**28)
        app.add_routes([*self._routes, web.post("/{path:.*(messages|completions)}", self._handle)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, self._host, self._port, backlog=1024).start()
        self.url = f"http://{self._host}:{self._runner.addresses[0][1]}"

    async def _handle(self, http):
        request = Request(await http.json(), dict(http.headers), http.path)
        self.requests.append(request)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            reply = self.handler(request)
            reply = await reply if inspect.isawaitable(reply) else reply
            if reply is CUT:
                http.transport.abort()
                return web.Response()
            if isinstance(reply, web.Response):
                return reply
            if isinstance(reply, Fail):
                error = {"type": "error", "message": reply.message, "details": {"error_code": reply.code}}
                return web.json_response({"error": error}, status=reply.status, headers=reply.headers)
            if isinstance(reply, str | dict):
                reply = Say(reply if isinstance(reply, str) else json.dumps(reply))
            await asyncio.sleep(reply.delay)
            return web.json_response(render(request, reply))
        finally:
            self.in_flight -= 1


def render(request, say):
    """The body of a successful reply."""
    request.usage = say.usage or (len(request.text) // 4 + 1, 0, 0, len(say.text) // 4 + 1)
    return (_anthropic if request.path.endswith("messages") else _openai)(request, say)


def _anthropic(request, say):
    fresh, written, read, output = request.usage
    content = [{"type": "text", "text": say.text}] if say.text else []
    content += [{"type": "tool_use", "id": f"call_{i}", "name": n, "input": a} for i, (n, a) in enumerate(say.tools)]
    stops = {"end": "tool_use" if say.tools else "end_turn", "length": "max_tokens", "refusal": "refusal"}
    usage = {"input_tokens": fresh, "output_tokens": output}
    usage |= {"cache_creation_input_tokens": written, "cache_read_input_tokens": read}
    identity = {"id": "msg_1", "type": "message", "role": "assistant", "model": request.model}
    return identity | {"content": content, "stop_reason": stops[say.stop], "usage": usage}


def _openai(request, say):
    fresh, written, read, output = request.usage
    message = {"role": "assistant", "content": say.text, "refusal": "no" if say.stop == "refusal" else None}
    if say.tools:
        message["tool_calls"] = [
            {"id": f"call_{i}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for i, (name, arguments) in enumerate(say.tools)
        ]
    stop = "length" if say.stop == "length" else "tool_calls" if say.tools else "stop"
    prompt = fresh + written + read
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    usage["prompt_tokens_details"] = {"cached_tokens": read}
    identity = {"id": "chat_1", "object": "chat.completion", "created": 0, "model": request.model}
    return identity | {"choices": [{"index": 0, "message": message, "finish_reason": stop}], "usage": usage}


def _text(content):
    if isinstance(content, str):
        return content
    return "".join(_text(block.get("text") or block.get("content") or "") for block in content)
