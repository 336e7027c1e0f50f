"""`optimize`: one run, from the agent file to its folder of results."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, ExitStack
from typing import Any

from optimizer.agents.user_code.object_hash import object_hash
from optimizer.commands.judging import Judging
from optimizer.commands.listeners import listeners
from optimizer.commands.options import Options
from optimizer.commands.preflight import likely_gate_cases, require_run_budget, run_warnings
from optimizer.commands.project import Project
from optimizer.commands.proposers import Proposers, proposer_model
from optimizer.commands.run_events import announce_end, announce_start, explain_new_run
from optimizer.commands.run_files import RunFiles
from optimizer.commands.run_result import RunResult
from optimizer.commands.session import PausedError, Seat, open_dispatcher, open_fleet, reporting_errors
from optimizer.commands.unread import require_reads
from optimizer.errors import InputError
from optimizer.events import Events
from optimizer.report.journal import Journal, announce_settled
from optimizer.report.pages import write_reports
from optimizer.report.run_folder import EVENTS, RunFolder, choose_folder
from optimizer.rollouts.dispatcher import Dispatcher
from optimizer.rollouts.runner import Runner
from optimizer.search.allowance import Allowance
from optimizer.search.context import Context
from optimizer.search.loop import Search
from optimizer.spec.agent_file import AgentFile
from optimizer.spec.candidate import Candidate
from optimizer.spec.identity import digest
from optimizer.spec.paths import Location
from optimizer.spec.space import Space

_ID_CHARS = 12


class Run:
    """Building one checks all that can be checked for free."""

    def __init__(
        self,
        file: AgentFile,
        options: Options,
        custom_proposer: Any = None,
        matrix: Mapping[Location, Any] | None = None,
    ) -> None:
        """`matrix` holds the values that a sweep has laid over `file`."""
        self.options, self._custom, self._matrix = options, custom_proposer, matrix or {}
        self.project = project = Project(file)
        self.space = Space.of(file)
        if not (self.space.original or custom_proposer or matrix):
            raise InputError(
                f"{file.source}: there is nothing to tune. Add axes, such as\n"
                "  evaluations:\n    optimizer:\n      axes: {textual: [{path: instructions.inline}]}"
            )
        for patch in self.space.extremes:
            project.agent_for(Candidate(patch))
        proposer_model(project)
        self.parts = project.parts() | (
            {"proposer": object_hash(custom_proposer, ("begin", "ask", "tell"))} if custom_proposer else {}
        )
        self.fingerprint = digest(self.parts)[:_ID_CHARS]
        self.splits = project.suite.split(project.search)

    async def execute(self, seat: Seat | None = None) -> RunResult:
        """Starts, resumes, or reads back. With a `seat`, it may raise `PausedError`."""
        options, caps = self.options, self.project.search.budget.caps
        folder = seat.folder if seat else choose_folder(options.output, self.fingerprint, caps, fresh=options.fresh)
        resumed = bool(folder.manifest)
        if not resumed:
            await require_run_budget(self.project, self.splits)
        with folder.locked(), listeners(self.project.file, options) as heard:
            events = Events(heard, folder.read_rows(EVENTS))
            with reporting_errors(events):
                if folder.summary is None:
                    await self._work(folder, events, seat, resumed=resumed)
                summary = folder.summary
                assert summary
                self._files(folder).follow_edits(summary)
                if not (folder.path / "report.md").exists():
                    write_reports(folder)
                announce_end(events, folder, summary)
        return RunResult(folder.path, summary)

    async def _work(self, folder: RunFolder, events: Events, seat: Seat | None, *, resumed: bool) -> None:
        project, splits, options = self.project, self.splits, self.options
        async with AsyncExitStack() as stack:
            fleet = seat.fleet if seat else await stack.enter_async_context(open_fleet([project], options, events))
            if not resumed:
                for warning in run_warnings(project, splits, await likely_gate_cases(project, splits)):
                    events.notice(warning, warning=True)
                # A missing key or package must leave no run behind.
                await fleet.ready()
            self._files(folder).write_start(splits, self.parts, self.space.original)
            events.listeners.insert(0, Journal(folder))
            caps = project.search.budget.caps
            opening = open_dispatcher(fleet, folder.path, options, caps, events, self.fingerprint, seat)
            dispatcher = await stack.enter_async_context(opening)
            announce_start(dispatcher, folder, project, splits, sweep=seat.sweep if seat else None, resumed=resumed)
            if not (resumed or seat):
                explain_new_run(events, folder, options)
            try:
                await self._search(folder, dispatcher, stack.enter_context(ExitStack()))
            except PausedError:
                # Answers on their way are paid for, however long they take.
                await dispatcher.settled()
                raise

    def _files(self, folder: RunFolder) -> RunFiles:
        return RunFiles(folder, self.project, self._matrix)

    async def _search(self, folder: RunFolder, dispatcher: Dispatcher, resources: ExitStack) -> None:
        project, spec, splits = self.project, self.project.search, self.splits
        proposers = Proposers(project, folder.path, dispatcher, resources)
        await require_reads(project, self.space, splits.train, dispatcher)
        judging = Judging(project, splits, dispatcher)
        original, in_flight = dict(self.space.original), project.spec.execution.parallel_test_cases
        context = Context(
            spec=spec,
            splits=splits,
            original=original,
            loss=project.scorecard.loss,
            min_delta=await judging.start(),
            rollouts=Runner(project.agent_for, project.scorecard, dispatcher, spec.acceptance.repeats),
            allowance=Allowance(dispatcher.budget, dispatcher.ledger, splits, spec, in_flight, self.fingerprint),
            ledger=dispatcher.ledger,
            events=dispatcher.events,
            share_trials=proposers.share_trials,
            after_cycle=judging.after_cycle,
        )
        finding = await Search(context, proposers.build(context, original, self._custom)).run()
        await judging.finish(finding.cycles)
        await dispatcher.settled()
        # Before the results, because a run that has them is never opened again.
        await dispatcher.stage.restore()
        dispatcher.ledger.commit()
        announce_settled(dispatcher.events, dispatcher.ledger)
        self._files(folder).write_results(
            finding, context, {"judges": judging.as_json(), "minutes": dispatcher.budget.paid.minutes}
        )
