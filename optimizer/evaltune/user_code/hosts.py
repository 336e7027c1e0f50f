"""Where the user's function runs: a child process, or threads of this one."""

import asyncio
import itertools
import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from evaltune.gateway.proxy.base_urls import no_proxy
from evaltune.models.wire import PAID_PATHS, RECORDED_PATHS
from evaltune.user_code.interpreter import activated
from evaltune.user_code.standalone import audit, http_hooks
from evaltune.user_code.standalone.engine import Engine

_SCRIPT = Path(__file__).with_name("standalone") / "start.py"
_MAX_REPLY_BYTES = 2**28
_SECONDS_TO_EXIT = 2.0
_HOOKED_PATHS = (RECORDED_PATHS, PAID_PATHS)

# Grows by what the code was seen to use.
Seen = list[tuple[str, str]]


class FunctionHost:
    """Each request gets `{"value": ...}`, `{"raised": ...}`, or `{"died": how}`."""

    def __init__(self, seen: Seen) -> None:
        self._seen = seen
        self.calls = 0
        # It takes no more calls.
        self.retired = False

    async def start(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """`request` is the one that it is started for. Gives nothing if all is well."""
        return {}

    async def request(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """An empty request is a ping."""
        raise NotImplementedError

    async def aclose(self) -> None:
        self.retired = True


class ProcessHost(FunctionHost):
    def __init__(
        self,
        module: str,
        folder: Path,
        environment: Mapping[str, str],
        python: Path | None,
        seen: Seen,
        *,
        hooked: bool,
    ) -> None:
        """Without `python`, it runs in evaltune's own. It is `hooked` if a recorded target lives in the module."""
        super().__init__(seen)
        self._module, self._folder, self._python, self._hooked = module, folder, python, hooked
        environment = {**environment, **no_proxy(environment)} if hooked else environment
        self._environment = activated(python, environment) if python else environment
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._process: asyncio.subprocess.Process | None = None
        self._reading: asyncio.Task[None] | None = None
        self._death: dict[str, Any] = {}

    async def start(self, request: Mapping[str, Any]) -> dict[str, Any]:
        try:
            self._process = await self._spawn()
        except OSError as error:
            return {"unusable": error.strerror}
        self._reading = asyncio.create_task(self._read(self._process))
        gateway = request["gateway"] and {"url": request["gateway"]["url"] + "/import"}
        settings = {
            "paths": self._hooked and _HOOKED_PATHS,
            "gateway": gateway,
            "may_defer": request["payload"].get("may_defer"),
        }
        assert self._process.stdin
        self._process.stdin.write(orjson.dumps(settings) + b"\n")
        return await self._reply_to(0)

    async def _spawn(self) -> asyncio.subprocess.Process:
        return await asyncio.create_subprocess_exec(
            # -B writes no __pycache__.
            *(self._python or sys.executable, "-B", _SCRIPT, self._module, sys.executable if self._python else ""),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            cwd=self._folder,
            env=self._environment,
            limit=_MAX_REPLY_BYTES,
            # Out of reach of the terminal's Ctrl-C, so that answers on their way still arrive.
            start_new_session=True,
        )

    async def request(self, request: Mapping[str, Any]) -> dict[str, Any]:
        assert self._process and self._process.stdin
        if self._death:
            return self._death
        number = next(self._numbers)
        self._process.stdin.write(orjson.dumps({**request, "number": number}) + b"\n")
        return await self._reply_to(number)

    async def aclose(self) -> None:
        self.retired = True
        if self._process and self._process.stdin and self._reading:
            self._process.stdin.close()
            try:
                await asyncio.wait([self._reading], timeout=_SECONDS_TO_EXIT)
            finally:
                if not self._reading.done():
                    kill_group(self._process)
            await self._reading

    async def _reply_to(self, number: int) -> dict[str, Any]:
        self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            return await self._waiting[number]
        finally:
            del self._waiting[number]

    async def _read(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout
        # A reply that is too long, or torn by a crash.
        with suppress(ValueError, TypeError):
            async for line in process.stdout:
                number, result, seen = orjson.loads(line)
                self._seen += map(tuple, seen)
                if (waiter := self._waiting.get(number)) and not waiter.done():
                    waiter.set_result(result)
        self.retired = True
        kill_group(process)
        await process.stdout.read()
        self._death = {"died": how_it_ended(await process.wait())}
        for waiter in self._waiting.values():
            if not waiter.done():
                waiter.set_result(self._death)


class ThreadHost(FunctionHost):
    # Engines outlive a run, because an async client stays bound to the loop that first used it.
    _spare: list[Engine] = []  # noqa: RUF012

    def __init__(self, root: str, seen: Seen) -> None:
        super().__init__(seen)
        self._audit = audit.Audit(root)
        self._engine = self._spare.pop() if self._spare else Engine()

    async def request(self, request: Mapping[str, Any]) -> dict[str, Any]:
        loop = asyncio.get_running_loop()
        results: asyncio.Queue[dict[str, Any]] = asyncio.Queue()

        def done(result: dict[str, Any]) -> None:
            # A call that hung can end after its run.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(results.put_nowait, result)

        if request:
            if request["gateway"]:
                http_hooks.install(*_HOOKED_PATHS)
            payload = orjson.loads(orjson.dumps(request["payload"]))
            token = audit.current.set(self._audit)
            self._engine.submit(request["function"], {**request, "payload": payload}, done)
            audit.current.reset(token)
        else:
            self._engine.ping(done)
        try:
            return await results.get()
        finally:
            self._seen += self._audit.take()

    async def aclose(self) -> None:
        if not self.retired:
            self._spare.append(self._engine)
        self.retired = True


def kill_group(process: asyncio.subprocess.Process) -> None:
    """Ends a process that leads its own session, and all that it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def how_it_ended(status: int) -> str:
    return f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
