"""Works a sweep: rounds of runs until each has its verdict, then the final."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from evaltune.errors import EvaltuneError, InputError, RunStoppedError
from evaltune.events import Event, Events, SweepCompleted, SweepRunChanged
from evaltune.gateway.budget import NOTHING, Budget, Spend
from evaltune.gateway.fleet import Fleet
from evaltune.gateway.gateway import Gateway
from evaltune.gateway.ledger import LEDGER, Ledger
from evaltune.report.journal import Journal
from evaltune.report.run_folder import (
    EVENTS,
    RunFolder,
    earlier_ledgers,
    finished_at,
    finishing_now,
    swept_ledgers,
)
from evaltune.report.sweep_folder import SWEEP_SHAPE, SWEEP_SUMMARY, write_sweep_manifest
from evaltune.report.sweep_pages import write_sweep_results
from evaltune.report.sweep_progress import SweepProgress, sweep_progress
from evaltune.report.sweep_table import run_labels, run_row
from evaltune.run.listeners import telemetry, traced_job
from evaltune.run.options import BUDGET, Options
from evaltune.run.session import SweepSlot, open_fleet, reporting_errors, using
from evaltune.run.supervisor import PausedError, supervised
from evaltune.spec.stored import FORMAT
from evaltune.tasks import together
from evaltune.telemetry.sweep_source import SweepSource
from evaltune.user_code.dependencies import Dependencies
from evaltune.workflows.sweep.allocator import BudgetAllocator, RunAccount
from evaltune.workflows.sweep.final import Finalist, comparable_groups, pick, score_finalists
from evaltune.workflows.sweep.grant import Grant, SweepPlanner
from evaltune.workflows.sweep.matrix import read_sweep
from evaltune.workflows.sweep.preflight import allot, require_budget, runs_at_a_time
from evaltune.workflows.sweep.priority import TrainRecord
from evaltune.workflows.sweep.sharing import KeyLocks, SharingGateway, SharingLedger

_ACCOUNTS, _CAPS = "accounts", "caps"


class Sweep:
    _ledger: Ledger
    _fleet: Fleet
    _progress: SweepProgress

    def __init__(self, source: str | Path | Mapping[str, Any], options: Options) -> None:
        spec, entries, request = read_sweep(source, options)
        self._allotment = allotment = allot(spec.name or "", entries, request, options)
        if allotment.caps != request.caps:
            kept = {(*BUDGET, key): cap for key, cap in allotment.caps.items()}
            spec, entries, _ = read_sweep(source, replace(options, settings={**options.settings, **kept}))
        self._name, self._caps, self._options = spec.name or "", spec.budget.caps, options
        self._entries, self._labels = entries, run_labels([(e.agent, e.values) for e in entries])
        self._cells = [
            {"label": label, "run_id": entry.run_id, "agent": entry.agent, "values": entry.values, "error": entry.error}
            for label, entry in zip(self._labels, entries, strict=True)
        ]
        # Of the runs that are at work.
        self._grants: dict[str, Grant] = {}
        self._numbers = {entry.run_id: number for number, entry in enumerate(entries, 1) if entry.run}
        self._runs = {entry.run_id: entry.run for entry in entries if entry.run}
        self._own_caps = {entry.run_id: entry.caps for entry in entries}
        at_a_time = runs_at_a_time(next(iter(self._runs.values())).project.spec.execution.parallel_test_cases)
        self._parallel_runs, self._key_locks = asyncio.Semaphore(at_a_time), KeyLocks()
        searches = {name: run.project.search for name, run in self._runs.items()}
        self._allocator = BudgetAllocator(self._caps, searches, at_a_time, allotment.carried)
        self.folder = allotment.folder
        # When it finished, if it was only read back.
        self.stored_at: datetime | None = None

    async def execute(self) -> dict[str, Any]:
        folder, options = self.folder, self._options
        if (summary := folder.read_json(SWEEP_SUMMARY, SWEEP_SHAPE)) and summary["complete"]:
            self.stored_at = finished_at(summary)
            self._allotment.save_lowered(options.storage)
            return summary
        if not (folder.path / LEDGER).exists():
            await require_budget(self._allotment, self._allocator, list(self._runs.values()))
        projects = [run.project for run in self._runs.values()]
        with (
            supervised(self._allotment, options.storage, projects[0]) as self._supervisor,
            self._listening() as self._progress,
        ):
            events = self._progress.events
            following = self._supervisor.following(folder, events, "sweep", self._name, projects, self._caps)
            with following, reporting_errors(events), self._quiet_optuna():
                async with open_fleet(projects, options, events) as self._fleet:
                    if not (folder.path / LEDGER).exists():
                        # A missing key or package must leave no sweep behind.
                        await self._fleet.ready()
                    self._allotment.save()
                    self._manifest = write_sweep_manifest(folder, self._name, self._caps, self._cells)
                    events.listeners.insert(0, Journal(folder, [EVENTS]))
                    summary = await self._work(events)
                write_sweep_results(folder, summary)
                events.emit(SweepCompleted(run_id=folder.run_id, summary=summary))
        return summary

    @contextmanager
    def _listening(self) -> Iterator[SweepProgress]:
        variants = {entry.run_id: entry.variant for entry in self._entries}
        source = SweepSource(variants, lambda: self._paid.plus(self._allocator.carried))
        with sweep_progress(self._options.progress, self._options.on_event) as progress:
            warn = partial(progress.forward, self.folder.run_id)
            with telemetry(next(iter(self._runs.values())).project.file, [warn], source) as sent:
                progress.events.listeners[:0] = sent
                yield progress

    async def _work(self, events: Events) -> dict[str, Any]:
        options, allocator = self._options, self._allocator
        self._earlier = earlier_ledgers(options.output, self.folder.path)
        self._ledger = Ledger(
            self.folder.path / LEDGER, self._earlier, fresh=options.fresh, replica=options.storage.replica
        )
        with closing(self._ledger):
            self._own = Budget({}, self._ledger.spent()[0])
            self._open_accounts()
            events.spent = self._spent
            self._progress.started(self._manifest, self._paid)
            self._allotment.explain(events)
            for label, entry in zip(self._labels, self._entries, strict=True):
                if entry.error:
                    events.notice(f"{label} is left out: {entry.error}", warning=True)
            while due := allocator.next_round(self._own.paid):
                self._save_accounts()
                await together([self._continue_run(name) for name in due])
            if not allocator.named("finished"):
                stopped = allocator.named("stopped")
                error = allocator.accounts[(stopped or allocator.named("failed"))[0]].error
                raise (RunStoppedError if stopped else InputError)(f"No run finished. {error}")
        return await self._final(events)

    @property
    def _paid(self) -> Spend:
        """By the whole sweep, up to this moment."""
        paid = self._own.paid
        for name, account in self._allocator.accounts.items():
            at_work = self._grants.get(name)
            paid = paid.plus(account.lost.plus(at_work.paid if at_work else account.paid)._replace(minutes=0))
        return paid

    def _spent(self) -> dict[str, float]:
        return {"calls": int((paid := self._paid).calls), "usd": paid.usd}

    def _open_accounts(self) -> None:
        accounts = self._allocator.accounts
        saved = self._ledger.recall(_ACCOUNTS) or {}
        accounts |= {name: RunAccount.from_json(account) for name, account in saved.items()}
        again = ("stopped",) if self._allocator.named("due", "paused", "finished") else ("stopped", "failed")
        for name, account in accounts.items():
            if account.state in again or (account.state == "finished" and not self._run_folder(name).summary):
                account.state, account.error = "due", None
            self._read_ledger(name)
        if (caps := self._ledger.recall(_CAPS)) is not None:
            self._allocator.follow_caps(caps)
        for name in accounts:
            self._allocator.carry(name, self._allotment.carried_by(name))

    def _read_ledger(self, name: str) -> None:
        account = self._allocator.accounts[name]
        if (path := self.folder.path / name / LEDGER).exists():
            with closing(SharingLedger(path, (), self._ledger)) as ledger:
                account.paid, account.reused = ledger.spent()
        else:
            account.lost, account.paid, account.reused = account.spent, NOTHING, NOTHING

    def _run_folder(self, name: str) -> RunFolder:
        return RunFolder(self.folder.path / name)

    def _save_accounts(self) -> None:
        accounts = self._allocator.accounts
        self._ledger.remember(_ACCOUNTS, {name: account.as_json() for name, account in accounts.items()})
        self._ledger.remember(_CAPS, self._caps)
        self._ledger.commit()

    async def _continue_run(self, name: str) -> None:
        """Until the run ends, fails, or has used its grant."""
        run, account, number = self._runs[name], self._allocator.accounts[name], self._numbers[name]
        folder, train = self._run_folder(name), TrainRecord(run.project.search.goal)
        verdict = None

        def listen(event: Event) -> None:
            train(event)
            self._progress.forward(name, event)

        def open_gateway(events: Events) -> Gateway:
            sources = [*self._earlier, *swept_ledgers(self._options.output, folder.path)]
            dependencies = Dependencies(folder.path / LEDGER, run.identity.codes, sources)
            ledger = SharingLedger(folder.path / LEDGER, self._earlier, self._ledger)
            self._grants[name] = grant = self._allocator.budget(name, self._own_caps[name], self._own.paid.minutes)
            return SharingGateway(self._key_locks, self._fleet, ledger, grant, events, dependencies)

        run.options = replace(run.options, progress=None, on_event=listen)
        async with self._parallel_runs:
            try:
                result = await run.execute(
                    SweepSlot(
                        self._name,
                        self._supervisor,
                        folder,
                        self._fleet,
                        open_gateway,
                        self._allocator.parallel_runs,
                        SweepPlanner,
                        self._entries[number - 1].variant,
                        self._own_caps[name],
                    )
                )
                account.state, news = "finished", (verdict := result.verdict)
            except PausedError:
                account.state, news = "paused", f"paused, at {100 * train.standing:+.1f} points on train"
                news *= train.standing != account.train.standing or not account.short_of
            except Exception as error:
                account.state = "failed" if isinstance(error, InputError) else "stopped"
                account.error = str(error.args[0]) if isinstance(error, EvaltuneError) else repr(error)
                news = f"{account.state}: {account.error}"
        self._read_ledger(name)
        grant = self._grants.pop(name, None)
        if grant and account.state == "paused":
            self._allocator.pause(name, grant, train)
        self._save_accounts()
        money: dict[str, Any] = {"calls": int(account.spent.calls), "usd": account.spent.usd}
        changed = SweepRunChanged(run_id=name, state=account.state, verdict=verdict, error=account.error, **money)
        self._progress.events.emit(changed)
        if news:
            self._progress.events.notice(f"{number:>3} {self._labels[number - 1]}: {news}", warning=bool(account.error))

    async def _final(self, events: Events) -> dict[str, Any]:
        allocator = self._allocator
        summaries = {name: self._run_folder(name).summary for name in self._runs}
        finalists = [
            Finalist(name, self._runs[name], summary, self._own_budget_left(name))
            for name, summary in summaries.items()
            if summary
        ]
        stopped = allocator.named("stopped")
        taken = allocator.paid.plus(allocator.owed("stopped")).plus(allocator.carried)
        money = Budget(self._caps).caps.plus(taken._replace(minutes=0), -1)
        caps, groups = allocator.as_caps(money), comparable_groups(finalists)
        ledger = Ledger(self.folder.path / LEDGER, self._earlier, replica=self._ledger.replica)
        async with using(Gateway(self._fleet, ledger, Budget(caps, *ledger.spent()), events)) as final:
            first, name = finalists[0].run.project, f"{self.folder.run_id}-final"
            with traced_job(first.file, final, job="final", run_id=name, agent=first.spec.name, sweep=self._name):
                self._own, events.spent = final.budget, self._spent
                for done, group in enumerate(groups):
                    if "max_minutes" in caps:
                        # Each group gets an even part of the time that the ones before it have left.
                        minutes = caps["max_minutes"] - final.budget.paid.minutes
                        final.budget.held = Spend(minutes=max(0.0, minutes) * (1 - 1 / (len(groups) - done)))
                    # A run that is tried again later will need its part.
                    share = len(group) / (len(finalists) + len(stopped))
                    await score_finalists(group, final, money.times(share))
            paid, minutes = allocator.paid.plus(final.budget.paid), final.budget.paid.minutes
        scores = {finalist.run_id: finalist.as_json() for finalist in finalists if finalist.scores}
        rows = []
        for names, entry in zip(self._cells, self._entries, strict=True):
            account = allocator.accounts.get(entry.run_id) or RunAccount(NOTHING, "failed", error=entry.error)
            state = {"state": account.state, "error": account.error, "final": scores.get(entry.run_id)}
            money_used = {"calls": int(account.spent.calls), "usd": account.spent.usd}
            rows.append(names | state | money_used | run_row(summaries.get(entry.run_id), len(self._runs)))
        return {
            "format": FORMAT,
            "sweep": self._name,
            "complete": not stopped,
            **finishing_now(),
            "caps": self._caps,
            "calls": int(paid.calls),
            "usd": paid.usd,
            "minutes": minutes,
            "unpriced": sorted({n for run in self._runs.values() for n in run.project.catalog.unpriced}),
            "runs": rows,
            "picks": [found for group in groups if (found := pick(group))],
        }

    def _own_budget_left(self, name: str) -> Spend:
        return Budget(self._own_caps[name]).caps.plus(self._allocator.accounts[name].spent, -1)

    @contextmanager
    def _quiet_optuna(self) -> Iterator[None]:
        """Each run restores Optuna's logging as it ends, which would turn it on for those still working."""
        with ExitStack() as stack:
            if any(run.project.search.axes.numeric for run in self._runs.values()):
                from optuna import logging

                stack.callback(logging.set_verbosity, logging.get_verbosity())
                logging.set_verbosity(logging.ERROR)
            yield
