"""Sends the program's requests on to where they were going, with its own headers."""

import re
import ssl
import time
from base64 import b64encode
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from evaltune.models.calls import CallError, Fault, WorkerContext
from evaltune.models.http_faults import network_error
from evaltune.spec.identity import digest

if TYPE_CHECKING:
    import aiohttp

# In a request from the hook in a Python program: where it was going.
URL_HEADER = "x-evaltune-url"
# These belong to one connection.
_NOT_FORWARDED = re.compile(
    rf"host|connection|keep-alive|te|upgrade|expect|proxy-.*|(accept|content|transfer)-(encoding|length)|{URL_HEADER}"
)
_SECRET = re.compile(r"auth|key|token|secret|cookie|signature|password")
# These differ between calls that ask the same.
_VOLATILE = re.compile(
    r"x-stainless-.*|x-goog-api-client|user-agent|accept.*|sec-fetch-.*|trace(parent|state)|baggage|sentry-trace"
    r"|.*(request|trace|span|correlation)-?id|x-(b3|datadog|amz|server)-.*|date"
)
_SHORTEST_KEY = 8
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")


def end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    """The headers that are passed on. A name can occur more than once."""
    return [(name, value) for name, value in headers.items() if not _NOT_FORWARDED.fullmatch(name.lower())]


class Destination(NamedTuple):
    url: str
    # With names in lower case.
    headers: Mapping[str, str]

    @classmethod
    def of(cls, url: str, headers: Mapping[str, str]) -> "Destination":
        own, parts = {name.lower(): value for name, value in end_to_end(headers)}, urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        if login:
            url = parts._replace(netloc=host).geturl()
            own.setdefault("authorization", f"Basic {b64encode(unquote(login).encode()).decode()}")
        return cls(url, own)

    @property
    def fingerprint(self) -> str:
        """Of the headers and the query, as far as they can change an answer."""
        return digest(sorted(f for f in self._named_values if not (_SECRET.search(f[0]) or _VOLATILE.fullmatch(f[0]))))

    def without_keys(self, text: str) -> str:
        """A key may stand in the program's code, where nothing else knows of it."""
        for name, value in self._named_values:
            if _SECRET.search(name) and len(key := value.rpartition(" ")[2]) >= _SHORTEST_KEY:
                text = text.replace(key, "***")
        return text

    def key_variables(self, environment: Mapping[str, str]) -> list[str] | None:
        """The names of the variables that hold the request's key. None if it has no key."""
        keys = {value.rpartition(" ")[2] for name, value in self._named_values if _SECRET.search(name)} - {""}
        return sorted(name for name, value in environment.items() if value in keys) if keys else None

    @property
    def _named_values(self) -> list[tuple[str, str]]:
        return [*self.headers.items(), *parse_qsl(urlsplit(self.url).query)]


class UpstreamReply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class Upstream:
    """One for each worker."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment, self._proxy_for = environment, cache(self._http_proxy)
        self._session: aiohttp.ClientSession | None = None
        self._waiting: dict[str, Destination] = {}
        self._latest: dict[Hashable, Destination] = {}
        # By ticket, when the attempt that is with the provider was sent.
        self._sent_at: dict[str, float] = {}

    @classmethod
    def of(cls, context: WorkerContext) -> "Upstream":
        if cls not in context.shared:
            context.shared[cls] = upstream = cls(context.environment)
            context.resources.push_async_callback(upstream.aclose)
        return context.shared[cls]  # type: ignore[no-any-return]

    @contextmanager
    def holding(self, address: Hashable, ticket: str, destination: Destination) -> Iterator[Callable[[], float]]:
        """Keeps a request's address and key here, while the driver decides whether it is to be sent.

        Gives a function that tells for how many seconds the request has waited, before its attempt if it has one now.
        """
        self._waiting[ticket] = self._latest[address] = destination
        began = time.monotonic()
        try:
            yield lambda: self._sent_at.get(ticket, time.monotonic()) - began
        finally:
            self._waiting.pop(ticket, None)

    @contextmanager
    def sending(self, address: Hashable, ticket: str) -> Iterator[Destination]:
        # A health check repeats a call that the program no longer waits for.
        if not (destination := self._waiting.get(ticket) or self._latest.get(address)):
            raise CallError(Fault.UNAVAILABLE, "the worker that had this call's key was lost")
        self._sent_at[ticket] = time.monotonic()
        try:
            yield destination
        finally:
            self._sent_at.pop(ticket, None)

    async def send(self, method: str, destination: Destination, body: bytes) -> UpstreamReply:
        """Raises `CallError` if no reply arrives. A redirect is not followed: the program did not name that address."""
        import aiohttp
        from yarl import URL

        if self._session is None:
            named = filter(None, map(self._environment.get, _CERTIFICATE_VARIABLES))
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=_trusted(frozenset(named))),
                timeout=aiohttp.ClientTimeout(),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        url = URL(destination.url, encoded=True)
        proxy = self._proxy_for(url.scheme, url.host)
        options = {"headers": destination.headers, "allow_redirects": False, "proxy": proxy}
        try:
            async with self._session.request(method, url, data=body or None, **options) as reply:  # type: ignore[arg-type]
                return UpstreamReply(reply.status, reply.headers, await reply.read())
        except aiohttp.ClientSSLError as error:
            raise CallError(
                Fault.FATAL,
                f"no secure connection to {url.host} ({error.os_error}). If your program trusts a certificate of its "
                "own, name it in SSL_CERT_FILE. If it presents one, set `record: false` under `target`.",
            ) from None
        except aiohttp.ClientError as error:
            failure = network_error(error)
            raise CallError(failure.fault, destination.without_keys(failure.message)) from None

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    def _http_proxy(self, scheme: str, host: str) -> str | None:
        """aiohttp would read the environment in a thread for every request, and knows nothing of `.env`."""
        from urllib import request

        named = {name.lower(): value for name, value in sorted(self._environment.items())}
        if not (proxy := named.get(f"{scheme}_proxy")):
            return None if request.proxy_bypass(host) else request.getproxies().get(scheme)
        if request.proxy_bypass_environment(host, {"no": named.get("no_proxy", "")}):  # type: ignore[attr-defined]
            return None
        return proxy if "://" in proxy else f"http://{proxy}"


@cache
def _trusted(paths: frozenset[str]) -> ssl.SSLContext:
    """What the SDKs trust, and the certificates that the user has named for any client. Each file takes about 40 ms."""
    import httpx2

    context = httpx2.create_ssl_context(trust_env=False)
    for path in paths:
        with suppress(OSError):
            context.load_verify_locations(path)
    return context
