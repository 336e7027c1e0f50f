"""The changes that have moved the lead, and how several rewrites of one lead are combined."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from evaltune.search.context import Context
from evaltune.search.edits import merge
from evaltune.search.estimates import GainDistribution
from evaltune.search.proposal import Lead, Proposal, Trial
from evaltune.search.proposers.rewriter import flaw
from evaltune.search.proposers.traces import step_of
from evaltune.spec.cases import Case

# Rewrites of one text often mend the same thing, so together they gain only this share of their sum.
_NOT_REDUNDANT = 0.7


class Move(NamedTuple):
    """A trial that beat the lead."""

    phase: str
    trial: Trial
    # The values of the lead that it beat.
    before: Mapping[str, Any]
    gain: GainDistribution
    won: Sequence[Case]

    @property
    def changes(self) -> dict[str, Any]:
        return {path: new for path, new in self.trial.proposal.changes.items() if new != self.before.get(path)}


class Moves:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.made: list[Move] = []
        # The last wave's other rewrites that beat the lead, and those of them that the trial under way combines.
        self._runners_up: Sequence[Move] = ()
        self._combining: list[Move] = []

    def record(self, ahead: Sequence[Move]) -> None:
        """A wave's trials that beat the lead, the new lead first."""
        parts, self._combining = self._combining, []
        self._runners_up = [move for move in ahead[1:] if move.phase == "textual"]
        if ahead:
            self.made += parts or ahead[:1]
            for part in parts:
                part.trial.combined = True

    def combination(self, lead: Lead) -> Proposal | None:
        """One trial that adds to the last wave's winner as many of its runners-up as fit."""
        changes: dict[str, str] = {}
        parts, runners_up, self._runners_up = self._combining, self._runners_up, ()
        for move in runners_up:
            values = {**lead.values, **changes}
            for path, rewrite in move.changes.items():
                if text := merged_text(self._context, path, move.before[path], values[path], rewrite):
                    changes[path] = text
                    parts.append(move)
        if not parts:
            return None
        mean, spread = sum(move.gain.mean for move in parts), math.hypot(*(move.gain.spread for move in parts))
        summary = "; ".join(f"{move.trial.proposal.summary or 'a rewrite'} (trial {move.trial.id})" for move in parts)
        prior = GainDistribution(_NOT_REDUNDANT * mean, spread)
        return Proposal(changes, summary, next(iter(changes)), is_rerun=True, prior=prior)


def merged_text(context: Context, path: str, base: str, ours: str, theirs: str) -> str | None:
    """None unless the merge changes `ours`, and is a text that the Applier would be allowed to write."""
    text = merge(base, ours, theirs)
    max_chars = next(axis.limit(context.original[path]) for axis in context.spec.axes.textual if axis.path == path)
    return None if not text or flaw(text, ours, max_chars, is_step=bool(step_of(path))) else text
