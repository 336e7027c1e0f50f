"""`acceptance.rule: raw`: every trial answers every case, and any gain over `min_delta` takes the lead."""

from collections.abc import Sequence

from evaltune.gateway.budget import CapReachedError
from evaltune.metrics.scored import Scored, total
from evaltune.rollouts.failures import is_unscored
from evaltune.search.allowance import FIRST_BATCH
from evaltune.search.contest import Contest, Entrant
from evaltune.spec.candidate import ORIGINAL


class FullPass(Contest):
    async def baseline(self) -> None:
        self._set_lead(ORIGINAL, await self._score_lead(self._context.splits.train, "baseline"), 0.0)

    async def decide(self, entrants: Sequence[Entrant], phase: str) -> None:
        context, cases = self._context, self._context.splits.train
        for entrant in entrants:
            try:
                with context.allowance.step(len(cases)):
                    scores = await self._score(entrant, phase)
            except CapReachedError as reached:
                self.cap, entrant.outcome = reached.cap, "cut_short"
                continue
            entrant.scores = {scored.case.name: scored for scored in scores}
            entrant.bill = entrant.bill.plus(total(scored.bill for scored in scores))
            entrant.loss = context.loss.of(scores)
            entrant.gain = self.lead.loss - entrant.loss
            entrant.standing = self.lead.standing + entrant.gain
            if entrant.proposal.study_trial:
                await self._report(entrant)
            if self._over_ceiling(scores):
                entrant.outcome = "over_ceiling"
            elif entrant.gain > context.min_delta + 1e-12:
                entrant.outcome = "lead"
                self._set_lead(entrant.candidate, scores, entrant.standing)

    async def _score(self, entrant: Entrant, phase: str) -> list[Scored]:
        """A rewrite can break the code that fills it in. Then a first batch shows all that there is to see."""
        rollouts, cases, scope = self._context.rollouts, self._context.splits.train, entrant.scope(phase)
        first = await rollouts.score(entrant.candidate, cases[:FIRST_BATCH], scope) if phase == "textual" else []
        if is_unscored(first) and self._context.loss.of(first) == 1:
            return first
        return first + await rollouts.score(entrant.candidate, cases[len(first) :], scope)
