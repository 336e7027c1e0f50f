"""Where jobs run: in the driver's own loop, or on Ray actors. A job can make requests of the driver as it runs.

Nothing here repeats a job that may have started: only the driver knows whether it may be paid for again.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from evaltune_cluster.objects import Packed
from evaltune_cluster.rate_shares import RateUsage


@dataclass(frozen=True)
class Place:
    """Where a worker finds itself."""

    name: str
    folders: Mapping[str, Path]
    remote: bool  # on a joined cluster, where `folders` are copies
    ask_driver: Callable[[Any], Awaitable[Any]]


@dataclass(frozen=True)
class Folder:
    """Files that workers need. `files` is called only if they must be shipped."""

    root: Path
    files: Callable[[], Iterable[Path]]


class PoolWorker(Protocol):
    async def prepare(self) -> str | None:
        """Get ready; or say why this worker cannot work."""

    async def run(self, job: Any) -> Any: ...

    async def aclose(self) -> None: ...


WorkerFactory = Callable[[Place], PoolWorker]
# Takes a worker's request, and what stands for that worker in `Pool.run`.
Serve = Callable[[Any, Hashable], Awaitable[Any]]


class Pool(Protocol):
    # Whether jobs and responses are handed over as they are. Otherwise they are pickled.
    in_process: bool
    # Whether it has joined a cluster, which other drivers may use too.
    remote: bool

    @property
    def size(self) -> int:
        """The number of live workers."""

    async def run(self, job: Any, worker: Hashable = None) -> Any:
        """Runs a job on `worker` if that is alive, and otherwise on the least loaded one.

        On a `remote` pool, a job that is a `functools.partial` is simply called in the worker's process.
        Raises WorkerLostError if the worker dies, and ClusterError once there has been no worker for
        `max_wait` seconds. Cancelling the call cancels the job.
        """

    async def store(self, value: Packed) -> Packed:
        """Puts it in Ray's object store, and gives a small reference for `objects.from_store`."""

    async def rate_shares(self, usage: RateUsage) -> Mapping[str, float]:
        """Reports this driver's use of each rate limit to the cluster, and gives its share of each."""

    async def aclose(self) -> None: ...
