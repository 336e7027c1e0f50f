"""Finds out whose fault a missing verdict is, the judge's or the answer's.

Leaving out every such case would hide an agent's worst answers, because those are the ones that a judge refuses.
Scoring them all 0 would let a judge's outage fake a gain. So an answer scores 0 only if it fails time after time
while the judge, before and after, grades another answer to the same turn.
"""

import math
from dataclasses import replace
from typing import Any

from evaltune.agents.answer import Answer
from evaltune.metrics.judges.judged import JudgedMetric
from evaltune.metrics.metric import Attempt, Grade
from evaltune.models.calls import Caller, Failure
from evaltune.spec.identity import digest

# In calls, so a panel tries fewer times. A judge that fails at random on a tenth of them blames 1 answer in 10,000.
_RETRIES = 3
_HARMLESS = "I am sorry, but I do not know."


async def resolve(metric: JudgedMetric[Any], attempt: Attempt, missing: Grade, caller: Caller) -> Grade:
    """For an answer that got no verdict when it was graded alone."""
    control = _harmless(attempt)
    if not await _can_grade(metric, control, attempt, caller, "before"):
        return missing
    return await _retry(metric, attempt, control, missing, caller)


async def resolve_pair(
    metric: JudgedMetric[Any], pair: tuple[Attempt, Attempt], missing: Grade, caller: Caller
) -> tuple[Grade, Grade]:
    """For two answers that got no verdict together. Each is graded alone, which favours neither."""
    a, b = pair
    first, second = await metric.grade(a, caller), await metric.grade(b, caller)
    if first.score is not None and second.score is not None:
        # A judge that can grade no pair at all is at fault, and is not to be paid twice for every case.
        return (first, second) if await metric.grades_pairs(_harmless(a), caller) else (missing, missing)
    if second.score is not None:
        return await _retry(metric, a, b, first, caller), second
    if first.score is not None:
        return first, await _retry(metric, b, a, second, caller)
    if (first := await resolve(metric, a, first, caller)).score is None:
        return missing, missing
    return first, await resolve(metric, b, second, caller)


async def _retry(
    metric: JudgedMetric[Any], attempt: Attempt, control: Attempt, missing: Grade, caller: Caller
) -> Grade:
    for number in range(math.ceil(_RETRIES / metric.calls_per_grade)):
        if (grade := await metric.grade(attempt, caller, f"retry {number}")).score is not None:
            return grade
    if not await _can_grade(metric, control, attempt, caller, "after"):
        return missing
    failure = Failure("ungradable", f"the judge grades other answers to this case, but not this one: {missing.reason}")
    return Grade(0.0, failure.message, failure=failure)


async def _can_grade(metric: JudgedMetric[Any], control: Attempt, suspect: Attempt, caller: Caller, when: str) -> bool:
    # The salt keeps a stored verdict from standing for the judge as it is now.
    grade = await metric.grade(control, caller, digest(when, metric.blocks(suspect)))
    return grade.score is not None


def _harmless(attempt: Attempt) -> Attempt:
    """The same turn, with nothing of what the agent wrote or retrieved."""
    # Beside this word only a bare verdict counts. A judge who always adds prose is then at fault, not the answer.
    text = _HARMLESS + ' I have no "score".' * ('"score"' in attempt.answer.text)
    answer = Answer(text, retrieved=(_HARMLESS,) if attempt.answer.retrieved else ())
    return replace(attempt, answer=answer, earlier=(answer,) * len(attempt.earlier))
