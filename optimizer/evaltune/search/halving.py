"""Successive halving, for more rivals than the budget can race in full: after each batch, only the best go on."""

import math
from collections.abc import Collection, Sequence

from evaltune.search.context import Context
from evaltune.search.limits import phases
from evaltune.search.racer import Racer

_SHORTEST_BATCH = 4


def applies(phase: str, width: int) -> bool:
    """The other phases size their waves from the budget."""
    return phase == "candidates" and width > 2


def first_batch(context: Context, rivals: int) -> int:
    """The most cases that each can run at first. Every round gets an equal part of the answers."""
    return max(_SHORTEST_BATCH, int(_allowance(context) / rivals / _rounds(rivals)))


def fit(context: Context, ranked: Sequence[Racer], known: Collection[str]) -> None:
    """Cuts the next batches to what the budget pays for. The best racers come first, and the lead has run `known`."""

    def price(racers: Sequence[Racer]) -> float:
        cases = [case.id for racer in racers for case in racer.batch]
        return len(cases) * _rounds(len(racers)) + sum(case not in known for case in set(cases))

    racers, answers = [racer for racer in ranked if racer.batch], _allowance(context)
    while len(racers) > 2 and price(racers) > answers:
        racers.pop().batch = []
    # The finalists use up what is left, but cannot win on less than the minimum sample.
    while price(racers) > answers and (long := [racer for racer in racers if racer.batch and _excess(racer) > 0]):
        max(long, key=_excess).batch.pop()


def _allowance(context: Context) -> float:
    """Other phases keep half of the budget."""
    planner = context.planner
    return planner.answers_left - planner.answer_budget / 2 * bool(phases(context.spec))


def _excess(racer: Racer) -> int:
    return len(racer.pairs) + len(racer.batch) - racer.min_sample


def _rounds(rivals: int) -> float:
    return math.log2(max(2, rivals))
