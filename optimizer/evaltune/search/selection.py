"""What the race and the full pass share: they hold the lead, and decide whether a trial replaces it."""

from collections.abc import Mapping, Sequence

from evaltune.gateway.gateway import Scope
from evaltune.metrics.scored import Scored
from evaltune.search.ceilings import readings
from evaltune.search.context import Context
from evaltune.search.proposal import Lead, Proposal, Trial
from evaltune.spec.candidate import ORIGINAL, Candidate
from evaltune.spec.cases import Case


class Selector:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.lead = Lead(ORIGINAL, context.original, (), 1.0)
        # The original's results on train, for telling how much of a gain was fitted to it.
        self.original_scores: Sequence[Scored] = ()
        # Set once a cap has ended the search.
        self.cap: str | None = None

    @property
    def parent(self) -> Lead:
        """What the proposals of this wave change."""
        return self.lead

    @property
    def has_challenger(self) -> bool:
        """Whether another cycle has a cheaper setting to tune, even if the lead has not moved."""
        return False

    async def baseline(self) -> None:
        raise NotImplementedError

    async def refresh(self, phase: str) -> None:
        """Called before each wave, which is a group of trials that run side by side."""

    async def decide(self, trials: Sequence[Trial], phase: str) -> None:
        """Sets each trial's outcome, and moves the lead to at most one of them."""
        raise NotImplementedError

    def combination(self) -> Proposal | None:
        """A trial that adds the last wave's other good rewrites to its winner."""
        return None

    async def run(self, wave: Mapping[int, Proposal], phase: str) -> list[Trial]:
        lead, original = self.lead.candidate, self._context.original
        trials = [
            Trial(trial_id, proposal, lead.changed(proposal.changes, original), bill=proposal.bill)
            for trial_id, proposal in wave.items()
        ]
        for trial in trials:
            if trial.proposal.skipped or trial.candidate.id == lead.id:
                trial.outcome = "skipped"
        if running := [trial for trial in trials if trial.outcome != "skipped"]:
            await self.decide(running, phase)
        return trials

    async def _score_lead(self, cases: Sequence[Case], phase: str) -> list[Scored]:
        with self._context.planner.step(len(cases)):
            return await self._context.rollouts.score(self.lead.candidate, cases, Scope(phase))

    async def _report(self, trial: Trial) -> None:
        if trial.proposal.study_trial and trial.loss is not None:
            await self._context.report_batch(trial.proposal.study_trial.id, len(trial.scores), trial.loss)

    def _set_lead(self, candidate: Candidate, scores: Sequence[Scored], standing: float) -> None:
        values = {**self._context.original, **candidate.patch}
        self.lead = Lead(candidate, values, scores, self._context.loss.of(scores), standing)
        if candidate is ORIGINAL:
            self.original_scores = scores

    def _over_ceiling(self, scores: Sequence[Scored]) -> bool:
        return any(reading.over for reading in readings(scores, self._context.spec.budget, self._context.loss))
