"""The usual mistakes of a first run, found in the answers that the baseline gets anyway."""

from collections.abc import Iterable, Sequence

from evaltune.agents.answer import Answer
from evaltune.errors import InputError, counted
from evaltune.gateway.gateway import Gateway
from evaltune.metrics.scored import Scored
from evaltune.models.calls import Failure, Fault
from evaltune.report.wording import clipped
from evaltune.rollouts.failures import (
    CONTEXT_ADVICE,
    advice_for,
    is_too_long,
    may_be_mended,
    require_scores,
    total_failure,
)
from evaltune.run.project import Project
from evaltune.spec.cases import Case
from evaltune.spec.paths import Location

_SHOWN_CHARS, _ERROR_CHARS = 80, 400
_SAMPLING = ("temperature", "top_p")


class FirstAnswers:
    def __init__(self, project: Project, gateway: Gateway, tuned: Iterable[Location] | None = None) -> None:
        """`tuned` are the settings that a search or a sweep will change. None if there is no search."""
        self._project, self._gateway, self._searching = project, gateway, tuned is not None
        self._who = "the original agent" if self._searching else "the agent"
        self._may_get_room = any(map(_changes_room, tuned or ()))

    def check_ungraded(self, cases: Sequence[Case], answers: Sequence[tuple[Answer, ...]]) -> None:
        failures = [answered[0].failure for answered in answers]
        scores = [
            Scored(case, answered, {}, failures={failure.kind: 1.0} if failure else {}, failure=failure)
            for case, answered, failure in zip(cases, answers, failures, strict=True)
        ]
        if all(failure and failure.kind == Fault.REJECTED for failure in failures):
            require_scores(scores, self._gateway.ledger, self._who)
        self.check_early(scores)

    def check_early(self, scores: Sequence[Scored]) -> None:
        """For a handful of answers, which prove a mistake only if none of them could be graded."""
        if all(scored.failure and (_is_cut_off(scored) or is_too_long(scored.failure)) for scored in scores):
            self._require_room(scores)

    def check(self, scores: Sequence[Scored]) -> None:
        """Raises `InputError` if going on is of no use, and warns of what harms only some of the cases."""
        self._require_room(scores)
        if (failure := total_failure(scores)) and not (self._searching and may_be_mended(failure)):
            require_scores(scores, self._gateway.ledger, self._who)
        first = f"of the first {counted(len(scores), 'answer')}"
        harmed = [scored for scored in scores if self._is_harmed(scored)]
        if 2 * len(harmed) >= len(scores) and not self._may_get_room:
            self._warn(f"{len(harmed)} {first} were cut off at {self._limit_and_fix(harmed)}")
        if too_long := sum(bool(scored.failure and is_too_long(scored.failure)) for scored in scores):
            self._warn(f"{too_long} {first} failed, and score 0. {CONTEXT_ADVICE}")
        if hidden := [error for scored in scores if not scored.failure and (error := _unanswered(scored))]:
            self._warn(f"In {len(hidden)} {first}, no model call of your program got an answer. {_why(hidden[0])}")

    def _require_room(self, scores: Sequence[Scored]) -> None:
        if all(scored.failure and is_too_long(scored.failure) for scored in scores):
            require_scores(scores, self._gateway.ledger, self._who)
        if any(not s.failure and self._project.scorecard.loss.quality(s) != 0 for s in scores):
            return
        if all(errors := [not scored.failure and _unanswered(scored) for scored in scores]):
            raise InputError(
                f"All of the first {counted(len(scores), 'answer')} of {self._who} scored nothing, and no model call "
                f"of your program got an answer. {_why(str(errors[0]))} If the fix is on the server, pass --fresh."
            )
        if self._may_get_room:
            return
        # A stray failure of another kind does not clear the rest.
        cut_off = [scored for scored in scores if self._is_harmed(scored)]
        if 2 * len(cut_off) > len(scores) and all(self._is_harmed(s) or s.failure for s in scores):
            count = "All" if len(cut_off) == len(scores) else str(len(cut_off))
            raise InputError(
                f"{count} of the first {counted(len(scores), 'answer')} of {self._who} scored nothing, and were "
                f"cut off at {self._limit_and_fix(cut_off)}"
            )

    def _is_harmed(self, scored: Scored) -> bool:
        """Not so if the answer is right or is a whole label, as under a `max_tokens` that is low on purpose."""
        if not _is_cut_off(scored) or self._project.scorecard.loss.quality(scored) == 1:
            return False
        text = scored.answers[-1].text.strip()
        return bool(scored.failure) or not any(case.label == text for case in self._project.suite.cases)

    def _limit_and_fix(self, scores: Sequence[Scored]) -> str:
        spec = self._project.spec
        if spec.target or not spec.model:
            return "max_tokens. Raise the limit that your program gives its model."
        limit = spec.model.max_tokens
        texts = [answer.text.strip() for scored in scores for answer in scored.answers if answer.cut_off]
        if text := next(filter(None, texts), None):
            cause = f", as in {clipped(text, _SHOWN_CHARS)!r}. Raise model.max_tokens, or ask for shorter answers."
        else:
            cause = (
                ", before the model wrote any text. Thinking counts against that limit. "
                f"Raise model.max_tokens, say to {max(4000, 4 * limit)}, or lower model.effort."
            )
        if spec.model.endpoint and all(scored.agent_bill.usage.output < limit for scored in scores):
            cause += " If the server's context is what ran out, start it with a larger one, and pass --fresh."
        return f"max_tokens ({limit}){cause}"

    def _warn(self, message: str) -> None:
        self._gateway.events.notice(message, warning=True)


def _is_cut_off(scored: Scored) -> bool:
    return any(answer.cut_off for answer in scored.answers)


def _unanswered(scored: Scored) -> str | None:
    """The last error, if the user's program called models and all its calls failed. It may have hidden that."""
    errors = [step.error for answer in scored.answers for step in answer.steps]
    return errors[-1] if errors and all(errors) else None


def _why(error: str) -> str:
    return f"{advice_for(Failure(Fault.REJECTED, error))} {clipped(error, _ERROR_CHARS)}"


def _changes_room(setting: Location) -> bool:
    """The limit itself, the model, or how much it thinks."""
    return (setting[0] == "model" and setting[-1] not in _SAMPLING) or setting[-1] in ("effort", "max_tokens")
