"""Runs calls in processes or threads, so that a call that crashes or hangs fails and the others do not.

Calls share one host. If it dies or freezes, nobody can tell which call did it, so all of them are
interrupted, not failed, and each gets a host of its own the next time.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from evaltune.gateway.stopwatch import Stopwatch
from evaltune.models.calls import CallError, Fault
from evaltune.user_code.hosts import FunctionHost

_SECONDS_TO_IMPORT = 300.0
_SECONDS_TO_ANSWER_A_PING = 1.0


class ImportNeedsGatewayError(Exception):
    """The module calls a model as it is imported, which can be paid for only as part of a case."""


class ProcessPool:
    def __init__(
        self, new_host: Callable[[], FunctionHost], max_isolated: int, advice: Callable[[str], str] = lambda _: ""
    ) -> None:
        """`advice` gives the words that follow the cause, when a host does not start."""
        self._new_host, self._advice = new_host, advice
        self._shared: FunctionHost | None = None
        self._starting = asyncio.Lock()
        self._isolated = asyncio.Semaphore(max_isolated)
        self._idle: list[FunctionHost] = []
        self._hosts: set[FunctionHost] = set()
        self._closing: set[asyncio.Task[None]] = set()
        # The inputs that were running when a host crashed or hung.
        self._suspects: set[str] = set()
        # Set once the code is seen to need a process for each call.
        self.isolates_all = False

    async def run(
        self, request: Mapping[str, Any], subject: str, timeout: float, stopwatch: Stopwatch, *, alone: bool
    ) -> dict[str, Any]:
        """`timeout` starts when the call does, and not while it waits for a host."""
        alone = alone or self.isolates_all or subject in self._suspects
        async with self._single(request) if alone else self._sharing(request) as host:
            result = await _ask(host, {**request, "alone": alone}, timeout, stopwatch)
            if result is not None and "died" not in result:
                self._suspects.discard(subject)
                return result | {"seconds": stopwatch.seconds}
            self._suspects.add(subject)
            # Only a host that has ended is rid of a call that hangs.
            host.retired = True
            if result is not None:
                fault = Fault.CRASH if alone else Fault.INTERRUPTED
                raise CallError(fault, f"its process {result['died']}")
            frozen = not alone and await _ask(host, {}, _SECONDS_TO_ANSWER_A_PING, Stopwatch()) is None
            raise CallError(Fault.INTERRUPTED if frozen else Fault.TIMEOUT, f"no answer within {timeout:g} s")

    async def aclose(self) -> None:
        await asyncio.gather(*(host.aclose() for host in self._hosts), *self._closing)

    @asynccontextmanager
    async def _sharing(self, request: Mapping[str, Any]) -> AsyncIterator[FunctionHost]:
        async with self._starting:
            if self._shared is None or self._shared.retired:
                self._shared = await self._start(request)
            host = self._shared
        host.calls += 1
        try:
            yield host
        finally:
            host.calls -= 1
            if host.retired and not host.calls:
                self._close(host)

    @asynccontextmanager
    async def _single(self, request: Mapping[str, Any]) -> AsyncIterator[FunctionHost]:
        async with self._isolated:
            self._idle = [host for host in self._idle if not host.retired]
            host = self._idle.pop() if self._idle else await self._start(request)
            try:
                yield host
            except BaseException:
                host.retired = True
                self._close(host)
                raise
            self._idle.append(host)

    async def _start(self, request: Mapping[str, Any]) -> FunctionHost:
        self._hosts.add(host := self._new_host())
        try:
            async with asyncio.timeout(_SECONDS_TO_IMPORT):
                result = await host.start(request)
        except TimeoutError:
            result = {"died": f"took more than {_SECONDS_TO_IMPORT:g} s"}
        if result:
            self._close(host)
            if "deferred" in result:
                raise ImportNeedsGatewayError
            if "raised" in result:
                cause = message_of(result["raised"])
            else:
                cause = result.get("unusable") or f"its process {result['died']}"
            raise CallError(Fault.FATAL, f"importing it failed: {cause}{self._advice(cause)}")
        return host

    def _close(self, host: FunctionHost) -> None:
        self._hosts.discard(host)
        self._closing.add(task := asyncio.create_task(host.aclose()))
        task.add_done_callback(self._closing.discard)


def message_of(raised: Mapping[str, Any]) -> str:
    return str(raised["message"]) + (f" ({raised['place']})" if raised["place"] else "")


async def _ask(
    host: FunctionHost, request: Mapping[str, Any], timeout: float, stopwatch: Stopwatch
) -> dict[str, Any] | None:
    with suppress(TimeoutError):
        async with stopwatch.limited(timeout):
            return await host.request(request)
    return None
