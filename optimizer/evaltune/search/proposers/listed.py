"""The user's own ideas: the patches under `candidates`, and a proposer written in Python."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evaltune.gateway.ledger import Ledger
from evaltune.search.proposal import Lead, Proposal, Trial
from evaltune.spec.schema.search import UserCandidate


class ListedProposer:
    """Tries each patch once, on top of the lead."""

    phase = "candidates"

    def __init__(self, candidates: Sequence[UserCandidate]) -> None:
        self._waiting = iter(enumerate(candidates, 1))

    async def begin(self, lead: Lead, cycle: int, trials: int) -> None:
        pass

    async def ask(self, lead: Lead, most: int) -> list[Proposal]:
        number, candidate = next(self._waiting, (0, None))
        return [Proposal(candidate.patch, candidate.name or f"candidate {number}")] if candidate else []

    async def tell(self, trial: Trial) -> None:
        pass


class CustomProposer:
    """Wraps a function `ask(lead)`, or an object with `ask` and, if it likes, `begin(lead)` and `tell(trial)`.

    `ask` may be async, and returns a patch, a list of patches, or None to end the phase. Its answers
    are stored, so a resume does not ask again.
    """

    phase = "custom"

    def __init__(self, proposer: Any, ledger: Ledger, admit: Callable[[Mapping[str, Any]], None]) -> None:
        self._proposer, self._ledger, self._admit = proposer, ledger, admit
        self._asked = 0
        self._waiting: list[Mapping[str, Any]] = []

    async def begin(self, lead: Lead, cycle: int, trials: int) -> None:
        if hasattr(self._proposer, "begin"):
            self._proposer.begin(lead)

    async def ask(self, lead: Lead, most: int) -> list[Proposal]:
        self._waiting = self._waiting or await self._patches(lead)
        wave, self._waiting = self._waiting[:most], self._waiting[most:]
        return [Proposal(patch, f"custom: {', '.join(patch)}") for patch in wave]

    async def tell(self, trial: Trial) -> None:
        if hasattr(self._proposer, "tell"):
            self._proposer.tell(trial)

    async def _patches(self, lead: Lead) -> list[Mapping[str, Any]]:
        self._asked += 1
        name = f"custom/{self._asked}"
        if (patches := self._ledger.recall(name)) is None:
            answer = getattr(self._proposer, "ask", self._proposer)(lead)
            answer = await answer if inspect.isawaitable(answer) else answer
            patches = [answer] if isinstance(answer, Mapping) else list(answer or ())
        for patch in patches:
            self._admit(patch)
        return self._ledger.decide(name, lambda: list(patches))
