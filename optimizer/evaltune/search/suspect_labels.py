"""Train cases on which nearly every candidate agrees against the ground truth.

Such a label is often wrong, and a search that fits it makes the agent worse.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from evaltune.gateway.gateway import Scope
from evaltune.metrics.json_fields import JsonFields, Mark
from evaltune.metrics.scorecard import Scorecard
from evaltune.metrics.scored import Pair, Scored
from evaltune.rollouts.runner import Rollouts
from evaltune.spec.candidate import Candidate
from evaltune.spec.cases import Case

# The share of candidates that must reject the ground truth, and of those that must give one and the same answer.
_AGAINST, _ALIKE = 0.9, 0.5
# Candidates that make one mistake on this share of a label's other cases have not understood that label.
_HABIT = 1 / 3
# Nor is their word worth anything if they are this often wrong. A race asks hard cases about half of the time.
_MOSTLY_WRONG = 3 / 4
_LONGEST_ANSWER = 300
_RIGHT = 1 - 1e-9


class Suspect(NamedTuple):
    case: Case
    # Under `json_fields`, one field with its value.
    answer: str
    agreeing: int
    candidates: int


class AnswerTally:
    """`Rollouts` that note each candidate's wrong answers on train."""

    def __init__(self, rollouts: Rollouts, train: Sequence[Case], scorecard: Scorecard) -> None:
        self._rollouts, self._loss = rollouts, scorecard.loss
        deciding = [scorecard.metrics[key] for key in self._loss.weights if key not in self._loss.paths]
        self._fields = next((metric for metric in deciding if isinstance(metric, JsonFields)), None)
        self._train = {case.id: case for case in train if case.label is not None}
        # By case and candidate. None stands for a right answer.
        self._answers: dict[str, dict[str, str | None]] = defaultdict(dict)

    async def score(self, candidate: Candidate, cases: Sequence[Case], scope: Scope) -> list[Scored]:
        self._note(candidate, scores := await self._rollouts.score(candidate, cases, scope))
        return scores

    async def duel(self, before: Candidate, after: Candidate, cases: Sequence[Case], scope: Scope) -> list[Pair]:
        pairs = await self._rollouts.duel(before, after, cases, scope)
        self._note(before, (pair.before for pair in pairs))
        self._note(after, (pair.after for pair in pairs))
        return pairs

    def suspects(self, lead: Candidate) -> list[Suspect]:
        """The surest first."""
        marks_of = cache(self._marks)
        votes = {key: {who: marks_of(key, text) for who, text in each.items()} for key, each in self._answers.items()}
        record = _Record(each for by_candidate in votes.values() for each in by_candidate.items())
        found = []
        for key, by_candidate in votes.items():
            counts = Counter(mark for marks in by_candidate.values() for mark in marks if mark.given is not None)
            for mark, agreeing in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
                voters = [who for who, marks in by_candidate.items() if mark in marks]
                right = [who for who, marks in by_candidate.items() if mark._replace(given=None) in marks]
                against = len(by_candidate) - len(right)
                agreed = against / len(by_candidate) >= _AGAINST and agreeing / len(by_candidate) >= _ALIKE
                if agreed and agreeing > 1 and lead.id not in right and record.is_unusual(mark, voters):
                    shown = f"{mark.field}: {mark.given}" if mark.field else self._answers[key][min(voters)]
                    found.append(
                        Suspect(self._train[key], (shown or "")[:_LONGEST_ANSWER], agreeing, len(by_candidate))
                    )
                    break
        return sorted(found, key=lambda each: (-each.agreeing, each.candidates, each.case.name))

    def _marks(self, key: str, answer: str | None) -> frozenset[Mark]:
        truth = self._train[key].label or ""
        if self._fields:
            return frozenset(self._fields.marks(truth, truth if answer is None else answer))
        return frozenset([Mark("", truth, answer and " ".join(answer.casefold().split()).strip(".\"'"))])

    def _note(self, candidate: Candidate, scores: Iterable[Scored]) -> None:
        for scored in scores:
            quality = self._loss.quality(scored)
            if scored.case.id in self._train and not scored.failure and quality is not None:
                self._answers[scored.case.id][candidate.id] = None if quality >= _RIGHT else scored.answers[-1].text


class _Record:
    """How each candidate did on each field, and on each expected value."""

    def __init__(self, votes: Iterable[tuple[str, frozenset[Mark]]]) -> None:
        self._counts: Counter[tuple[object, ...]] = Counter()
        for who, marks in votes:
            for mark in marks:
                self._counts.update([(who, mark), (who, mark.field, mark.expected), (who, mark.field)])
                self._counts[who, mark.field, None] += mark.given is not None

    def is_unusual(self, mark: Mark, voters: Sequence[str]) -> bool:
        def elsewhere(*about: object) -> int:
            return sum(self._counts[(who, *about)] - 1 for who in voters)

        same, of_label = elsewhere(mark), elsewhere(mark.field, mark.expected)
        wrong, of_field = elsewhere(mark.field, None), elsewhere(mark.field)
        # One other case alone shows no habit, however many candidates have answered it.
        return (same <= len(voters) or same <= _HABIT * of_label) and wrong <= _MOSTLY_WRONG * of_field
