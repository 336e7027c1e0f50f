"""The user's own patches, from under `candidates`."""

from collections.abc import Sequence

from evaltune.search.proposal import Lead, PhaseProposer, Proposal
from evaltune.spec.schema.search import UserCandidate


class ListedProposer(PhaseProposer):
    """Tries each patch once, on top of the lead."""

    phase = "candidates"

    def __init__(self, candidates: Sequence[UserCandidate]) -> None:
        self._waiting = iter(enumerate(candidates, 1))

    async def ask(self, lead: Lead, most: int) -> list[Proposal]:
        number, candidate = next(self._waiting, (0, None))
        return [Proposal(candidate.patch, candidate.name or f"candidate {number}")] if candidate else []
