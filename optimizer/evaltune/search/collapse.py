"""The collapse guard: no tag and no expected label may fall, significantly, to under half its score."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property

from evaltune.gateway.budget import CapReachedError
from evaltune.metrics.loss import Loss
from evaltune.metrics.scored import Pair, Scored
from evaltune.metrics.slices import Slice, SliceScores, cluster_of, score_slices, slices_of
from evaltune.search.context import Context
from evaltune.search.guards import Guard
from evaltune.spec.cases import Case
from evaltune.stats.multiple import corrected_level

# The further cases that a suspect slice is given, for as long as each batch adds to the evidence.
_BATCHES = (2, 4, 4, 4, 4, 4)
# Among more slices than this, some always lose one case by chance, so it takes two to make a suspect.
_FEW_SLICES = 10
_MOST_SUSPECTS = 3
# Further cases are looked for among this many.
_LARGEST_POOL = 20_000

RunPairs = Callable[[Sequence[Case]], Awaitable[list[Pair]]]


def collapses(pairs: Sequence[Pair], loss: Loss, alpha: float) -> list[Guard]:
    """A red guard for each collapse that these pairs show by themselves."""
    return _shown(score_slices(pairs, loss).values(), alpha)


def common_pairs(before: Iterable[Scored], after: Iterable[Scored]) -> list[Pair]:
    """The cases that both have answered."""
    known = {scored.case.id: scored for scored in before}
    return [Pair(known[scored.case.id], scored) for scored in after if scored.case.id in known]


class CollapseCheck:
    """A sample holds few cases of a rare slice. If the score on those few has halved, this runs more."""

    def __init__(self, context: Context, pool: Sequence[Case]) -> None:
        self._context, self._pool = context, pool[:_LARGEST_POOL]

    async def run(self, pairs: Sequence[Pair], duel: RunPairs) -> list[Guard]:
        """`pairs` are a fair sample, and `duel` runs the same two candidates on other cases."""
        context = self._context
        alpha, slices = context.spec.acceptance.alpha, score_slices(pairs, context.loss)
        halved = [key for key, scores in slices.items() if _has_halved(scores)]
        if (red := _shown(slices.values(), alpha)) or not halved:
            return red
        seen = {cluster_of(pair.after.case) for pair in pairs}
        unseen = {key: [case for name, case in self._members[key].items() if name not in seen] for key in slices}
        # Any slice could have been followed up, so the level allows for all that have the cases for it.
        most = {key: len(scores.falls) + min(len(unseen[key]), sum(_BATCHES)) for key, scores in slices.items()}
        level = corrected_level(alpha, most.values())
        testable = {key for key in slices if 0.5 ** most[key] <= level}
        suspicious = 0.5 if len(testable) <= _FEW_SLICES else 0.25
        suspects = [key for key in halved if key in testable and slices[key].p_fell <= suspicious + 1e-9]
        suspects.sort(key=lambda key: (slices[key].p_fell, -len(unseen[key])))
        with suppress(CapReachedError):
            for key in suspects[:_MOST_SUSPECTS]:
                if guard := await self._follow_up(key, slices[key].p_fell, pairs, unseen[key], duel, level):
                    return [guard]
        return []

    async def _follow_up(
        self, key: Slice, p_value: float, pairs: Sequence[Pair], cases: Sequence[Case], duel: RunPairs, level: float
    ) -> Guard | None:
        extra: list[Pair] = []
        for size in _BATCHES:
            if not (batch := cases[len(extra) : len(extra) + size]):
                break
            with self._context.planner.step(2 * len(batch)):
                extra += await duel(batch)
            scores = score_slices(pairs, self._context.loss, {key: extra})[key]
            if not _has_halved(scores) or scores.p_fell >= p_value:
                break
            if (p_value := scores.p_fell) <= level:
                return _red(scores)
        return None

    @cached_property
    def _members(self) -> dict[Slice, dict[str, Case]]:
        """One case of each cluster."""
        members: dict[Slice, dict[str, Case]] = defaultdict(dict)
        for case in self._pool:
            for key in slices_of(case, self._context.loss):
                members[key].setdefault(cluster_of(case), case)
        return members


def _shown(slices: Iterable[SliceScores], alpha: float) -> list[Guard]:
    slices = list(slices)
    level = corrected_level(alpha, (len(scores.falls) for scores in slices))
    testable = (scores for scores in slices if 0.5 ** len(scores.falls) <= level)
    fallen = [scores for scores in testable if _has_halved(scores) and scores.p_fell <= level]
    # Two metrics can lose the same label.
    return list({scores.name: _red(scores) for scores in sorted(fallen, key=lambda scores: scores.name)}.values())


def _has_halved(scores: SliceScores) -> bool:
    before, after = scores.scores
    return after < before / 2 - 1e-9


def _red(scores: SliceScores) -> Guard:
    return Guard(scores.name, True, *scores.scores)
