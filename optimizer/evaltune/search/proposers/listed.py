"""The user's own patches, from under `candidates`."""

from collections.abc import Sequence
from itertools import takewhile

from evaltune.search.proposal import Lead, PhaseProposer, Proposal
from evaltune.spec.schema.search import UserCandidate


class ListedProposer(PhaseProposer):
    """Tries each patch once, on top of the lead. Neighbours that set the same paths are rivals, and race at once."""

    phase = "candidates"

    def __init__(self, candidates: Sequence[UserCandidate]) -> None:
        self._waiting = [Proposal(c.patch, c.name or f"candidate {number}") for number, c in enumerate(candidates, 1)]

    async def ask(self, lead: Lead, most: int) -> list[Proposal]:
        waiting = self._waiting
        wave = list(takewhile(lambda proposal: proposal.changes.keys() == waiting[0].changes.keys(), waiting[:most]))
        self._waiting = waiting[len(wave) :]
        return wave
