"""Metrics that compare the answer with what is expected, by rule."""

import math
import re
import unicodedata

import orjson

from optimizer.metrics.metric import Attempt, Grade, Metric
from optimizer.models.calls import Caller
from optimizer.spec.cases import Turn
from optimizer.spec.schema.metrics import StandardSpec

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_GROUPED_NUMBER = re.compile(r"[-+]?\d{1,3}([,_ ]\d{3})+(\.\d*)?")
_MISSING_TRUTH = "has no ground_truth. Add one, or give the case `evaluations` of its own"


class ExactMetric(Metric):
    def __init__(self, spec: StandardSpec) -> None:
        self.spec = spec

    def expected(self, turn: Turn) -> str:
        return self.spec.pattern or turn.ground_truth or ""

    def check(self, turn: Turn) -> str | None:
        return None if self.expected(turn) else _MISSING_TRUTH

    def normalized(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text)
        if self.spec.strip_punctuation:
            text = "".join(char for char in text if not unicodedata.category(char).startswith("P"))
        if self.spec.strip_whitespace:
            text = " ".join(text.split())
        return text.casefold() if self.spec.case_insensitive else text


class Equality(ExactMetric):
    async def grade(self, attempt: Attempt, caller: Caller) -> Grade:
        expected = self.label(attempt.turn)
        answer = self.normalized(_canonical_json(attempt.answer.text))
        return Grade(float(answer == expected), labels=(expected, answer))

    def label(self, turn: Turn) -> str:
        return self.normalized(_canonical_json(self.expected(turn)))


class MacroF1(Equality):
    macro_f1 = True


class Contains(ExactMetric):
    async def grade(self, attempt: Attempt, caller: Caller) -> Grade:
        return Grade(float(self.normalized(self.expected(attempt.turn)) in self.normalized(attempt.answer.text)))


class Regex(ExactMetric):
    truth_is_an_answer = False

    def check(self, turn: Turn) -> str | None:
        try:
            re.compile(self.expected(turn))
        except re.error as error:
            return f"has a ground_truth that is not a regular expression ({error}). Fix it, or set `pattern`"
        return super().check(turn)

    async def grade(self, attempt: Attempt, caller: Caller) -> Grade:
        flags = re.IGNORECASE if self.spec.case_insensitive else re.NOFLAG
        return Grade(float(bool(re.search(self.expected(attempt.turn), attempt.answer.text, flags))))


class Numeric(ExactMetric):
    def check(self, turn: Turn) -> str | None:
        if turn.ground_truth and self._truth(turn) is None:
            return (
                f"has ground_truth {turn.ground_truth[:40]!r}, which is not a number. "
                "Fix it, or set accept_percent or accept_thousands_separators"
            )
        return super().check(turn)

    async def grade(self, attempt: Attempt, caller: Caller) -> Grade:
        expected, answer = self._truth(attempt.turn), self._parse(attempt.answer.text)
        if expected is None or answer is None:
            return Grade(0.0, "the whole answer must be one number")
        allowed = max(self.spec.absolute_tolerance, self.spec.relative_tolerance * abs(expected))
        error = abs(answer - expected)
        return Grade(float(error <= allowed or math.isclose(error, allowed)))

    def _truth(self, turn: Turn) -> float | None:
        # A worked solution may end in "#### 18", as GSM8K's do.
        _, marked, final = (turn.ground_truth or "").rpartition("####")
        return self._parse(final.replace(",", "") if marked else final)

    def _parse(self, text: str) -> float | None:
        text, scale = text.strip(), 1.0
        if self.spec.accept_percent and text.endswith("%"):
            text, scale = text[:-1].rstrip(), 0.01
        if self.spec.accept_thousands_separators and _GROUPED_NUMBER.fullmatch(text):
            text = re.sub(r"[,_ ]", "", text)
        return float(text) * scale if _NUMBER.fullmatch(text) else None


def _canonical_json(text: str) -> str:
    """Two JSON objects are equal whatever their spacing and key order."""
    if text.lstrip().startswith(("{", "[")):
        try:
            return orjson.dumps(orjson.loads(text), option=orjson.OPT_SORT_KEYS).decode()
        except orjson.JSONDecodeError:
            return text
    return text
