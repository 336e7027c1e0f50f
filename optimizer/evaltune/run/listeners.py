"""Who hears a command's events."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from evaltune.events import Event, Events, Listener
from evaltune.gateway.gateway import Gateway
from evaltune.report.journal import announce_settled, history
from evaltune.report.terminal import progress
from evaltune.run.options import Options
from evaltune.spec.agent_file import AgentFile
from evaltune.telemetry.settings import ignored_keys, read_settings


@contextmanager
def listeners(file: AgentFile, options: Options) -> Iterator[list[Listener]]:
    with progress(options.progress) as shown:
        audience = [options.on_event, *shown] if options.on_event else shown
        with _telemetry(file, audience) as sent:
            # First, so that a span is on its way even if a listener of the user's raises.
            yield [*sent, *audience]


@contextmanager
def traced_job(file: AgentFile, gateway: Gateway, **names: Any) -> Iterator[None]:
    """Gives telemetry of its own to work that belongs to no run, such as a sweep's final."""
    events, ledger = gateway.events, gateway.ledger
    audience = list(events.listeners)
    with _telemetry(file, audience) as heard:
        own = Events(heard)
        own.spent = events.spent
        own.emit("job_started", **names, caps={}, **history(ledger))
        events.listeners = [*heard, *audience]
        try:
            yield
            announce_settled(own, ledger)
        finally:
            events.listeners = audience
            own.emit("job_completed", **names)


@contextmanager
def _telemetry(file: AgentFile, audience: Sequence[Listener]) -> Iterator[list[Listener]]:
    def warn(message: str) -> None:
        # Not through the journal: a run's results are the same with telemetry and without.
        for listener in audience:
            listener(Event("notice", {"message": message, "warning": True}, time.time()))
        if not audience:
            logging.getLogger("evaltune").warning(message)

    for message in ignored_keys(file.spec.observability):
        warn(message)
    if (settings := read_settings(file)) is None:
        yield []
        return
    from evaltune.telemetry.telemetry import Telemetry

    telemetry = Telemetry(settings, file, warn)
    try:
        yield [telemetry]
    finally:
        telemetry.close()
