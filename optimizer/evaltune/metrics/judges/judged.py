"""What all judged metrics share: how a pair is graded so that its difference can be trusted."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from evaltune.metrics.judges.blocks import DATA_RULE, REFERENCE_RULE, SIDES, Blocks, lay_out
from evaltune.metrics.judges.judge import Judge, NoVerdictError, Question, ask
from evaltune.metrics.judges.rubrics import Flaw
from evaltune.metrics.metric import Attempt, BaseMetric, Grade, Order
from evaltune.models.calls import Caller, Failure
from evaltune.models.schemas import record

# What a judge says of one answer in one call.
V = TypeVar("V")

_NOTHING_RETRIEVED = Failure("nothing_retrieved", "the agent retrieved nothing, and the metric needs passages")
_NO_PASSAGES = Grade(0.0, _NOTHING_RETRIEVED.message, failure=_NOTHING_RETRIEVED)
_STEPS: dict[Order, tuple[int, ...]] = {"forward": (1,), "backward": (-1,), "both": (1, -1)}
_PAIR_RULE = (
    "There are two replies to grade, called first and second. Blocks named so belong to that one alone, and "
    "the others to both. Their order is random and means nothing. Hold both to the same standard, and give "
    "equal scores unless one is really better."
)


class JudgedMetric(BaseMetric, Generic[V]):
    judged = True
    calls_per_grade = 1
    # The kinds of broken answer that its judge must catch.
    flaws: tuple[Flaw, ...]
    pass_or_fail = False

    def __init__(self, judge: Judge, task: str, shape: str, schema: Mapping[str, Any], tokens: int) -> None:
        """`shape` and `schema` describe the verdict on one answer, and `tokens` bounds it."""
        self.judge, self.task = judge, task
        self._shape, self._schema, self._tokens = shape, schema, tokens

    def blocks(self, attempt: Attempt) -> Blocks | None:
        """What the judge is shown. None if that must include passages and there are none."""
        raise NotImplementedError

    def read(self, verdict: Mapping[str, Any]) -> V:
        """Raises `ValueError` for a verdict of another shape."""
        raise NotImplementedError

    async def assess(self, ask_judge: Callable[[str], Awaitable[list[list[V]]]]) -> list[Grade]:
        """A grade for each answer, or `NoVerdictError`.

        `ask_judge` asks the judge, with a preface. For each answer it gives one verdict for each order.
        """
        raise NotImplementedError

    async def grade(self, attempt: Attempt, caller: Caller, salt: str = "") -> Grade:
        """A `salt` gives a prompt that differs in nothing that should matter."""
        shown = self.blocks(attempt)
        if shown is None:
            return _NO_PASSAGES
        return (await self._grade([shown], (1,), attempt, caller, salt))[0]

    async def grade_pair(self, first: Attempt, second: Attempt, caller: Caller, order: Order) -> tuple[Grade, Grade]:
        one, other = self.blocks(first), self.blocks(second)
        if one == other:
            grade = await self.grade(first, caller)
            return grade, grade
        if one is None or other is None:
            return await super().grade_pair(first, second, caller, order)
        grades = await self._grade([one, other], _STEPS[order], first, caller)
        return grades[0], grades[1]

    async def grades_pairs(self, attempt: Attempt, caller: Caller) -> bool:
        """Whether the judge gives a verdict on this answer beside itself."""
        grades = await self._grade([self.blocks(attempt) or {}] * 2, (1,), attempt, caller)
        return grades[0].score is not None

    async def _grade(
        self, answers: list[Blocks], steps: Sequence[int], attempt: Attempt, caller: Caller, salt: str = ""
    ) -> list[Grade]:
        async def ask_judge(preface: str) -> list[list[V]]:
            # One order without the other would carry the judge's bias, so either one's failure is the pair's.
            by_order = await wait_for_all(
                [ask(self.judge, self._question(answers[::step], preface, attempt, salt), caller) for step in steps]
            )
            in_order = [verdicts[::step] for verdicts, step in zip(by_order, steps, strict=True)]
            return [list(verdicts) for verdicts in zip(*in_order, strict=True)]

        try:
            return await self.assess(ask_judge)
        except NoVerdictError as error:
            return [Grade(None, str(error))] * len(answers)

    def _question(self, answers: list[Blocks], preface: str, attempt: Attempt, salt: str) -> Question[list[V]]:
        paired = len(answers) > 1
        shape = f'{{"first": {self._shape}, "second": {self._shape}}}' if paired else self._shape
        system = [
            "You grade the work of an AI agent. Neither length nor confidence earns anything by itself.",
            self.task,
            DATA_RULE,
            *[_PAIR_RULE] * paired,
            f"Give your reason before you score, in at most two sentences that name what to improve. "
            f"Reply with one JSON object and nothing else:\n{shape}",
        ]
        material = [preface, lay_out(answers, salt), REFERENCE_RULE * ("rival" in answers[0])]

        def read(reply: Mapping[str, Any]) -> list[V]:
            verdicts = [reply.get(side) for side in SIDES] if paired else [reply]
            if not all(isinstance(verdict, dict) for verdict in verdicts):
                raise ValueError("the reply lacks `first` or `second`")
            return [self.read(verdict or {}) for verdict in verdicts]

        return Question(
            "\n\n".join(system),
            "\n\n".join(filter(None, material)),
            record(**dict.fromkeys(SIDES, self._schema)) if paired else self._schema,
            self._tokens * len(answers),
            attempt.turn.transcript,
            read,
            media=attempt.media if "input" in answers[0] else (),
        )


async def wait_for_all(work: Sequence[Awaitable[Any]], tolerated: tuple[type[Exception], ...] = ()) -> list[Any]:
    """So that a grade's bill does not depend on which call came back first. `tolerated` errors are returned."""
    results = await asyncio.gather(*work, return_exceptions=True)
    errors = [result for result in results if isinstance(result, BaseException) and not isinstance(result, tolerated)]
    if errors:
        # A cap that was reached must not pass for a missing verdict.
        raise min(errors, key=lambda error: isinstance(error, NoVerdictError))
    return results
