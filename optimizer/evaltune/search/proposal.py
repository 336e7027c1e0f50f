"""What proposers see, what they suggest, and what comes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from evaltune.errors import counted
from evaltune.gateway.pending import Studied
from evaltune.metrics.scored import Scored
from evaltune.models.calls import FREE, Bill
from evaltune.rollouts.failures import dominant_failure
from evaltune.spec.candidate import Candidate


@dataclass(frozen=True)
class Lead:
    """Where the search stands. It holds train cases only."""

    candidate: Candidate
    # The value on every path that the search can move.
    values: Mapping[str, Any]
    # Its results on the train cases that it has answered, oldest first.
    scores: Sequence[Scored]
    loss: float
    # What the race believes that it has gained over the original, toward the goal.
    standing: float = 0.0


@dataclass(frozen=True)
class Proposal:
    """Changes to the lead, as {axis path: value}."""

    changes: Mapping[str, Any] = field(default_factory=dict)
    summary: str | None = None
    axis: str | None = None
    gradient: str | None = None
    # Why it is not worth a rollout, if so.
    skipped: str | None = None
    # It lost a race before, perhaps by chance, and runs the whole stretch this time.
    insists: bool = False
    bill: Bill = FREE
    study_trial: Studied | None = None
    # Ledger keys of the replies to ask for again if the whole search scores nothing.
    replies: tuple[str, ...] = ()


Outcome = Literal["lead", "dropped", "over_ceiling", "skipped", "cut_short"]


@dataclass(frozen=True)
class Trial:
    id: int
    proposal: Proposal
    candidate: Candidate
    outcome: Outcome
    scores: Sequence[Scored] = ()
    loss: float | None = None
    # Against the lead that it raced, on the same cases, with its standard error.
    gain: float | None = None
    error: float | None = None
    # Like the lead's. Shrunk by the error, so that trials of any length can be compared.
    standing: float | None = None
    # Names of train cases whose input stands in its text.
    pasted: tuple[str, ...] = ()
    bill: Bill = FREE

    @property
    def problem(self) -> str | None:
        """Why it was not tried, or how most of its failed cases failed."""
        if self.outcome == "skipped":
            return self.proposal.skipped or "it is the same as the lead"
        if failure := dominant_failure(self.scores):
            failed = sum(scored.failed > 0 for scored in self.scores)
            return f"{failure.message} ({failed} of {counted(len(self.scores), 'case')} failed)"
        return "it copies every case that could measure it" if self.outcome == "dropped" and not self.scores else None


class Proposer(Protocol):
    phase: str

    async def begin(self, lead: Lead, cycle: int, trials: int) -> None:
        """Starts a phase of at most `trials` trials."""
        ...

    async def ask(self, lead: Lead, most: int) -> Sequence[Proposal]:
        """Up to `most` proposals, which race side by side. None at all ends the phase."""
        ...

    async def tell(self, trial: Trial) -> None: ...
