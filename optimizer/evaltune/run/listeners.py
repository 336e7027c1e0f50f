"""Puts together the listeners of a command's events."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from evaltune.events import Events, JobCompleted, JobStarted, Listener, Notice, guarded
from evaltune.gateway.gateway import Gateway
from evaltune.report.journal import announce_settled, history
from evaltune.report.terminal import progress
from evaltune.run.options import Options
from evaltune.spec.agent_file import AgentFile
from evaltune.telemetry.settings import ignored_keys, read_settings
from evaltune.telemetry.sweep_source import SweepSource


@contextmanager
def listeners(file: AgentFile, options: Options) -> Iterator[list[Listener]]:
    with progress(options.progress) as shown:
        others = [guarded(options.on_event), *shown] if options.on_event else shown
        with telemetry(file, others) as sent:
            # First, so that a span is on its way even if the terminal is closed.
            yield [*sent, *others]


@contextmanager
def traced_job(file: AgentFile, gateway: Gateway, *, job: str, run_id: str, agent: str, sweep: str) -> Iterator[None]:
    """Gives telemetry of its own to work that belongs to no run, such as a sweep's final."""
    events, ledger = gateway.events, gateway.ledger
    others = list(events.listeners)
    with telemetry(file, others) as sent:
        own = Events(sent)
        own.spent = events.spent
        own.emit(JobStarted(job=job, run_id=run_id, agent=agent, sweep=sweep, caps={}, **history(ledger)))
        events.listeners = [*sent, *others]
        try:
            yield
            announce_settled(own, ledger)
        finally:
            events.listeners = others
            own.emit(JobCompleted(job=job, run_id=run_id, agent=agent))


@contextmanager
def telemetry(
    file: AgentFile, others: Sequence[Listener], sweep: SweepSource | None = None
) -> Iterator[list[Listener]]:
    def warn(message: str) -> None:
        # Not through the journal: a run's results are the same with telemetry and without.
        for listener in others:
            listener(Notice(message=message, warning=True))
        if not others:
            logging.getLogger("evaltune").warning(message)

    for message in ignored_keys(file.spec.observability):
        warn(message)
    if (settings := read_settings(file)) is None:
        yield []
        return
    from evaltune.telemetry.telemetry import Telemetry

    sender = Telemetry(settings, file, warn, sweep)
    try:
        yield [sender]
    finally:
        sender.close()
