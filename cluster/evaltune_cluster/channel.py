"""Requests and responses in both directions, between the driver and one actor."""

import asyncio
import itertools
import pickle
import traceback
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from evaltune_cluster.errors import ClusterError, NotStartedError

HEARTBEAT_SECONDS = 1.0
REQUEST, RESPONSE, ERROR, CANCEL = range(4)

# Its kind, the number of the request, and its content. Plain tuples are the quickest to pickle.
Message = tuple[int, int, Any]


class MessageChannel:
    """One end. `post` queues a message for the other end, and `handle` serves that end's requests."""

    def __init__(self, post: Callable[[Message], None], handle: Callable[[Any], Awaitable[Any]]) -> None:
        self._post, self._handle = post, handle
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self.waiting: dict[int, asyncio.Future[Any]] = {}
        self._serving: dict[int, asyncio.Future[Any]] = {}

    async def request(self, content: Any) -> Any:
        """Raises what the other end's handler raised. Cancelling it cancels that handler."""
        number = next(self._numbers)
        response = self.waiting[number] = self._loop.create_future()
        self._post((REQUEST, number, content))
        try:
            return await response
        except asyncio.CancelledError:
            if self.waiting.pop(number, None):
                self._post((CANCEL, number, None))
            raise

    def receive(self, messages: Iterable[Message], *, too_late: bool = False) -> None:
        """Requests that come `too_late` are handed back, because their sender may have given this end up."""
        for kind, number, content in messages:
            if kind == RESPONSE:
                if (response := self.waiting.pop(number, None)) and not response.done():
                    response.set_result(content)
            elif kind == ERROR:
                self.fail(number, content)
            elif kind == CANCEL:
                if work := self._serving.pop(number, None):
                    work.cancel()
            elif too_late:
                self._post((ERROR, number, NotStartedError()))
            else:
                self._serve(number, content)

    def fail(self, number: int, error: BaseException) -> None:
        if (response := self.waiting.pop(number, None)) and not response.done():
            response.set_exception(error)

    def _serve(self, number: int, content: Any) -> None:
        try:
            work = self._serving[number] = asyncio.ensure_future(self._handle(content))
        except Exception as error:
            self._post((ERROR, number, _portable(error)))
        else:
            work.add_done_callback(partial(self._respond, number))

    def _respond(self, number: int, work: asyncio.Future[Any]) -> None:
        error = ClusterError("The work was cancelled.") if work.cancelled() else work.exception()
        if self._serving.pop(number, None):
            self._post((ERROR, number, _portable(error)) if error else (RESPONSE, number, work.result()))


def _portable(error: BaseException) -> BaseException:
    """A copy that can be pickled. A traceback cannot, so it goes along as a note."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return ClusterError(f"A worker failed: {type(error).__name__}: {error}")
    copy.__notes__ = ["".join(traceback.format_tb(error.__traceback__))]
    return copy
