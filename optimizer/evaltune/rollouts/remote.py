"""The driver's side of rollouts that run on workers: it sends them out, and serves what they ask for."""

import itertools
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4
from weakref import WeakKeyDictionary

from evaltune.agents.answer import Agent
from evaltune.agents.tools.index import Index
from evaltune.errors import RunStoppedError
from evaltune.gateway.gateway import Gateway, Scope
from evaltune.metrics.metric import Order
from evaltune.metrics.scorecard import Scorecard
from evaltune.models.calls import Call
from evaltune.rollouts.jobs import (
    BuildIndex,
    Delivery,
    Fetch,
    Finished,
    MakeCall,
    ReportBatch,
    Rollout,
    StudyTrial,
    SyncJournal,
)
from evaltune.spec.candidate import Candidate
from evaltune.tasks import SharedTasks, together
from evaltune_cluster.errors import WorkerLostError
from evaltune_cluster.objects import Packed, pack

if TYPE_CHECKING:
    from evaltune_cluster.studies import StudyStorage

# More than a call that kills its worker needs to be blamed for it.
_MOST_LOST_WORKERS = 50
_INDEXES_KEPT = 16


@dataclass(slots=True)
class Progress:
    """Of a rollout that is under way."""

    scope: Scope
    # Those that it has asked for, by key.
    calls: dict[str, Call] = field(default_factory=dict)


class RemoteRollouts:
    def __init__(
        self,
        agent_for: Callable[[Candidate], Agent],
        scorecard: Scorecard,
        gateway: Gateway,
        study: "StudyStorage | None",
    ) -> None:
        self._agent_for, self._scorecard, self._gateway, self._study = agent_for, scorecard, gateway, study
        self._fleet = gateway.fleet
        self._id, self._numbers = self._fleet.register(self._serve), itertools.count(1)
        self.under_way: dict[int, Progress] = {}
        # The workers that have had a part in each trial since it was last reported.
        self._workers_of: dict[int, dict[Hashable, None]] = {}
        self._index_names: WeakKeyDictionary[Index, str] = WeakKeyDictionary()
        self._built = SharedTasks(_INDEXES_KEPT)

    async def run(
        self, candidates: tuple[Candidate, ...], progress: Progress, order: Order | None, *, swapped: bool = False
    ) -> Finished:
        """If its worker is lost it starts again, and finds the answers that had arrived."""
        scope, trial = progress.scope, None
        assert scope.case
        if studied := scope.study_trial:
            rest = {path: value for path, value in candidates[-1].patch.items() if path not in studied.paths}
            candidates, trial = (*candidates[:-1], Candidate(rest)), self._trial(studied.id, studied.paths)
        job = Rollout(self._id, next(self._numbers), scope.case, candidates, trial, order, swapped)
        result: Finished = await self._run(job, progress)
        return result

    async def report(self, trial: int, cases: int, loss: float) -> None:
        """After a batch. Each worker that took part writes its share, and the first also the loss so far."""
        assert self._study
        if not (workers := self._workers_of.pop(trial, None)):
            return await self._study.update(trial, {}, step=(cases, loss))
        jobs = [ReportBatch(self._id, self._trial(trial), None if n else (cases, loss)) for n in range(len(workers))]
        await together(list(map(self._persist, jobs, workers)))
        return None

    def _trial(self, number: int, paths: tuple[str, ...] = ()) -> StudyTrial:
        assert self._study
        return StudyTrial(number, self._study.url, self._fleet.execution.max_outage, paths)

    async def _run(self, job: Rollout | BuildIndex, progress: Progress) -> Any:
        self.under_way[job.number] = progress
        try:
            return await self._persist(job, None)
        finally:
            del self.under_way[job.number]

    async def _persist(self, job: Any, worker: Hashable) -> Any:
        await self._fleet.ready()
        for _ in range(_MOST_LOST_WORKERS):
            try:
                return await self._fleet.run_job(job, worker)
            except WorkerLostError as error:
                cause = str(error)
        raise RunStoppedError(f"One rollout has lost its worker {_MOST_LOST_WORKERS} times. {cause}")

    def _serve(self, request: MakeCall | Fetch | SyncJournal, worker: Hashable) -> Awaitable[Any]:
        if not isinstance(request, MakeCall):
            return self._deliver(request) if isinstance(request, Fetch) else self._sync(request)
        if not (progress := self.under_way.get(request.number)):
            raise RunStoppedError("The rollout has ended.")
        call, scope = Call(self._fleet.service(request.service), *request.fields), progress.scope
        if scope.study_trial:
            self._workers_of.setdefault(scope.study_trial.id, {})[worker] = None
        key = self._gateway.key(call, scope)
        # An index is known by its documents and settings, and needs no list of its many calls in each score.
        if not call.shared or call.role == "tool":
            progress.calls[key] = call
        return self._gateway.submit(key, call, scope, worker)

    async def _sync(self, request: SyncJournal) -> list[dict[str, Any]]:
        assert self._study
        return self._study.sync_journal(*request)

    async def _deliver(self, request: Fetch) -> Delivery:
        value = self._scorecard if request.candidate is None else self._agent_for(request.candidate)
        services = self._fleet.number_services()
        if self._fleet.in_process:
            return Delivery(value, {}, services)
        indexes: dict[str, Index] = {}

        def name_of(part: Any) -> Any:
            if not isinstance(part, Index):
                return self._fleet.name_of(part)
            indexes[name := self._index_names.setdefault(part, uuid4().hex)] = part
            return name

        packed = pack(value, name_of)
        scope = Scope(progress.scope.phase if (progress := self.under_way.get(request.phase_of)) else "baseline")
        stored = {
            name: await self._built.get(name, partial(self._build, index, scope)) for name, index in indexes.items()
        }
        return Delivery(packed, stored, services)

    async def _build(self, index: Index, scope: Scope) -> Packed:
        """On one worker, for all of them."""
        unbuilt = Delivery(pack(index, self._fleet.name_of), {}, self._fleet.number_services())
        return await self._fleet.store(
            await self._run(BuildIndex(self._id, next(self._numbers), unbuilt), Progress(scope))
        )
