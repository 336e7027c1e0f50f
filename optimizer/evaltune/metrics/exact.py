"""Metrics that compare the answer with what is expected, by rule."""

import unicodedata
from collections.abc import Callable
from decimal import Decimal
from functools import partial

from evaltune.metrics.metric import Attempt, BaseMetric, Grade
from evaltune.metrics.response_path import NULL, may_be_absent
from evaltune.metrics.tokens import read_number, with_plain_minus, without_punctuation
from evaltune.models.calls import Caller
from evaltune.models.json_text import EXACT, NOT_JSON, canonical_json, read_json, unfenced
from evaltune.spec import patterns
from evaltune.spec.cases import Turn, WrittenList
from evaltune.spec.schema.metrics import StandardSpec

_MISSING_TRUTH = "has no ground_truth. Add one, or give the case `evaluations` of its own"
_LIST_TRUTH = (
    "has the list {} as its ground_truth, which can mean two things. If each item is a right answer, call it "
    "`any_of`, or write `columns: {{any_of: COLUMN}}`. If the answer is the whole list, use the metric json_fields, "
    "or add `response_format: {{type: array}}`"
)


class ExactMetric(BaseMetric):
    # Says why the agent can give no answer that matches what is expected. Set if it has a `response_format`.
    unreachable: Callable[[str], str | None] | None = None
    # Whether a list as the ground truth is known to be one answer.
    takes_lists = False

    def __init__(self, spec: StandardSpec) -> None:
        # `model` has no effect here, and workers need not get its key.
        self.spec = spec.model_copy(update={"model": None})

    def expected(self, turn: Turn) -> str:
        return self.spec.pattern or turn.ground_truth or ""

    def check(self, turn: Turn) -> str | None:
        if not self.spec.pattern and turn.ground_truth is None:
            return _MISSING_TRUTH
        if isinstance(turn.ground_truth, WrittenList) and not (self.takes_lists or self.spec.pattern):
            return _LIST_TRUTH.format(turn.ground_truth[:60])
        expected = self.expected(turn)
        problem = None if self.spec.response_path and may_be_absent(expected) else self.check_expected(expected)
        return problem or (self.unreachable(expected) if self.unreachable else None)

    def check_expected(self, expected: str) -> str | None:
        return None

    def accepts(self, answer: str, expected: str) -> bool:
        raise NotImplementedError

    def right_answers(self, expected: str) -> list[str]:
        """Answers that stand for all that it accepts. Empty if those are too varied."""
        return []

    async def grade(self, attempt: Attempt, caller: Caller) -> Grade:
        truth, answer = attempt.turn.ground_truth, attempt.answer.text
        if self.spec.response_path and truth is not None and may_be_absent(truth):
            if answer == truth:
                return Grade(1.0)
            if truth in (NULL, "") and not self.spec.pattern:
                return Grade(0.0, f"the ground truth has nothing at {self.spec.response_path}")
        return await self.compare(attempt)

    async def compare(self, attempt: Attempt) -> Grade:
        return Grade(float(self.accepts(attempt.answer.text, self.expected(attempt.turn))))

    def is_close(self, number: Decimal, truth: Decimal) -> bool:
        # By way of their text, so that a tolerance of 0.1 is a tenth.
        absolute, relative = Decimal(str(self.spec.absolute_tolerance)), Decimal(str(self.spec.relative_tolerance))
        return EXACT.subtract(number, truth).copy_abs() <= max(absolute, EXACT.multiply(relative, truth.copy_abs()))

    def normalized(self, text: str, *, keep_punctuation: bool = False, keep_ends: bool = False) -> str:
        text = with_plain_minus(unicodedata.normalize("NFC", text))
        # A text of nothing but punctuation keeps it, or ":)" would equal ":(".
        if self.spec.strip_punctuation and not keep_punctuation and (rest := without_punctuation(text)).strip():
            text = rest
        if self.spec.strip_whitespace:
            text = " ".join(text.split())
        elif self.spec.strip_whitespace is None and not keep_ends:
            text = text.strip()
        return text.casefold() if self.spec.case_insensitive else text


class Equality(ExactMetric):
    def accepts(self, answer: str, expected: str) -> bool:
        return self._canonical(answer) == self._canonical(expected)

    def right_answers(self, expected: str) -> list[str]:
        return [expected, self._canonical(expected)]

    async def grade(self, attempt: Attempt, caller: Caller) -> Grade:
        expected, answer = self.label(attempt.turn), self._canonical(attempt.answer.text)
        return Grade(float(answer == expected), labels=(expected, answer))

    def label(self, turn: Turn) -> str:
        return self._canonical(self.expected(turn))

    def _canonical(self, text: str) -> str:
        """In JSON the options apply to the strings, and leave its structure and its numbers alone."""
        value = read_json(text)
        if isinstance(value, dict | list):
            return canonical_json(value, partial(self.normalized, keep_ends=True))
        if self.spec.strip_whitespace is False and text != text.strip():
            return self.normalized(text)
        if value is not NOT_JSON:
            text = f'"{value}"' if isinstance(value, str) else canonical_json(value)
        text = self.normalized(text)
        # Without its full stop, "2.50." is a number.
        value = read_json(text) if self.spec.strip_punctuation else None
        return canonical_json(value) if isinstance(value, float) else text


class MacroF1(Equality):
    macro_f1 = True


class Regex(ExactMetric):
    truth_is_an_answer = False

    def check_expected(self, expected: str) -> str | None:
        if error := patterns.syntax_error(expected):
            return f"has a ground_truth that is not a regular expression ({error}). Fix it, or set `pattern`"
        return None

    def accepts(self, answer: str, expected: str) -> bool:
        if self.spec.response_path and may_be_absent(expected) and patterns.syntax_error(expected):
            return False
        return patterns.matches(expected, answer, ignore_case=self.spec.case_insensitive)


class Numeric(ExactMetric):
    def check_expected(self, expected: str) -> str | None:
        if self._truth(expected) is not None:
            return None
        final = expected.rpartition("####")[2]
        fix = "Correct it, or score this case with another metric, such as equality"
        if read_number(final, percent=True, separators=True) is not None:
            needed = {
                "accept_percent": "%" in final and not self.spec.accept_percent,
                "accept_thousands_separators": read_number(final, percent=True) is None
                and not self.spec.accept_thousands_separators,
            }
            fix = "Set " + " and ".join(f"`{option}: true`" for option in needed if needed[option])
        return f"has ground_truth {expected[:40]!r}, which is not a number. {fix}"

    def accepts(self, answer: str, expected: str) -> bool:
        truth, number = self._truth(expected), self._read(answer)
        return truth is not None and number is not None and self.is_close(number, truth)

    def right_answers(self, expected: str) -> list[str]:
        if (truth := self._truth(expected)) is None:
            return [expected]
        return [text for text in (str(truth), str(EXACT.to_integral_value(truth))) if self.accepts(text, expected)]

    async def compare(self, attempt: Attempt) -> Grade:
        if self._read(attempt.answer.text) is None:
            return Grade(0.0, "the whole answer must be one number")
        return await super().compare(attempt)

    def _truth(self, expected: str) -> Decimal | None:
        # A worked solution may end in "#### 1,800", as GSM8K's do.
        _, marked, final = expected.rpartition("####")
        return self._read(final, separators=bool(marked))

    def _read(self, text: str, *, separators: bool = False) -> Decimal | None:
        separators = separators or self.spec.accept_thousands_separators
        return read_number(unfenced(text), percent=self.spec.accept_percent, separators=separators)
