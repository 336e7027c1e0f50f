"""What `optimize` hands back."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from evaltune.report.advice import change_lines, next_steps
from evaltune.report.escapes import escaped
from evaltune.report.run_folder import TRIALS, RunFolder, address
from evaltune.report.verdict import remarks, verdict_sentence
from evaltune.report.wording import cost_sentence, stop_sentence, stored_notice
from evaltune.run.load import load
from evaltune.user_code.standalone.config import Config


@dataclass(frozen=True)
class RunResult:
    # Where `output_dir` is a URL, a local copy that lasts as long as this process.
    folder: Path
    # The content of summary.json.
    summary: dict[str, Any]
    # When the run finished, if this call only read it back and measured nothing.
    stored_at: datetime | None = field(default=None, compare=False)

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
        """The settings of a lead that stayed unproven."""
        return load(self.folder / "candidate.yaml") if self.summary["candidate_patch"] else None

    def __str__(self) -> str:
        summary, folder = self.summary, RunFolder(self.folder)
        manifest, lead = folder.manifest, summary["patch"] or summary["candidate_patch"] or {}
        changes = change_lines(lead, manifest["original"], folder.read_rows(TRIALS)) if manifest and lead else []
        heading = "What changed:" if summary["patch"] else "What the lead, in candidate.yaml, changes:"
        lines = [
            *stored_notice(self.stored_at),
            verdict_sentence(summary),
            *([heading] if changes else []),
            *(f"  {line}" for line in changes),
            *remarks(summary),
            f"{cost_sentence(summary)} {stop_sentence(summary['stop_reason'])}",
            f"Files: {address(self.folder)}",
            *map(str, next_steps(summary, manifest, address(self.folder)) if manifest else ()),
        ]
        return escaped("\n".join(lines))
