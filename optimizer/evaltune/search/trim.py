"""Before the gate, takes back each part of the lead that does not pay on train, so that the smallest change ships.

The race is lenient, and a numeric trial moves all its axes at once, so a lead gathers parts that do nothing.
"""

import math
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from evaltune.errors import InputError, counted
from evaltune.gateway.budget import CapReachedError
from evaltune.gateway.gateway import Scope
from evaltune.metrics.scored import Pair, Scored
from evaltune.search.ceilings import readings
from evaltune.search.context import Context
from evaltune.search.expense import SMALLEST_SAVING, saving
from evaltune.search.moves import Move
from evaltune.search.parts import Part, doubtful_parts, without
from evaltune.search.proposal import Lead
from evaltune.spec.candidate import Candidate
from evaltune.spec.cases import Case
from evaltune.spec.splits import distinct
from evaltune.stats.power import TYPICAL_VARIANCE
from evaltune.tasks import together

# Of the search's budget: for the numeric axes, for the edits, and if nothing else has a use for it.
_SHARE_FOR_AXES, _SHARE_FOR_EDITS, _SPARE_SHARE = 0.1, 0.05, 0.25
_FEWEST_CASES, _MOST_CASES = 16, 512
_ROUNDS = 3
# Axes are checked in full if the numeric trials differ by this share of the check's standard error.
_VISIBLE = 0.65
# Of a loss, in standard errors. A clear one needs no more cases.
_CLEAR, _LIKELY, _SIGNIFICANT = 2.5, 2.0, 1.5
# What an edit must be expected to gain.
_LEAST_GAIN = 0.005
# Beside a text, an axis with an unproven gain goes if another axis gains this much more.
_MUCH_MORE = 0.05
_MOST_WON_CASES = 8


def answers_to_hold_back(context: Context, lead: Candidate, moves: Sequence[Move], spread: float) -> int:
    """`spread` is by how much the true gains of the numeric trials differ."""
    return sum(_held_back(context, parts, spread) for parts in _by_kind(doubtful_parts(context, lead, moves)))


async def take_back(
    context: Context, lead: Lead, moves: Sequence[Move], spread: float, barred: Collection[str | None]
) -> AsyncIterator[tuple[Candidate, list[Scored]]]:
    """Ever smaller leads, with their results. The `barred` clusters cannot measure the lead."""
    candidate, planner, chosen_on = lead.candidate, context.planner, {scored.case.id for scored in lead.scores}
    cases = [case for case in distinct(context.splits.train) if case.group not in barred]
    # On the cases that the lead was chosen on, its luck makes every part seem to pay.
    cases.sort(key=lambda case: case.id in chosen_on)
    with suppress(CapReachedError):
        for parts in _by_kind(doubtful_parts(context, candidate, moves)):
            spare = min(planner.answers_left / 2, _SPARE_SHARE * planner.answer_budget)
            answers = max(_held_back(context, parts, spread), _answers(context, len(parts), spare))
            if answers and (trimmed := await _Trim(context, candidate, cases).run(parts, answers)):
                context.events.notice(f"Taken back for gaining nothing on train: {_named(trimmed.parts)}.")
                candidate = trimmed.candidate
                yield candidate, [pair.after for pair in trimmed.pairs]


def _by_kind(parts: Sequence[Part]) -> list[list[Part]]:
    """The numeric axes, and the rest. Each kind has answers of its own."""
    kinds = [part for part in parts if not part.gain], [part for part in parts if part.gain]
    return [kind for kind in kinds if kind]


def _held_back(context: Context, parts: Sequence[Part], spread: float) -> int:
    """For the parts that never raced alone. The others are checked only if the search leaves money over."""
    count, budget = sum(not part.raced_alone for part in parts), context.planner.answer_budget
    if parts[0].gain:
        return _answers(context, count, _SHARE_FOR_EDITS * budget)
    if not context.spec.axes.textual:
        return _answers(context, count, _SPARE_SHARE * budget)
    answers = _answers(context, count, _SHARE_FOR_AXES * budget)
    if spread * math.sqrt(answers / (count + 1) / TYPICAL_VARIANCE) >= _VISIBLE:
        return answers
    # The answers would gain more on rewrites. A few still show an axis that changes no score.
    return min(answers, (count + 1) * _FEWEST_CASES)


def _answers(context: Context, parts: int, most: float) -> int:
    answers = min(most, (parts + 1) * min(_MOST_CASES, len(context.splits.train)))
    return int(answers) if parts and most >= 2 * _FEWEST_CASES else 0


def _named(parts: Sequence[Part]) -> str:
    edits = Counter(part.path for part in parts if part.edit)
    whole = (part.path for part in parts if not part.edit)
    return ", ".join([*whole, *(f"{counted(count, 'edit')} of {path}" for path, count in edits.items())])


@dataclass(eq=False)
class Trimmed:
    """The lead without some parts, and their results side by side."""

    parts: Sequence[Part]
    candidate: Candidate
    pairs: list[Pair] = field(default_factory=list)
    # What it loses, with the standard error that this would have if the parts had no effect.
    loss: float = 0.0
    error: float = 0.0
    wins_a_case: bool = False
    # It is too dear or too slow, or cannot be measured.
    is_barred: bool = False

    @property
    def clearly_loses(self) -> bool:
        return self.is_barred or self.loss > _CLEAR * self.error


class _Trim:
    def __init__(self, context: Context, lead: Candidate, cases: Sequence[Case]) -> None:
        self._context, self._lead, self._cases = context, lead, cases
        self._answered = 0

    async def run(self, parts: Sequence[Part], left: int) -> Trimmed | None:
        """None if every part pays. `left` is the number of answers to use."""
        singles = [trimmed for part in parts if (trimmed := self._without([part]))]
        # A first look at them may take half of the answers.
        singles = singles[: max(1, sum(not part.gain for part in parts), left // 2 // _FEWEST_CASES - 1)]
        for rounds_left in range(_ROUNDS, 0, -1):
            undecided = [each for each in singles if not each.clearly_loses]
            affordable = left // (len(undecided) + 1)
            # Each round is twice as long as the one before.
            more = min(affordable, max(_FEWEST_CASES, affordable // (2**rounds_left - 1)))
            if undecided and more:
                left -= await self._extend(undecided, min(_MOST_CASES, self._answered + more))
        strongest = max([0.0, *(each.loss for each in singles)])
        idle = [each for each in singles if each.pairs and not self._pays(each, strongest)]
        needed = await together([self._loses_what_it_won(each) for each in idle])
        idle = sorted((each for each, kept in zip(idle, needed, strict=True) if not kept), key=lambda each: each.loss)
        return await self._all_of(idle) or next(iter(idle), None)

    async def _all_of(self, idle: Sequence[Trimmed]) -> Trimmed | None:
        """Two parts that do the same thing each look idle, so the lead must also do without all of them at once."""
        parts = [each.parts[0] for each in idle]
        if len(parts) < 2 or not (trimmed := self._without(parts) or self._without(parts[:-1])):
            return None
        await self._extend([trimmed], max(_FEWEST_CASES, self._answered // 2))
        is_worse = trimmed.is_barred or trimmed.loss > _LIKELY * trimmed.error or await self._loses_what_it_won(trimmed)
        return None if is_worse else trimmed

    def _without(self, parts: Sequence[Part]) -> Trimmed | None:
        candidate = self._lead
        gone: list[Part] = []
        for part in parts:
            if (smaller := without(self._context, candidate, part)) != candidate:
                candidate, gone = smaller, [*gone, part]
        return Trimmed(gone, candidate) if gone and candidate.patch else None

    def _pays(self, trimmed: Trimmed, strongest: float) -> bool:
        if trimmed.clearly_loses or not trimmed.error:
            return trimmed.clearly_loses
        # A few cases that differ understate the error.
        loss, error = trimmed.loss, math.hypot(trimmed.error, 1 / len(trimmed.pairs))
        if known := trimmed.parts[0].gain:
            return known.posterior(loss, error).mean > _LEAST_GAIN
        # A noisy agent's lead is the luckiest of many trials, so it takes more to show a gain.
        if loss > (_CLEAR if trimmed.wins_a_case else _SIGNIFICANT) * trimmed.error:
            return True
        if self._context.spec.goal != "quality" or not self._context.spec.axes.textual:
            # An axis that gains far less than another most likely gains by luck.
            return loss > strongest / 2
        is_outdone = strongest > max(_SIGNIFICANT * error, 2 * loss, loss + _MUCH_MORE)
        return loss > 0 and not is_outdone

    async def _loses_what_it_won(self, trimmed: Trimmed) -> bool:
        """If no case goes its way, the agent may have little noise, and the sample may just lack the cases it mends."""
        allowed = {case.id for case in self._cases}
        won = list({case.id: case for part in trimmed.parts for case in part.won if case.id in allowed}.values())
        if trimmed.wins_a_case or not (cases := won[-_MOST_WON_CASES:]):
            return False
        with self._context.planner.step(len(cases)):
            gains = self._gains(await self._duel(trimmed, cases))
        # A part that has changed no score so far goes only if it loses none of these either.
        return sum(gain < 0 for gain in gains) >= (len(cases) / 2 if trimmed.error else 1)

    async def _extend(self, some: Sequence[Trimmed], cases: int) -> int:
        """Runs each up to that many cases, and says how many answers it took."""
        batches = [self._cases[len(each.pairs) : cases] for each in some]
        answers = sum(map(len, batches)) + len(self._cases[self._answered : cases])
        self._answered = max(self._answered, cases)
        with self._context.planner.step(answers):
            found = await together([self._duel(each, batch) for each, batch in zip(some, batches, strict=True)])
        for each, pairs in zip(some, found, strict=True):
            each.pairs += pairs
            self._assess(each)
        return answers

    async def _duel(self, trimmed: Trimmed, cases: Sequence[Case]) -> list[Pair]:
        """No pairs if the lead is not a valid agent without these parts, as when one size must stay under another."""
        try:
            return await self._context.rollouts.duel(self._lead, trimmed.candidate, cases, Scope("trim"))
        except InputError:
            return []

    def _assess(self, trimmed: Trimmed) -> None:
        context, pairs = self._context, trimmed.pairs
        if gains := self._gains(pairs):
            trimmed.loss, trimmed.error = -sum(gains) / len(gains), math.hypot(*gains) / len(gains)
            trimmed.wins_a_case = max(gains) > 0
        saves_less = context.spec.goal != "quality" and saving(pairs, context.spec) < -SMALLEST_SAVING
        limits = readings([pair.after for pair in pairs], context.spec.budget, context.loss) if pairs else ()
        trimmed.is_barred = not gains or saves_less or any(reading.over for reading in limits)

    def _gains(self, pairs: Sequence[Pair]) -> list[float]:
        found = self._context.loss.case_gains(pairs, [pair.before for pair in pairs]) if pairs else []
        return [gain for gain in found if gain is not None]
