"""`canary`: grades live traffic of the original and the tuned agent, and says which should stay."""

import itertools
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np

from evaltune.errors import InputError, counted
from evaltune.events import Events
from evaltune.gateway.budget import CapReachedError
from evaltune.gateway.fleet import Fleet
from evaltune.gateway.gateway import Gateway, GatewayCaller, Scope
from evaltune.gateway.ledger import LEDGER
from evaltune.metrics.scorecard import Scorecard
from evaltune.models.catalog import Catalog
from evaltune.report.run_folder import RunFolder, address, numbered
from evaltune.report.wording import dollars, points
from evaltune.rollouts.worker import Worker
from evaltune.run.blocking import finish
from evaltune.run.caps import Allotment, History, Request
from evaltune.run.files import content_hash, original_of
from evaltune.run.listeners import listeners
from evaltune.run.options import Options, RunOptions
from evaltune.run.project import Project
from evaltune.run.session import new_gateway, reporting_errors, unchanged, using
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.cases import has_named_inputs
from evaltune.spec.identity import digest
from evaltune.spec.paths import value_at
from evaltune.spec.schema.agent import Execution
from evaltune.spec.variables import expand_text
from evaltune.stats.sequential import running_interval
from evaltune.storage.locate import locate
from evaltune.tasks import together
from evaltune.user_code.fingerprints import codes_of
from evaltune.workflows.traffic import Exchange, paired, read_traffic

Verdict = Literal["promote", "wait", "roll back"]

_ROLLED_BACK = "rolled_back"
_ROLLBACK_SECONDS = 600


@dataclass(frozen=True)
class CanaryResult:
    verdict: Verdict
    # The canary's quality minus the control's, with an interval that holds however often it is looked at.
    gain: float
    low: float
    high: float
    control: float | None
    canary: float | None
    pairs: int
    rows: int
    # Rows that no deciding metric applies to, and pairs on which a judge failed.
    unscorable: int
    ungraded: int
    # Over every check of this run so far.
    calls: int
    usd: float
    # The cap that left rows ungraded, if one did.
    cap: str | None
    # What came of the rollback command.
    rollback: str | None = None

    def __str__(self) -> str:
        lines = [f"Verdict: {self.verdict}. Graded {counted(self.pairs, 'pair')}, from {counted(self.rows, 'row')}."]
        if self.control is not None and self.canary is not None:
            lines.append(
                f"The canary scores {self.canary:.3f}, the control {self.control:.3f}: {points(self.gain)} "
                f"points (interval {points(self.low)} to {points(self.high)}, valid at every check)."
            )
        if self.unscorable:
            lines.append(f"{counted(self.unscorable, 'row lacks', 'rows lack')} what the metrics need.")
        if self.ungraded:
            lines.append(f"Left out because the judge failed: {counted(self.ungraded, 'pair')}.")
        if self.cap:
            lines.append(f"{self.cap} left rows ungraded. Raise it with --{self.cap.replace('_', '-')}.")
        lines.append(f"All checks so far took {counted(self.calls, 'call')} and {dollars(self.usd)}.")
        return "\n".join(lines + [self.rollback or ""] * bool(self.rollback))


def canary(run: str | Path, log: str | Path | None = None, **keywords: Unpack[RunOptions]) -> CanaryResult:
    """Call it as often as you like while the log grows. On "roll back" it runs `canary.rollback`, once."""
    options, found = Options.of(keywords), locate(run, keywords.get("output_dir"))
    with found.output.changing(found.name, Execution().max_outage) as folder:
        books = found.output.inside(folder.path / "canary")
        return _canary(RunFolder.open(folder.path), log, replace(options, storage=books))


def _canary(folder: RunFolder, log: str | Path | None, options: Options) -> CanaryResult:
    # The `canary` block may have been added after the run, but the metrics must be the run's.
    live = options.agent_file(original_of(folder) or folder.path / "best.yaml")
    project = Project(live)
    manifest = folder.manifest
    edited = content_hash(live.content) != manifest["sources"]["agent"]
    if edited and project.parts()["metrics"] != manifest["parts"]["metrics"]:
        project = Project(options.agent_file(folder.path / "best.yaml"))
    settings, command = live.spec.canary, _rollback_command(live)
    if not (log or settings.log):
        raise InputError("Name the log of live traffic: evaltune canary RUN LOG, or add `canary: {log: FILE}`.")
    path = Path(log) if log else live.root / (settings.log or "")
    exchanges = read_traffic(path, settings.columns, named=has_named_inputs(project.suite.cases))
    project.file.labelled_read.extend(exchange.case for exchange in exchanges)
    check = _Check(project, exchanges, path)
    allotment = check.allot(Request.of("canary", live, options), options.output)
    books = allotment.folder
    with books.locked():
        result = finish(
            check.run(allotment, replace(options, storage=options.storage.inside(books.path)), settings.margin)
        )
        if result.verdict == "roll back" and command:
            return replace(result, rollback=_roll_back(command, live, books.path.parent / _ROLLED_BACK))
    return result


class _Check:
    def __init__(self, project: Project, traffic: Sequence[Exchange], log: Path) -> None:
        self._file, self._search, self._rows = project.file, project.search, len(traffic)
        # A catalog of its own, so that the workers open the graders and not the agent.
        self._catalog = Catalog(project.file)
        self._scorecard = Scorecard(self._catalog, project.suite.cases)
        self._project = project
        self._codes = codes_of([self._catalog])
        self._traffic = [exchange for exchange in traffic if self._is_scorable(exchange)]
        if traffic and not self._traffic:
            raise InputError(
                f"{log}: none of the run's metrics ({', '.join(self._scorecard.loss.weights)}) can score "
                "any row. Log a ground_truth where you know it, or tune with a judge that needs none."
            )
        graders = sorted(digest(service.identity) for service in self._catalog.services)
        self.name = digest(project.parts()["metrics"], dict(self._scorecard.loss.weights), graders)[:12]
        # By row: the number of the check that graded it, and its quality.
        self._grades: dict[str, tuple[int, float | None]] = {}

    def allot(self, request: Request, output: Path) -> Allotment:
        """A change of grader starts the grades anew, and the caps hold over all of them."""
        history = History(replace(request, source=""), output)
        taken, following = numbered(output, self.name, LEDGER)
        same = next((folder for folder in taken if unchanged(folder, self._codes)), None)
        allotment = history.resume(same) if same else history.start(following, fresh=False)
        self._project.under(allotment.caps)
        return allotment

    async def run(self, allotment: Allotment, options: Options, margin: float) -> CanaryResult:
        with listeners(self._file, options) as heard, reporting_errors(events := Events(heard)):
            fleet = Fleet(
                [self._catalog], Worker, workers=options.workers, address=options.address, notify=events.notice
            )
            allotment.explain(events)
            async with (
                aclosing(fleet),
                using(new_gateway(fleet, allotment, options, events, self._codes)) as calls,
            ):
                cap = await self._grade_new_rows(calls)
                await calls.settled()
                bill = calls.ledger.total("paid", "open")
        return self._result(margin, {"calls": bill.calls, "usd": bill.usd, "cap": cap})

    def _is_scorable(self, exchange: Exchange) -> bool:
        turn, entries = exchange.case.turns[0], [entry for _, entry in self._scorecard.plan(exchange.case)]
        for entry in entries:
            if entry.metric.check(entry.turn(turn)):
                return False
        return any(entry.key in self._scorecard.loss.weights for entry in entries)

    async def _grade_new_rows(self, gateway: Gateway) -> str | None:
        """Gives the cap that cut it short, if one did."""
        ledger, caps = gateway.ledger, list[str]()
        ledger.remember("checks", check := (ledger.recall("checks") or 0) + 1)
        self._grades = {row.id: grade for row in self._traffic if (grade := ledger.recall(f"row/{row.id}"))}
        # Rows that an earlier check left waiting stay in line, so that a pair is always close in time.
        pairs = paired(row for row in self._traffic if row.id not in self._grades)
        # A judge that drifts within a pair must not favour a cohort, so they take turns to go first.
        waiting = (row for number, pair in enumerate(pairs) for row in pair[:: -1 if number % 2 else 1])

        async def work() -> None:
            for row in itertools.takewhile(lambda _: not caps, waiting):
                caller = GatewayCaller(gateway, Scope("canary", case=row.case, salt=row.id))
                try:
                    scored = await self._scorecard.score(row.case, (row.answer,), caller)
                except CapReachedError as reached:
                    caps.append(reached.cap)
                    return
                failed = not self._scorecard.loss.weights.keys().isdisjoint(scored.ungraded)
                self._grades[row.id] = check, None if failed else self._scorecard.loss.quality(scored)
                ledger.remember(f"row/{row.id}", self._grades[row.id])

        await together([work() for _ in range(self._file.spec.execution.parallel_test_cases)])
        return next(iter(caps), None)

    def _result(self, margin: float, spending: dict[str, Any]) -> CanaryResult:
        """Only rows that one check graded are paired, so a judge that drifts between checks cancels out."""
        by_check: dict[int, list[Exchange]] = defaultdict(list)
        for row in (row for row in self._traffic if row.id in self._grades):
            by_check[self._grades[row.id][0]].append(row)
        pairs = [[self._grades[row.id][1] for row in pair] for rows in by_check.values() for pair in paired(rows)]
        graded = np.array([pair for pair in pairs if None not in pair], dtype=np.float64).reshape(-1, 2)
        low, high = running_interval(graded[:, 1] - graded[:, 0], self._search.acceptance.alpha)
        control, tuned = map(float, graded.mean(axis=0)) if len(graded) else (None, None)
        verdict = verdict_for((low, high), self._search.tolerance, margin)
        counts = len(graded), self._rows, self._rows - len(self._traffic), len(pairs) - len(graded)
        return CanaryResult(verdict, (tuned or 0) - (control or 0), low, high, control, tuned, *counts, **spending)


def verdict_for(interval: tuple[float, float], tolerance: float | None, margin: float) -> Verdict:
    """A run for a cheaper agent has a `tolerance`, which has already said how much quality it may cost."""
    low, high = interval
    return "roll back" if high < -(tolerance or 0) else "promote" if low > -(tolerance or margin) else "wait"


def _rollback_command(file: AgentFile) -> list[str]:
    """Split before its variables are replaced, so that each value stays one argument."""
    written, where = value_at(file.written, ("canary", "rollback")) or [], f"{file.source}: canary.rollback"
    try:
        words = shlex.split(written) if isinstance(written, str) else written
    except ValueError as error:
        raise InputError(f"{where}: {error}. Write it as a list, such as [./deploy.sh, previous].") from None
    if isinstance(written, str) and {"&&", "||", "|", ";", ">", ">>"}.intersection(words):
        raise InputError(f"{where}: it runs without a shell. Put it in a script, or write [sh, -c, '...'].")
    return [expand_text(str(word), file.environment, where) for word in words]


def _roll_back(command: Sequence[str], file: AgentFile, mark: Path) -> str:
    # A command such as `kubectl rollout undo` would bring the canary back if it ran twice.
    if mark.exists():
        return f"The rollback command has run before. To run it again, delete {address(mark)}."
    try:
        subprocess.run(
            command,
            cwd=file.root,
            env=file.environment,
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            timeout=_ROLLBACK_SECONDS,
            check=True,
        )
    except subprocess.CalledProcessError as error:
        cause = f"exit code {error.returncode}"
    except subprocess.TimeoutExpired:
        cause = f"no end within {_ROLLBACK_SECONDS} s"
    except OSError as error:
        cause = error.strerror or "it cannot be started"
    else:
        mark.touch()
        return "The rollback command has run."
    return f"The rollback command FAILED ({cause}), so the canary may still be live. The next check tries again."
