"""The pass of `eval` and `compare`, which ends with the cause, and early, if no answer can be graded."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from evaltune.errors import InputError
from evaltune.gateway.gateway import Scope
from evaltune.metrics.scored import Pair
from evaltune.rollouts.failures import require_scores
from evaltune.rollouts.runner import Runner
from evaltune.spec.cases import Case

# If this many cases from all over the suite fail, the rest is not paid for.
_SAMPLE = 24


def spread_first(cases: Sequence[Case]) -> list[Case]:
    """An even sample comes first, because a file may start with all its cases of one kind."""
    if len(cases) <= _SAMPLE:
        return list(cases)
    sample = {number * len(cases) // _SAMPLE for number in range(_SAMPLE)}
    return [cases[index] for index in sorted(sample)] + [c for index, c in enumerate(cases) if index not in sample]


class FullPassRunner(Runner):
    async def _each(
        self,
        cases: Sequence[Case],
        scope: Scope,
        once: Callable[[int, Scope], Awaitable[Any]],
        combine: Callable[[Sequence[Any]], Any],
    ) -> list[Any]:
        sample: list[Any] = []
        refused = False

        async def checked(index: int, inner: Scope) -> Any:
            nonlocal refused
            result = await once(index, inner)
            if index < _SAMPLE:
                sample.append(result)
                if len(sample) == min(_SAMPLE, len(cases)) * self._repeats:
                    try:
                        self._require_scores(sample)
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
