"""`acceptance.rule: raw`: every trial answers every case, and any gain over `min_delta` takes the lead."""

from collections.abc import Sequence

from evaltune.gateway.budget import CapReachedError
from evaltune.metrics.scored import Scored, total
from evaltune.rollouts.failures import is_unscored
from evaltune.search.planner import FIRST_BATCH
from evaltune.search.proposal import Trial
from evaltune.search.selection import Selector
from evaltune.spec.candidate import ORIGINAL


class FullPass(Selector):
    async def baseline(self) -> None:
        self._set_lead(ORIGINAL, await self._score_lead(self._context.splits.train, "baseline"), 0.0)

    async def decide(self, trials: Sequence[Trial], phase: str) -> None:
        context, cases = self._context, self._context.splits.train
        for trial in trials:
            try:
                with context.planner.step(len(cases)):
                    scores = await self._score(trial, phase)
            except CapReachedError as reached:
                self.cap, trial.outcome = reached.cap, "cut_short"
                continue
            trial.scores = scores
            trial.bill = trial.bill.plus(total(scored.bill for scored in scores))
            trial.loss = context.loss.of(scores)
            trial.gain = self.lead.loss - trial.loss
            trial.standing = self.lead.standing + trial.gain
            await self._report(trial)
            if self._over_ceiling(scores):
                trial.outcome = "over_ceiling"
            elif trial.gain > context.min_delta + 1e-12:
                trial.outcome = "lead"
                self._set_lead(trial.candidate, scores, trial.standing)

    async def _score(self, trial: Trial, phase: str) -> list[Scored]:
        """A rewrite can crash the code that fills it in, so it runs a first batch before all the other cases."""
        rollouts, cases, scope = self._context.rollouts, self._context.splits.train, trial.scope(phase)
        first = await rollouts.score(trial.candidate, cases[:FIRST_BATCH], scope) if phase == "textual" else []
        if is_unscored(first) and self._context.loss.of(first) == 1:
            return first
        return first + await rollouts.score(trial.candidate, cases[len(first) :], scope)
