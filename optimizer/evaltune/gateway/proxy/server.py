"""The server on a worker's loopback interface to which the user's program sends its model calls."""

import json
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from aiohttp import web

from evaltune.gateway.proxy.base_urls import joined
from evaltune.gateway.proxy.recording import Recording, refusal
from evaltune.gateway.proxy.upstream import URL_HEADER, Destination, Upstream, UpstreamReply, end_to_end
from evaltune.models.calls import CallError, WorkerContext
from evaltune.models.wire import PAID_PATHS, RECORDED_PATHS, format_at

_MAX_REQUEST_BYTES = 64 * 2**20
# The token, a base-URL variable, `import` or `fork`, and the rest of the provider's URL.
_PATH = re.compile(r"/([\w-]+)(?:/(\w+))?([/?].*)?")
_PAID = re.compile(f"{RECORDED_PATHS}|{PAID_PATHS}")


class Proxy:
    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self._recordings: dict[str, Recording] = {}
        # The tokens of a Python target's calls that have ended.
        self._ended: set[str] = set()
        self._url = ""

    @classmethod
    async def of(cls, context: WorkerContext) -> "Proxy":
        """One for each worker."""
        if cls not in context.shared:
            context.shared[cls] = proxy = cls(Upstream.of(context))
            # A program that hangs up frees its call's place, so that its SDK's retry finds the same answer.
            server = web.Server(proxy._handle, handler_cancellation=True, access_log=None)
            runner = web.ServerRunner(server, shutdown_timeout=0.1)
            await runner.setup()
            context.resources.push_async_callback(runner.cleanup)
            listener = socket.create_server(("127.0.0.1", 0))
            await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
            proxy._url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        return context.shared[cls]  # type: ignore[no-any-return]

    @contextmanager
    def serving(self, recording: Recording) -> Iterator[str]:
        """The address, with a token that holds until the target's call ends."""
        self._recordings[token := secrets.token_urlsafe(24)] = recording
        try:
            yield f"{self._url}/{token}"
        finally:
            del self._recordings[token]
            if recording.hooked:
                self._ended.add(token)

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        reply = await self._reply(request)
        return web.Response(status=reply.status, headers=end_to_end(reply.headers), body=reply.body)

    async def _reply(self, request: web.BaseRequest) -> UpstreamReply:
        parts = _PATH.fullmatch(request.raw_path)
        if not (parts and (recording := self._recordings.get(parts[1]))):
            # A thread that is late asks at the bare token, and another process below it.
            if parts and parts[1] in self._ended and parts[2] not in (None, "import"):
                for running in self._recordings.values():
                    running.had_late_call = True
            return refusal(403, "no case that is running has this token.")
        if base := recording.base_urls.get(parts[2]):
            url = joined(base, parts[3] or "")
        elif not (url := request.headers.get(URL_HEADER, "") if recording.hooked and not parts[3] else ""):
            return refusal(403, "the program did not name this address.")
        try:
            content = await request.clone(client_max_size=_MAX_REQUEST_BYTES).read()
        except web.HTTPRequestEntityTooLarge:
            return refusal(413, f"a request can have at most {_MAX_REQUEST_BYTES >> 20} MiB.")
        destination, path = Destination.of(url, request.headers), urlsplit(url).path
        if request.method == "POST":
            if (wire := format_at(path)) and (body := _json_object(content)) and wire.model(path, body):
                return await recording.answer(wire, destination, body, at_import=parts[2] == "import")
            if paid := _PAID.search(path):
                recording.unseen.add(paid[0])
        try:
            return await self.upstream.send(request.method, destination, content)
        except CallError as error:
            return UpstreamReply(502, {}, error.message.encode())


def _json_object(content: bytes) -> dict[str, object] | None:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        return None
    return body if isinstance(body, dict) else None
