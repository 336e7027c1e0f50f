"""`sweep`: many runs on one fleet, under one cap."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Unpack

from evaltune.report.sweep_table import sweep_text
from evaltune.report.wording import stored_notice
from evaltune.run.blocking import finish
from evaltune.run.options import Options, RunOptions
from evaltune.workflows.sweep.rounds import Sweep


@dataclass(frozen=True)
class SweepResult:
    folder: Path
    # The content of sweep.json.
    summary: dict[str, Any]
    # When the sweep finished, if this call only read it back and measured nothing.
    stored_at: datetime | None = None

    @property
    def winners(self) -> list[Path]:
        """The winning run's folder, for each set of runs that can be compared."""
        return [self.folder / pick["winner"] for pick in self.summary["picks"]]

    def __str__(self) -> str:
        return "\n".join([*stored_notice(self.stored_at), sweep_text(self.summary, self.folder)])


def sweep(source: str | Path | Mapping[str, Any], **keywords: Unpack[RunOptions]) -> SweepResult:
    """Runs a sweep file, or its content. Called again, it resumes or reads back."""
    options = Options.of(keywords)
    work = Sweep(source, options)
    summary = finish(work.execute())
    return SweepResult(work.folder.path, summary, work.stored_at)
