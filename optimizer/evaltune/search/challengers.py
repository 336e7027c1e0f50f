"""Tuning texts and demos for a cheaper setting that falls short in quality: a challenger.

Its rewrites race the challenger itself, for quality and at its own low price. Each one that wins then races the
original like any other trial. All of this is on train cases, so the gate's alpha holds however many are tried.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from evaltune.metrics.scored import Scored, total
from evaltune.rollouts.failures import may_be_mended, total_failure
from evaltune.search.context import Context
from evaltune.search.expense import SMALLEST_SAVING, expense
from evaltune.search.limits import phase_limits
from evaltune.search.proposal import Lead, Proposal, Shortfall, Trial
from evaltune.search.race import Race
from evaltune.search.racer import Racer
from evaltune.search.savings import SavingsRace
from evaltune.spec.candidate import DEMOS, Candidate
from evaltune.spec.identity import digest
from evaltune.stats.power import POWER

# By phase: a challenger is given up after this many trials in a row without a clear gain.
_PATIENCE = {"textual": 5, "demos": 2}
_MOST_GIVEN_UP = 3
# In standard errors.
_CLEAR = 2.0


class _Challenger(Race):
    """A race for quality, whose lead starts from the cheaper setting."""

    def __init__(self, context: Context, trial: Trial, settings: Mapping[str, Any], saving: float) -> None:
        super().__init__(context)
        self.trial, self.settings, self.saving = trial, settings, saving
        self.misses: Counter[str] = Counter()
        self.started = False
        # A longer text must not use up the saving, so one case may cost or take at most this much.
        self.most_expense = 0.0

    @property
    def promise(self) -> float:
        """Much to save, and little to make up."""
        return self.saving * (1 + min(0.0, self.trial.gain or 0.0)) ** 2

    def start(self, candidate: Candidate) -> None:
        self.started = True
        self._set_lead(candidate, (), 0.0)

    def _wins(self, racer: Racer) -> bool:
        return super()._wins(racer) and _mean_expense(racer.trial.scores, self._context) < self.most_expense

    def _reprice(self, racer: Racer) -> None:
        """It does not go to the gate from here."""


class ChallengerRace(SavingsRace):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        spec = context.spec
        phases = (phase for phase in _PATIENCE if getattr(spec.axes, phase))
        self._phases = [phase for phase in phases if phase_limits(spec, phase, context.planner.pace, None).max_trials]
        self._written_paths = {DEMOS, *(axis.path for axis in spec.axes.textual)}
        # By the digest of their settings.
        self._challengers: dict[str, _Challenger] = {}
        self._active: _Challenger | None = None
        # The largest saving of a lead that does not fall short.
        self._secured = 0.0

    @property
    def parent(self) -> Lead:
        if not (challenger := self._active):
            return self.lead
        return replace(challenger.lead, shortfall=Shortfall(challenger.settings, self.original_scores))

    @property
    def has_challenger(self) -> bool:
        return any(map(self._next_challenger, self._phases))

    async def refresh(self, phase: str) -> None:
        challenger = self._active = self._next_challenger(phase)
        if not challenger:
            return await super().refresh(phase)
        if not challenger.started:
            trial = challenger.trial
            # Savings that the lead has found since are kept. Its texts were not written for this setting.
            changes = {**trial.candidate.patch, **trial.proposal.changes}
            challenger.start(Candidate(self._settings(self.lead.candidate)).changed(changes, self._context.original))
            self._context.events.notice(
                f"Trial {trial.id} saves {challenger.saving:.0%} but falls short in quality, so it is tuned further."
            )
        challenger.most_expense = (1 - self._bar) * _mean_expense(self.original_scores, self._context)
        return await challenger.refresh(phase)

    async def run(self, wave: Mapping[int, Proposal], phase: str) -> list[Trial]:
        if not (challenger := self._active):
            return await super().run(wave, phase)
        trials = await challenger.run(wave, phase)
        self.cap = challenger.cap
        # With no trials, the proposer has nothing more for it.
        challenger.misses[phase] += len(trials) or _PATIENCE[phase]
        for trial in trials:
            if trial.outcome == "lead":
                trial.outcome = "closer"
                if (trial.gain or 0.0) > _CLEAR * (trial.error or 0.0):
                    challenger.misses.clear()
            # Its standing in that race is a gain in quality, and does not compare with savings.
            trial.standing = None
            if trial.outcome == "closer" and not self.cap:
                await self._race_original(trial, phase)
        return trials

    async def _race_original(self, trial: Trial, phase: str) -> None:
        again = Trial(trial.id, trial.proposal, trial.candidate)
        await self.decide([again], phase)
        answered = {scored.case.id for scored in trial.scores}
        bill = trial.bill.plus(total(scored.bill for scored in again.scores if scored.case.id not in answered))
        vars(trial).update(vars(again) if again.outcome == "lead" else {}, bill=bill)

    async def _settle(self, racers: Sequence[Racer], phase: str) -> None:
        await super()._settle(racers, phase)
        for racer in (racer for racer in racers if racer.measured and racer.trial.outcome != "over_ceiling"):
            trial, tradeoff = racer.trial, self._tradeoff(racer)
            falls_short = ((trial.gain or 0.0) < 0 and tradeoff.chance() < POWER) or bool(racer.collapsed)
            if trial.outcome == "lead" and not falls_short:
                self._secured = max(self._secured, tradeoff.saving + _CLEAR * tradeoff.saving_error)
                if self._active:
                    self._active.saving = 0.0
            elif falls_short and phase not in _PATIENCE:
                self._add_challenger(trial, tradeoff.saving - _CLEAR * tradeoff.saving_error)

    def _add_challenger(self, trial: Trial, saving: float) -> None:
        settings, failure = self._settings(trial.candidate), total_failure(trial.scores)
        if not settings or (failure and not may_be_mended(failure)):
            return
        if (key := digest(settings)) not in self._challengers or not self._challengers[key].started:
            self._challengers[key] = _Challenger(self._context, trial, settings, saving)

    def _next_challenger(self, phase: str) -> _Challenger | None:
        if phase not in self._phases:
            return None
        worthwhile = [each for each in self._challengers.values() if each.saving > self._bar]
        # A range of numbers can give any number of them.
        has_room = sum(each.started for each in worthwhile) < _MOST_GIVEN_UP
        waiting = (each for each in worthwhile if each.misses[phase] < _PATIENCE[phase] and (each.started or has_room))
        return max(waiting, key=lambda each: each.promise, default=None)

    @property
    def _bar(self) -> float:
        """The saving that a challenger must exceed."""
        return max(self._secured, self.lead.standing) + SMALLEST_SAVING

    def _settings(self, candidate: Candidate) -> dict[str, Any]:
        return {path: value for path, value in candidate.patch.items() if path not in self._written_paths}


def _mean_expense(scores: Sequence[Scored], context: Context) -> float:
    return fmean(expense(scored, context.spec) for scored in scores)
