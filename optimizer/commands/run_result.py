"""What `optimize` hands back."""

import shlex
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from optimizer.agents.user_code.standalone.config import Config
from optimizer.commands.load import load
from optimizer.report.wording import cost_sentence, remarks, stop_sentence, stored_notice, verdict_sentence


@dataclass(frozen=True)
class RunResult:
    folder: Path
    # The content of summary.json.
    summary: dict[str, Any]
    # When the run finished, if this call only read it back and measured nothing.
    stored_at: datetime | None = None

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
        """Those of a lead that stayed unproven."""
        return load(self.folder / "candidate.yaml") if self.summary["candidate_patch"] else None

    def __str__(self) -> str:
        lines = stored_notice(self.stored_at)
        lines += [verdict_sentence(self.summary), *remarks(self.summary), cost_sentence(self.summary)]
        if self.verdict == "unproven":
            command = f"evaltune apply --candidate {shlex.quote(str(self.folder))}"
            lines.append(f"The lead is in candidate.yaml. To use it anyway: {command}")
        return "\n".join([*lines, f"{stop_sentence(self.summary['stop_reason'])} Files: {self.folder}"])
