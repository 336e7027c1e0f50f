"""Holds a folder for a command, tells others how the work stands, and stops it when one of them asks."""

import asyncio
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from uuid import uuid4

from evaltune.errors import EvaltuneError, InputError, StopRequestedError
from evaltune.events import Events
from evaltune.report.run_folder import RunFolder
from evaltune.report.status import Status
from evaltune.report.sweep_folder import SWEEP_SHAPE, SWEEP_SUMMARY
from evaltune.run.caps import RAY_UPLOADS, Allotment, is_finished
from evaltune.run.project import Project
from evaltune.storage.file_store import FileStore
from evaltune.storage.output import Output
from evaltune.storage.status import RunStatus, State, stored_status, this_user, write_status
from evaltune.storage.stop_requests import StopRequests

_LOCAL_SECONDS, _REMOTE_SECONDS = 0.5, 2.0


class PausedError(Exception):
    """A run has used up what its sweep has granted so far. Unlike a cap, this leads to no verdict."""


class _Work:
    """One run, sweep or command, while this process is at it."""

    def __init__(self, folder: RunFolder, status: RunStatus, events: Events) -> None:
        self.folder, self.status, self._events = folder, status, events
        self._task, self._progress = asyncio.current_task(), Status()
        self.stopped_by: str | None = None
        self.active = True
        if status.job == "run":
            events.listeners.append(self._progress.update)

    def save(self) -> None:
        status = self.status
        spent = self._events.spent() or {"calls": status.calls, "usd": status.usd}
        stage = self._progress.stage if status.job == "run" and status.state == "running" else None
        self.status = replace(status, updated=time.time(), stage=stage, calls=int(spent["calls"]), usd=spent["usd"])
        # A full disk is reported by the ledger.
        with suppress(OSError):
            write_status(self.folder.path, self.status)

    def stop(self, sender: str) -> None:
        """From any thread. It ends as after Ctrl-C."""

        def cancel() -> None:
            if self._task and self.active and self.stopped_by is None:
                self.stopped_by = sender
                self._task.cancel()

        if self._task:
            self._task.get_loop().call_soon_threadsafe(cancel)

    def ended(self, error: BaseException | None) -> None:
        if error is None:
            summary = self.folder.summary or self.folder.read_json(SWEEP_SUMMARY, SWEEP_SHAPE)
            self.status = self.status.with_result(summary) if summary else replace(self.status, state="finished")
        elif isinstance(error, PausedError):
            self.status = replace(self.status, state="waiting")
        else:
            cause = type(error).__name__ if isinstance(error, Exception) else "Interrupted."
            message = str(error.args[0]) if isinstance(error, EvaltuneError) else cause
            state: State = "failed" if isinstance(error, InputError) else "stopped"
            self.status = replace(self.status, state=state, error=message)
        self.save()


class Supervisor:
    def __init__(self, folder: RunFolder, output: Output, account: str) -> None:
        self._folder, self._output, self._account, self._process = folder, output, account, uuid4().hex
        self._requests = StopRequests(output.store, output.name_of(folder.path), self._process)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._work: list[_Work] = []
        self._senders: dict[str, str] = {}

    @contextmanager
    def following(
        self,
        folder: RunFolder,
        events: Events,
        job: str,
        name: str,
        projects: Sequence[Project],
        caps: Mapping[str, float],
    ) -> Iterator[None]:
        """Around the work on the held folder, or on one run inside it."""
        if job == "run" and is_finished(folder):
            yield
            return
        earlier = stored_status(FileStore(folder.path.parent), folder.run_id)
        status = RunStatus(
            job=job,
            name=name,
            user=this_user(),
            host=socket.gethostname(),
            process=self._process,
            agents=sorted({project.spec.name for project in projects}),
            account=self._account,
            caps=caps,
            calls=earlier.calls if earlier else 0,
            usd=earlier.usd if earlier else 0.0,
        )
        work, failure = _Work(folder, status, events), None
        with self._lock:
            self._work.append(work)
            work.save()
        try:
            if sender := self._senders.get(folder.run_id):
                raise _stopped(folder, sender)
            yield
        except BaseException as error:
            failure, task = error, asyncio.current_task()
            if work.stopped_by and task and not task.uncancel() and isinstance(error, asyncio.CancelledError):
                raise (failure := _stopped(folder, work.stopped_by)) from None
            raise
        finally:
            work.active = False
            with self._lock:
                self._work.remove(work)
                work.ended(failure)

    @contextmanager
    def running(self) -> Iterator[None]:
        # A thread, because the loop can be busy for seconds, and silence looks like death.
        thread = threading.Thread(target=self._watch, name="supervisor", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closed.set()
            if self._senders:
                self._requests.clear()

    def _watch(self) -> None:
        while not self._closed.wait(_REMOTE_SECONDS if self._output.store.is_remote else _LOCAL_SECONDS):
            with self._lock:
                for work in self._work:
                    work.save()
            self._senders |= self._requests.received()
            with self._lock:
                for work in self._work:
                    if sender := self._senders.get(work.folder.run_id):
                        work.stop(sender)


@contextmanager
def supervised(allotment: Allotment, output: Output, project: Project) -> Iterator[Supervisor]:
    if allotment.request.job in ("run", "sweep") and RAY_UPLOADS in output.path.resolve().parts:
        raise InputError(
            f"{output.path} lies in Ray's copy of the project, which Ray deletes with the results. "
            "Add -o with a URL such as s3://bucket/results, or with an absolute path on a lasting disk."
        )
    supervisor = Supervisor(allotment.folder, output, allotment.account.id)
    max_outage = project.spec.execution.max_outage
    with output.holding(allotment.folder, max_outage, allotment.others), supervisor.running():
        yield supervisor


def _stopped(folder: RunFolder, sender: str) -> StopRequestedError:
    return StopRequestedError(f"{sender} stopped {folder.run_id}.")
