"""What a race knows of one trial."""

from dataclasses import dataclass, field

from evaltune.metrics.scored import Pair
from evaltune.search.belief import Guess
from evaltune.search.contest import Entrant
from evaltune.search.guards import Guard
from evaltune.search.track import Measured
from evaltune.spec.cases import Case


@dataclass
class Lane:
    """One entrant's way through a race."""

    entrant: Entrant
    course: list[Case]
    # The first part of the course, which is a fair sample only as a whole.
    stretch: int
    guess: Guess
    pairs: list[Pair] = field(default_factory=list)
    measured: Measured | None = None
    won_a_case: bool = False
    batch: list[Case] = field(default_factory=list)
    # The labels and tags that it loses, against the original.
    collapsed: list[Guard] = field(default_factory=list)

    @property
    def eligible(self) -> bool:
        return self.entrant.outcome != "over_ceiling" and not self.collapsed

    @property
    def finished_stretch(self) -> bool:
        return len(self.pairs) >= self.stretch

    @property
    def sample(self) -> list[Case]:
        """The cases that its result speaks for."""
        return self.course[: max(self.stretch, len(self.pairs))]
