"""The search: cycles of phases that move the lead, then the gate, then the test."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from evaltune import events
from evaltune.gateway.budget import CapReachedError
from evaltune.metrics.scored import Scored
from evaltune.rollouts.failures import may_be_mended, require_scores, total_failure
from evaltune.search.challengers import ChallengerRace
from evaltune.search.context import Context
from evaltune.search.evidence import Evidence
from evaltune.search.full_pass import FullPass
from evaltune.search.gate import Gate, Look
from evaltune.search.leaks import Leaks
from evaltune.search.limits import cycles, has_stalled, phase_limits
from evaltune.search.proposal import Lead, PhaseProposer, Proposal, Trial
from evaltune.search.race import Race
from evaltune.search.selection import Selector
from evaltune.search.unscored import UnscoredTrials
from evaltune.spec.candidate import ORIGINAL, Candidate

_FAILED_SEARCHES = "failed_searches"


@dataclass(frozen=True)
class SearchResult:
    stop_reason: str
    lead: Lead
    # What ships: the original, unless a lead passed the gate.
    best: Candidate
    original_train_loss: float | None
    looks: Sequence[Look]
    # The look at `best`, or else the last one at the lead.
    look: Look | None
    test: Evidence | None
    # Names of the train cases that appear in the lead's text.
    pasted: Sequence[str]
    trials: int
    accepted: int
    cycles: int
    original_scores: Sequence[Scored] = ()


class Search:
    def __init__(self, context: Context, proposers: Sequence[PhaseProposer]) -> None:
        self._context, self._proposers = context, proposers
        self._raw = context.spec.acceptance.rule == "raw"
        race = Race if context.spec.goal == "quality" else ChallengerRace
        self._selector: Selector = FullPass(context) if self._raw else race(context)
        self._gate = Gate(context)
        self._emit = context.events.emit
        self._unscored = UnscoredTrials(context)
        # A search that scored nothing is not replayed. It stays in the logs, and the numbers go on from there.
        earlier: list[int] = context.ledger.recall(_FAILED_SEARCHES) or [0, 0, 0]
        self._trials, self._waves, self._cycles = earlier
        self._trial_ids, self._accepted = itertools.count(self._trials + 1), 0
        self._moved_lead: dict[str, bool] = {}
        self._idle_phases = 0

    async def run(self) -> SearchResult:
        try:
            await self._baseline()
            stop_reason = await self._cycle_until_stopped()
        except CapReachedError as reached:
            stop_reason = self._selector.cap = reached.cap
        self._require_a_scored_trial()
        self._context.planner.end_search()
        return await self._conclude(stop_reason)

    async def _cycle_until_stopped(self) -> str:
        losses, planner = [], self._context.planner
        first, most = self._cycles, self._context.spec.max_cycles
        for cycle in (first + number for number in cycles(self._context.spec, planner)):
            self._cycles, before, answer_budget = cycle + 1, self._accepted, planner.answer_budget
            self._emit(events.CycleStarted(cycle=cycle, of=most and first + most))
            stop_reason = None
            for proposer in self._proposers:
                if stop_reason := await self._phase(proposer, cycle):
                    break
            accepted = self._accepted - before
            losses.append(loss := self._selector.lead.loss)
            # If an earlier run under a lower cap stopped in this cycle, the larger budget gets a cycle of its own.
            same_budget = planner.answer_budget <= answer_budget or self._raw
            moving = accepted or self._selector.has_challenger
            if not stop_reason and same_budget and (not moving or has_stalled(self._context.spec, losses)):
                stop_reason = "no_progress" if accepted else "no_move"
            self._emit(events.CycleCompleted(cycle=cycle, accepted=accepted, best_loss=loss, stop_reason=stop_reason))
            if stop_reason:
                return stop_reason
            await self._context.after_cycle(cycle)
        return "max_cycles"

    async def _phase(self, proposer: PhaseProposer, cycle: int) -> str | None:
        """The reason to stop the whole search, if one comes up."""
        context, selector, phase = self._context, self._selector, proposer.phase
        limits = phase_limits(context.spec, phase, context.planner.pace, self._moved_lead.get(phase))
        where: dict[str, Any] = {"cycle": cycle, "phase": phase}
        self._emit(events.PhaseStarted(**where))
        await proposer.begin(selector.lead, cycle, limits.max_trials)
        count = used = accepted = unmoved = 0
        try:
            while (
                not selector.cap and (most := min(limits.wave, limits.max_trials - used, limits.patience - unmoved)) > 0
            ):
                left = limits.max_trials - used
                parent, trials = await self._wave(proposer, most, left, where)
                if not trials and not parent.shortfall:
                    break
                for trial in trials:
                    count, accepted = count + 1, accepted + (trial.outcome == "lead")
                    # A cheaper setting has a limit of its own, so that a hopeless one takes no trials from the lead.
                    if limits.is_written or not parent.shortfall:
                        used, unmoved = used + 1, 0 if trial.kept else unmoved + 1
                if self._unscored.count(phase) >= limits.unscored:
                    break
        except CapReachedError as reached:
            selector.cap = reached.cap
        self._moved_lead[phase] = accepted > 0
        self._emit(events.PhaseCompleted(**where, trials=count, accepted=accepted))
        return selector.cap or await self._check_stop_rules(accepted)

    async def _wave(
        self, proposer: PhaseProposer, most: int, left: int, where: dict[str, Any]
    ) -> tuple[Lead, list[Trial]]:
        """The trials, and the agent that they are changes to. The phase may have `left` more trials."""
        self._waves += 1
        selector, wave = self._selector, self._waves
        await selector.refresh(proposer.phase)
        self._emit(events.ProposeStarted(**where, wave=wave))
        raced = selector.parent
        proposals = await proposer.ask(raced, most)
        self._emit(events.ProposeCompleted(**where, wave=wave, proposals=len(proposals)))
        trials = await self._try(proposals, where)
        combination = selector.combination() if len(trials) < left and not selector.cap else None
        combined = await self._try([combination], where) if combination else []
        for trial in trials:
            await proposer.tell(trial)
        return raced, trials + combined

    async def _try(self, proposals: Sequence[Proposal], where: dict[str, Any]) -> list[Trial]:
        selector, raced = self._selector, self._selector.parent
        wave = {next(self._trial_ids): proposal for proposal in proposals}
        for trial_id, proposal in wave.items():
            self._emit(events.TrialStarted(trial_id=trial_id, **where, **_proposal_fields(proposal)))
        trials = await selector.run(wave, where["phase"])
        self._unscored.note(where["phase"], trials, raced)
        for trial in trials:
            self._trials, self._accepted = self._trials + 1, self._accepted + (trial.outcome == "lead")
            losses: dict[str, Any] = {"baseline_loss": raced.loss, "best_loss": selector.lead.loss}
            self._emit(events.TrialCompleted(trial_id=trial.id, **where, **_trial_fields(trial), **losses))
        return trials

    async def _baseline(self) -> None:
        context = self._context
        self._emit(events.BaselineStarted())
        await self._selector.baseline()
        lead = self._selector.lead
        if failure := total_failure(lead.scores):
            if not may_be_mended(failure):
                require_scores(lead.scores, context.ledger, "the original agent")
            context.events.notice(f"The original agent failed on every case: {failure.message}", warning=True)
        context.planner.plan(lead.scores)
        self._emit(
            events.BaselineCompleted(loss=lead.loss, cases=len(lead.scores), metrics=context.loss.metrics(lead.scores))
        )

    async def _check_stop_rules(self, accepted: int) -> str | None:
        spec, lead = self._context.spec, self._selector.lead
        if not spec.looks_after_phases:
            return None
        if not self._raw:
            try:
                return await self._gate.after_phase(lead, self._selector.original_scores)
            except CapReachedError as reached:
                return reached.cap
        self._idle_phases = 0 if accepted else self._idle_phases + 1
        if spec.target_loss is not None and lead.loss <= spec.target_loss:
            return "target_loss"
        return "plateau" if self._idle_phases == spec.plateau else None

    def _require_a_scored_trial(self) -> None:
        context, lead = self._context, self._selector.lead
        if error := self._unscored.error(lead, self._selector.cap):
            self._unscored.forget(lead)
            context.ledger.remember(_FAILED_SEARCHES, (self._trials, self._waves, self._cycles))
            raise error
        for cause in self._unscored.causes():
            context.events.notice(cause, warning=True)

    async def _conclude(self, stop_reason: str) -> SearchResult:
        """Puts the lead through the gate and the test. Under the raw rule it ships with neither."""
        selector, gate, train = self._selector, self._gate, self._context.splits.train
        original = selector.original_scores
        # A stop rule chose the lead by its validation scores, so another look at those would be biased.
        if isinstance(selector, Race) and stop_reason not in ("target_loss", "plateau"):
            await selector.trim()
            collapsed = selector.finish()
            await gate.last_look(selector.lead, original, collapsed)
        looks_at_lead = [look for look in gate.looks if look.lead.candidate == selector.lead.candidate]
        look = gate.best or next(reversed(looks_at_lead), None)
        lead = look.lead if look else selector.lead
        test = await gate.test(lead.candidate) if lead.candidate.patch and not self._raw else None
        best = lead.candidate if gate.best or self._raw else ORIGINAL
        train_loss = self._context.loss.of(original) if original else None
        pasted = [case.name for case in Leaks(train).pasted(lead.candidate.patch, train)]
        counts = self._trials, self._accepted, self._cycles
        return SearchResult(stop_reason, lead, best, train_loss, gate.looks, look, test, pasted, *counts, original)


def _proposal_fields(proposal: Proposal) -> dict[str, Any]:
    return {
        "params": dict(proposal.changes),
        "textual_axis": proposal.axis,
        "gradient": proposal.gradient,
        "edit_summary": proposal.summary,
    }


def _trial_fields(trial: Trial) -> dict[str, Any]:
    return {
        "outcome": trial.outcome,
        "accepted": trial.outcome == "lead",
        "loss": trial.loss,
        "gain": trial.gain,
        "gain_error": trial.error,
        "standing": trial.standing,
        "saving": trial.saving,
        "cases": len(trial.scores),
        "failed": sum(scored.failed > 0 for scored in trial.scores),
        "calls": trial.bill.calls,
        "usd": trial.bill.usd,
        "patch": dict(trial.candidate.patch),
        **_proposal_fields(trial.proposal),
        "pasted_cases": list(trial.pasted),
        "error": trial.problem,
    }
