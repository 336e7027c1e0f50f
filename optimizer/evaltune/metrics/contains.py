"""`contains`, closed to answers that hold the truth by accident or by naming every candidate."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from evaltune.metrics.exact import ExactMetric
from evaltune.metrics.metric import Attempt, Grade
from evaltune.metrics.tokens import can_end, can_start, occurrences
from evaltune.models.json_text import NOT_JSON, as_answer, canonical_json, read_json
from evaltune.spec.cases import Turn
from evaltune.spec.schema.metrics import StandardSpec

_LONGEST_LABEL, _CASES_FOR_A_LABEL, _FEW_LABELS = 80, 2, 10
# Among many truths, three can meet by chance: "in the early 1970s, ABC".
_SHORTEST_LIST, _SHORTEST_LIST_AMONG_MANY = 3, 5
_BETWEEN_ITEMS = re.compile(r"(?:[^\w=+*×]|[_或和]|(?<!\d)(?<!\d )\*|\b(?:or|and)\b|(?<=\n)\d+[.)])*+", re.IGNORECASE)
# The English words, which are not the choices A and I.
_ARTICLE = re.compile(r"[aAiI] (?!and\b)[a-z]{3}")


class _Mention(NamedTuple):
    start: int
    end: int
    truth: str


class Contains(ExactMetric):
    def __init__(self, spec: StandardSpec) -> None:
        super().__init__(spec)
        self._seen: Counter[str] = Counter()

    def observe(self, turn: Turn) -> None:
        self._seen[self.expected(turn)] += 1

    def accepts(self, answer: str, expected: str) -> bool:
        return any(True for text in self._readings(answer) for _ in self._places(expected, text))

    async def compare(self, attempt: Attempt) -> Grade:
        expected = self.expected(attempt.turn)
        if not self.accepts(attempt.answer.text, expected):
            return Grade(0.0)
        if others := self._alternatives(attempt, expected) - set(map(self.normalized, attempt.turn.any_of)):
            return Grade(0.0, f"the answer must give one result, and it also gives: {', '.join(sorted(others)[:5])}")
        return Grade(1.0)

    def _forms(self, text: str) -> list[str]:
        """Stripping can join words, as in "Paris,France", so the text also counts with its punctuation."""
        value = read_json(text)
        forms = [] if isinstance(value, dict | list) else [self.normalized(text)]
        spellings = [text] if value is NOT_JSON else [text, canonical_json(value)]
        return list(dict.fromkeys(forms + [self.normalized(each, keep_punctuation=True) for each in spellings]))

    def _readings(self, answer: str) -> list[str]:
        """In JSON, [3,4] is two numbers and \\n is no letter."""
        value = read_json(answer)
        return self._forms(answer) + (self._forms("\n".join(_leaves(value))) if isinstance(value, dict | list) else [])

    def _places(self, expected: str, text: str) -> Iterator[int]:
        return (start for form in self._forms(expected) for start in occurrences(form, text))

    @cached_property
    def _truths(self) -> "_TruthIndex":
        return _TruthIndex({truth: self._forms(truth) for truth in self._seen}, self._seen.total())

    def _alternatives(self, attempt: Attempt, expected: str) -> set[str]:
        """Other cases' truths that the answer offers beside this one, or in its place."""
        truths, truth = self._truths, self.normalized(expected)
        if truths.count < 2:
            return set()
        named: set[str] = set()
        for text in self._readings(attempt.answer.text):
            mentions = list(truths.mentions(text))
            named |= {mention.truth for mention in mentions}
            lists = [items for items in _lists(mentions, text) if truth in items]
            if lists and all(map(truths.is_a_list, lists)):
                return set().union(*lists) - {truth}
        if not truths.are_labels:
            return set()
        # "not spam" has "spam" in it, and is another label.
        if truth not in named and len(truth) <= _LONGEST_LABEL:
            return named
        others = named - {truth}
        if not others or len(named) > truths.count / 2:
            return others
        # A right answer may quote its question or its sources, and show the numbers that it worked with.
        given = self._forms("\n".join([attempt.turn.input, *attempt.answer.retrieved]))
        quoted = {mention.truth for text in given for mention in truths.mentions(text)}
        return {other for other in others - quoted if _has_letters(other)}


class _TruthIndex:
    """A suite's ground truths, indexed so that finding them in a text takes no longer in a larger suite."""

    def __init__(self, forms: Mapping[str, list[str]], cases: int) -> None:
        self._by_form = {form: each[0] for each in forms.values() for form in each if 0 < len(form) <= _LONGEST_LABEL}
        self.count = len({each[0] for each in forms.values()})
        lengths = defaultdict(set)
        for form in self._by_form:
            lengths[form[0]].add(len(form))
        self._lengths = {first: sorted(found, reverse=True) for first, found in lengths.items()}
        # A suite may be too small for its labels to recur.
        look_like_labels = self.count <= _FEW_LABELS and all(t.islower() and len(t.split()) <= 2 for t in forms)
        self.are_labels = self.count <= cases / _CASES_FOR_A_LABEL or look_like_labels

    def is_a_list(self, items: set[str]) -> bool:
        """Two free-text answers side by side may be one, as "Paris, France" is."""
        if len(items) < 2:
            return False
        labels = self.are_labels and (self.count <= _FEW_LABELS or all(map(_has_letters, items)))
        shortest = _SHORTEST_LIST if self.count <= _FEW_LABELS else _SHORTEST_LIST_AMONG_MANY
        return labels or len(items) >= min(shortest, self.count)

    def mentions(self, text: str) -> Iterator[_Mention]:
        """From left to right. Of two that start together, the longer counts."""
        end = 0
        for start, first in enumerate(text):
            if start < end or first not in self._lengths or not can_start(text, start):
                continue
            for length in self._lengths[first]:
                truth = self._by_form.get(text[start : start + length])
                if truth and can_end(text, start + length):
                    end = start + length
                    if length > 1 or not _ARTICLE.match(text, start):
                        yield _Mention(start, end, truth)
                    break


def _lists(mentions: Iterable[_Mention], text: str) -> list[set[str]]:
    """Groups the mentions that have nothing but separators between them."""
    groups: list[set[str]] = []
    end = 0
    for mention in mentions:
        if not groups or not _BETWEEN_ITEMS.fullmatch(text[end : mention.start]):
            groups.append(set())
        groups[-1].add(mention.truth)
        end = mention.end
    return groups


def _leaves(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(item)]
    return [as_answer(value)]


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))
