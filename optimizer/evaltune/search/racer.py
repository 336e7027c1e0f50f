"""What a race knows of one trial."""

from dataclasses import dataclass, field

from evaltune.metrics.scored import Pair
from evaltune.search.estimates import GainDistribution, PhaseHistory
from evaltune.search.guards import Guard
from evaltune.search.proposal import Trial
from evaltune.search.window import MeasuredGain
from evaltune.spec.cases import Case


@dataclass
class Racer:
    trial: Trial
    # The cases that it may run, in order.
    order: list[Case]
    # It cannot win on fewer. They start with more than their share of failures, so only all of them are a fair sample.
    min_sample: int
    # Of the trials of its phase.
    history: PhaseHistory
    posterior: GainDistribution
    pairs: list[Pair] = field(default_factory=list)
    measured: MeasuredGain | None = None
    won_a_case: bool = False
    batch: list[Case] = field(default_factory=list)
    # The labels and tags that collapse under it, compared with the original.
    collapsed: list[Guard] = field(default_factory=list)

    @property
    def eligible(self) -> bool:
        return self.trial.outcome != "over_ceiling" and not self.collapsed

    @property
    def has_min_sample(self) -> bool:
        return len(self.pairs) >= self.min_sample

    @property
    def sample(self) -> list[Case]:
        """The cases whose mean gain `measured` estimates."""
        return self.order[: max(self.min_sample, len(self.pairs))]
