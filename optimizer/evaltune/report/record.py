"""All that the reports know of a run, read from its folder. The run may be unfinished, or still going."""

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from evaltune.errors import counted
from evaltune.gateway.ledger import LEDGER, Ledger
from evaltune.report.advice import Step, change_lines, next_steps
from evaltune.report.outcomes import changed_cases
from evaltune.report.run_folder import EVENTS, PAIRS, STEPS, SUSPECTS, RunFolder
from evaltune.report.spending import spending
from evaltune.report.verdict import remarks, sweep_remarks, verdict_sentence
from evaltune.report.wording import all_calls, cost_sentence
from evaltune.spec.stored import url_of

Row = dict[str, Any]


@dataclass(frozen=True)
class AxisChange:
    path: str
    before: Any
    after: Any


class Record:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.manifest = folder, folder.manifest
        # Read first: once it exists, the other files are complete.
        self.summary = folder.summary
        self.events = folder.read_rows(EVENTS)
        self.start = self.last("run_started") or {}

    def last(self, name: str) -> Row | None:
        return next((event for event in reversed(self.events) if event["event"] == name), None)

    @property
    def verdict(self) -> str:
        return str(self.summary["verdict"]) if self.summary else "unfinished"

    @property
    def headline(self) -> str:
        if self.summary:
            return verdict_sentence(self.summary)
        moves = sum(trial["accepted"] for trial in self.trials)
        return (
            f"Unfinished: {counted(len(self.trials), 'trial')} so far, of which {moves:,} took the lead. "
            "There is no verdict yet, so best.yaml is the original."
        )

    @property
    def cost(self) -> str:
        sentence = cost_sentence(self.spending)
        return sentence if self.summary else sentence.replace("It took", "So far it has taken", 1)

    @property
    def remarks(self) -> list[str]:
        found = sweep_remarks(self.manifest)
        if self.summary:
            return found + remarks(self.summary)
        if self.events and self.events[-1]["event"] == "error":
            found.append(f"It stopped: {self.events[-1]['message']}")
        if unanswered := all_calls(self.spending["unconfirmed"]):
            found.append(f"The worst-case price counts for {counted(unanswered, 'call')} with no answer yet.")
        return found

    @property
    def change_lines(self) -> list[str]:
        return change_lines(self.lead, self.manifest["original"], self.trials)

    @property
    def next_steps(self) -> list[Step]:
        if not self.summary:
            return [Step("If it has stopped, the command that started it resumes it")]
        return next_steps(self.summary, self.manifest, self.shown_folder)

    @property
    def shown_folder(self) -> str:
        """Reports are shared, so they give the path from the agent file's folder, and none of this machine."""
        return url_of(self.folder.path) or os.path.relpath(self.folder.path.resolve(), self.folder.project)

    @cached_property
    def trials(self) -> list[Row]:
        """Each with `changes` against the lead that it raced."""
        lead: Mapping[str, Any] = {}
        raced, trials = {}, []
        for event in self.events:
            if event["event"] == "trial_started":
                raced[event["trial_id"]] = lead
            elif event["event"] == "trial":
                trials.append(event | {"changes": self.changes(event["params"], raced[event["trial_id"]])})
                lead = event["patch"] if event["accepted"] else lead
        return trials

    @property
    def lead(self) -> Mapping[str, Any]:
        """The patch that the report is about."""
        if self.summary:
            return self.summary["patch"] or self.summary["candidate_patch"] or {}
        return next((trial["patch"] for trial in reversed(self.trials) if trial["accepted"]), {})

    def changes(self, patch: Mapping[str, Any], base: Mapping[str, Any] | None = None) -> list[AxisChange]:
        values = {**self.manifest["original"], **(base or {})}
        return [AxisChange(path, values.get(path), new) for path, new in patch.items() if new != values.get(path)]

    @property
    def quarantined(self) -> list[Row]:
        return [event for event in self.events if event["event"] == "gate" and event["quarantined"]]

    @cached_property
    def pairs(self) -> list[Row]:
        return self.folder.read_rows(PAIRS) if self.summary else []

    @property
    def stepped_cases(self) -> list[Row]:
        return self.folder.read_rows(STEPS) if self.summary else []

    @cached_property
    def suspects(self) -> list[Row]:
        return self.folder.read_rows(SUSPECTS) if self.summary else []

    @cached_property
    def fixed(self) -> list[Row]:
        return changed_cases(self.pairs, 1)

    @cached_property
    def broken(self) -> list[Row]:
        return changed_cases(self.pairs, -1)

    @property
    def metric_changes(self) -> dict[str, dict[str, Row]]:
        """By split, with test first."""
        return dict(reversed(self.summary["metric_changes"].items())) if self.summary else {}

    @property
    def judges(self) -> dict[str, Row]:
        found = self.summary or self.last("calibrated") or {}
        return found.get("judges") or {}

    @cached_property
    def spending(self) -> Mapping[str, Any]:
        if self.summary:
            return self.summary
        with closing(Ledger.read_only(self.folder.path / LEDGER)) as ledger:
            return spending(ledger)
