"""`optimize`: one run, from the agent file to its folder of results."""

from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optimizer.agents.user_code.object_hash import object_hash
from optimizer.agents.user_code.standalone.config import Config
from optimizer.commands.estimate import CasePrice, least_budget, require_budget
from optimizer.commands.judging import Judging, calibration_calls
from optimizer.commands.listeners import listeners
from optimizer.commands.load import load
from optimizer.commands.options import Options
from optimizer.commands.project import Project
from optimizer.commands.proposers import Proposers, proposer_model
from optimizer.commands.run_files import RunFiles
from optimizer.commands.session import PausedError, Seat, open_dispatcher, open_fleet, reporting_errors
from optimizer.commands.unread import require_reads
from optimizer.errors import InputError
from optimizer.events import Events
from optimizer.report.journal import Journal, announce_settled, history
from optimizer.report.pages import write_reports
from optimizer.report.run_folder import EVENTS, RunFolder, choose_folder, runs_in
from optimizer.report.wording import cost_sentence, remarks, verdict_sentence
from optimizer.rollouts.budget import Budget, Spend
from optimizer.rollouts.dispatcher import Dispatcher
from optimizer.rollouts.runner import Runner
from optimizer.search.allowance import Allowance, held_out_samples, least_answers
from optimizer.search.context import Context
from optimizer.search.loop import Search
from optimizer.spec.agent_file import AgentFile
from optimizer.spec.candidate import Candidate
from optimizer.spec.identity import digest
from optimizer.spec.paths import Location
from optimizer.spec.space import Space
from optimizer.spec.splits import count_clusters, distinct
from optimizer.stats.power import TYPICAL_VARIANCE, clusters_to_prove, smallest_provable_gain

_ID_CHARS = 12
# A suite that cannot prove a gain of this size is small.
_MODEST_GAIN = 0.15


@dataclass(frozen=True)
class RunResult:
    folder: Path
    # The content of summary.json.
    summary: dict[str, Any]

    @property
    def verdict(self) -> str:
        return str(self.summary["verdict"])

    @property
    def patch(self) -> dict[str, Any]:
        """The proven changes, as {axis path: value}."""
        return dict(self.summary["patch"])

    @property
    def best(self) -> Path:
        return self.folder / "best.yaml"

    @property
    def config(self) -> Config:
        """The settings of best.yaml, as a target gets them."""
        return load(self.best)

    @property
    def candidate_config(self) -> Config | None:
        """Those of a lead that stayed unproven."""
        return load(self.folder / "candidate.yaml") if self.summary["candidate_patch"] else None

    def __str__(self) -> str:
        lines = [verdict_sentence(self.summary), *remarks(self.summary), cost_sentence(self.summary)]
        if self.verdict == "unproven":
            lines.append(f"The lead is in candidate.yaml. To use it anyway: evaltune apply --candidate {self.folder}")
        return "\n".join([*lines, f"Stopped by {self.summary['stop_reason']}. Files: {self.folder}"])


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

    async def least_budget(self) -> Spend:
        answers = least_answers(self.splits, self.project.search)
        return await least_budget(self.project, self.splits.train, answers, self._extra_calls)

    async def require_budget(self) -> None:
        answers, job = (least_answers(self.splits, self.project.search), "a baseline, one trial and its verdict")
        await require_budget(self.project, self.splits.train, answers, job, self._extra_calls)

    @property
    def _extra_calls(self) -> int:
        return 2 * bool(self.project.search.axes.textual) + calibration_calls(self.project, self.splits)

    async def execute(self, seat: Seat | None = None) -> RunResult:
        """Starts, resumes, or reads back. With a `seat`, it may raise `PausedError`."""
        options, caps = self.options, self.project.search.budget.caps
        folder = seat.folder if seat else choose_folder(options.output, self.fingerprint, caps, fresh=options.fresh)
        resumed = bool(folder.manifest)
        if not resumed:
            await self.require_budget()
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
                _announce_end(events, folder, summary)
        return RunResult(folder.path, summary)

    async def _work(self, folder: RunFolder, events: Events, seat: Seat | None, *, resumed: bool) -> None:
        project, options = self.project, self.options
        previous = next((run for run in runs_in(options.output) if run.manifest["agent"] == project.spec.name), None)
        async with AsyncExitStack() as stack:
            fleet = seat.fleet if seat else await stack.enter_async_context(open_fleet([project], options, events))
            if not resumed:
                for warning in self.warnings(await self._likely_gate_cases()):
                    events.notice(warning, warning=True)
                # A missing key or package must leave no run behind.
                await fleet.ready()
            self._files(folder).write_start(self.splits, self.parts, self.space.original)
            events.listeners.insert(0, Journal(folder))
            caps = project.search.budget.caps
            opening = open_dispatcher(fleet, folder.path, options, caps, events, self.fingerprint, seat)
            dispatcher = await stack.enter_async_context(opening)
            self._announce_start(folder, dispatcher, None if resumed or seat else previous, seat, resumed=resumed)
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
            allowance=Allowance(dispatcher.budget, dispatcher.ledger, splits, spec, in_flight),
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

    def _announce_start(
        self, folder: RunFolder, dispatcher: Dispatcher, previous: RunFolder | None, seat: Seat | None, *, resumed: bool
    ) -> None:
        events, spec, paid = dispatcher.events, self.project.search, dispatcher.budget.paid
        events.emit(
            "run_started",
            run_id=folder.run_id,
            agent=self.project.spec.name,
            sweep=seat and seat.sweep,
            resumed=resumed,
            max_cycles=spec.max_cycles,
            axes=spec.axes.model_dump(),
            loss_weights=dict(self.project.scorecard.loss.weights),
            cases={name: len(cases) for name, cases in vars(self.splits).items()},
            caps=spec.budget.caps,
            calls=int(paid.calls),
            usd=paid.usd,
            tokens=dispatcher.ledger.total("paid", "open").usage._asdict(),
            folder=str(folder.path),
            stopped_at=events.stopped_at,
            **history(dispatcher.ledger),
        )
        if previous:
            changed = [name for name, part in self.parts.items() if previous.manifest["parts"].get(name) != part]
            cause = (
                f"changed: {', '.join(changed)}" if changed else "--fresh" if self.options.fresh else "a cap was raised"
            )
            events.notice(f"This is a new run beside {previous.run_id} ({cause}).")

    async def _likely_gate_cases(self) -> int:
        spec, price = self.project.search, await CasePrice.guess(self.project, self.splits.train)
        room = Budget(spec.budget.caps).caps.holds(price.agent.plus(price.judges).times(spec.acceptance.repeats))
        return held_out_samples(room, self.splits, spec).gate

    def warnings(self, gate_cases: int, variance: float = TYPICAL_VARIANCE) -> Iterator[str]:
        """What the user should know before any money is spent."""
        spec, splits = self.project.search, self.splits
        if spec.acceptance.rule == "raw":
            return
        if dropped := len(self.project.suite.cases) - sum(map(len, vars(splits).values())):
            yield f"{dropped} case(s) share an input or group with a more held-out file, and are left out."
        alpha, clusters = spec.acceptance.alpha, count_clusters(distinct(splits.validation)[:gate_cases])
        smallest = smallest_provable_gain(clusters, alpha, variance)
        small = "This suite" if clusters == count_clusters(splits.validation) else "This budget"
        if spec.tolerance and (smallest is None or smallest > spec.tolerance):
            limit = f"a tolerance of about {smallest:.2g} at the smallest" if smallest else "no tolerance"
            yield (
                f"{small} is small: {clusters:,} independent validation case(s) can prove {limit}, and "
                f"{spec.tolerance:g} takes about {clusters_to_prove(spec.tolerance, alpha, variance):,}. "
                "A lead that stays unproven goes to candidate.yaml."
            )
        elif not spec.tolerance and (smallest is None or smallest > _MODEST_GAIN):
            limit = f"only gains of about {100 * smallest:.0f} points or more" if smallest else "no gain"
            yield (
                f"{small} is small: {clusters} independent validation case(s) can prove {limit}. "
                "A lead that stays unproven goes to candidate.yaml."
            )


def _announce_end(events: Events, folder: RunFolder, summary: dict[str, Any]) -> None:
    train = summary["losses"]["train"]
    shown = ("run_id", "verdict", "stop_reason", "accepted", "cycles", "calls", "usd", "tokens", "test")
    events.emit(
        "run_completed",
        **{key: summary[key] for key in shown},
        losses=summary["losses"],
        baseline_loss=train["original"],
        best_loss=train["lead" if summary["patch"] else "original"],
        artifacts={path.name: str(path) for path in sorted(folder.path.iterdir()) if path.name[0] != "."},
    )
