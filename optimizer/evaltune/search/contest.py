"""What every way of choosing a lead shares: the lead itself, its baseline, and a trial's record."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from evaltune.gateway.gateway import Scope
from evaltune.metrics.scored import Scored
from evaltune.models.calls import Bill
from evaltune.search.ceilings import readings
from evaltune.search.context import Context
from evaltune.search.proposal import Lead, Outcome, Proposal, Trial
from evaltune.spec.candidate import ORIGINAL, Candidate
from evaltune.spec.cases import Case


@dataclass
class Entrant:
    """A trial under way."""

    id: int
    proposal: Proposal
    candidate: Candidate
    bill: Bill
    scores: dict[str, Scored] = field(default_factory=dict)
    outcome: Outcome = "dropped"
    loss: float | None = None
    gain: float | None = None
    error: float | None = None
    standing: float | None = None
    pasted: tuple[str, ...] = ()

    def scope(self, phase: str) -> Scope:
        return Scope(phase, self.id, self.proposal.study_trial)

    def finished(self) -> Trial:
        known: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(Trial)}
        known["scores"] = list(self.scores.values())
        return Trial(**known)


class Contest:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.lead = Lead(ORIGINAL, context.original, (), 1.0)
        # The original's results on train, for telling how much of a gain was fitted to it.
        self.original_scores: Sequence[Scored] = ()
        # Set once a cap has ended the search.
        self.cap: str | None = None

    async def baseline(self) -> None:
        raise NotImplementedError

    async def refresh(self, phase: str) -> None:
        """Called before each wave is asked for."""

    async def decide(self, entrants: Sequence[Entrant], phase: str) -> None:
        """Sets each one's outcome, and moves the lead to at most one of them."""
        raise NotImplementedError

    async def run(self, wave: Mapping[int, Proposal], phase: str) -> list[Trial]:
        context = self._context
        entrants = [
            Entrant(trial_id, proposal, self.lead.candidate.changed(proposal.changes, context.original), proposal.bill)
            for trial_id, proposal in wave.items()
        ]
        for entrant in entrants:
            if entrant.proposal.skipped or entrant.candidate.id == self.lead.candidate.id:
                entrant.outcome = "skipped"
        if running := [entrant for entrant in entrants if entrant.outcome != "skipped"]:
            await self.decide(running, phase)
        return [entrant.finished() for entrant in entrants]

    async def _score_lead(self, cases: Sequence[Case], phase: str) -> list[Scored]:
        with self._context.allowance.step(len(cases)):
            return await self._context.rollouts.score(self.lead.candidate, cases, Scope(phase))

    async def _report(self, entrant: Entrant) -> None:
        assert entrant.proposal.study_trial and entrant.loss is not None
        await self._context.report_batch(entrant.proposal.study_trial.id, len(entrant.scores), entrant.loss)

    def _set_lead(self, candidate: Candidate, scores: Sequence[Scored], standing: float) -> None:
        values = {**self._context.original, **candidate.patch}
        self.lead = Lead(candidate, values, scores, self._context.loss.of(scores), standing)
        if candidate is ORIGINAL:
            self.original_scores = scores

    def _over_ceiling(self, scores: Sequence[Scored]) -> bool:
        return any(reading.over for reading in readings(scores, self._context.spec.budget, self._context.loss))
