"""A panel: three personas who never see each other's verdicts, a weighted rubric, and several rounds."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

from evaltune.metrics.judges.blocks import Blocks, numbered, question
from evaltune.metrics.judges.grounding import recurring_claim
from evaltune.metrics.judges.judge import DIGITS, SCORE_SCHEMA, Judge, NoVerdictError, read_score
from evaltune.metrics.judges.judged import JudgedMetric, wait_for_all
from evaltune.metrics.judges.sources import Sources
from evaltune.metrics.metric import Attempt, Grade
from evaltune.metrics.scored import means
from evaltune.models.schemas import record
from evaltune.spec.schema.agent import AgentSpec
from evaltune.spec.schema.judges import PanelSpec

PERSONAS = {
    "sceptic": "Look for what is wrong, missing or unsupported, and give credit only for what is shown.",
    "referee": "Weigh strengths and faults evenly, and apply the rubric to the letter.",
    "advocate": "Look for what serves the user well, and give all the credit that is honestly due.",
}
_CLAIMS_RULE = (
    "Under unsupported_claims, quote word for word each factual claim of the answer that the sources "
    "contradict or do not support, five at most. The sources are the user's words, the expected answer, the "
    "retrieved passages and tool results. If no passages were retrieved, pass over common knowledge. "
    "Leave the list empty if there is none."
)
_NO_CLAIM = frozenset({"", "none", "n/a", "null", "no unsupported claims"})
_VERDICT_TOKENS, _DIMENSION_TOKENS = 450, 20


class Opinion(NamedTuple):
    dimensions: dict[str, float]
    claims: list[str]
    reason: str


# By persona, then by the order in which a pair was shown. A persona that gave no verdict is missing.
Round = list[list[Opinion]]


class Panel(JudgedMetric[Opinion]):
    flaws = ("ruined",)
    truth_is_an_answer = True

    def __init__(self, judge: Judge, spec: PanelSpec, agent: AgentSpec) -> None:
        self._spec, self._sources = spec, Sources.of(agent)
        self._weights = {dimension.name: dimension.weight for dimension in spec.rubric}
        self.calls_per_grade = len(PERSONAS) * spec.rounds
        task = [
            "You are one voice on a panel. Score each dimension from 0 (not met at all) to 10 (met in full):",
            *(f"- {dimension.name}: {dimension.criteria or dimension.name}" for dimension in spec.rubric),
            *filter(None, [spec.criteria]),
            _CLAIMS_RULE,
        ]
        scores = ", ".join(f'"{name}": 0 to 10' for name in self._weights)
        shape = f'{{"reason": "...", "unsupported_claims": ["..."], "dimensions": {{{scores}}}}}'
        schema = record(
            reason={"type": "string"},
            unsupported_claims={"type": "array", "items": {"type": "string"}},
            dimensions=record(**dict.fromkeys(self._weights, SCORE_SCHEMA)),
        )
        tokens = _VERDICT_TOKENS + _DIMENSION_TOKENS * len(self._weights)
        super().__init__(judge, "\n".join(task), shape, schema, tokens)

    def blocks(self, attempt: Attempt) -> Blocks:
        turn = attempt.turn
        passages = self._sources.passages(attempt)
        results = [f"{use.name}: {use.result}" for use in attempt.answer.tools if not use.error]
        texts = {
            "expected": turn.expected,
            "retrieved": numbered(passages),
            "tool_results": "\n".join(r for r in results if not any(passage in r for passage in passages)),
            "rival": turn.reference,
        }
        shown = {name: text for name, text in texts.items() if text}
        return question(attempt) | shown | {"answer": attempt.answer.text}

    def read(self, verdict: Mapping[str, Any]) -> Opinion:
        # The plain verdict of any other judge holds for every dimension.
        scores = verdict.get("dimensions", dict.fromkeys(self._weights, verdict.get("score")))
        claims = verdict.get("unsupported_claims") or []
        if not isinstance(scores, dict) or not isinstance(claims, list):
            raise ValueError("`dimensions` is not an object, or `unsupported_claims` not a list")
        return Opinion(
            {name: read_score(scores.get(name)) for name in self._weights},
            [str(claim) for claim in claims if str(claim).lower().strip(" .") not in _NO_CLAIM],
            str(verdict.get("reason") or ""),
        )

    async def assess(self, ask_judge: Callable[[str], Awaitable[list[list[Opinion]]]]) -> list[Grade]:
        count = self._spec.rounds
        prefaces = [self._preface(number, persona) for number in range(count) for persona in PERSONAS]
        results = await wait_for_all(list(map(ask_judge, prefaces)), (NoVerdictError,))
        rounds = [
            [result for result in results[start : start + len(PERSONAS)] if not isinstance(result, NoVerdictError)]
            for start in range(0, len(results), len(PERSONAS))
        ]
        valid = [personas for personas in rounds if 2 * len(personas) > len(PERSONAS)]
        if 3 * len(valid) < 2 * count:
            raise next(result for result in results if isinstance(result, NoVerdictError))
        answers = range(len(valid[0][0]))
        return [self._consensus([[said[i] for said in personas] for personas in valid]) for i in answers]

    def _preface(self, number: int, persona: str) -> str:
        # At temperature 0, rounds with one prompt would be one round.
        names = list(self._weights)
        start = number % len(names)
        order = ", ".join(names[start:] + names[:start])
        return f"Round {number + 1}. You are the {persona}. {PERSONAS[persona]} Consider in turn: {order}."

    def _consensus(self, rounds: Sequence[Round]) -> Grade:
        """The median persona within a round, so that none decides alone, and the mean over the rounds."""
        parts = means(
            {name: median(fmean(o.dimensions[name] for o in said) for said in personas) for name in self._weights}
            for personas in rounds
        )
        score = round(fmean(parts.values(), list(self._weights.values())), DIGITS)
        parts = {name: round(value, DIGITS) for name, value in parts.items()}
        weakest = min(parts, key=parts.__getitem__)
        opinions = [[opinion for said in personas for opinion in said] for personas in rounds]
        harshest = min((o for found in opinions for o in found), key=lambda o: o.dimensions[weakest])
        reason = f"Weakest: {weakest}. {harshest.reason}".strip()
        flagged = [[claim for opinion in found for claim in opinion.claims] for found in opinions]
        # A round that failed flags nothing, and does not lower the bar.
        flagged += [[]] * (self._spec.rounds - len(rounds))
        if self._spec.grounding_gate and (claim := recurring_claim(flagged)):
            capped = min(score, self._spec.grounding_cap)
            return Grade(capped, f"Unsupported claim: {claim!r}. {reason}", parts, tripped=True)
        return Grade(score, reason, parts)
