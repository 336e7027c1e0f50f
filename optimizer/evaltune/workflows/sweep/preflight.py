"""What is settled before a sweep spends: its folder, whether its cap is enough, and how many runs work at a time."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import reduce

from evaltune.errors import InputError, counted
from evaltune.gateway.budget import Spend
from evaltune.gateway.ledger import LEDGER
from evaltune.report.record import Record
from evaltune.report.run_folder import (
    ACCOUNT,
    RunFolder,
    numbered,
    runs_in,
)
from evaltune.run.caps import Allotment, History, Request
from evaltune.run.checks.preflight import least_run_budget
from evaltune.run.identity import repeats_work
from evaltune.run.optimize import Run
from evaltune.run.options import Options
from evaltune.run.session import unchanged
from evaltune.spec.identity import digest
from evaltune.workflows.sweep.allocator import RUNS_SHARE, BudgetAllocator
from evaltune.workflows.sweep.matrix import MatrixEntry

# A run with a small budget keeps a few more calls than this in flight, on average.
_CALLS_OF_A_RUN = 6
_FEWEST_RUNS_AT_A_TIME, _MOST_RUNS_AT_A_TIME = 4, 64


async def require_budget(allotment: Allotment, allocator: BudgetAllocator, runs: Sequence[Run]) -> None:
    share = allocator.as_caps(allocator.share)
    least = reduce(Spend.at_least, [await least_run_budget(r.project, r.splits) for r in runs])
    for key, cap in share.items():
        if (amount := getattr(least, key.removeprefix("max_"))) > cap:
            whole = amount * len(runs) / RUNS_SHARE
            raise InputError(
                f"The sweep's budget.{key} is {allocator.caps[key]:g}, "
                f"and its {counted(len(runs), 'run needs', 'runs need')} "
                f"at least {whole if key == 'max_usd' else math.ceil(whole):g}. Raise it."
            )
    allotment.require(least.times(len(runs) / RUNS_SHARE))


def runs_at_a_time(in_flight: int) -> int:
    """Enough to keep that many calls in flight, though some runs wait for their proposer."""
    return min(_MOST_RUNS_AT_A_TIME, max(_FEWEST_RUNS_AT_A_TIME, math.ceil(in_flight / _CALLS_OF_A_RUN)))


def allot(name: str, entries: Sequence[MatrixEntry], request: Request, options: Options) -> Allotment:
    """The latest of this sweep's folders, unless the code has changed, a cap was raised, or a fresh one is wanted."""
    stem = "sweep-" + digest([(entry.run_id, entry.caps, entry.values) for entry in entries])[:12]
    options.storage.fetch((), stem)
    _adopt_older_sweeps(name, entries, request, options)
    taken, following = numbered(options.output, stem, LEDGER)
    history, runs = History(request, options.output), {entry.run_id: entry.run for entry in entries if entry.run}
    for folder in () if options.fresh else taken:
        if all(unchanged(RunFolder(folder.path / name), run.identity.codes) for name, run in runs.items()):
            return history.resume(folder, following)
    earlier = [run for run in runs_in(history.last.path) if run.manifest] if history.last else []
    same_work = bool(earlier) and all(
        any(repeats_work(old, run.identity.changes_since(old), run.project.file) for old in earlier)
        for run in runs.values()
    )
    return history.start(following, fresh=options.fresh, same_work=same_work)


def _adopt_older_sweeps(name: str, entries: Sequence[MatrixEntry], request: Request, options: Options) -> None:
    """A sweep of format 1 did not record its file. Without this, what it has spent would not count against the cap."""
    files = {entry.run.project.file.path.resolve() for entry in entries if entry.run and entry.run.project.file.path}
    for folder in (RunFolder(path.parent) for path in options.output.glob(f"sweep-*/{LEDGER}")):
        with suppress(InputError):
            if not (folder.path / ACCOUNT).exists() and any(
                Record(run).start.get("sweep") == name and (run.project / run.manifest["file"]).resolve() in files
                for run in runs_in(folder.path)
            ):
                account, ledger = folder.path / ACCOUNT, (folder.path / LEDGER).stat()
                folder.write_json(ACCOUNT, asdict(request.new_account()))
                # The file's time says which sweep is the latest.
                os.utime(account, ns=(ledger.st_atime_ns, ledger.st_mtime_ns))
