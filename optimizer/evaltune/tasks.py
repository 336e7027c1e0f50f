"""Small additions to asyncio."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


async def together(work: Sequence[Awaitable[T]]) -> list[T]:
    """Like `gather`, but an error ends the rest first. Unlike a task group, it raises that error itself."""
    tasks = [asyncio.ensure_future(item) for item in work]
    gathered = asyncio.gather(*tasks)
    try:
        # Awaited directly, it would pass a cancellation on. The second one, below, would then be taken for a second
        # Ctrl-C, and drop the answers in flight.
        await asyncio.wait([gathered])
        return gathered.result()
    except BaseException:
        gathered.add_done_callback(lambda done: done.exception())
        await _cancel(tasks)
        raise


async def in_daemon_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Like `asyncio.to_thread`, but Ctrl-C does not wait for it."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work(*arguments))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


class SharedTasks:
    """Does each piece of work once for all who ask, and keeps the results that were used last. No failure is kept."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._tasks: dict[Hashable, asyncio.Future[Any]] = {}

    async def get(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        task = self._tasks.pop(key, None)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = asyncio.ensure_future(work())
        self._tasks[key] = task
        if len(self._tasks) > self._most:
            del self._tasks[next(iter(self._tasks))]
        result: T = task.result() if task.done() else await asyncio.shield(task)
        return result

    async def aclose(self) -> None:
        await _cancel(list(self._tasks.values()))


async def _cancel(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
