"""A worker: it runs whole rollouts, and sends the calls that the gateway has admitted.

The same class runs in a Ray actor and, with no Ray, in the driver.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from evaltune.agents.answer import Agent
from evaltune.agents.tools import ToolFailedError
from evaltune.gateway.connections import Connections, Send, Setup
from evaltune.gateway.ledger import reply_hash
from evaltune.metrics.judges.judge import VerdictTracker
from evaltune.metrics.scorecard import Scorecard
from evaltune.metrics.scored import Scored
from evaltune.models.calls import Call, MeteredCaller, Reply
from evaltune.rollouts.jobs import (
    RESULT,
    BuildIndex,
    Delivery,
    Fetch,
    Finished,
    MakeCall,
    ReportBatch,
    Result,
    Rollout,
    StudyTrial,
    SyncJournal,
)
from evaltune.spec.candidate import Candidate
from evaltune.tasks import SharedTasks, together
from evaltune_cluster.objects import Packed, from_store, pack, unpack
from evaltune_cluster.pool import Place

if TYPE_CHECKING:
    from evaltune_cluster.studies import StudyStorage

_AGENTS_KEPT = 64


class RemoteCaller(MeteredCaller):
    """The `Caller` of a rollout. Each call is looked up or reserved by the driver's gateway."""

    def __init__(self, job: Rollout | BuildIndex, place: Place, connections: Connections) -> None:
        super().__init__()
        self._job, self._ask, self._number_of = job, place.ask_driver, connections.number_of
        # Each call of this rollout alone, with its key in the ledger.
        self.made: list[tuple[Call, str]] = []
        self.replies: dict[str, str] = {}

    async def _reply(self, call: Call) -> Reply:
        fields = call.payload, call.role, call.variant, call.shared, call.leaner, call.settings
        request = MakeCall(self._job.number, self._number_of(call.service), fields)
        reply, key = await self._ask((self._job.runner, request))
        self.replies[key] = reply_hash(reply)
        if not call.shared:
            self.made.append((call, key))
        return reply  # type: ignore[no-any-return]


class Worker:
    def __init__(self, setup: Setup, place: Place) -> None:
        self._place, self._connections = place, Connections(setup, place)
        self._fetched, self._loading = SharedTasks(_AGENTS_KEPT), asyncio.Lock()
        self._indexes: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._storages: dict[str | int, StudyStorage] = {}
        # This worker's share of each trial: its calls, its first start and its last end.
        self._shares: dict[Hashable, dict[str, float]] = {}
        self._jobs: dict[type, Callable[[Any], Awaitable[Any]]] = {
            Send: self._connections.send,
            Rollout: self._roll_out,
            BuildIndex: self._build_index,
            ReportBatch: self._report,
        }

    async def prepare(self) -> str | None:
        return await self._connections.prepare()

    async def run(self, job: Send | Rollout | BuildIndex | ReportBatch) -> Any:
        return await self._jobs[type(job)](job)

    async def aclose(self) -> None:
        await self._fetched.aclose()
        for storage in self._storages.values():
            storage.close()
        await self._connections.aclose()

    async def _roll_out(self, job: Rollout) -> Finished:
        started, candidates, case = time.time(), job.candidates, job.case
        if trial := job.trial:
            read = partial(self._storage(job.runner, trial).params, trial.id)
            params = await self._fetched.get((job.runner, trial.id), read)
            patch = {**candidates[-1].patch, **{path: params[path] for path in trial.paths}}
            candidates = (*candidates[:-1], Candidate(patch))
        agents: list[Agent] = [await self._fetch(job, candidate) for candidate in candidates]
        scorecard: Scorecard = await self._fetch(job, None)
        *callers, judges = (RemoteCaller(job, self._place, self._connections) for _ in range(len(agents) + 1))
        # Going first helps with a drifting provider, so the sides take turns.
        step = -1 if job.swapped else 1
        work = [agent.answer(case, caller) for agent, caller in zip(agents, callers, strict=True)]
        answers = (await together(work[::step]))[::step] if len(work) > 1 else [await work[0]]
        tracker = VerdictTracker(judges)
        if job.order is None:
            scores = [Scored(case, answered, {}) for answered in answers]
        elif len(answers) > 1:
            scores = list(await scorecard.score_pair(case, answers[0], answers[1], tracker, job.order))
        else:
            scores = [await scorecard.score(case, answers[0], tracker)]
        for scored, own in zip(scores, callers, strict=True):
            scored.usd, scored.seconds, scored.agent_bill, scored.bill = (
                own.bill.list_usd,
                own.seconds,
                own.bill,
                own.bill,
            )
            if any(answer.failure for answer in scored.answers):
                scored.failed_replies = tuple(key for _, key in own.made[-1:])
            elif scored.failure:
                scored.failed_replies = tuple(key for call, key in judges.made if call.role == "grader")
            scored.case = None  # type: ignore[assignment]
        if judges.bill.calls:
            scores[-1].bill = scores[-1].bill.plus(judges.bill)
        if trial:
            share = self._shares.setdefault((job.runner, trial.id), {"jobs": 0, "start": started})
            share.update(jobs=share["jobs"] + len(callers[-1].made) + len(judges.made), end=time.time())
        unanswered = {id(call) for calls in tracker.undecided.values() for call in calls}
        keys = [key for call, key in judges.made if id(call) in unanswered]
        replies = {key: found for caller in (*callers, judges) for key, found in caller.replies.items()}
        return RESULT.dump_json(Result(scores, keys)), replies

    async def _fetch(self, job: Rollout, candidate: Candidate | None) -> Any:
        async def fetch() -> Any:
            delivery: Delivery = await self._place.ask_driver((job.runner, Fetch(candidate, job.number)))
            await self._connections.learn_of(delivery.services)
            if not isinstance(delivery.value, Packed):
                return delivery.value
            async with self._loading:
                indexes = {name: await self._index(name, reference) for name, reference in delivery.indexes.items()}
            return unpack(
                delivery.value, lambda name: indexes[name] if name in indexes else self._connections.service(name)
            )

        return await self._fetched.get((job.runner, candidate and candidate.id), fetch)

    async def _index(self, name: str, reference: Packed) -> Any:
        if (index := self._indexes.get(name)) is None:
            stored = await asyncio.to_thread(from_store, reference)
            index = self._indexes[name] = unpack(stored, self._connections.service)
        return index

    async def _build_index(self, job: BuildIndex) -> Packed:
        await self._connections.learn_of(job.index.services)
        index = unpack(job.index.value, self._connections.service)
        # Each rollout that needs it then meets the same failure.
        with suppress(ToolFailedError):
            await index.build(RemoteCaller(job, self._place, self._connections))
        return pack(index, self._connections.name_of)

    async def _report(self, job: ReportBatch) -> None:
        share = self._shares.get((job.runner, job.trial.id))
        attributes = {f"worker:{self._place.name}": dict(share)} if share else {}
        await self._storage(job.runner, job.trial).update(job.trial.id, attributes, step=job.step)

    def _storage(self, runner: int, trial: StudyTrial) -> "StudyStorage":
        # The runs of a sweep share one pool of connections to a database.
        if (name := trial.url or runner) not in self._storages:
            from evaltune_cluster.studies import StudyStorage

            loop = asyncio.get_running_loop()

            async def ask(request: SyncJournal) -> Any:
                return await self._place.ask_driver((runner, request))

            def sync(records: list[dict[str, Any]], start: int | None) -> Any:
                return asyncio.run_coroutine_threadsafe(ask(SyncJournal(records, start)), loop).result()

            self._storages[name] = StudyStorage(trial.url or sync, trial.patience)
        return self._storages[name]
