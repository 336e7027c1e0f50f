"""A loopback server that does what Ollama 0.24 was seen to do, in its own API and in Chat Completions.

A token is a word. The handler gets a `Request` that holds only what the model would have read.
"""

import asyncio
import json

from aiohttp import web

from tests.support.server import Fail, ModelServer, Request, Say, render

DEFAULT_CONTEXT = 4096


def tokens(messages):
    return sum(len((message.get("content") or "").split()) for message in messages)


class Ollama(ModelServer):
    def __init__(self, handler, *, models=("smol",), limit=32_768, thinks=False):
        routes = [web.post("/api/chat", self._chat), web.post("/v1/chat/completions", self._chat)]
        super().__init__(handler, routes=[*routes, web.get("/api/ps", self._loaded)])
        self.models, self.limit, self.thinks = models, limit, thinks
        # The context of each time that the model was loaded.
        self.loads = []
        # Of the calls that arrived, how many were in flight with each.
        self.widths = []
        self._turn = asyncio.Lock()

    async def _loaded(self, _):
        loaded = [{"name": f"{self.models[0]}:latest", "context_length": size} for size in self.loads[-1:]]
        return web.json_response({"models": loaded})

    async def _chat(self, http):
        self.in_flight += 1
        self.widths.append(self.in_flight)
        try:
            body, native = await http.json(), http.path == "/api/chat"
            async with self._turn:
                reply = await self._answer(body, http, native)
        finally:
            self.in_flight -= 1
        if not isinstance(reply, Fail):
            return web.json_response(reply)
        return web.json_response(
            {"error": reply.message if native else {"message": reply.message}}, status=reply.status
        )

    async def _answer(self, body, http, native):
        own = body if native else {}
        options = own.get("options", {})
        if body["model"] not in self.models:
            return Fail(404, f"model '{body['model']}' not found")
        if own.get("think") and not self.thinks:
            return Fail(400, f'"{body["model"]}" does not support thinking')
        context = min(options.get("num_ctx", DEFAULT_CONTEXT), self.limit)
        if self.loads[-1:] != [context]:
            self.loads.append(context)
        if tokens(body["messages"]) > context and own.get("truncate") is False:
            return Fail(400, "the input length exceeds the context length")
        request = Request(body | {"messages": _cut(body["messages"], context)}, dict(http.headers), http.path)
        self.requests.append(request)
        if isinstance(say := self.handler(request), Fail):
            return say
        say = say if isinstance(say, Say) else Say(say if isinstance(say, str) else json.dumps(say))
        await asyncio.sleep(say.delay)
        if say.tools and (body.get("format") or body.get("response_format")):
            say = Say("{}")
        read, written = tokens(request.body["messages"]), say.text.split(" ")
        room = min(options.get("num_predict", 10**6), context - read if own.get("shift") is False else 10**6)
        stop = "length" if len(written) > room else say.stop
        say = Say(" ".join(written[:room]), stop, (read, 0, 0, min(room, len(written))), say.tools)
        compatible = render(request, say) | {"system_fingerprint": "fp_ollama"}
        return _native(say) if native else compatible


def _cut(messages, context):
    """Whole messages go first, but for the system's and the last. Then only the end of the rest is kept."""
    messages = list(messages)
    while tokens(messages) > context and (early := [m for m in messages[:-1] if m["role"] != "system"]):
        messages.remove(early[0])
    if tokens(messages) <= context:
        return messages
    words = " ".join(message["content"] for message in messages).split()
    return [{"role": "user", "content": " ".join(words[-context:])}]


def _native(say):
    thinking, text = "", say.text
    if text.startswith("<think>"):
        thinking, _, text = text.removeprefix("<think>").partition("</think>")
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in say.tools]
    return {
        "message": {"role": "assistant", "content": text, "thinking": thinking, "tool_calls": calls},
        "done": True,
        "done_reason": "length" if say.stop == "length" else "stop",
        "prompt_eval_count": say.usage[0],
        "eval_count": say.usage[3],
    }
