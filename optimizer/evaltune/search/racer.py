"""What a race knows of one trial."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from evaltune.metrics.scored import Pair
from evaltune.search.estimates import GainDistribution, PhaseHistory
from evaltune.search.guards import Guard
from evaltune.search.proposal import Lead, Trial
from evaltune.search.window import MeasuredGain
from evaltune.spec.cases import Case
from evaltune.spec.schema.search import TextualAxis

# A thousand more characters must gain a quarter of a point.
_GAIN_PER_CHAR = 0.0025 / 1000
_CLEARLY_SHORTER = 0.1


@dataclass
class Racer:
    trial: Trial
    # The cases that it may run, in order.
    order: list[Case]
    # It cannot win on fewer. They start with more than their share of failures, so only all of them are a fair sample.
    min_sample: int
    # Of the trials of its phase.
    history: PhaseHistory
    prior: GainDistribution
    posterior: GainDistribution
    # The cases that it runs unless it is clearly worse before that.
    opening: int = 0
    pairs: list[Pair] = field(default_factory=list)
    measured: MeasuredGain | None = None
    won: list[Case] = field(default_factory=list)
    # It has scored just as the lead did on every case.
    ties: bool = False
    batch: list[Case] = field(default_factory=list)
    # The labels and tags that collapse under it, compared with the original.
    collapsed: list[Guard] = field(default_factory=list)
    # The characters that its texts save, and whether that is enough to win a tie.
    _shorter_by: int = 0
    _wins_ties: bool = False

    def compare_length(self, lead: Lead, axes: Sequence[TextualAxis]) -> None:
        changes = self.trial.proposal.changes
        old = {axis.path: len(str(lead.values[axis.path])) for axis in axes if axis.path in changes}
        self._shorter_by = sum(chars - len(str(changes[path])) for path, chars in old.items())
        # A text that is only as good as the original's would not pass the gate.
        rewritten = old.keys() <= lead.candidate.patch.keys()
        self._wins_ties = rewritten and self._shorter_by > _CLEARLY_SHORTER * sum(old.values())

    @property
    def eligible(self) -> bool:
        return self.trial.outcome != "over_ceiling" and not self.collapsed

    @property
    def merit(self) -> float:
        """Its expected gain. Of two texts that gain as much, the shorter has more."""
        return self.posterior.mean + _GAIN_PER_CHAR * self._shorter_by

    @property
    def is_ahead(self) -> bool:
        return self._wins_ties if self.ties else self.merit > 0 and bool(self.won)

    @property
    def has_min_sample(self) -> bool:
        return len(self.pairs) >= self.min_sample

    @property
    def sample(self) -> list[Case]:
        """The cases whose mean gain `measured` estimates."""
        return self.order[: max(self.min_sample, len(self.pairs))]
