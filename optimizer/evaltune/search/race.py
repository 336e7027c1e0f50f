"""The race: trials against the lead, on the same train cases, in growing batches.

It is lenient on purpose. Gains too small to prove one by one add up to one that the gate can prove,
so a trial takes the lead as soon as it is more likely better than not, and is dropped as soon as more
cases would be worth less than a new trial.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from evaltune.gateway.budget import CapReachedError
from evaltune.rollouts.failures import is_unscored
from evaltune.search.allowance import FIRST_BATCH
from evaltune.search.belief import Experience, Guess, Luck
from evaltune.search.ceilings import surely_over
from evaltune.search.collapse import CollapseCheck, Duel, collapses, common_pairs
from evaltune.search.contest import Contest, Entrant
from evaltune.search.context import Context
from evaltune.search.guards import Guard
from evaltune.search.lane import Lane
from evaltune.search.leaks import Leaks
from evaltune.search.limits import planned_trials
from evaltune.search.track import Track
from evaltune.spec.candidate import ORIGINAL, Candidate
from evaltune.spec.cases import Case
from evaltune.spec.splits import distinct
from evaltune.tasks import together

# The search's money is paced to last for about this many trials.
_PACED_TRIALS = 50
_SHORTEST_STRETCH, _LONGEST_STRETCH = 32, 512
_SHORTEST_BATCH = 12
# In standard errors.
_PLAINLY = 2.5
# A close race may go on for this many stretches.
_LONGEST_RACE = 4
# What a stretch should hold, at the least.
_FEWEST_FAILURES = 5
# The share of the stretch that is replaced before each wave.
_ROTATION = 0.25


def stretch_for(room: float) -> int:
    """The cases that a trial must run before it can take the lead. More money resolves smaller gains."""
    paced = min(_LONGEST_STRETCH, max(_SHORTEST_STRETCH, room / _PACED_TRIALS))
    return int(min(paced, max(FIRST_BATCH, room / 6)))


class Race(Contest):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        train = distinct(context.splits.train)
        self._track = Track(train, context.loss)
        self._leaks = Leaks(train)
        self._experience: dict[str, Experience] = defaultdict(Experience)
        # Every case that a proposer can have been shown.
        self._seen: dict[str, Case] = {}
        self._luck = Luck()
        self._collapse_check = CollapseCheck(context, train)
        # Of the trials that would have won but for a collapse, the best.
        self._disqualified: Lane | None = None
        self._raced = False
        self._stretch = FIRST_BATCH

    @property
    def _reference(self) -> Candidate:
        """Whom the trials race, and whose results the track holds."""
        return self.lead.candidate

    async def baseline(self) -> None:
        await self._extend(FIRST_BATCH, "baseline")

    async def refresh(self, phase: str) -> None:
        """Moves the stretch along, so that no one batch gets fitted and the Critic sees new failures."""
        rotated = math.ceil(self._stretch * _ROTATION) if self._raced else 0
        self._raced = False
        self._stretch = self._fitting_stretch()
        await self._extend(max(rotated, self._stretch - len(self._track.known)), phase)
        while (longer := self._fitting_stretch()) > self._stretch:
            self._stretch = longer
            await self._extend(max(0, longer - len(self._track.known)), phase)

    def _fitting_stretch(self) -> int:
        """Only failures can show a gain or teach the Critic, so a lead that seldom fails needs more cases."""
        context, scores = self._context, self.lead.scores
        stretch = usual = stretch_for(context.allowance.room)
        failures = sum((context.loss.quality(scored) or 0) < 1 for scored in scores)
        most = min(_LONGEST_RACE * usual, context.allowance.room / 6) if context.spec.goal == "quality" else usual
        while stretch * (failures + 1) < _FEWEST_FAILURES * len(scores) and stretch + usual <= most:
            stretch += usual
        return stretch

    async def decide(self, entrants: Sequence[Entrant], phase: str) -> None:
        experience = self._experience[phase]
        lanes = [self._lane(entrant, experience) for entrant in entrants]
        while True:
            await self._race(lanes, phase, experience)
            winner = max(filter(self._wins, lanes), key=lambda lane: lane.entrant.standing or 0, default=None)
            if not winner or not await self._disqualifies(winner, phase):
                break
            # Its rivals may have stopped only because they could not catch it.
            for lane in lanes:
                lane.batch = [] if self.cap else self._next_batch(lane, lanes, experience)
        self._learn(lanes, winner, experience)
        if winner:
            self._promote(winner)

    def finish(self) -> Sequence[Guard]:
        """If only a trial with a collapse beat the original, it goes to the gate, so that the verdict says why."""
        if self.lead.candidate.patch or not (lane := self._disqualified):
            return ()
        self._set_lead(lane.entrant.candidate, list(lane.entrant.scores.values()), self._standing(lane))
        self._context.allowance.reprice(self.lead.scores)
        return lane.collapsed

    async def _race(self, lanes: Sequence[Lane], phase: str, experience: Experience) -> None:
        try:
            while running := [lane for lane in lanes if lane.batch]:
                await self._run_batches(running, phase)
                for lane in running:
                    self._assess(lane, experience)
                await together([self._report(lane.entrant) for lane in running if lane.entrant.proposal.study_trial])
                for lane in running:
                    lane.batch = self._next_batch(lane, lanes, experience)
        except CapReachedError as reached:
            self.cap = reached.cap
            for lane in lanes:
                if lane.batch:
                    lane.entrant.outcome = "cut_short"

    async def _disqualifies(self, lane: Lane, phase: str) -> bool:
        """Whether the gate would reject it for a collapse, and with it all that was built on it."""
        entrant = lane.entrant
        with suppress(CapReachedError):
            lane.collapsed = await self._collapses(lane, phase)
        if not lane.collapsed:
            return False
        self._disqualified = max(self._disqualified or lane, lane, key=self._standing)
        # The sampler must not be drawn to it.
        entrant.standing = self.lead.standing - abs(lane.guess.mean)
        falls = ", ".join(f"{guard.name} ({guard.before:.2f} to {guard.after:.2f})" for guard in lane.collapsed)
        self._context.events.notice(f"Trial {entrant.id} is ahead, but is dropped for a red guard: {falls}.")
        return True

    async def _collapses(self, lane: Lane, phase: str) -> list[Guard]:
        context, entrant, check = self._context, lane.entrant, self._collapse_check

        def against(rival: Candidate) -> Duel:
            return lambda cases: context.rollouts.duel(rival, entrant.candidate, cases, entrant.scope(phase))

        found = await check.run(lane.pairs, against(self._reference))
        if self._reference is ORIGINAL:
            return found
        # The gate compares with the original. A fall can add up over several leads, or only undo a gain.
        known = common_pairs(self.original_scores, entrant.scores.values())
        if not found and not collapses(known, context.loss, context.spec.acceptance.alpha):
            return []
        with context.allowance.step(lane.stretch):
            pairs = await against(ORIGINAL)([pair.after.case for pair in lane.pairs[: lane.stretch]])
        return await check.run(pairs, against(ORIGINAL))

    def _learn(self, lanes: Sequence[Lane], winner: Lane | None, experience: Experience) -> None:
        prior, usual = experience.prior, experience.variance
        for lane in sorted(lanes, key=lambda lane: lane is winner):
            if measured := lane.measured:
                sample = {case.id for case in lane.sample}
                one_side = min(measured.error**2, usual / len(sample)) / 2
                weight = one_side / (prior.spread**2 + measured.error**2)
                self._luck.update(sample, measured.gain - prior.mean, weight, new_lead=lane is winner)
                experience.record(*measured, len(lane.pairs))
                self._raced = True

    async def _extend(self, count: int, phase: str) -> None:
        barred = {case.group for case in self._leaks.demos(self._reference.patch)}
        if cases := self._track.fresh(count, barred):
            self._track.learn(await self._score_lead(cases, phase))
        self._set_lead(self.lead.candidate, list(self._track.known.values()), self.lead.standing)
        self._seen |= {key: scored.case for key, scored in self._track.known.items()}

    def _lane(self, entrant: Entrant, experience: Experience) -> Lane:
        patches = entrant.candidate.patch, self._reference.patch
        pasted = self._leaks.pasted(patches[0], self._seen.values())
        entrant.pasted = tuple(case.name for case in pasted)
        barred = {case.group for case in [*pasted, *self._leaks.demos(patches[0]), *self._leaks.demos(patches[1])]}
        course = self._track.course(self._stretch, self._longest, barred, entrant.id)
        lane = Lane(entrant, course, min(self._stretch, len(course)), experience.prior)
        opening = self._opening(lane)
        first = _SHORTEST_BATCH if opening >= 2 * _SHORTEST_BATCH else opening
        lane.batch = course[: lane.stretch if entrant.proposal.insists else first]
        return lane

    def _opening(self, lane: Lane) -> int:
        """The cases that any trial gets, unless it is plainly worse sooner."""
        return min(max(_SHORTEST_BATCH, self._stretch // 4), math.ceil(len(lane.course) / 2))

    @property
    def _longest(self) -> int:
        return _LONGEST_RACE * self._stretch

    async def _run_batches(self, lanes: Sequence[Lane], phase: str) -> None:
        context, known = self._context, self._track.known
        # The reference must answer the whole stretch, or its strata could not be weighed.
        needed = {case.id: case for lane in lanes for case in (*lane.course[: lane.stretch], *lane.batch)}
        fresh = {key: case for key, case in needed.items() if key not in known}
        raced = {case.id for lane in lanes for case in lane.batch}
        unraced = [case for key, case in fresh.items() if key not in raced]
        with context.allowance.step(len(fresh) + sum(len(lane.batch) for lane in lanes)):
            scope = lanes[0].entrant.scope(phase)
            extra = await context.rollouts.score(self._reference, unraced, scope) if unraced else []
            duels = await together(
                [
                    context.rollouts.duel(
                        self._reference, lane.entrant.candidate, lane.batch, lane.entrant.scope(phase)
                    )
                    for lane in lanes
                ]
            )
        for lane, pairs in zip(lanes, duels, strict=True):
            entrant = lane.entrant
            for before, after in pairs:
                entrant.scores[after.case.id] = after
                entrant.bill = entrant.bill.plus(after.bill)
                if before.case.id not in known:
                    entrant.bill = entrant.bill.plus(before.bill)
            lane.pairs += pairs
            self._track.learn(pair.before for pair in pairs)
        self._track.learn(extra)

    def _assess(self, lane: Lane, experience: Experience) -> None:
        entrant, loss = lane.entrant, self._context.loss
        sample = lane.sample
        reference = [self._track.known[case.id] for case in sample]
        found = loss.case_gains(lane.pairs, reference)
        gains = {pair.after.case.id: gain for pair, gain in zip(lane.pairs, found, strict=True) if gain is not None}
        measured = self._track.measure(gains, sample, experience)
        # Luck excuses no more than the trial wins elsewhere, so one that only does harm never leads.
        wins = sum(gain for gain in gains.values() if gain > 0) / max(1, len(gains))
        # Where fresh cases soon replace the lucky ones, excusing it only lets harmful trials through.
        stuck = len(self._track) <= 2 * self._stretch
        excused = min(wins, self._luck.on({case.id for case in sample})) if stuck else 0.0
        lane.measured = measured = measured._replace(gain=measured.gain + excused)
        lane.won_a_case = wins > 0
        lane.guess = experience.prior.after(measured.gain, measured.error)
        entrant.gain, entrant.error = measured.gain, measured.error
        entrant.loss = min(1.0, max(0.0, loss.of(reference) - measured.gain))
        entrant.standing = self._standing(lane)
        scores, budget = list(entrant.scores.values()), self._context.spec.budget
        if self._over_ceiling(scores) if lane.finished_stretch else surely_over(scores, budget):
            entrant.outcome = "over_ceiling"

    def _standing(self, lane: Lane) -> float:
        return self.lead.standing + lane.guess.mean

    def _next_batch(self, lane: Lane, rivals: Sequence[Lane], experience: Experience) -> list[Case]:
        done = len(lane.pairs)
        ends = (end for end in (self._opening(lane), lane.stretch) if done < end <= 3 * done)
        batch = lane.course[done : next(ends, 2 * done)]
        if not batch or not lane.eligible or is_unscored(list(lane.entrant.scores.values())):
            return []
        return batch if self._is_worth(batch, lane, rivals, experience) else []

    def _is_worth(self, batch: Sequence[Case], lane: Lane, rivals: Sequence[Lane], experience: Experience) -> bool:
        if lane.measured and len(lane.pairs) < self._opening(lane):
            return lane.measured.gain > -_PLAINLY * lane.measured.error
        eligible = [other for other in rivals if other is not lane and other.eligible]
        bar = max([0.0, *(other.guess.mean for other in eligible)])
        ahead = Guess(lane.guess.mean - bar, lane.guess.spread)
        if ahead.mean >= 0 and lane.won_a_case and not lane.finished_stretch:
            return True
        answers = len(batch) + sum(case.id not in self._track.known for case in batch)
        # Where the user's limits leave money over, the calls that a race saves could buy no other trial.
        affordable = self._context.allowance.room / planned_trials(self._context.spec, self._context.allowance.room)
        price = min(max(self._stretch, affordable), self._longest)
        going_rate = experience.gain_of_trial(self._stretch) / price
        return ahead.worth(math.sqrt(experience.variance / len(batch))) > going_rate * answers

    def _wins(self, lane: Lane) -> bool:
        entrant = lane.entrant
        if not lane.eligible or not lane.measured:
            return False
        # An original that is over a ceiling can never ship, so anything under it is a step forward.
        if self._over_ceiling(self.lead.scores):
            return not self._over_ceiling(list(entrant.scores.values()))
        complete = lane.finished_stretch or entrant.outcome == "cut_short"
        return complete and lane.guess.mean > 0 and lane.won_a_case

    def _promote(self, lane: Lane) -> None:
        entrant = lane.entrant
        entrant.outcome = "lead"
        self._track.hand_over(entrant.scores)
        self._set_lead(entrant.candidate, list(self._track.known.values()), entrant.standing or 0.0)
        entrant.loss = self.lead.loss
        self._context.allowance.reprice(self.lead.scores)
