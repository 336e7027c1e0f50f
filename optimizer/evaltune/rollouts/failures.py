"""Scores that say nothing, because every case failed, and the cause of that."""

import re
from collections import Counter
from collections.abc import Sequence

from evaltune.errors import InputError
from evaltune.gateway.ledger import Ledger
from evaltune.metrics.scored import Scored
from evaltune.models.calls import Failure, Fault

# No answer was graded. An answer that is empty or breaks its format, by contrast, has earned its 0.
_UNSCORED = {*Fault, "grader", "too_long"}
# What a grader raises when it parses an answer that has another form.
_PARSE_ERROR = re.compile(r"JSONDecodeError|ValidationError|IndexError|could not convert|invalid literal|'NoneType'")
# The words of providers and model servers, which report these mistakes under many statuses.
_TOO_LONG = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|maximum model length|too many (input )?tokens"
    r"|input token count.{0,40}exceeds",
    re.IGNORECASE,
)
_WRONG_KEY = re.compile(
    r"(invalid|incorrect)[ _](x-)?api[ _-]key|api[ _]key[ _](not valid|invalid|expired)", re.IGNORECASE
)
_WRONG_MODEL = re.compile(
    r"(invalid|unknown|no such)[ _]model|not a valid model|model identifier is invalid|model_not_found"
    r"|not_found_error.{0,40}model|model.{0,80}(not found|not exist)",
    re.IGNORECASE,
)
CONTEXT_ADVICE = (
    "The model's context is too short for the prompt and max_tokens together. Shorten the instructions, demos or "
    "retrieved text, lower max_tokens, or use a model with a longer context. On a server of your own, raise "
    "`--ctx-size` (llama.cpp), `--max-model-len` (vLLM) or OLLAMA_CONTEXT_LENGTH. `provider: ollama` raises it by "
    "itself, up to the model's limit or a written `num_ctx`."
)


def is_too_long(failure: Failure) -> bool:
    return failure.kind == "too_long" or (failure.kind in {*Fault} and bool(_TOO_LONG.search(failure.message)))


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
    raise InputError(f"Every request of {who} {what}. {advice_for(failure)} {failure.message}")


def advice_for(failure: Failure) -> str:
    if is_too_long(failure):
        return CONTEXT_ADVICE
    if _WRONG_KEY.search(failure.message):
        return "The key is wrong. Check `api_key`, or the provider's variable in your environment and in .env."
    if _WRONG_MODEL.search(failure.message):
        return "The provider knows no such model. Check `model.name`, or the name in your own code."
    return "Check `model` or `target`."


def forget_failures(scores: Sequence[Scored], ledger: Ledger) -> None:
    """So that the same command asks again, when the cause may be gone."""
    ledger.forget_failures()
    ledger.discard(key for scored in scores for key in scored.failed_replies)
