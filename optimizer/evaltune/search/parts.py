"""The parts of a lead that could be taken back one by one: a numeric axis, the demos, or one edit of a text."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

from evaltune.search.context import Context
from evaltune.search.edits import without_each_edit
from evaltune.search.estimates import GainDistribution
from evaltune.search.moves import Move, merged_text
from evaltune.spec.candidate import DEMOS, Candidate
from evaltune.spec.cases import Case

# The race has settled a part that is less likely than this to do harm.
_LEAST_DOUBT = 0.1


@dataclass(frozen=True, eq=False)
class Part:
    path: str
    # The train cases that were won by the trials which brought it.
    won: Sequence[Case]
    # What the race found it to gain. None for a numeric axis, which never raced alone.
    gain: GainDistribution | None = None
    # For an edit: a text that had it, and that text without it.
    edit: tuple[str, str] | None = None
    raced_alone: bool = False

    @property
    def doubt(self) -> float:
        return NormalDist().cdf(-self.gain.mean / self.gain.spread) if self.gain else 1.0


def doubtful_parts(context: Context, lead: Candidate, moves: Sequence[Move]) -> list[Part]:
    """The most doubtful first. What the user's own patches or proposer have set stays whole."""
    spec = context.spec
    own = {path for move in moves if move.phase not in ("numeric", "textual", "demos") for path in move.changes}
    changed = lead.patch.keys() - own
    # Without its only axis the lead would be the original, and that comparison is the gate's.
    removable = changed if len(lead.patch) > 1 else set()

    def won(path: str) -> list[Case]:
        return [case for move in moves if path in move.changes for case in move.won]

    parts = [Part(axis.path, won(axis.path)) for axis in spec.axes.numeric if axis.path in removable]
    if spec.goal != "quality":
        # A longer text has been weighed against its cost already, and a lone setting is the saving itself.
        return parts if len(parts) > 1 else []
    if DEMOS in removable and (gains := [move.gain for move in moves if DEMOS in move.changes]):
        whole = GainDistribution(sum(gain.mean for gain in gains), math.hypot(*(gain.spread for gain in gains)))
        parts.append(Part(DEMOS, won(DEMOS), whole, raced_alone=True))
    parts += [part for move in moves if move.phase == "textual" for part in _edits(move) if part.path in changed]
    doubtful = (part for part in parts if part.doubt > _LEAST_DOUBT)
    return sorted(doubtful, key=lambda part: (part.raced_alone, -part.doubt))


def without(context: Context, lead: Candidate, part: Part) -> Candidate:
    """`lead` itself, if later edits have built on this one."""
    if not part.edit:
        return Candidate({path: value for path, value in lead.patch.items() if path != part.path})
    (had, lacks), now = part.edit, lead.patch.get(part.path, context.original[part.path])
    return lead.changed({part.path: merged_text(context, part.path, had, now, lacks) or now}, context.original)


def _edits(move: Move) -> Iterator[Part]:
    for path, text in move.changes.items():
        if not (others := without_each_edit(move.before[path], text)):
            continue
        # Any one of several edits may have made the whole gain, or none of it.
        mean = move.gain.mean / len(others)
        gain = GainDistribution(mean, math.hypot(move.gain.spread, mean * math.sqrt(len(others) - 1)))
        # Of two equal texts the shorter ships, so a cut stays.
        shorter = (other for other in others if len(other) <= len(text))
        yield from (Part(path, move.won, gain, (text, other), len(others) == 1) for other in shorter)
