"""`optimize`: one run, from the agent file to its folder of results."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import Any, Self

from evaltune.errors import InputError
from evaltune.events import Events
from evaltune.gateway.gateway import Gateway
from evaltune.report.journal import Journal, announce_settled
from evaltune.report.pages import write_reports
from evaltune.report.run_folder import EVENTS, RunFolder, finished_at, finishing_now, numbered
from evaltune.run.announcements import announce_end, announce_start, explain_new_run
from evaltune.run.caps import Allotment, History, Request
from evaltune.run.checks.preflight import least_run_budget, likely_gate_cases, require_run_budget, run_warnings
from evaltune.run.checks.unread import require_reads
from evaltune.run.files import RunFiles
from evaltune.run.full_pass import checked_runner
from evaltune.run.identity import Changes, Identity, repeats_work
from evaltune.run.judges.monitor import JudgeMonitor
from evaltune.run.kept_split import kept_split
from evaltune.run.listeners import listeners
from evaltune.run.options import Options
from evaltune.run.project import Project
from evaltune.run.proposers import Proposers
from evaltune.run.result import RunResult
from evaltune.run.session import (
    SweepSlot,
    new_gateway,
    open_fleet,
    reporting_errors,
    unchanged,
    using,
)
from evaltune.run.supervisor import PausedError, supervised
from evaltune.search.context import Context
from evaltune.search.loop import Search
from evaltune.search.planner import BudgetPlanner
from evaltune.search.suspect_labels import AnswerTally
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.paths import Location
from evaltune.spec.space import Space
from evaltune.spec.stored import MANIFEST


class Run:
    """Building one checks all that can be checked for free."""

    allotment: Allotment

    def __init__(
        self,
        file: AgentFile,
        options: Options,
        custom_proposer: Any = None,
        matrix: Mapping[Location, Any] | None = None,
    ) -> None:
        """`matrix` holds the values that a sweep has laid over `file`."""
        self.options, self._custom, self._matrix = options, custom_proposer, matrix or {}
        self.project, self.space = Project(file), Space.of(file)
        if not (self.space.original or custom_proposer or matrix):
            raise InputError(
                f"{file.source}: there is nothing to tune. Add axes, such as\n"
                "  evaluations:\n    optimizer:\n      axes: {textual: [{path: instructions.inline}]}"
            )
        self.identity = Identity(self.project, self.space, custom_proposer)
        options.storage.fetch([self.project.spec.name], self.identity.fingerprint)
        self.kept_split = kept_split(self.project, self.identity.fingerprint, options.output)
        self.split_like(self)
        # What has changed since the agent's last run, if this is a new one.
        self._last: tuple[RunFolder, Changes] | None = None

    def split_like(self, other: "Run") -> None:
        """Splits the suite with the seed of `other`, and with the split that it keeps unless one is written."""
        search = self.project.search
        settings = {"seed": other.project.search.seed, "split": search.split or other.kept_split}
        self.splits = self.project.suite.split(search.model_copy(update=settings))

    def allotted(self) -> Self:
        """Finds the folder that the command means, and takes on the caps that hold there."""
        options, identity = self.options, self.identity
        history = History(Request.of("run", self.project.file, options), options.output)
        taken, following = numbered(options.output, identity.fingerprint, MANIFEST)
        same = (folder for folder in taken if unchanged(RunFolder.open(folder.path), identity.codes))
        # A damaged run is in no other run's way.
        with suppress(InputError):
            if (last := history.last) and last.manifest:
                self._last = last, identity.changes_since(last)
        if not options.fresh and (folder := next(same, None)):
            self.allotment = history.resume(folder, following)
        else:
            same_work = bool(self._last and repeats_work(*self._last, self.project.file))
            self.allotment = history.start(following, fresh=options.fresh, same_work=same_work)
        if (project := self.project.under(self.allotment.caps)) is not self.project:
            self.project, self.identity = project, Identity(project, self.space, self._custom)
        return self

    async def execute(self, slot: SweepSlot | None = None) -> RunResult:
        """Starts, resumes, or reads back. With a `slot`, it may raise `PausedError`."""
        folder = slot.folder if slot else self.allotted().allotment.folder
        resumed = bool(folder.manifest)
        if not resumed:
            await require_run_budget(self.project, self.splits)
            if self._last and self._last[1].reach_answers:
                self.allotment.require(await least_run_budget(self.project, self.splits))
        project, storage = self.project, self.options.storage
        with ExitStack() as stack:
            if slot:
                stack.enter_context(folder.locked())
            supervisor = slot.supervisor if slot else stack.enter_context(supervised(self.allotment, storage, project))
            events = Events(stack.enter_context(listeners(project.file, self.options)), folder.read_rows(EVENTS))
            caps = {} if slot else self.allotment.caps
            with (
                supervisor.following(folder, events, "run", project.spec.name, [project], caps),
                reporting_errors(events),
            ):
                if (stored := folder.summary) is None:
                    await self._work(folder, events, slot, resumed=resumed)
                elif not slot:
                    self.allotment.save_lowered(storage)
                summary = folder.summary
                assert summary
                self._files(folder).follow_edits(summary)
                if not (folder.path / "report.md").exists():
                    write_reports(folder)
                announce_end(events, folder, summary)
        return RunResult(folder.path, summary, finished_at(stored) if stored else None)

    async def _work(self, folder: RunFolder, events: Events, slot: SweepSlot | None, *, resumed: bool) -> None:
        project, splits, options = self.project, self.splits, self.options
        async with AsyncExitStack() as stack:
            fleet = slot.fleet if slot else await stack.enter_async_context(open_fleet([project], options, events))
            if not resumed:
                for warning in run_warnings(project, splits, await likely_gate_cases(project, splits)):
                    events.notice(warning, warning=True)
                # A missing key or package must leave no run behind.
                await fleet.ready()
            self._files(folder).write_start(splits, self.identity.parts, self.space.original, options.other_settings)
            events.listeners.insert(0, Journal(folder))
            codes = self.identity.codes
            opened = slot.gateway(events) if slot else new_gateway(fleet, self.allotment, options, events, codes)
            gateway = await stack.enter_async_context(using(opened))
            announce_start(gateway, folder, project, splits, slot, resumed=resumed)
            if self._last and not resumed:
                explain_new_run(events, *self._last, fresh=options.fresh)
            if not slot:
                self.allotment.explain(events)
            try:
                await self._search(folder, gateway, stack.enter_context(ExitStack()), slot)
            except PausedError:
                # Answers on their way are paid for, however long they take.
                await gateway.settled()
                raise

    def _files(self, folder: RunFolder) -> RunFiles:
        return RunFiles(folder, self.project, self._matrix)

    async def _search(self, folder: RunFolder, gateway: Gateway, resources: ExitStack, slot: SweepSlot | None) -> None:
        planner, sharing = (slot.planner, slot.runs_at_a_time) if slot else (BudgetPlanner, 1)
        project, spec, splits = self.project, self.project.search, self.splits
        proposers = Proposers(project, folder.path, gateway, resources)
        if proposers.storage:
            await proposers.storage.wait_until_up()
        # A proposer of the user's own may change any setting.
        tuned = [*map(project.file.locate, self.space.original), *self._matrix, *[("model",)] * bool(self._custom)]
        runner = checked_runner(project, gateway, proposers.storage, tuned)
        await require_reads(project, self.space, splits.train, runner, gateway)
        judging = JudgeMonitor(project, splits, runner, gateway)
        original, in_flight = dict(self.space.original), project.spec.execution.parallel_test_cases
        tally = AnswerTally(runner, splits.train, project.scorecard)
        context = Context(
            spec=spec,
            splits=splits,
            original=original,
            loss=project.scorecard.loss,
            min_delta=await judging.start(),
            rollouts=tally,
            planner=planner(
                gateway.budget, gateway.ledger, splits, spec, in_flight, self.identity.fingerprint, sharing
            ),
            ledger=gateway.ledger,
            events=gateway.events,
            report_batch=runner.report,
            after_cycle=judging.after_cycle,
        )
        finding = await Search(context, proposers.build(context, original, self._custom)).run()
        await judging.finish(finding.cycles)
        await gateway.settled()
        # Before the results, because a run that has them is never opened again.
        await gateway.deployments.restore()
        gateway.ledger.commit()
        announce_settled(gateway.events, gateway.ledger)
        more = {"judges": judging.as_json(), "minutes": gateway.budget.paid.minutes, **finishing_now()}
        carried = gateway.budget.carried
        more["carried"] = {"calls": int(carried.calls), "usd": carried.usd, "tokens": int(carried.tokens)}
        self._files(folder).write_results(finding, context, tally.suspects(finding.lead.candidate), more)
