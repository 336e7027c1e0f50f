"""Where jobs run: in the driver's own loop, or on Ray actors.

A job is one opaque call that the driver has already reserved and admitted, so a worker starts it at once.
Nothing here retries a job that may have started: only the driver knows whether it may be paid for again.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from cluster.tallies import Tallies

if TYPE_CHECKING:
    from cluster.studies import StudyStorage


class ClusterError(Exception):
    """The cluster or the study storage cannot be used. The message is meant for the user."""


class WorkerLostError(Exception):
    """The job's worker died, so the job may or may not have run."""


@dataclass(frozen=True)
class Place:
    """Where a worker finds itself."""

    name: str
    folders: Mapping[str, Path]
    remote: bool  # on a joined cluster, where `folders` are copies


@dataclass(frozen=True)
class Folder:
    """Files that workers need. `files` is called only if they must be shipped."""

    root: Path
    files: Callable[[], Iterable[Path]]


class Worker(Protocol):
    async def prepare(self) -> str | None:
        """Get ready; or say why this worker cannot work."""

    async def run(self, job: Any) -> Any:
        """Do one job. Failures are results: this never raises."""

    async def aclose(self) -> None: ...


MakeWorker = Callable[[Place], Worker]


class Pool(Protocol):
    @property
    def size(self) -> int:
        """The number of live workers."""

    async def run(self, job: Any, *, trial: int | None = None, thread: str | None = None) -> Any:
        """Run a job on the least-loaded worker, and count it toward the storage's trial id `trial`.

        Jobs of one `thread` go to the same worker instead, unless workers come or go.
        Raises WorkerLostError if that worker dies, and ClusterError once there has been no worker for
        `patience` seconds. Cancelling the call cancels the job.
        """

    async def report(self, storage: StudyStorage, trials: Sequence[int]) -> None:
        """Have each worker record its share of `trials` as their attribute `worker:<name>`. Never fails."""

    async def aclose(self) -> None: ...


async def open_pool(
    recipe: Callable[[bool], Awaitable[MakeWorker]],
    *,
    workers: int | None,
    address: str | None,
    folders: Mapping[str, Folder],
    patience: float,
    notify: Callable[[str], None],
) -> Pool:
    """Start workers and return once they are prepared.

    `workers=0` needs no Ray. None means one for each CPU, and at most four on a machine.
    `recipe` is told whether the workers are remote, which shows only once Ray is joined. What it returns may
    hold secrets: it travels only in a method call.
    """
    if workers == 0:
        place = Place("driver", {name: folder.root for name, folder in folders.items()}, remote=False)
        make_worker = await recipe(place.remote)
        return await _InProcess.open(make_worker(place), place.name, notify)

    from cluster.fleet import Fleet

    fleet = Fleet(workers=workers, patience=patience, notify=notify)
    try:
        await fleet.open(recipe, address, folders)
    except BaseException:
        await fleet.aclose()
        raise
    return fleet


class _InProcess:
    size = 1

    def __init__(self, worker: Worker, name: str, notify: Callable[[str], None]) -> None:
        self._worker = worker
        self._tallies = Tallies(name)
        self._notify = notify
        self._warned = False

    @classmethod
    async def open(cls, worker: Worker, name: str, notify: Callable[[str], None]) -> _InProcess:
        try:
            if problem := await worker.prepare():
                raise ClusterError(problem)
        except BaseException:
            await worker.aclose()
            raise
        return cls(worker, name, notify)

    async def run(self, job: Any, *, trial: int | None = None, thread: str | None = None) -> Any:
        return await self._tallies.count(trial, self._worker.run(job))

    async def report(self, storage: StudyStorage, trials: Sequence[int]) -> None:
        try:
            await asyncio.to_thread(storage.annotate, self._tallies.key, self._tallies.of(trials))
        except ClusterError as error:
            if not self._warned:
                self._warned = True
                self._notify(f"{error} The search is not affected.")

    async def aclose(self) -> None:
        await self._worker.aclose()
