"""Whether the proposer is to rewrite texts, or is so weak that it only writes notes."""

from collections.abc import Mapping
from typing import Any

from evaltune.search.proposal import Trial

# After this many sets of notes have lost in a row, the proposer may try a rewrite again.
_PATIENCE = 4
# A rewrite that is skipped has not been seen to do harm, so it takes several.
_MOST_SKIPPED = 3
# Of a shorter text, even a faithful rewrite may keep little.
_SHORTEST_TEXT, _LEAST_KEPT = 80, 0.4


class Weakness:
    """A proposer is weak if it is known to be small, or has thrown a text away and lost by it."""

    def __init__(self, *, is_small: bool) -> None:
        self.is_small = is_small
        self._notes_left = _PATIENCE if is_small else 0
        self._skipped = 0
        # Cleared for a proposer that gives whole texts whatever it is asked for.
        self.can_write_notes = True

    @property
    def calls_for_notes(self) -> bool:
        return self.can_write_notes and self._notes_left > 0

    def record(self, trial: Trial, before: Mapping[str, Any], *, kept: bool) -> None:
        """`before` holds the texts of the lead that the trial raced."""
        proposal = trial.proposal
        if proposal.gradient is None and self.calls_for_notes:
            self._notes_left = _PATIENCE if kept else self._notes_left - 1
        elif not kept:
            discards = any(_discards(new, before[path]) for path, new in proposal.changes.items())
            self._skipped += discards and trial.gain is None
            if self.is_small or (discards and ((trial.gain or 0) < 0 or self._skipped >= _MOST_SKIPPED)):
                self._notes_left = _PATIENCE


def _discards(new: str, old: str) -> bool:
    """Whether a rewrite has little of the old wording. Runs of characters are compared, as they suit any script."""
    runs = [old[start : start + 8].casefold() for start in range(0, len(old) - 7, 8)]
    folded = new.casefold()
    return len(old) >= _SHORTEST_TEXT and sum(run in folded for run in runs) < _LEAST_KEPT * len(runs)
