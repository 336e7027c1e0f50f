"""A metric that one judge scores against one rubric: `geval`, the `rag` metrics and the quality metrics."""

from collections.abc import Awaitable, Callable, Mapping
from statistics import fmean
from typing import Any, NamedTuple

from evaltune.metrics.judges.blocks import Blocks, numbered, question
from evaltune.metrics.judges.judge import DIGITS, SCORE_SCHEMA, Judge, read_score
from evaltune.metrics.judges.judged import JudgedMetric
from evaltune.metrics.judges.rubrics import Rubric
from evaltune.metrics.judges.sources import Sources
from evaltune.metrics.metric import Attempt, Grade
from evaltune.models.schemas import record
from evaltune.spec.cases import Turn
from evaltune.spec.schema.agent import AgentSpec

_SHAPE = '{"reason": "...", "score": 0 to 10}'
_VERDICT_TOKENS = 300


class Verdict(NamedTuple):
    score: float
    reason: str


class RubricMetric(JudgedMetric[Verdict]):
    def __init__(self, judge: Judge, rubric: Rubric, agent: AgentSpec) -> None:
        schema = record(reason={"type": "string"}, score=SCORE_SCHEMA)
        super().__init__(judge, rubric.task, _SHAPE, schema, _VERDICT_TOKENS)
        self._needs, self._shown = rubric.needs, {*rubric.needs, *rubric.optional}
        self._sources = Sources.of(agent, grades_retrieval="answer" not in rubric.needs)
        self.flaws, self.pass_or_fail = rubric.flaws, rubric.pass_or_fail
        self.truth_is_an_answer = "expected" in self._shown

    def applies(self, turn: Turn) -> bool:
        return "expected" not in self._needs or turn.ground_truth is not None

    def check(self, turn: Turn) -> str | None:
        return self._sources.check(turn) if {"retrieved", "context"} & self._shown else None

    def blocks(self, attempt: Attempt) -> Blocks | None:
        turn, passages = attempt.turn, self._sources.passages(attempt)
        if "retrieved" in self._needs and not passages:
            return None
        texts = {
            "expected": turn.expected,
            "context": numbered(turn.retrieval_context or passages) or "(none)",
            "retrieved": numbered(passages),
            "rival": turn.reference,
            "answer": attempt.answer.text,
        }
        shown = {name: text for name, text in texts.items() if name in self._shown and text is not None}
        return (question(attempt) if "input" in self._shown else {}) | shown

    def read(self, verdict: Mapping[str, Any]) -> Verdict:
        score = read_score(verdict.get("score"))
        return Verdict(float(score == 1) if self.pass_or_fail else score, str(verdict.get("reason") or ""))

    async def assess(self, ask_judge: Callable[[str], Awaitable[list[list[Verdict]]]]) -> list[Grade]:
        return [
            Grade(round(fmean(v.score for v in verdicts), DIGITS), min(verdicts).reason)
            for verdicts in await ask_judge("")
        ]
