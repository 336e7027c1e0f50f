"""The race: trials against the lead, on the same train cases, in growing batches.

It is lenient on purpose. Gains too small to prove one by one add up to one that the gate can prove,
so a trial takes the lead as soon as it is more likely better than not, and is dropped as soon as more
cases would be worth less than a new trial.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from evaltune.gateway.budget import CapReachedError
from evaltune.metrics.scored import Pair
from evaltune.rollouts.failures import is_unscored
from evaltune.search import halving
from evaltune.search.ceilings import surely_over
from evaltune.search.collapse import CollapseCheck, collapses, common_pairs
from evaltune.search.context import Context
from evaltune.search.estimates import GainDistribution, PhaseHistory, SelectionBias
from evaltune.search.guards import Guard
from evaltune.search.leaks import Leaks
from evaltune.search.limits import LONGEST_RACE, min_sample, phases, planned_trials
from evaltune.search.moves import Move, Moves
from evaltune.search.planner import FIRST_BATCH
from evaltune.search.proposal import Proposal, Trial
from evaltune.search.racer import Racer
from evaltune.search.selection import Selector
from evaltune.search.shared_steps import own_bill, shared_share
from evaltune.search.trim import answers_to_hold_back, take_back
from evaltune.search.window import CaseWindow
from evaltune.spec.candidate import ORIGINAL, Candidate
from evaltune.spec.cases import Case
from evaltune.spec.splits import distinct
from evaltune.tasks import together

_SHORTEST_BATCH = 12
# A trial is dropped before its opening cases are done only if it is this many standard errors behind.
_CLEARLY_WORSE = 2.5
# The share of the minimum sample that is replaced after a wave, or after as many rewrites as there are texts.
_ROTATION = 0.25
_MOST_ROTATION = 0.5
# With only listed candidates, calls that are saved have no other use, and are worth this share of their usual price.
_SPARE_PRICE = 0.03


class Race(Selector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        train = distinct(context.splits.train)
        self._window = CaseWindow(train, context.loss)
        self._leaks = Leaks(train)
        self._history: dict[str, PhaseHistory] = defaultdict(PhaseHistory)
        # Every case that a proposer can have been shown.
        self._seen: dict[str, Case] = {}
        self._bias = SelectionBias()
        self._collapse_check = CollapseCheck(context, train)
        # Of the trials that would have won but for a collapse, the best.
        self._disqualified: Racer | None = None
        # How many waves' worth of cases are due to be replaced.
        self._raced = 0
        self._min_sample = FIRST_BATCH
        self._shared = 1.0
        self._moves = Moves(context)
        # As it was when answers were last held back for trimming.
        self._numeric_spread = 0.0

    @property
    def _reference(self) -> Candidate:
        """The candidate that trials are compared with, and whose results the window holds."""
        return self.lead.candidate

    async def baseline(self) -> None:
        await self._extend(FIRST_BATCH, "baseline")

    async def refresh(self, phase: str) -> None:
        """Brings in new cases, so that the lead is not fitted to one sample and the Critic sees new failures."""
        context = self._context
        texts = max(1, len(context.spec.axes.textual)) if phase == "textual" else 1
        rotated = math.ceil(self._min_sample * min(_MOST_ROTATION, _ROTATION * self._raced / texts))
        self._raced = 0
        self._min_sample = min_sample(context, self.lead.scores)
        await self._extend(max(rotated, self._min_sample - len(self._window.known)), phase)
        while (longer := min_sample(context, self.lead.scores)) > self._min_sample:
            self._min_sample = longer
            await self._extend(max(0, longer - len(self._window.known)), phase)

    async def decide(self, trials: Sequence[Trial], phase: str) -> None:
        racers = [self._enter(trial, self._history[phase], trials[0].id) for trial in trials]
        for racer in racers:
            self._open(racer, len(racers), phase)
        await self._settle(racers, phase)

    def combination(self) -> Proposal | None:
        return self._moves.combination(self.lead)

    async def trim(self) -> None:
        """Once the search is over, takes back the parts of the lead that do not pay."""
        context, lead = self._context, self.lead
        shown = [*self._pasted(lead.candidate), *self._leaks.demos(lead.candidate.patch)]
        barred = {case.group for case in shown}
        async for candidate, scores in take_back(context, lead, self._moves.made, self._numeric_spread, barred):
            self._set_lead(candidate, scores, lead.standing)
            context.planner.reprice(scores, self._shared)

    async def _settle(self, racers: Sequence[Racer], phase: str) -> None:
        while True:
            await self._race(racers, phase)
            ahead = sorted(filter(self._wins, racers), key=self._rank, reverse=True)
            if not (winner := next(iter(ahead), None)) or not await self._disqualifies(winner, phase):
                break
            self._plan_batches(racers, phase)
        self._learn(racers, winner, self._history[phase])
        measured = sum(bool(racer.measured) for racer in racers)
        # The best of several rewrites is luckier than a single winner.
        self._raced += measured if phase == "textual" else bool(measured)
        self._moves.record([Move(phase, r.trial, self.lead.values, r.posterior, r.won) for r in ahead])
        if winner:
            winner.trial.outcome = "lead"
            self._promote(winner)
            self._reprice(winner)

    def _rank(self, racer: Racer) -> float:
        return racer.merit

    def _reprice(self, racer: Racer) -> None:
        shared = shared_share(racer.pairs)
        # A lead shares with the original only the steps that every lead before it did.
        self._shared = shared if self._reference is ORIGINAL else min(self._shared, shared)
        context, lead, self._numeric_spread = self._context, self.lead, self._history["numeric"].prior.spread
        context.planner.reprice(lead.scores, self._shared)
        context.planner.fit_gate(lead.standing)
        context.planner.hold_back(answers_to_hold_back(context, lead.candidate, self._moves.made, self._numeric_spread))

    def finish(self) -> Sequence[Guard]:
        """If only a trial with a collapse beat the original, it goes to the gate, so that the verdict says why."""
        if self.lead.candidate.patch or not (racer := self._disqualified):
            return ()
        self._set_lead(racer.trial.candidate, racer.trial.scores, self._standing(racer))
        self._reprice(racer)
        return racer.collapsed

    async def _race(self, racers: Sequence[Racer], phase: str) -> None:
        try:
            while running := [racer for racer in racers if racer.batch]:
                await self._run_batches(running, phase)
                for racer in running:
                    self._assess(racer)
                await together([self._report(racer.trial) for racer in running])
                self._plan_batches(racers, phase)
        except CapReachedError as reached:
            self.cap = reached.cap
            for racer in racers:
                if racer.batch:
                    racer.trial.outcome = "cut_short"

    async def _disqualifies(self, racer: Racer, phase: str) -> bool:
        """Whether it has a collapse, for which the gate would reject it and every later lead built on it."""
        trial = racer.trial
        with suppress(CapReachedError):
            racer.collapsed = await self._collapses(racer, phase)
        if not racer.collapsed:
            return False
        self._disqualified = max(self._disqualified or racer, racer, key=self._standing)
        # Ranked below the lead, so that the sampler avoids such points.
        trial.standing = self.lead.standing - abs(racer.posterior.mean)
        falls = ", ".join(f"{guard.name} ({guard.before:.2f} to {guard.after:.2f})" for guard in racer.collapsed)
        self._context.events.notice(f"Trial {trial.id} is ahead, but is dropped for a red guard: {falls}.")
        return True

    async def _collapses(self, racer: Racer, phase: str) -> list[Guard]:
        context, trial, check = self._context, racer.trial, self._collapse_check
        found = await check.run(racer.pairs, partial(self._pair, trial, self._reference, phase))
        if self._reference is ORIGINAL:
            return found
        # The gate compares with the original. A fall can add up over several leads, or only undo a gain.
        known = common_pairs(self.original_scores, trial.scores)
        if not found and not collapses(known, context.loss, context.spec.acceptance.alpha):
            return []
        against_original = partial(self._pair, trial, ORIGINAL, phase)
        with context.planner.step(racer.min_sample):
            pairs = await against_original([pair.after.case for pair in racer.pairs[: racer.min_sample]])
        return await check.run(pairs, against_original)

    async def _pair(self, trial: Trial, rival: Candidate, phase: str, cases: Sequence[Case]) -> list[Pair]:
        return await self._context.rollouts.duel(rival, trial.candidate, cases, trial.scope(phase))

    def _learn(self, racers: Sequence[Racer], winner: Racer | None, history: PhaseHistory) -> None:
        usual = history.variance
        for racer in sorted(racers, key=lambda racer: racer is winner):
            if measured := racer.measured:
                sample, prior = {case.id for case in racer.sample}, racer.prior
                one_side = min(measured.error**2, usual / len(sample)) / 2
                weight = one_side / (prior.spread**2 + measured.error**2)
                self._bias.update(sample, measured.gain - prior.mean, weight, new_lead=racer is winner)
                if not racer.trial.proposal.prior:
                    history.record(*measured, len(racer.pairs))

    async def _extend(self, count: int, phase: str) -> None:
        barred = {case.group for case in self._leaks.demos(self._reference.patch)}
        if cases := self._window.fresh(count, barred):
            self._window.learn(await self._score_lead(cases, phase))
        self._set_lead(self.lead.candidate, list(self._window.known.values()), self.lead.standing)
        self._seen |= {key: scored.case for key, scored in self._window.known.items()}

    def _pasted(self, candidate: Candidate) -> list[Case]:
        return self._leaks.pasted(candidate.patch, self._seen.values())

    def _enter(self, trial: Trial, history: PhaseHistory, turn: int) -> Racer:
        """Trials with the same `turn` run the same cases first."""
        pasted, demos = self._pasted(trial.candidate), self._leaks.demos
        trial.pasted = tuple(case.name for case in pasted)
        barred = {case.group for case in [*pasted, *demos(trial.candidate.patch), *demos(self._reference.patch)]}
        order = self._window.order(self._min_sample, self._longest, barred, turn)
        prior = trial.proposal.prior or history.prior
        racer = Racer(trial, order, min(self._min_sample, len(order)), history, prior, prior)
        racer.compare_length(self.lead, self._context.spec.axes.textual)
        return racer

    def _open(self, racer: Racer, width: int, phase: str) -> None:
        """Sets its opening cases and its first batch."""
        opening = min(max(_SHORTEST_BATCH, self._min_sample // 4), math.ceil(len(racer.order) / 2))
        first = opening if opening < 2 * _SHORTEST_BATCH else _SHORTEST_BATCH
        # A wave opens in one round trip if about that many calls may be in flight.
        room = int(self._context.planner.pace.in_flight / width)
        if width > 1 and room >= max(_SHORTEST_BATCH, opening / 3):
            first = opening = min(opening, room)
        if halving.applies(phase, width):
            first = min(first, halving.first_batch(self._context, width))
        racer.opening = opening
        racer.batch = racer.order[: racer.min_sample if racer.trial.proposal.is_rerun else first]

    @property
    def _longest(self) -> int:
        return LONGEST_RACE * self._min_sample

    async def _run_batches(self, racers: Sequence[Racer], phase: str) -> None:
        context, known = self._context, self._window.known
        # The reference must answer the whole minimum sample, because its results give the weights of the strata.
        needed = {case.id: case for racer in racers for case in (*racer.order[: racer.min_sample], *racer.batch)}
        fresh = {key: case for key, case in needed.items() if key not in known}
        raced = {case.id for racer in racers for case in racer.batch}
        unraced = [case for key, case in fresh.items() if key not in raced]
        with context.planner.step(len(fresh) + sum(len(racer.batch) for racer in racers)):
            scope = racers[0].trial.scope(phase)
            extra = await context.rollouts.score(self._reference, unraced, scope) if unraced else []
            batches = await together([self._pair(racer.trial, self._reference, phase, racer.batch) for racer in racers])
        for racer, pairs in zip(racers, batches, strict=True):
            trial = racer.trial
            for before, after in pairs:
                trial.scores.append(after)
                trial.bill = trial.bill.plus(own_bill(before, after))
                if before.case.id not in known:
                    trial.bill = trial.bill.plus(before.bill)
            racer.pairs += pairs
            self._window.learn(pair.before for pair in pairs)
        self._window.learn(extra)

    def _assess(self, racer: Racer) -> None:
        trial, sample, history, loss = racer.trial, racer.sample, racer.history, self._context.loss
        reference = [self._window.known[case.id] for case in sample]
        found = loss.case_gains(racer.pairs, reference)
        gains = {pair.after.case.id: gain for pair, gain in zip(racer.pairs, found, strict=True) if gain is not None}
        measured = self._window.measure(gains, sample, history)
        # The correction is at most what the trial wins, so one that only does harm never leads.
        wins = sum(gain for gain in gains.values() if gain > 0) / max(1, len(gains))
        # On a larger suite, fresh cases soon remove the bias, and a correction would only let harmful trials through.
        # But a combination gets no fresh cases, and races the luckiest trial of its wave.
        is_lucky = len(self._window) <= 2 * self._min_sample or trial.proposal.prior
        correction = min(wins, self._bias.on({case.id for case in sample})) if is_lucky else 0.0
        racer.measured = measured = measured._replace(gain=measured.gain + correction)
        racer.won = [pair.after.case for pair in racer.pairs if gains.get(pair.after.case.id, 0) > 0]
        racer.ties = bool(gains) and not any(gains.values())
        racer.posterior = racer.prior.posterior(measured.gain, measured.error)
        trial.gain, trial.error = measured.gain, measured.error
        trial.loss = min(1.0, max(0.0, loss.of(reference) - measured.gain))
        trial.standing = self._standing(racer)
        budget = self._context.spec.budget
        if self._over_ceiling(trial.scores) if racer.has_min_sample else surely_over(trial.scores, budget):
            trial.outcome = "over_ceiling"

    def _standing(self, racer: Racer) -> float:
        return self.lead.standing + racer.posterior.mean

    def _plan_batches(self, wave: Sequence[Racer], phase: str) -> None:
        """A trial that stopped because it could not catch a rival goes on if that rival falls back."""
        for racer in wave:
            # Rewrites can be combined, so each has only the lead to beat.
            racer.batch = [] if self.cap else self._next_batch(racer, () if phase == "textual" else wave)
        if halving.applies(phase, len(wave)):
            halving.fit(self._context, sorted(wave, key=self._rank, reverse=True), self._window.known)

    def _next_batch(self, racer: Racer, rivals: Sequence[Racer]) -> list[Case]:
        done = len(racer.pairs)
        ends = (end for end in (racer.opening, racer.min_sample) if done < end <= 3 * done)
        batch = racer.order[done : next(ends, 2 * done)]
        if not batch or not racer.eligible or is_unscored(racer.trial.scores):
            return []
        return batch if self._is_worth(batch, racer, rivals) else []

    def _is_worth(self, batch: Sequence[Case], racer: Racer, rivals: Sequence[Racer]) -> bool:
        if racer.measured and len(racer.pairs) < racer.opening:
            return racer.measured.gain > -_CLEARLY_WORSE * racer.measured.error
        bar = max([0.0, *(other.merit for other in rivals if other is not racer and other.eligible)])
        ahead = GainDistribution(racer.merit - bar, racer.posterior.spread)
        if racer.is_ahead and (ahead.mean >= 0 or not bar) and not racer.has_min_sample:
            return True
        answers = len(batch) + sum(case.id not in self._window.known for case in batch)
        # If the user's trial limits end the search before the budget does, calls saved here would go unused.
        spec, pace, history = self._context.spec, self._context.planner.pace, racer.history
        price = min(max(self._min_sample, pace.answers / planned_trials(spec, pace)), self._longest)
        is_spare = len(rivals) > 2 and not phases(spec) and bool(spec.candidates)
        gain_per_answer = history.gain_of_trial(self._min_sample) / price * (_SPARE_PRICE if is_spare else 1)
        return ahead.value_of_information(math.sqrt(history.variance / len(batch))) > gain_per_answer * answers

    def _wins(self, racer: Racer) -> bool:
        trial = racer.trial
        if not racer.eligible or not racer.measured:
            return False
        # An original that is over a ceiling can never ship, so anything under it is a step forward.
        if self._over_ceiling(self.lead.scores):
            return not self._over_ceiling(trial.scores)
        complete = racer.has_min_sample or (trial.outcome == "cut_short" and not racer.ties)
        return complete and racer.is_ahead

    def _promote(self, racer: Racer) -> None:
        trial = racer.trial
        self._window.replace_lead(trial.scores)
        self._set_lead(trial.candidate, list(self._window.known.values()), trial.standing or 0.0)
        trial.loss = self.lead.loss
