"""Scores that say nothing, because every case failed, and the cause of that."""

import re
from collections import Counter
from collections.abc import Sequence

from evaltune.errors import InputError
from evaltune.gateway.ledger import Ledger
from evaltune.metrics.scored import Scored
from evaltune.models.calls import Failure, Fault

# No answer was graded. An answer that is empty or breaks its format, by contrast, has earned its 0.
_UNSCORED = {*Fault, "grader"}
# What a grader raises when it parses an answer that has another form.
_PARSE_ERROR = re.compile(r"JSONDecodeError|ValidationError|IndexError|could not convert|invalid literal|'NoneType'")


def dominant_failure(scores: Sequence[Scored]) -> Failure | None:
    """The commonest message of the commonest kind."""
    failures = Counter(scored.failure for scored in scores if scored.failure)
    kinds = Counter(failure.kind for failure in failures.elements())
    return max(failures, key=lambda failure: (kinds[failure.kind], failures[failure]), default=None)


def total_failure(scores: Sequence[Scored]) -> Failure | None:
    """The dominant failure, if no case escaped failing."""
    return dominant_failure(scores) if all(scored.failed > 1 - 1e-9 for scored in scores) else None


def is_unscored(scores: Sequence[Scored]) -> bool:
    """Whether every case failed before its answer could be graded."""
    failure = total_failure(scores)
    return failure is not None and failure.kind in _UNSCORED


def may_be_mended(failure: Failure) -> bool:
    """Whether the form of the answer is the cause, which is for a search to change."""
    return failure.kind not in _UNSCORED or (failure.kind == "grader" and bool(_PARSE_ERROR.search(failure.message)))


def require_scores(scores: Sequence[Scored], ledger: Ledger, who: str = "the agent") -> None:
    """Raises `InputError` with the cause if every case failed before its answer could be graded."""
    failure = total_failure(scores)
    if not failure or failure.kind not in _UNSCORED:
        return
    forget_failures(scores, ledger)
    if failure.kind == "grader":
        raise InputError(f"No answer of {who} could be graded. Fix the grader. Most often, {failure.message}")
    what = "was rejected" if failure.kind == Fault.REJECTED else "failed"
    raise InputError(f"Every request of {who} {what}. Check `model` or `target`. {failure.message}")


def forget_failures(scores: Sequence[Scored], ledger: Ledger) -> None:
    """So that the same command asks again, when the cause may be gone."""
    ledger.forget_failures()
    ledger.discard(key for scored in scores for key in scored.failed_replies)
