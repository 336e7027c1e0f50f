"""`optimize`: one run, from the agent file to its folder of results."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from optimizer.commands.estimate import require_budget
from optimizer.commands.judging import Judging, calibration_calls
from optimizer.commands.listeners import listeners
from optimizer.commands.options import Options
from optimizer.commands.project import Project
from optimizer.commands.proposers import Proposers, proposer_model
from optimizer.commands.session import open_dispatcher, open_fleet, reporting_errors
from optimizer.errors import InputError
from optimizer.events import Events
from optimizer.report.journal import Journal, history
from optimizer.report.pages import write_reports
from optimizer.report.run_folder import EVENTS, FORMAT, PAIRS, SUMMARY, RunFolder, choose_folder, runs_in
from optimizer.report.summary import pair_rows, summarize
from optimizer.report.tuned_files import tuned_files
from optimizer.report.wording import cost_sentence, remarks, verdict_sentence
from optimizer.rollouts.dispatcher import Dispatcher
from optimizer.rollouts.fleet import Fleet
from optimizer.rollouts.runner import Runner
from optimizer.search.allowance import Allowance, least_answers
from optimizer.search.context import Context
from optimizer.search.loop import Finding, Search
from optimizer.spec.agent_file import MANIFEST, AgentFile, function_name
from optimizer.spec.candidate import Candidate
from optimizer.spec.identity import digest
from optimizer.spec.space import Space
from optimizer.spec.splits import count_clusters
from optimizer.stats.power import smallest_provable_gain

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

    def __str__(self) -> str:
        lines = [verdict_sentence(self.summary), *remarks(self.summary), cost_sentence(self.summary)]
        if self.verdict == "unproven":
            lines.append(
                f"The lead is in candidate.yaml. To use it anyway: evaltune apply --candidate {self.folder}"
            )
        return "\n".join([*lines, f"Stopped by {self.summary['stop_reason']}. Files: {self.folder}"])


class Run:
    """Building one checks all that can be checked for free."""

    def __init__(self, file: AgentFile, options: Options, custom_proposer: Any = None) -> None:
        self.options, self._custom = options, custom_proposer
        self.project = project = Project(file)
        self.space = Space.of(file)
        if not (self.space.original or custom_proposer):
            raise InputError(
                f"{file.source}: there is nothing to tune. Add axes, such as\n"
                "  evaluations:\n    optimizer:\n      axes: {textual: [{path: instructions.inline}]}"
            )
        for patch in self.space.extremes:
            project.agent_for(Candidate(patch))
        proposer_model(project)
        self.parts = project.parts() | (
            {"proposer": function_name(custom_proposer)} if custom_proposer else {}
        )
        self.fingerprint = digest(self.parts)[:_ID_CHARS]
        self.splits = project.suite.split(project.search)

    async def require_budget(self) -> None:
        project = self.project
        extra = 2 * bool(project.search.axes.textual) + calibration_calls(project, self.splits)
        job = "a baseline, one trial and its verdict"
        await require_budget(
            project, self.splits.train, least_answers(self.splits, project.search), job, extra
        )

    async def execute(self, fleet: Fleet | None = None) -> RunResult:
        """Starts, resumes, or reads back. `fleet` is one that several runs share."""
        options, caps = self.options, self.project.search.budget.caps
        folder = choose_folder(options.output, self.fingerprint, caps, fresh=options.fresh)
        resumed = bool(folder.manifest)
        if not resumed:
            await self.require_budget()
        with folder.locked(), listeners(self.project.file, options) as heard:
            events = Events(heard, folder.read_rows(EVENTS))
            with reporting_errors(events):
                if folder.summary is None:
                    await self._work(folder, events, fleet, resumed=resumed)
                summary = folder.summary
                assert summary
                if not (folder.path / "report.md").exists():
                    write_reports(folder)
                _announce_end(events, folder, summary)
        return RunResult(folder.path, summary)

    async def _work(self, folder: RunFolder, events: Events, fleet: Fleet | None, *, resumed: bool) -> None:
        project, options = self.project, self.options
        previous = next(
            (run for run in runs_in(options.output) if run.manifest["agent"] == project.spec.name), None
        )
        async with AsyncExitStack() as stack:
            fleet = fleet or await stack.enter_async_context(open_fleet([project], options, events))
            if not resumed:
                for warning in self.warnings():
                    events.notice(warning, warning=True)
                # A missing key or package must leave no run behind.
                await fleet.ready()
            self._write_start(folder)
            events.listeners.insert(0, Journal(folder))
            caps = project.search.budget.caps
            opening = open_dispatcher(fleet, folder.path, options, caps, events, self.fingerprint)
            dispatcher = await stack.enter_async_context(opening)
            self._announce_start(folder, dispatcher, None if resumed else previous, resumed=resumed)
            await self._search(folder, dispatcher, stack.enter_context(ExitStack()))

    async def _search(self, folder: RunFolder, dispatcher: Dispatcher, resources: ExitStack) -> None:
        project, spec, splits = self.project, self.project.search, self.splits
        proposers = Proposers(project, folder.path, dispatcher, resources)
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
        await dispatcher.settled()
        dispatcher.ledger.commit()
        self._write_results(
            folder, finding, context, {"judges": judging.as_json(), "minutes": dispatcher.budget.paid.minutes}
        )

    def _write_start(self, folder: RunFolder) -> None:
        file = self.project.file
        self._write_agent(folder, {}, "best")
        folder.write_json("splits.json", self.splits.as_json())
        manifest = {
            "format": FORMAT,
            "agent": file.spec.name,
            "project": os.path.relpath(file.root, folder.path.resolve()),
            "file": file.path and os.path.relpath(file.path.resolve(), file.root),
            "sources": source_hashes(file),
            "parts": self.parts,
            "original": self.space.original,
        }
        folder.write_json(MANIFEST, manifest)

    def _write_results(
        self, folder: RunFolder, finding: Finding, context: Context, more: dict[str, Any]
    ) -> None:
        summary = summarize(finding, context)
        self._write_agent(folder, summary["patch"], "best")
        if summary["candidate_patch"]:
            self._write_agent(folder, summary["candidate_patch"], "candidate")
        folder.write(PAIRS, b"".join(orjson.dumps(row) + b"\n" for row in pair_rows(finding, context.loss)))
        (folder.path / "report.md").unlink(missing_ok=True)
        names = {"format": FORMAT, "run_id": folder.run_id, "agent": self.project.spec.name}
        # Written last: it is what makes a run final.
        folder.write_json(
            SUMMARY, names | summary | more | {"unpriced": sorted(self.project.catalog.unpriced)}
        )

    def _write_agent(self, folder: RunFolder, patch: dict[str, Any], stem: str) -> None:
        for name, content in tuned_files(self.project.file, patch, stem).items():
            folder.write(name, content)

    def _announce_start(
        self, folder: RunFolder, dispatcher: Dispatcher, previous: RunFolder | None, *, resumed: bool
    ) -> None:
        events, spec, paid = dispatcher.events, self.project.search, dispatcher.budget.paid
        events.emit(
            "run_started",
            run_id=folder.run_id,
            agent=self.project.spec.name,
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
            changed = [
                name for name, part in self.parts.items() if previous.manifest["parts"].get(name) != part
            ]
            cause = (
                f"changed: {', '.join(changed)}"
                if changed
                else "--fresh"
                if self.options.fresh
                else "a cap was raised"
            )
            events.notice(f"This is a new run beside {previous.run_id} ({cause}).")

    def warnings(self) -> Iterator[str]:
        """What the user should know before any money is spent."""
        spec, splits = self.project.search, self.splits
        if spec.acceptance.rule == "raw":
            return
        if dropped := len(self.project.suite.cases) - sum(map(len, vars(splits).values())):
            yield f"{dropped} case(s) share an input or group with a more held-out file, and are left out."
        clusters = count_clusters(splits.validation)
        smallest = smallest_provable_gain(clusters, spec.acceptance.alpha)
        if smallest is None or smallest > _MODEST_GAIN:
            limit = f"only gains of about {100 * smallest:.0f} points or more" if smallest else "no gain"
            yield (
                f"This suite is small: {clusters} independent validation case(s) can prove {limit}. "
                "A lead that stays unproven goes to candidate.yaml."
            )


def source_hashes(file: AgentFile) -> dict[str, str]:
    """For telling later whether the original has changed."""
    contents = {"agent": file.content}
    if file.instructions_file:
        contents["instructions"] = file.instructions_file.read_bytes()
    return {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}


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
