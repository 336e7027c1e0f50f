"""What every command can be told, beside the agent file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

from evaltune.errors import InputError, suggest
from evaltune.events import Listener
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.paths import Location
from evaltune.spec.stored import DEFAULT_OUTPUT
from evaltune.storage.output import Output, open_output

# An agent file's path, or its content as a mapping.
AgentSource = str | os.PathLike[str] | Mapping[str, Any] | AgentFile

SEARCH: Location = ("evaluations", "optimizer")
BUDGET: Location = (*SEARCH, "budget")
SETTINGS: dict[str, Location] = {
    "seed": ("seed",),
    "max_usd": ("budget", "max_usd"),
    "max_calls": ("budget", "max_calls"),
    "max_tokens": ("budget", "max_tokens"),
    "max_minutes": ("budget", "max_minutes"),
    "max_cycles": ("max_cycles",),
    "numeric_max_trials": ("numeric_phase", "max_trials"),
    "numeric_patience": ("numeric_phase", "patience"),
    "textual_max_trials": ("textual_phase", "max_trials"),
    "textual_patience": ("textual_phase", "patience"),
}


class RunOptions(TypedDict, total=False):
    """The keywords that the public functions share. Those from `seed` on replace the agent file's values."""

    workers: int | None
    address: str | None
    output_dir: str | os.PathLike[str]
    fresh: bool
    progress: Literal["auto", "plain", "json", "json-stderr"] | None
    on_event: Listener | None
    seed: int | None
    max_usd: float | None
    max_calls: int | None
    max_tokens: int | None
    max_minutes: float | None
    max_cycles: int | None
    numeric_max_trials: int | None
    numeric_patience: int | None
    textual_max_trials: int | None
    textual_patience: int | None


@dataclass(frozen=True)
class Options:
    settings: Mapping[Location, Any]
    workers: int | None = None
    address: str | None = None
    storage: Output = field(default_factory=lambda: Output(DEFAULT_OUTPUT))
    fresh: bool = False
    progress: str | None = None
    on_event: Listener | None = None

    @classmethod
    def of(cls, keywords: RunOptions) -> "Options":
        given: dict[str, Any] = {name: value for name, value in keywords.items() if value is not None}
        known = list(RunOptions.__annotations__)
        if unknown := given.keys() - known:
            raise InputError(f"There is no option '{min(unknown)}'. {suggest(min(unknown), known)}")
        if given.get("workers", 0) < 0:
            raise InputError("workers must be 0 (no Ray) or more.")
        if given.get("workers") == 0 and "address" in given:
            raise InputError("An address means Ray, and 0 workers means no Ray. Give one of the two.")
        settings = {(*SEARCH, *location): given.pop(name) for name, location in SETTINGS.items() if name in given}
        return cls(settings, storage=open_output(given.pop("output_dir", DEFAULT_OUTPUT)), **given)

    @property
    def output(self) -> Path:
        return self.storage.path

    @property
    def cap_flags(self) -> dict[str, float]:
        return {str(location[-1]): value for location, value in self.settings.items() if location[:-1] == BUDGET}

    @property
    def other_settings(self) -> dict[Location, Any]:
        return {location: value for location, value in self.settings.items() if location[:-1] != BUDGET}

    def agent_file(self, source: AgentSource) -> AgentFile:
        if not isinstance(source, AgentFile):
            source = AgentFile.of(source) if isinstance(source, Mapping) else AgentFile.read(Path(source))
        # The file's own mistakes are reported before settings are laid over blocks that may not be blocks.
        _ = source.spec
        return source.with_settings(self.settings) if self.settings else source
