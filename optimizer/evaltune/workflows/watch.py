"""`watch`: follows a run or a sweep that another process works on."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from evaltune.errors import EvaltuneError
from evaltune.events import Listener, event_of
from evaltune.report.run_folder import EVENTS
from evaltune.report.sweep_folder import SWEEP_SHAPE, SWEEP_SUMMARY
from evaltune.spec.stored import parse
from evaltune.storage.locate import Located, Place, locate
from evaltune.workflows.runs import RunInfo, run_info

if TYPE_CHECKING:
    from evaltune.run.result import RunResult
    from evaltune.workflows.sweep import SweepResult

_LOCAL_PAUSE, _REMOTE_PAUSE = 0.3, 2.0


def watch(
    run: Place,
    *,
    output_dir: Place | None = None,
    on_event: Listener | None = None,
    on_status: Callable[[RunInfo], None] | None = None,
) -> "RunResult | SweepResult":
    """Gives the result once it has finished, and raises if it stops first. It only reads.

    `on_event` gets the events from the very first, and `on_status` how it stands at each look.
    """
    found = locate(run, output_dir)
    log, status = _EventLog(found), None
    while True:
        # Before the events, so that the last of them are read.
        info, status = run_info(found, status)
        for row in log.new_rows() if on_event else ():
            if on_event and (event := event_of(row)):
                on_event(event)
        if info.state == "finished":
            return _result(found, info)
        if info.state not in ("running", "waiting"):
            cause = f" {info.error}" if info.error else ""
            raise EvaltuneError(f"{info.id} has {info.state}.{cause} The command that started it resumes it.")
        if on_status:
            on_status(info)
        time.sleep(_REMOTE_PAUSE if found.output.store.is_remote else _LOCAL_PAUSE)


class _EventLog:
    def __init__(self, found: Located) -> None:
        self._store, self._name, self._read = found.output.store, f"{found.name}/{EVENTS}", 0

    def new_rows(self) -> Iterator[dict[str, object]]:
        if (size := self._store.size(self._name)) > self._read:
            # The last line may be unfinished.
            *lines, _ = (self._store.read(self._name, self._read, size) or b"").split(b"\n")
            for line in lines:
                self._read += len(line) + 1
                yield parse(line, {"event": str}, Path(self._name))


def _result(found: Located, info: RunInfo) -> "RunResult | SweepResult":
    # These take a second to import.
    from evaltune.run.result import RunResult
    from evaltune.workflows.sweep import SweepResult

    folder = found.fetch()
    if info.kind == "sweep" and (summary := folder.read_json(SWEEP_SUMMARY, SWEEP_SHAPE)):
        return SweepResult(folder.path, summary)
    if summary := folder.summary:
        return RunResult(folder.path, summary)
    raise EvaltuneError(f"{found.address} has finished, but its summary is gone. Run its command again.")
