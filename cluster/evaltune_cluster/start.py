"""Starts a pool: on Ray, or in the driver's own loop."""

import os
import sys
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any

from evaltune_cluster.errors import ClusterError
from evaltune_cluster.pool import Folder, Place, Pool, PoolWorker, Serve, WorkerFactory


async def open_pool(
    get_factory: Callable[[bool], Awaitable[WorkerFactory]],
    serve: Serve,
    *,
    workers: int | None,
    address: str | None,
    folders: Mapping[str, Folder],
    max_wait: float,
    notify: Callable[[str], None],
) -> Pool:
    """Start workers and return once they are prepared.

    `workers=0` needs no Ray. None means one for each CPU, and at most four on a machine.
    `get_factory` is told whether the workers are remote, which shows only once Ray is joined. What it returns may
    hold secrets: it travels only in a method call.
    """
    pool: Any
    if workers == 0:
        pool = _InProcess()
    else:
        from evaltune_cluster.actor_pool import ActorPool

        pool = ActorPool(workers=workers, address=address, max_wait=max_wait, notify=notify)
    try:
        await pool.open(get_factory, serve, folders)
    except BaseException:
        await pool.aclose()
        raise
    return pool  # type: ignore[no-any-return]


def starts_own_ray(address: str | None) -> bool:
    """If so, the workers will have this process's environment."""
    joined = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return not joined and (address or os.environ.get("RAY_ADDRESS") or "local") == "local"


class _InProcess:
    size, in_process, remote = 1, True, False
    _worker: PoolWorker | None = None

    async def open(
        self, get_factory: Callable[[bool], Awaitable[WorkerFactory]], serve: Serve, folders: Mapping[str, Folder]
    ) -> None:
        roots = {name: folder.root for name, folder in folders.items()}
        self._worker = (await get_factory(False))(Place("driver", roots, False, lambda request: serve(request, None)))
        if problem := await self._worker.prepare():
            raise ClusterError(problem)

    async def run(self, job: Any, worker: Hashable = None) -> Any:
        assert self._worker
        return await self._worker.run(job)

    async def aclose(self) -> None:
        if self._worker:
            await self._worker.aclose()
