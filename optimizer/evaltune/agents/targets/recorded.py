"""Runs a target on a worker with its model calls recorded."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from evaltune.gateway.proxy.base_urls import base_urls, no_proxy
from evaltune.gateway.proxy.recording import Recording
from evaltune.gateway.proxy.route import ROUTE, Route
from evaltune.gateway.proxy.server import Proxy
from evaltune.models.calls import NESTED_CALLS, CallError, Connection, Fault, WorkerContext
from evaltune.spec.clipping import clipped

_LONGEST_HEAD_START = 10.0
_CHARS_KEPT = 4000
_REFUSAL_CHARS = 400


class RecordedConnection:
    def __init__(self, inner: Connection, proxy: Proxy, context: WorkerContext, *, hooked: bool, whole: bool) -> None:
        self._inner, self._proxy, self._context, self._hooked, self._whole = inner, proxy, context, hooked, whole
        self._base_urls = base_urls(context.environment)
        self._first_ended: asyncio.Event | None = None

    @classmethod
    async def of(cls, inner: Connection, context: WorkerContext, *, hooked: bool, whole: bool) -> "RecordedConnection":
        return cls(inner, await Proxy.of(context), context, hooked=hooked, whole=whole)

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        if self._first_ended is None:
            self._first_ended = asyncio.Event()
            try:
                return await self._send(payload, attempt)
            finally:
                self._first_ended.set()
        if self._hooked and not self._first_ended.is_set():
            # A thread that the first call starts and leaves running would pass for that call's while it serves others.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._first_ended.wait(), _LONGEST_HEAD_START)
        return await self._send(payload, attempt)

    async def _send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        own, environment = dict(payload), self._context.environment
        number, steps = own.pop(NESTED_CALLS), own.pop("steps", {})
        ask_driver = self._context.ask_driver
        assert ask_driver
        recording = Recording(
            lambda request: ask_driver((number, request)),
            self._proxy.upstream,
            steps,
            self._base_urls,
            environment,
            hooked=self._hooked,
            shortened=self._shortened,
            whole=self._whole,
        )
        with self._proxy.serving(recording) as url:
            variables = {name: f"{url}/{name}" for name in self._base_urls} | no_proxy(environment)
            route = Route(
                url, {name: (environment.get(name), new) for name, new in variables.items()}, recording.stopwatch
            )
            try:
                value = await self._inner.send({**own, ROUTE: route}, attempt)
            except CallError as error:
                _blame_refusal(error, recording.calls)
                failure = _disturbance(recording) or error
            else:
                if not (disturbance := _disturbance(recording)):
                    return value | _seen(recording, route)
                failure = disturbance
        # The steps show the Critic what led to a crash.
        failure.value = _seen(recording, route) if recording.calls else {}
        raise failure

    def _shortened(self, text: str) -> str:
        """Keys are masked first, because half of one would no longer be recognized."""
        if self._whole or len(text) <= _CHARS_KEPT:
            return text
        return clipped(self._context.redact({"text": text})["text"], _CHARS_KEPT)

    async def aclose(self) -> None:
        await self._inner.aclose()


def _blame_refusal(error: CallError, calls: Sequence[Mapping[str, Any]]) -> None:
    """A program that dies of a model's 400 may only show a traceback, and would die the same way again."""
    refusal = (calls[-1]["error"] or "") if calls else ""
    if error.fault in (Fault.CRASH, Fault.REJECTED) and refusal.startswith("HTTP 400:"):
        error.fault = Fault.REJECTED
        error.message = f"its call to {calls[-1]['model']} got {clipped(refusal, _REFUSAL_CHARS)} Then: {error.message}"


def _disturbance(recording: Recording) -> CallError | None:
    """Set if the program may have answered otherwise without the gateway, so that its answer must not be scored."""
    if recording.had_late_call:
        return CallError(
            Fault.FATAL,
            "it calls a model from a process that an earlier case started, so the call cannot be tied to its case. "
            "Use threads or a process for each case, or set `record: false` and a `cost_max` under `target`.",
        )
    if recording.given_up:
        return CallError(Fault.INTERRUPTED, "it timed out on a model call that had to wait. Give its client more time")
    return None


def _seen(recording: Recording, route: Route) -> dict[str, Any]:
    unseen = sorted(recording.unseen | route.unseen)
    return {"calls": recording.calls, "unseen": unseen, "made_requests": route.made_requests}
