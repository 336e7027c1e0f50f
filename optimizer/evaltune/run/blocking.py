"""Runs a command's coroutine to its end, from a script or from a notebook's running loop."""

import asyncio
import gc
import signal
import threading
import time
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_ECHO_SECONDS = 1.0


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """The SDKs and a large suite are millions of objects that stay, which the default would search again and again."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], 50_000))
    try:
        yield
    finally:
        gc.set_threshold(*before)


@_collecting_seldom()
def finish(work: Coroutine[Any, Any, T]) -> T:
    """Ctrl-C cancels the work and waits for it to tidy up."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _finish_in_thread(work)
    return asyncio.run(_deaf_to_echoes(work))


async def _deaf_to_echoes(work: Coroutine[Any, Any, T]) -> T:
    """`timeout` and `uv run` can pass one Ctrl-C on twice, and a second one would drop the answers in flight."""
    interrupt = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(interrupt):
        return await work
    heard: list[float] = []

    def hear(number: int, frame: FrameType | None) -> None:
        heard.append(time.monotonic())
        if len(heard) == 1 or heard[-1] - heard[0] > _ECHO_SECONDS:
            interrupt(number, frame)

    signal.signal(signal.SIGINT, hear)
    try:
        return await work
    finally:
        signal.signal(signal.SIGINT, interrupt)


def _finish_in_thread(work: Coroutine[Any, Any, T]) -> T:
    started: Future[asyncio.Task[T]] = Future()

    async def main() -> T:
        task = asyncio.ensure_future(work)
        started.set_result(task)
        return await task

    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(asyncio.run, main())
        try:
            return result.result()
        except KeyboardInterrupt:
            if not result.done():
                task = started.result()
                task.get_loop().call_soon_threadsafe(task.cancel)
            raise
