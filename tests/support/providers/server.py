"""Routes a request to its API, asks the test's behaviour function for the answer, and keeps the bill."""

import asyncio
import inspect
import json
import re
from collections import Counter

from aiohttp import web

from tests.support.providers import chat, converse, embeddings, gemini, messages, responses
from tests.support.providers.exchange import Fail, Refused, Request, Say, as_served
from tests.support.providers.models import MODELS, find
from tests.support.server import CUT, ModelServer

KEY = "made-up-key-0123456789"

_APIS = {
    "anthropic": (r"/v1/messages$|/models/(?P<model>[^/]+):(?P<stream>streamR|r)awPredict$", messages),
    "chat": (r"(/deployments/(?P<model>[^/]+))?/chat/completions$", chat),
    "responses": (r"/responses$", responses),
    "embeddings": (r"(/deployments/(?P<model>[^/]+))?/embeddings$", embeddings),
    "gemini": (r"/models/(?P<model>[^/]+):(?P<stream>streamG|g)enerateContent$", gemini),
    "bedrock": (r"^/model/(?P<model>.+)/converse$", converse),
}
# By the paths that each one serves. The first match decides.
_PROVIDERS = {
    "anthropic": r"/v1/messages",
    "openai": r"/v1/(chat/completions|responses|embeddings)",
    "azure_openai": r"/openai/.*",
    "openrouter": r"/api/v1/.*",
    "deepseek": r"/deepseek(/v1)?/chat/completions",
    "compatible": r"/compatible/v1/(chat/completions|embeddings)",
    "vertex": r"/v1(beta1)?/(projects/[^/]+/locations/[^/]+/)?publishers/.*",
    "gemini": r"/v1(beta)?/(models|openai)/.*",
    "bedrock": r"/model/.*",
}
_BASE_PATHS = {"openai": "/v1", "openrouter": "/api/v1", "deepseek": "/deepseek/v1", "compatible": "/compatible/v1"}


class ProviderServer(ModelServer):
    """`behaviour` takes a `Request` and may be async. It returns a str, a dict, `Say`, `Fail`, `CUT` or a raw response.

    `models` adds to the server's models: a `Model`, or the name of the one that a deployment runs.
    With `key=None`, any key will do.
    """

    def __init__(self, behaviour=None, *, models=None, key=KEY, routes=(), **address):
        own = [web.post("/token", self._token), web.post("/{path:.*}", self._handle)]
        super().__init__(behaviour, routes=[*routes, *own], **address)
        self.models, self.key = MODELS | (models or {}), key

    def endpoint(self, provider):
        """The base URL that the provider's own SDK takes. Gemini's Chat Completions are under /v1beta/openai."""
        return self.url + _BASE_PATHS.get(provider, "")

    @property
    def refused(self):
        """Why each request that never reached the behaviour function was turned down."""
        return [request.refusal for request in self.requests if request.refusal]

    @property
    def usd(self):
        return sum(request.usd for request in self.requests)

    @property
    def usage(self):
        """Fresh input, cache write, cache read and output, over all answers."""
        return tuple(sum(request.usage[bucket] for request in self.answered) for bucket in range(4))

    def models_used(self):
        return Counter(request.model for request in self.answered)

    async def _token(self, _):
        """Google's OAuth endpoint, for a made-up service account whose `token_uri` points here."""
        return web.json_response({"access_token": self.key or KEY, "expires_in": 3600, "token_type": "Bearer"})

    async def _handle(self, http):
        return await self.serve(http, http.path, await http.json())

    async def serve(self, http, path, body):
        """One call, which came on its own or in a batch."""
        provider = next((name for name, paths in _PROVIDERS.items() if re.fullmatch(paths, path)), None)
        routed = [(name, found) for name, (paths, _) in _APIS.items() if (found := re.search(paths, path))]
        if not provider or not routed:
            return web.json_response({"error": {"message": f"Invalid URL (POST {path})"}}, status=404)
        name, found = routed[0]
        request = Request(provider, name, http.path, http.headers.copy(), body)
        request.model = found.groupdict().get("model") or body.get("model", "")
        request.stream = bool(body.get("stream")) or (found.groupdict().get("stream") or "").startswith("stream")
        self.requests.append(request)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            response = await self._respond(http, request, _APIS[name][1])
            request.status = response.status
            return response
        finally:
            self.in_flight -= 1

    async def _respond(self, http, request, api):
        try:
            self._admit(http, request)
            api.read(request)
        except Refused as refused:
            request.refusal = str(refused) or f"HTTP {refused.fail.status}"
            return _error(request, api, refused.fail)
        if api is embeddings:
            answer = Say(usage=(request.prompt_tokens, 0, 0, 0))
        else:
            answer = self.handler(request)
            answer = await answer if inspect.isawaitable(answer) else answer
        if answer is CUT:
            http.transport.abort()
            return web.Response()
        if isinstance(answer, web.StreamResponse):
            return answer
        if isinstance(answer, Fail):
            return _error(request, api, answer)
        if not isinstance(answer, Say):
            answer = Say(answer if isinstance(answer, str) else json.dumps(answer))
        say = as_served(request, answer)
        # A provider bills an answer that it has begun, whether or not the client waits for it.
        request.usage, request.usd = say.usage, request.traits.usd(say.usage)
        await asyncio.sleep(say.delay)
        return (
            await _stream(http, api.events(request, say))
            if request.stream
            else web.json_response(api.reply(request, say))
        )

    def _admit(self, http, request):
        keys = [http.headers.get(name) for name in ("x-api-key", "api-key", "x-goog-api-key")] + [http.query.get("key")]
        signed = re.match(r"Bearer (.+)|AWS4-HMAC-SHA256 Credential=([^/]+)/", http.headers.get("Authorization", ""))
        keys = [key for key in [*keys, *(signed.groups() if signed else ())] if key]
        if request.provider != "compatible" and not (self.key in keys if self.key else keys):
            raise Refused("", status=401)
        request.traits = find(request.model, self.models)
        if request.traits is None:
            raise Refused("", status=404)


def _error(request, api, fail):
    status, body, headers = api.error(request, fail)
    # Google says it in the body, and Bedrock not at all.
    if fail.retry_after is not None and request.provider not in ("gemini", "vertex", "bedrock"):
        headers["retry-after"] = str(fail.retry_after)
    return web.json_response(body, status=status, headers=headers | fail.headers)


async def _stream(http, events):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(http)
    for event in events:
        name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        await response.write(f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())
    await response.write_eof()
    return response
