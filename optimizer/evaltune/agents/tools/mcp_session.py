"""A worker's session with an MCP server, through the official SDK."""

import asyncio
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self, TextIO, cast

import httpx2
import orjson
from dotenv import dotenv_values
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types import CallToolResult, EmbeddedResource, TextContent, TextResourceContents

from evaltune.errors import InputError
from evaltune.models.calls import CallError, Fault
from evaltune.models.http_faults import network_error, status_error
from evaltune.spec.identity import digest
from evaltune.spec.schema.tools import McpSpec
from evaltune.spec.variables import expand_text

# npx and uvx download the server first.
_LEAST_SECONDS_TO_START = 120
_HEALTH_CHECK_SECONDS = 5
_MAX_ISOLATED = 4
_MOST_PAGES = 100
_STDERR_BYTES_KEPT = 500
# The SDK reads these itself: they carry a protocol error, or say that a session has ended.
_PROTOCOL_STATUSES = (400, 404, 405, 406, 415, 422)

# Failures are reported as values, and the SDK's tracebacks would only repeat them on the terminal.
logging.getLogger("mcp").addHandler(logging.NullHandler())

Connect = Callable[[TextIO], AbstractAsyncContextManager[Any]]


class _McpSession:
    """The SDK's contexts must be left by the task that entered them, so one task holds them."""

    def __init__(self, connect: Connect) -> None:
        self._stderr_tail = ""
        self._log = cast(TextIO, tempfile.TemporaryFile("a+"))  # noqa: SIM115
        self._client: asyncio.Future[Client | Exception] = asyncio.get_running_loop().create_future()
        self._ending = asyncio.Event()
        self._holder = asyncio.create_task(self._hold(connect))

    @property
    def ended(self) -> bool:
        return self._ending.is_set()

    async def client(self) -> Client:
        if isinstance(client := await asyncio.shield(self._client), Exception):
            raise client
        return client

    def stderr_tail(self) -> str:
        if not self._log.closed:
            end = os.lseek(self._log.fileno(), 0, os.SEEK_END)
            os.lseek(self._log.fileno(), max(0, end - _STDERR_BYTES_KEPT), os.SEEK_SET)
            self._stderr_tail = os.read(self._log.fileno(), _STDERR_BYTES_KEPT).decode(errors="replace").strip()
        return self._stderr_tail

    async def aclose(self) -> None:
        self._ending.set()
        if not self._client.done():
            self._client.set_result(ConnectionAbortedError("the server was stopped as it started"))
            self._holder.cancel()
        await asyncio.wait([self._holder])

    async def _hold(self, connect: Connect) -> None:
        try:
            async with Client(connect(self._log), validate_tool_results=False) as client:
                self._client.set_result(client)
                await self._ending.wait()
        except Exception as error:
            if not self._client.done():
                self._client.set_result(error)
        finally:
            self._ending.set()
            self.stderr_tail()
            self._log.close()


class McpConnection:
    def __init__(self, connect: Connect, spec: McpSpec) -> None:
        self._connect, self._local, self._seconds = connect, spec.transport == "stdio", spec.request_timeout
        self._session = _McpSession(connect)
        self._checking, self._isolated = asyncio.Lock(), asyncio.Semaphore(_MAX_ISOLATED)
        # Calls that have brought down a server of their own.
        self._crashing_calls: set[str] = set()

    @classmethod
    async def open(cls, spec: McpSpec, environment: Mapping[str, str], folder: Path | None, where: str) -> Self:
        local = spec.transport == "stdio"
        connect = _process(spec, environment, folder, where) if local else _remote(spec, environment, where)
        connection = cls(connect, spec)
        try:
            await connection._client(connection._session)
        except CallError as error:
            keys = "`command`, `args` and `env`" if local else "`url`, `transport` and `headers`"
            raise InputError(f"{where}: the MCP server cannot be used ({error.message}). Check {keys}.") from None
        except asyncio.CancelledError:
            await connection.aclose()
            raise
        return connection

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        if (name := digest(payload)) not in self._crashing_calls:
            if self._session.ended:
                self._session = _McpSession(self._connect)
            session = self._session
            try:
                return await self._ask(session, payload)
            except CallError:
                if not (self._local and session.ended):
                    raise
        # Any call in flight may have crashed the server. Each gets one of its own, so only that call fails again.
        async with self._isolated:
            session = _McpSession(self._connect)
            try:
                return await self._ask(session, payload)
            except CallError:
                self._crashing_calls.add(name)
                raise
            finally:
                await session.aclose()

    async def aclose(self) -> None:
        await self._session.aclose()

    async def _client(self, session: _McpSession) -> Client:
        seconds = max(self._seconds, _LEAST_SECONDS_TO_START)
        try:
            return await asyncio.wait_for(session.client(), seconds)
        except Exception as error:
            await session.aclose()
            raise self._explained(error, session, seconds) from None

    async def _ask(self, session: _McpSession, payload: Mapping[str, Any]) -> dict[str, Any]:
        client = await self._client(session)
        try:
            async with asyncio.timeout(self._seconds):
                if "tool" in payload:
                    return await _call(client, payload["tool"], dict(payload["arguments"]))
                return {"tools": await _list(client)}
        except Exception as error:
            async with self._checking:
                shared = session is self._session
                if shared and not (session.ended or await _is_alive(client, self._seconds)):
                    await session.aclose()
            raise self._explained(error, session, self._seconds) from None

    def _explained(self, error: BaseException, session: _McpSession, seconds: float) -> CallError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return CallError(Fault.TIMEOUT, f"no answer within {seconds:g} s")
        if self._local:
            return CallError(Fault.CRASH, ": ".join(filter(None, [str(error), session.stderr_tail()])))
        cause = error.__cause__ if isinstance(error, MCPError) and error.__cause__ else error
        return cause.call_error if isinstance(cause, _StatusError) else network_error(cause)


async def _is_alive(client: Client, seconds: float) -> bool:
    try:
        await asyncio.wait_for(client.list_tools(cache_mode="bypass"), min(seconds, _HEALTH_CHECK_SECONDS))
    except Exception as error:
        # A server that is throttling us still holds the session.
        return isinstance(error.__cause__, _StatusError)
    return True


class _StatusError(httpx2.RequestError):
    """The SDK would hand a 429 or a 503 to the model as the tool's own error, and so to the score."""

    def __init__(self, response: httpx2.Response) -> None:
        super().__init__(f"HTTP {response.status_code}", request=response.request)
        status = response.status_code
        self.call_error = (
            CallError(Fault.FATAL, f"HTTP {status}: the server refused the `headers`")
            if status in (401, 403)
            else status_error(status, response.reason_phrase, response.headers, metered=False)
        )


async def _raise_for_outages(response: httpx2.Response) -> None:
    if response.request.method == "POST" and response.is_error and response.status_code not in _PROTOCOL_STATUSES:
        raise _StatusError(response)


def _process(spec: McpSpec, environment: Mapping[str, str], folder: Path | None, where: str) -> Connect:
    """Beside its own variables, the server gets only the SDK's few, such as PATH and HOME."""
    assert spec.command and folder
    variables: dict[str, str] = {}
    if spec.env_file:
        if not (path := folder / spec.env_file).is_file():
            raise InputError(f"{where}.env_file: there is no file {path}. Add it, or use `env` with ${{VAR}}.")
        variables = {name: value or "" for name, value in dotenv_values(path, encoding="utf-8-sig").items()}
    variables |= {name: expand_text(text, environment, f"{where}.env") for name, text in spec.env.items()}
    if spec.config:
        variables["MCP_CONFIG"] = orjson.dumps(spec.config).decode()
    server = StdioServerParameters(
        command=spec.command, args=spec.args, env=variables, cwd=folder, encoding=spec.encoding
    )
    return partial(stdio_client, server)


def _remote(spec: McpSpec, environment: Mapping[str, str], where: str) -> Connect:
    url = spec.url or ""
    headers = {name: expand_text(text, environment, f"{where}.headers") for name, text in spec.headers.items()}

    @asynccontextmanager
    async def streamable(_: TextIO) -> AsyncIterator[Any]:
        hooks = {"response": [_raise_for_outages]}
        async with (
            httpx2.AsyncClient(headers=headers, timeout=None, event_hooks=hooks) as http,
            streamable_http_client(
                url, http_client=http, terminate_on_close=spec.terminate_on_close, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    return streamable if spec.transport == "http" else lambda _: sse_client(url, headers)


async def _list(client: Client) -> list[dict[str, Any]]:
    tools, cursor = [], None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            break
    return [{"name": t.name, "description": t.description or "", "parameters": t.input_schema} for t in tools]


async def _call(client: Client, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        result = await client.call_tool(name, arguments)
    except (ConnectionClosedError, SessionNotFoundError):
        raise
    except MCPError as error:
        return {"text": error.message, "is_error": True}
    return {"text": _text(result), "is_error": bool(result.is_error)}


def _text(result: CallToolResult) -> str:
    parts = []
    for block in result.content:
        held = block.resource if isinstance(block, EmbeddedResource) else block
        if isinstance(held, TextContent | TextResourceContents):
            parts.append(held.text)
        else:
            parts.append(f"[{block.type}: {getattr(held, 'uri', 'not shown')}]")
    if not parts and result.structured_content is not None:
        return orjson.dumps(result.structured_content).decode()
    return "\n".join(parts)
