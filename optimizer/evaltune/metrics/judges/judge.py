"""Gets one usable verdict out of a judge, or says why there is none."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Protocol, TypeVar

from evaltune.models.calls import Call, Caller, Reply
from evaltune.models.catalog import Model
from evaltune.models.chat import Completion, Message, Prompt
from evaltune.models.json_text import sole_object
from evaltune.spec.media import Media

T = TypeVar("T")

TOP_SCORE = 10
# Means are rounded, so that equal grades are equal numbers.
DIGITS = 9
SCORE_SCHEMA = {"type": "integer", "minimum": 0, "maximum": TOP_SCORE}

# Thinking counts against max_tokens.
_THINKING_TOKENS = 2000
_GROWTH_WHEN_CUT_OFF = 3
_SHOWN_CHARS = 160
_ABOUT_SCHEMAS = re.compile(r"schema|response_format|output_config|output format|structured output", re.I)
# At temperature 0 the same prompt would get the same reply.
_REMINDERS = (
    "",
    "\n\nReply with exactly one JSON object of the required shape, and nothing else.",
    "\n\nKeep each reason to one sentence. Begin your reply with { and end it with }.",
)


class NoVerdictError(Exception):
    """No usable verdict, whether the judge or the answer is at fault."""


class Judge(Protocol):
    @property
    def name(self) -> str: ...

    async def complete(self, caller: Caller, prompt: Prompt, tokens: int, growth: int, variant: Any) -> Completion:
        """`tokens` is what the verdict needs, and `growth` how far to raise a limit that was too low."""
        ...


@dataclass(frozen=True)
class ModelJudge:
    model: Model
    may_judge_itself: bool

    @property
    def name(self) -> str:
        return self.model.spec.name

    async def complete(self, caller: Caller, prompt: Prompt, tokens: int, growth: int, variant: Any) -> Completion:
        spec = self.model.spec
        thinks = spec.likely_thinks or bool(spec.effort) or spec.provider == "ollama"
        model = replace(self.model, spec=spec.with_defaults(temperature=0.0))
        sized = model.sized((tokens + _THINKING_TOKENS * thinks) * growth)
        return await sized.complete(caller, prompt, "judge", variant)


@dataclass(frozen=True)
class Question(Generic[T]):
    system: str
    material: str
    schema: Mapping[str, Any]
    tokens: int
    # Cases whose material is the same must each be asked, or one grade's noise would pass for many cases'.
    case: str
    # Raises `ValueError` for an object of another shape.
    read: Callable[[Mapping[str, Any]], T]
    attempts: int = len(_REMINDERS)
    media: tuple[Media, ...] = ()


@dataclass
class VerdictTracker:
    """A caller that keeps the answered calls of each question, until that question has a verdict."""

    caller: Caller
    undecided: dict[object, list[Call]] = field(default_factory=dict)
    question: object = None

    async def call(self, call: Call) -> Reply:
        reply = await self.caller.call(call)
        if self.question:
            self.undecided.setdefault(self.question, []).append(call)
        return reply


async def ask(judge: Judge, question: Question[T], caller: Caller) -> T:
    """Raises `NoVerdictError`."""
    if not isinstance(caller, VerdictTracker):
        return await _ask(judge, question, caller)
    verdict = await _ask(judge, question, replace(caller, question=(key := object())))
    del caller.undecided[key]
    return verdict


async def _ask(judge: Judge, question: Question[T], caller: Caller) -> T:
    schema: Mapping[str, Any] | None = question.schema
    growth, problem = 1, ""
    for attempt in range(question.attempts):
        message = Message("user", question.material + _REMINDERS[attempt], media=question.media)
        prompt = Prompt(question.system, [message], schema=schema)
        completion = await judge.complete(caller, prompt, question.tokens, growth, (question.case, attempt))
        if failure := completion.failure:
            problem = f"{failure.kind}: {failure.message}"
            if failure.kind == "rejected" and schema and _ABOUT_SCHEMAS.search(failure.message):
                # Not every model has structured output, and the prompt names the shape too.
                schema = None
            elif failure.kind != "unparseable":
                break
            continue
        try:
            return question.read(_sole_verdict(completion.text, question.material))
        except ValueError as error:
            cause = "it ran out of max_tokens" if completion.cut_off else error
            problem = f"{cause}: {completion.text[:_SHOWN_CHARS]!r}"
            growth = _GROWTH_WHEN_CUT_OFF if completion.cut_off else growth
    raise NoVerdictError(f"no verdict from {judge.name} ({problem})")


def read_score(value: Any) -> float:
    """From the judge's scale to the range 0 to 1."""
    number = isinstance(value, int | float | str) and not isinstance(value, bool)
    if not number or not 0 <= float(value) <= TOP_SCORE:
        raise ValueError(f"a score is missing or not from 0 to {TOP_SCORE}")
    return float(value) / TOP_SCORE


def _sole_verdict(text: str, material: str) -> dict[str, Any]:
    verdict = sole_object(text)
    if verdict is None:
        raise ValueError("the reply is not one JSON object")
    if len(re.findall(r'(?<!\\)"score"\s*:', text)) > _count_scores(verdict):
        raise ValueError("the reply holds two verdicts")
    bare = text.strip().removeprefix("```json").strip("`\n ")
    if '"score"' in material and not (bare.startswith("{") and bare.endswith("}")):
        raise ValueError("the verdict may be a quotation from the answer")
    return verdict


def _count_scores(value: Any) -> int:
    if not isinstance(value, dict):
        return 0
    return ("score" in value) + sum(map(_count_scores, value.values()))
