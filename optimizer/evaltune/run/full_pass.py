"""A first pass, which ends early and with the cause if its first answers show a mistake."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from evaltune.agents.answer import Answer
from evaltune.errors import InputError
from evaltune.gateway.gateway import Gateway, Scope
from evaltune.metrics.scored import Pair
from evaltune.rollouts.failures import require_scores
from evaltune.rollouts.runner import Runner
from evaltune.run.first_answers import FirstAnswers
from evaltune.run.project import Project
from evaltune.spec.cases import Case
from evaltune.spec.paths import Location

if TYPE_CHECKING:
    from evaltune_cluster.studies import StudyStorage

T = TypeVar("T")

# If this many cases from all over the suite fail, the rest is not paid for.
_SAMPLE = 24
# This many are enough to show that the model has no room to answer.
_EARLY_SAMPLE = 8


def spread_first(cases: Sequence[T]) -> list[T]:
    """An even sample comes first, because a file may start with all its cases of one kind."""
    if len(cases) <= _SAMPLE:
        return list(cases)
    sample = {number * len(cases) // _SAMPLE for number in range(_SAMPLE)}
    # So is the start of the sample.
    ordered = [index for start in range(3) for index in sorted(sample)[start::3]]
    return [cases[index] for index in ordered] + [c for index, c in enumerate(cases) if index not in sample]


def in_order(results: Sequence[T]) -> list[T]:
    """Undoes `spread_first`."""
    by_place = dict(zip(spread_first(range(len(results))), results, strict=True))
    return [by_place[place] for place in range(len(results))]


class FullPassRunner(Runner):
    def __init__(self, *arguments: Any, first_answers: FirstAnswers | None = None) -> None:
        """Without `first_answers`, as for two agents that are compared, it only requires scores."""
        super().__init__(*arguments)
        self._first_answers, self._checked = first_answers, False

    def check_ungraded(self, cases: Sequence[Case], answers: Sequence[tuple[Answer, ...]]) -> None:
        """For the answers that judges are calibrated on, which come before the baseline."""
        if self._first_answers:
            self._first_answers.check_ungraded(cases, answers)

    async def _each(
        self,
        cases: Sequence[Case],
        scope: Scope,
        once: Callable[[int, Scope], Awaitable[Any]],
        combine: Callable[[Sequence[Any]], Any],
    ) -> list[Any]:
        if self._first_answers and self._checked:
            return await super()._each(cases, scope, once, combine)
        self._checked, refused = True, False
        sample: dict[tuple[int, Any], Any] = {}
        checks: dict[int, Callable[[Sequence[Any]], None]] = {min(_SAMPLE, len(cases)): self._require_scores}
        if first := self._first_answers:
            checks = {_EARLY_SAMPLE: first.check_early, min(_SAMPLE, len(cases)): first.check}

        async def checked(index: int, inner: Scope) -> Any:
            nonlocal refused
            result = await once(index, inner)
            if index < _SAMPLE:
                sample[index, inner.salt] = result
                for size in list(checks):
                    # By place, so that the order of arrival decides nothing.
                    results = [sample[key] for key in sorted(sample) if key[0] < size]
                    if len(results) == size * self._repeats:
                        try:
                            checks.pop(size)(results)
                        except InputError:
                            refused = True
                            raise
            return result

        try:
            return await super()._each(cases, scope, checked, combine)
        finally:
            if refused:
                # Calls that were on their way have failed since, and must be asked again too.
                await self._gateway.settled()
                self._gateway.ledger.forget_failures()

    def _require_scores(self, results: Sequence[Any]) -> None:
        paired = isinstance(results[0], Pair)
        sides = (
            zip(("agent A", "agent B"), zip(*results, strict=True), strict=True) if paired else [("the agent", results)]
        )
        for who, scores in sides:
            require_scores(scores, self._gateway.ledger, who)


def checked_runner(
    project: Project, gateway: Gateway, study: "StudyStorage | None" = None, tuned: Iterable[Location] | None = None
) -> FullPassRunner:
    """Its first pass is the baseline. `tuned` are the settings that a search will change."""
    agent = (project.agent_for, project.scorecard, gateway, project.search.acceptance.repeats, project.scoring, study)
    return FullPassRunner(*agent, first_answers=FirstAnswers(project, gateway, tuned))
