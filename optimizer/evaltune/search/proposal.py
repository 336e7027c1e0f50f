"""What proposers see, what they suggest, and what comes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from evaltune.errors import counted
from evaltune.gateway.pending import Scope, Studied
from evaltune.metrics.scored import Scored
from evaltune.models.calls import FREE, Bill
from evaltune.rollouts.failures import dominant_failure
from evaltune.search.estimates import GainDistribution
from evaltune.spec.candidate import Candidate


@dataclass(frozen=True)
class Shortfall:
    """Marks a candidate that would be cheaper or faster than the lead, and is being tuned to regain its quality."""

    # Its changes other than texts and demos.
    settings: Mapping[str, Any]
    # The results that it has to match.
    original_scores: Sequence[Scored]


@dataclass(frozen=True)
class Lead:
    """The best candidate so far, judged on train cases only."""

    candidate: Candidate
    # The value on every path that the search can move.
    values: Mapping[str, Any]
    # Its results on the train cases that it has answered, oldest first.
    scores: Sequence[Scored]
    loss: float
    # Its estimated gain over the original. Under a goal of cost or latency, its expected saving.
    standing: float = 0.0
    # Never set for a proposer of the user's, which always builds on the lead itself.
    shortfall: Shortfall | None = None


@dataclass(frozen=True)
class Proposal:
    """Changes to the lead, as {axis path: value}."""

    changes: Mapping[str, Any] = field(default_factory=dict)
    summary: str | None = None
    axis: str | None = None
    gradient: str | None = None
    # The reason, if it is not to be run at all.
    skipped: str | None = None
    # It lost a race before, perhaps by chance, so this time its first batch is the whole minimum sample.
    is_rerun: bool = False
    bill: Bill = FREE
    # What is known of its gain already, if more than of any trial of its phase.
    prior: GainDistribution | None = None
    study_trial: Studied | None = None
    # Ledger keys of the replies to ask for again if the whole search scores nothing.
    replies: tuple[str, ...] = ()


# "closer" is for a trial that improves a candidate with a `Shortfall`, but not yet enough to lead.
Outcome = Literal["lead", "closer", "dropped", "over_ceiling", "skipped", "cut_short"]


@dataclass
class Trial:
    """A proposal and its result, which is filled in as it runs."""

    id: int
    proposal: Proposal
    candidate: Candidate
    outcome: Outcome = "dropped"
    scores: list[Scored] = field(default_factory=list)
    loss: float | None = None
    # Against the lead that it raced, on the same cases, with its standard error.
    gain: float | None = None
    error: float | None = None
    # As `Lead.standing`. Shrunk toward the prior, so that short and long trials can be compared.
    standing: float | None = None
    # Under a goal of cost or latency: the share of the original's that it saves.
    saving: float | None = None
    # Names of train cases whose input appears in its text.
    pasted: tuple[str, ...] = ()
    bill: Bill = FREE
    # It beat the lead but not a rival, and a later trial has added its edits to that rival.
    combined: bool = False

    @property
    def kept(self) -> bool:
        return self.combined or self.outcome in ("lead", "closer")

    def scope(self, phase: str) -> Scope:
        return Scope(phase, self.id, self.proposal.study_trial)

    @property
    def problem(self) -> str | None:
        """Why it was not tried, or how most of its failed cases failed."""
        if self.outcome == "skipped":
            return self.proposal.skipped or "it is the same as the lead"
        if failure := dominant_failure(self.scores):
            failed = sum(scored.failed > 0 for scored in self.scores)
            return f"{failure.message} ({failed} of {counted(len(self.scores), 'case')} failed)"
        return "it copies every case that could measure it" if self.outcome == "dropped" and not self.scores else None


class PhaseProposer(Protocol):
    """What the search loop drives for one phase of each cycle. A user's `Proposer` is adapted to it."""

    phase: str

    async def begin(self, lead: Lead, cycle: int, trials: int) -> None:
        """Starts a phase of at most `trials` trials."""
        return

    async def ask(self, lead: Lead, most: int) -> Sequence[Proposal]:
        """Up to `most` proposals, which race side by side. An empty list ends the phase."""
        ...

    async def tell(self, trial: Trial) -> None:
        return None
