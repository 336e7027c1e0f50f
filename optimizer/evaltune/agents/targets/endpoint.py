"""A target or deploy hook behind HTTP."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import orjson

from evaltune.agents.targets.non_answers import reports_failure
from evaltune.agents.targets.replies import parse, read_limited
from evaltune.errors import InputError, suggest
from evaltune.models.calls import CallError, Connection, Fault, Service, WorkerContext
from evaltune.models.http_faults import network_error, status_error
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.identity import digest
from evaltune.spec.paths import value_at
from evaltune.spec.schema.target import HttpSpec
from evaltune.spec.variables import expand_text
from evaltune.user_code.standalone.calling import shortened
from evaltune.user_code.standalone.config import Config
from evaltune.user_code.standalone.templates import filled_settings

_FIELDS = ("input", *Config.__annotations__)
_PLACEHOLDER = re.compile(r"\{\{\s*([\w.]+)\s*\}\}")
_MISSING = object()


@dataclass(frozen=True)
class Endpoint(Service):
    url: str = field(repr=False)
    # With `${VAR}` as written.
    headers: tuple[tuple[str, str], ...] = field(repr=False)
    body: bytes = field(repr=False)
    response_path: str | None
    where: str
    # Of all that shapes an answer, which a key does not.
    fingerprint: str

    @classmethod
    def of(cls, spec: HttpSpec, timeout: float, where: str, file: AgentFile) -> "Endpoint":
        body = orjson.dumps(spec.body)
        for name in _PLACEHOLDER.findall(body.decode()):
            if name.partition(".")[0] not in _FIELDS:
                raise InputError(f"{where}.body: there is no field '{name}'. {suggest(name, _FIELDS)}")
        fingerprint = digest(file.without_secrets({"url": spec.url, "body": spec.body}), spec.response_path)
        return cls(timeout, spec.url, tuple(spec.headers.items()), body, spec.response_path, where, fingerprint)

    @property
    def name(self) -> str:
        # Without the user and the query, which can hold a key.
        url = urlsplit(self.url)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"

    @property
    def identity(self) -> Any:
        return self.fingerprint

    async def open(self, context: WorkerContext) -> Connection:
        where = f"{self.where}.headers"
        headers = {name: expand_text(text, context.environment, where).strip() for name, text in self.headers}
        if broken := [name for name, text in headers.items() if not (name + text).isprintable()]:
            raise InputError(f"{where}: {broken[0]!r} holds a line break or another control character.")
        return _HttpConnection(self, headers)


class _HttpConnection:
    def __init__(self, endpoint: Endpoint, headers: Mapping[str, str]) -> None:
        import aiohttp

        self._endpoint, self._body = endpoint, orjson.loads(endpoint.body)
        self._errors = (aiohttp.ClientError, OSError)
        self._session = aiohttp.ClientSession(
            headers={"Content-Type": "application/json", **headers},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            # A session cookie would join one case to the next.
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        endpoint = self._endpoint
        payload = filled_settings(payload, payload["input"]) if "input" in payload else payload
        request = orjson.dumps(payload if self._body is None else _filled(self._body, {"files": [], **payload}))
        try:
            # A redirect could carry the headers to another host.
            async with self._session.post(endpoint.url, data=request, allow_redirects=False) as response:
                content = await read_limited(response.content)
        except self._errors as error:
            raise network_error(error) from None
        text = content.decode(response.charset or "utf-8-sig", errors="replace")
        if response.status in (401, 403, 404, 405) or 300 <= response.status < 400:
            key = "headers" if response.status in (401, 403) else "url"
            raise CallError(Fault.FATAL, f"HTTP {response.status}: {shortened(text)}\nCheck {endpoint.where}.{key}.")
        if response.status >= 400:
            raise status_error(response.status, text, response.headers, metered=False)
        # Only a deploy hook gets no input. Taken for a success, this would score one candidate as another.
        if "input" not in payload and reports_failure(text):
            raise CallError(Fault.ERROR_REPLY, f"HTTP {response.status}: {shortened(text)}")
        if not text.strip():
            return {"reply": None, "lacks": "a body"}
        if endpoint.response_path:
            return _narrowed(text, endpoint.response_path)
        return {"reply": parse(text.rstrip("\r\n"))}

    async def aclose(self) -> None:
        await self._session.close()


def _filled(template: Any, payload: Mapping[str, Any]) -> Any:
    """Fills in parsed values, so that no input can change the request's shape."""
    if isinstance(template, dict):
        return {key: _filled(value, payload) for key, value in template.items()}
    if isinstance(template, list):
        return [_filled(item, payload) for item in template]
    if not isinstance(template, str):
        return template

    def value(match: re.Match[str]) -> Any:
        if (found := value_at(payload, tuple(match[1].split(".")), _MISSING)) is _MISSING:
            raise CallError(Fault.FATAL, f"`body` names {match[0]}, which the agent file does not have.")
        return found

    def text(match: re.Match[str]) -> str:
        return found if isinstance(found := value(match), str) else orjson.dumps(found).decode()

    whole = _PLACEHOLDER.fullmatch(template)
    return value(whole) if whole else _PLACEHOLDER.sub(text, template)


def _narrowed(text: str, path: str) -> dict[str, Any]:
    steps = tuple(int(index) if index else key for index, key in re.findall(r"\[(\d+)\]|([^.\[\]]+)", path))
    try:
        reply = orjson.loads(text)
    except orjson.JSONDecodeError:
        reply = None
    if (answer := value_at(reply, steps, _MISSING)) is _MISSING:
        return {"reply": parse(text), "lacks": f"anything at response_path {path}"}
    return {"reply": (reply if isinstance(reply, dict) else {}) | {"output": answer}}
