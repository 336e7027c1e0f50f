"""Opens what paid calls need, and closes it in the right order however a command ends."""

import errno
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from evaltune.errors import EvaltuneError, InputError, RunStoppedError
from evaltune.events import Events, Failed, JobCompleted, JobStarted, RunPaused
from evaltune.gateway.budget import Budget, CapReachedError
from evaltune.gateway.fleet import Fleet
from evaltune.gateway.gateway import Gateway
from evaltune.gateway.ledger import LEDGER, Ledger, is_damage
from evaltune.report import journal
from evaltune.report.run_folder import EVALS, FINISHED, RunFolder, earlier_ledgers, numbered, swept_ledgers
from evaltune.rollouts.worker import Worker
from evaltune.run.caps import Allotment, History, Request, is_finished
from evaltune.run.listeners import listeners
from evaltune.run.options import Options
from evaltune.run.project import Project
from evaltune.run.supervisor import PausedError, Supervisor, supervised
from evaltune.search.planner import BudgetPlanner
from evaltune.spec.identity import digest
from evaltune.user_code.dependencies import DEPENDENCIES, Dependencies, changed_since
from evaltune.user_code.fingerprints import Code, codes_of
from evaltune_cluster.errors import ClusterError

_PREVIOUS = "previous."


@dataclass(frozen=True)
class SweepSlot:
    """What a sweep lends to one of its runs."""

    sweep: str
    supervisor: Supervisor
    folder: RunFolder
    fleet: Fleet
    gateway: Callable[[Events], Gateway]
    runs_at_a_time: int
    planner: type[BudgetPlanner]
    # The run's matrix values, and the caps of its agent file without the sweep's.
    variant: str
    own_caps: Mapping[str, float]


@asynccontextmanager
async def open_fleet(projects: Sequence[Project], options: Options, events: Events) -> AsyncIterator[Fleet]:
    catalogs = [project.catalog for project in projects]
    fleet = Fleet(catalogs, Worker, workers=options.workers, address=options.address, notify=events.notice)
    try:
        yield fleet
    finally:
        await fleet.aclose()


def new_gateway(
    fleet: Fleet,
    allotment: Allotment,
    options: Options,
    events: Events,
    codes: Mapping[object, Code],
    *,
    reuse_code: bool = True,
    reuse_unseen: bool = True,
) -> Gateway:
    """The two options allow earlier answers of the user's code, and of servers that cannot be watched."""
    folder, output = allotment.folder.path, options.output
    allotment.save()
    earlier = earlier_ledgers(output, folder)
    sources = [*earlier, *swept_ledgers(output, folder)] if reuse_code else []
    dependencies = Dependencies(folder / LEDGER, codes, sources, reuse_unseen=reuse_unseen)
    ledger = Ledger(folder / LEDGER, earlier, fresh=options.fresh, replica=options.storage.replica)
    return Gateway(fleet, ledger, Budget(allotment.caps, *ledger.spent(), allotment.carried), events, dependencies)


@asynccontextmanager
async def using(gateway: Gateway) -> AsyncIterator[Gateway]:
    with closing(gateway.ledger):
        budget = gateway.budget
        gateway.events.spent = lambda: {"calls": int(budget.paid.calls), "usd": budget.paid.usd}
        async with aclosing(gateway):
            yield gateway


def unchanged(folder: RunFolder, codes: Mapping[object, Code]) -> bool:
    """Whether all that the user's code used there is still the same."""
    return not changed_since(folder.path / LEDGER, codes.values())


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
        events.emit(RunPaused())
        raise
    except BaseException as error:
        interrupted = not isinstance(error, Exception)
        kind = "interrupted" if interrupted else type(error).__name__
        with suppress(OSError):
            message = str(error) if isinstance(error, EvaltuneError) else kind
            events.emit(Failed(message=message, kind=kind))
        raise


@asynccontextmanager
async def one_off(job: str, projects: Sequence[Project], options: Options) -> AsyncIterator[Gateway]:
    """For commands that are not runs. One that was stopped resumes, and one that finished starts again.

    The caps of the first project hold. The models' answers are always reused. The user's code is asked again
    if the very same command has finished before, and so is a URL after any change.
    """
    first = projects[0]
    name = digest(job, first.parts(), [project.agent_parts() for project in projects[1:]])[:12]
    codes = codes_of([project.catalog for project in projects])
    options.storage.fetch([project.spec.name for project in projects], f"{EVALS}/{name}")
    history = History(Request.of(job, first.file, options), options.output)
    taken, following = numbered(options.output / EVALS, name, LEDGER)
    folder = next((folder for folder in taken if unchanged(folder, codes)), following)
    resumes = folder != following and not (options.fresh or is_finished(folder))
    allotment = history.resume(folder) if resumes else history.start(folder, fresh=options.fresh, keep_caps=False)
    for project in projects:
        project.under(allotment.caps)
    if not resumes and folder != following:
        with folder.locked():
            _set_aside(folder)
    with (
        supervised(allotment, options.storage, first) as supervisor,
        listeners(first.file, options) as listening,
        supervisor.following(folder, events := Events(listening), job, first.spec.name, projects, allotment.caps),
        reporting_errors(events),
    ):
        again = (folder.path / f"{_PREVIOUS}{LEDGER}").exists()
        async with (
            open_fleet(projects, options, events) as fleet,
            using(
                new_gateway(fleet, allotment, options, events, codes, reuse_code=not again, reuse_unseen=False)
            ) as gateway,
        ):
            names: dict[str, Any] = {"job": job, "run_id": f"{job}-{folder.run_id}", "agent": first.spec.name}
            events.emit(JobStarted(**names, caps=allotment.caps, **journal.history(gateway.ledger)))
            allotment.explain(events)
            try:
                yield gateway
                journal.announce_settled(events, gateway.ledger)
            except CapReachedError as reached:
                raise RunStoppedError(
                    f"{reached.cap} was reached before the end. {allotment.advice(reached.cap)}"
                ) from None
        (folder.path / FINISHED).touch()
        events.emit(JobCompleted(**names))


def folder_of(gateway: Gateway) -> RunFolder:
    assert gateway.ledger.path
    return RunFolder(gateway.ledger.path.parent)


def _set_aside(folder: RunFolder) -> None:
    """What an earlier command left here stays for its answers."""
    if (folder.path / LEDGER).exists():
        Ledger(folder.path / LEDGER).close()
        (folder.path / DEPENDENCIES).touch()
        for name in (DEPENDENCIES, LEDGER):
            (folder.path / name).replace(folder.path / f"{_PREVIOUS}{name}")
    (folder.path / FINISHED).unlink(missing_ok=True)
