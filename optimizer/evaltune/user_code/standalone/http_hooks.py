"""Sends the model calls of the user's code to the gateway, whichever HTTP client makes them.

The hooks sit where a client is about to use the network. So they catch a client that was built at import or with an
address of its own, and leave alone one whose transport is a mock. A client's time-outs are lifted for these calls,
because the gateway has its own, and may have to wait for a rate limit.
"""

from __future__ import annotations

import copy
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping
from functools import cache, wraps
from importlib.machinery import ModuleSpec
from typing import Any
from urllib.parse import urlsplit

from .attribution import follow_threads, owner

_URL_HEADER = "x-evaltune-url"
# Of `Popen.__init__`, with `self`.
_ARGUMENTS_BEFORE_ENV = 11


@cache
def install(recorded_paths: str, paid_paths: str) -> None:
    """Both are regular expressions. Libraries that are not loaded yet get their hook when they are."""
    hooks = _Hooks(re.compile(recorded_paths), re.compile(f"{recorded_paths}|{paid_paths}"))
    by_module: dict[str, Callable[[Any], None]] = {
        "httpx": hooks.httpx,
        "httpx2": hooks.httpx,
        "aiohttp": hooks.aiohttp,
        "requests": hooks.requests,
        "urllib.request": hooks.urllib,
        "http.client": hooks.http_client,
        "subprocess": hooks.subprocess,
        "multiprocessing.spawn": hooks.spawn,
    }
    follow_threads()
    for name in by_module.keys() & sys.modules.keys():
        by_module.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(by_module))


class _AfterImport:
    def __init__(self, hooks: dict[str, Callable[[Any], None]]) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._hooks:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec and spec.loader:
            spec.loader = loader = copy.copy(spec.loader)
            execute = loader.exec_module

            def executing(module: Any) -> None:
                execute(module)
                self._hooks[name](module)

            loader.exec_module = executing
        return spec  # type: ignore[no-any-return]


def _replacing(holder: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The replacement takes the original as its first argument."""

    def replace(replacement: Callable[..., Any]) -> None:
        original = getattr(holder, name)
        setattr(holder, name, wraps(original)(lambda *args, **keywords: replacement(original, *args, **keywords)))

    return replace


class _Hooks:
    def __init__(self, recorded: re.Pattern[str], paid: re.Pattern[str]) -> None:
        self._recorded, self._paid = recorded, paid

    def _gateway_for(self, method: str, url: str) -> str | None:
        """None for a request that goes its own way."""
        if method.upper() != "POST" or not self._recorded.search(urlsplit(url).path):
            self._note(method, url)
            return None
        call = owner(required=True)
        return call.url() if call else None

    def _note(self, method: str, url: str) -> None:
        if call := owner(required=False):
            call.made_requests = True
            if method.upper() == "POST" and (paid := self._paid.search(urlsplit(url).path)):
                call.unseen.add(paid[0])

    def httpx(self, httpx: Any) -> None:
        by_thread = threading.local()

        def of_this_loop() -> Any:
            """Cases run in threads that share the program's client, and a connection works in only one loop."""
            loop = sys.modules["asyncio"]._get_running_loop() if "asyncio" in sys.modules else None
            if getattr(by_thread, "loop", ()) is not loop:
                by_thread.loop = loop
                by_thread.transport = httpx.AsyncHTTPTransport(verify=False, limits=httpx.Limits())
            return by_thread.transport

        def rerouted(transport: Any, request: Any, kind: Any) -> tuple[Any, Any]:
            if not (gateway := self._gateway_for(request.method, url := str(request.url))):
                return transport, request
            if kind is httpx.AsyncHTTPTransport:
                transport = of_this_loop()
            elif "Proxy" in type(transport._pool).__name__:
                transport = vars(transport).setdefault("_evaltune_direct", kind(verify=False))
            headers = [*request.headers.raw, (_URL_HEADER.encode(), url.encode())]
            return transport, httpx.Request("POST", gateway, headers=headers, stream=request.stream)

        for kind, name in ((httpx.HTTPTransport, "handle_request"), (httpx.AsyncHTTPTransport, "handle_async_request")):
            _replacing(kind, name)(lambda send, own, request, kind=kind: send(*rerouted(own, request, kind)))

    def aiohttp(self, aiohttp: Any) -> None:
        @_replacing(aiohttp.ClientSession, "_request")
        def _(send: Any, session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
            url = session._build_url(str_or_url)
            if not (gateway := self._gateway_for(method, str(url))):
                return send(session, method, str_or_url, **options)
            headers = session._prepare_headers(options.get("headers"))
            headers[_URL_HEADER] = str(url.update_query(options["params"]) if options.get("params") else url)
            changed = {"headers": headers, "params": None, "proxy": None, "timeout": aiohttp.ClientTimeout()}
            return send(session, method, gateway, **{**options, **changed})

    def requests(self, requests: Any) -> None:
        @_replacing(requests.adapters.HTTPAdapter, "send")
        def _(send: Any, adapter: Any, request: Any, *arguments: Any, **options: Any) -> Any:
            if not (gateway := self._gateway_for(request.method, request.url)):
                return send(adapter, request, *arguments, **options)
            rerouted = request.copy()
            rerouted.url, rerouted.headers[_URL_HEADER] = gateway, request.url
            response = send(adapter, rerouted, stream=options.get("stream", False))
            response.url, response.request = request.url, request
            return response

    def urllib(self, urllib: Any) -> None:
        @_replacing(urllib.OpenerDirector, "open")
        def _(send: Any, opener: Any, fullurl: Any, data: Any = None, *arguments: Any, **options: Any) -> Any:
            request = urllib.Request(fullurl) if isinstance(fullurl, str) else fullurl
            body = request.data if data is None else data
            method = "GET" if body is None else getattr(request, "method", None) or "POST"
            if not (gateway := self._gateway_for(method, request.full_url)):
                return send(opener, fullurl, data, *arguments, **options)
            headers = {**dict(opener.addheaders), **dict(request.header_items()), _URL_HEADER: request.full_url}
            return send(urllib.build_opener(urllib.ProxyHandler({})), urllib.Request(gateway, body, headers))

    def http_client(self, client: Any) -> None:
        """Under boto3 and urllib3, whose calls cannot be recorded."""

        @_replacing(client.HTTPConnection, "putrequest")
        def _(send: Any, connection: Any, method: str, url: str, *arguments: Any, **options: Any) -> Any:
            self._note(method, url)
            return send(connection, method, url, *arguments, **options)

    def subprocess(self, subprocess: Any) -> None:
        """A program that the code starts finds the gateway as a command does."""

        @_replacing(subprocess.Popen, "__init__")
        def _(start: Any, *arguments: Any, **options: Any) -> Any:
            given = os.environ if options.get("env") is None else options["env"]
            if len(arguments) <= _ARGUMENTS_BEFORE_ENV and (variables := _gateway_variables(given)):
                options["env"] = {**given, **variables}
            return start(*arguments, **options)

    def spawn(self, spawn: Any) -> None:
        """So does a process of `multiprocessing` that is not forked from this one, and has no hooks."""

        @_replacing(spawn, "get_preparation_data")
        def _(prepare: Any, name: str) -> Any:
            return {**prepare(name), "evaltune": _SetWhenUnpickled(_gateway_variables(os.environ))}


class _SetWhenUnpickled:
    def __init__(self, variables: dict[str, str]) -> None:
        self._variables = variables

    def __reduce__(self) -> tuple[Any, ...]:
        # The new process cannot import this module.
        return exec, ("import os; os.environ.update(variables)", {"variables": self._variables})


def _gateway_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """For a new process. Where the code has changed one, the gateway would forward to the wrong place."""
    call = owner(required=False)
    variables = call.gateway.get("variables", {}) if call and call.gateway else {}
    return {name: new for name, (old, new) in variables.items() if environment.get(name) == old}
