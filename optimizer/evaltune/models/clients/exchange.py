"""One HTTP request and its reply, seen underneath the library and the SDK.

Whatever those would retry, continue or fetch, no second request leaves. Whatever they make of the reply, its bytes
are kept.
"""

import os
import ssl
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

import httpx2
import orjson

from evaltune.models.calls import CallError
from evaltune.models.http_faults import network_error, status_error

CURRENT: ContextVar["Exchange | None"] = ContextVar("exchange", default=None)


class NotSentError(Exception):
    """Ends the library's work on a request. The `Exchange` says what happened."""


@dataclass(slots=True)
class Exchange:
    extra_body: Mapping[str, Any] | None = None
    # Set to see the request and send nothing.
    dry: bool = False
    # If it is there from the start, the library reads it and nothing is sent.
    reply: bytes | None = None
    request: bytes | None = None
    error: CallError | None = None

    def begin(self, body: bytes) -> bytes:
        """The body to send."""
        if self.request is not None:
            raise NotSentError
        self.request = orjson.dumps(merged(orjson.loads(body), self.extra_body)) if self.extra_body else body
        if self.dry:
            raise NotSentError
        return self.request

    def finish(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        if not 200 <= status < 300:
            sent = (self.request or b"").decode()
            self.error = status_error(status, body.decode(errors="replace"), headers, sent=sent)
            raise NotSentError
        self.reply = body


def merged(body: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(body)
    for key, value in extra.items():
        both_blocks = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_blocks else value
    return result


def http_client(sdk: ModuleType) -> Any:
    """The SDK's aiohttp client, which serves the current `Exchange` if there is one."""

    class Client(sdk.DefaultAioHttpClient):  # type: ignore[name-defined, misc]
        async def send(self, request: httpx2.Request, **options: Any) -> Any:
            if not (exchange := CURRENT.get()):
                return await super().send(request, **options)
            body = exchange.begin(await request.aread())
            if exchange.reply is not None:
                headers = {"content-type": "application/json"}
                return httpx2.Response(200, headers=headers, content=exchange.reply, request=request)
            if exchange.extra_body:
                del request.headers["content-length"]
                request = httpx2.Request(
                    request.method, request.url, headers=request.headers, content=body, extensions=request.extensions
                )
            try:
                response = await super().send(request, **options | {"follow_redirects": False})
                await response.aread()
            except Exception as error:
                exchange.error = network_error(error)
                raise NotSentError from None
            exchange.finish(response.status_code, response.headers, response.content)
            return response

    return Client(timeout=None, verify=_ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")))


@cache
def _ssl_context(*_variables: str | None) -> ssl.SSLContext:
    """One for each value of the variables that httpx reads, because loading the certificates takes about 40 ms."""
    return httpx2.create_ssl_context()
