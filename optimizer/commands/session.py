"""Opens what paid calls need, and closes it in the right order however a command ends."""

import errno
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from cluster.pool import ClusterError
from optimizer.commands.listeners import listeners
from optimizer.commands.options import Options
from optimizer.commands.project import Project
from optimizer.errors import EvaltuneError, InputError, RunStoppedError
from optimizer.events import Events
from optimizer.report.journal import announce_settled, history
from optimizer.report.run_folder import EVALS, RunFolder, earlier_ledgers
from optimizer.rollouts.budget import Budget, CapReachedError
from optimizer.rollouts.dispatcher import Dispatcher
from optimizer.rollouts.fleet import Fleet
from optimizer.rollouts.ledger import LEDGER, Ledger, is_damage
from optimizer.spec.identity import digest

_FINISHED = "finished"


class PausedError(Exception):
    """A run has used up what its sweep has granted so far. Unlike a cap, this leads to no verdict."""


@dataclass(frozen=True)
class Seat:
    """What a sweep lends to one of its runs."""

    sweep: str
    folder: RunFolder
    fleet: Fleet
    # Takes the run's events and its lineage.
    dispatcher: Callable[[Events, str], Dispatcher]


@asynccontextmanager
async def open_fleet(projects: Sequence[Project], options: Options, events: Events) -> AsyncIterator[Fleet]:
    catalogs = [project.catalog for project in projects]
    fleet = Fleet(catalogs, workers=options.workers, address=options.address, notify=events.notice)
    try:
        yield fleet
    finally:
        await fleet.aclose()


@asynccontextmanager
async def open_dispatcher(
    fleet: Fleet,
    folder: Path,
    options: Options,
    caps: Mapping[str, float],
    events: Events,
    lineage: str | None,
    seat: Seat | None = None,
) -> AsyncIterator[Dispatcher]:
    """With no `lineage`, answers from the user's own code are kept for a resume and for nothing else."""
    async with AsyncExitStack() as stack:
        if seat and lineage:
            dispatcher = seat.dispatcher(events, lineage)
            stack.callback(dispatcher.ledger.close)
        else:
            ledger = Ledger(folder / LEDGER, earlier_ledgers(options.output, folder), fresh=options.fresh)
            stack.callback(ledger.close)
            lineage = lineage or ledger.decide("lineage", lambda: uuid4().hex)
            dispatcher = Dispatcher(fleet, ledger, Budget(caps, *ledger.spent()), events, lineage)
        stack.push_async_callback(dispatcher.aclose)
        events.spent = lambda: {"calls": int(dispatcher.budget.paid.calls), "usd": dispatcher.budget.paid.usd}
        yield dispatcher


@contextmanager
def reporting_errors(events: Events) -> Iterator[None]:
    """Gives failures of the disk and the cluster a message, and puts every failure in the event stream."""
    try:
        try:
            yield
        except ClusterError as error:
            raise RunStoppedError(str(error)) from None
        except (sqlite3.OperationalError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise RunStoppedError(f"Cannot write the run's files: {error}. Is the disk full?") from None
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            raise InputError(f"A {LEDGER} in the output folder is damaged ({error}). Restore or remove it.") from None
    except PausedError:
        events.emit("run_paused")
        raise
    except BaseException as error:
        interrupted = not isinstance(error, Exception)
        kind = "interrupted" if interrupted else type(error).__name__
        with suppress(OSError):
            message = str(error) if isinstance(error, EvaltuneError) else kind
            events.emit("error", message=message, fatal=True, kind=kind)
        raise


@asynccontextmanager
async def one_off(
    job: str, projects: Sequence[Project], options: Options, lineage: str | None = None
) -> AsyncIterator[Dispatcher]:
    """For commands that are not runs. One that was stopped resumes, and one that finished starts again.

    Either way the models' answers are reused, and the caps of the first project hold.
    """
    name = digest(job, projects[0].parts(), [project.agent_parts() for project in projects[1:]])
    folder = RunFolder(options.output / EVALS / name[:12])
    with folder.locked(), listeners(projects[0].file, options) as heard:
        events, ledger, mark = Events(heard), folder.path / LEDGER, folder.path / _FINISHED
        if (options.fresh or mark.exists()) and ledger.exists():
            Ledger(ledger).close()
            ledger.replace(ledger.with_name(f"previous.{LEDGER}"))
        mark.unlink(missing_ok=True)
        caps = projects[0].search.budget.caps
        with reporting_errors(events):
            async with (
                open_fleet(projects, options, events) as fleet,
                open_dispatcher(fleet, folder.path, options, caps, events, lineage) as dispatcher,
            ):
                names = {"job": job, "run_id": f"{job}-{folder.run_id}", "agent": projects[0].spec.name}
                events.emit("job_started", **names, caps=caps, **history(dispatcher.ledger))
                try:
                    yield dispatcher
                    announce_settled(events, dispatcher.ledger)
                except CapReachedError as reached:
                    flag = reached.cap.replace("_", "-")
                    raise RunStoppedError(
                        f"{reached.cap} was reached before the end. Raise it with --{flag}."
                    ) from None
        mark.touch()
        events.emit("job_completed", **names)
