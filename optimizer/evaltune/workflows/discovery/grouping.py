"""Sorts prompts into steps: those that differ only in what varies by case belong together."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from evaltune.workflows.discovery.samples import Sample, fixed_words, shared_template, words
from evaltune.workflows.source.readings import Template

# So much fixed text in common is no coincidence.
_SURE_WORDS, _SURE_SHARE = 8, 0.4
# Nor is a common first line or label of this many words, whatever follows it.
_LABEL_WORDS = 2


@dataclass(eq=False)
class _Group:
    samples: list[Sample]
    origin: Hashable

    @cached_property
    def cases(self) -> set[int]:
        return {sample.case for sample in self.samples}

    @cached_property
    def template(self) -> Template:
        return shared_template(self.samples)

    @property
    def proven_words(self) -> int:
        """Those that have stayed the same from one case to another."""
        return fixed_words(self.template) if len(self.cases) > 1 else 0


def grouped(samples: Sequence[Sample], origins: Mapping[str, Hashable]) -> list[list[Sample]]:
    """`origins` has the literal that a text comes from, where that is known."""
    texts = list(dict.fromkeys(sample.text for sample in samples))
    groups = {text: _Group([each for each in samples if each.text == text], origins.get(text)) for text in texts}
    pairs = {text: set(re.findall(r"(?<!\w)(?=(\w+\W+\w+))|([\u2e80-\uffff]{2})", text)) for text in texts}
    shared = {(a, b): len(pairs[a] & pairs[b]) for a, b in combinations(texts, 2)}
    nearest = [(a, b) for a, b in sorted(shared, key=lambda pair: -shared[pair]) if shared[a, b] or origins.get(a)]
    refused: set[tuple[_Group, _Group]] = set()
    # Prompts of different cases go first: two steps of one case can share much, such as its passages.
    for within_cases in (False, True):
        for first, second in nearest:
            a, b = groups[first], groups[second]
            if a is b or a.origin != b.origin or (a, b) in refused or (a.cases & b.cases and not within_cases):
                continue
            both = _Group(a.samples + b.samples, a.origin)
            if _is_one_step(a, b, both):
                groups |= dict.fromkeys((sample.text for sample in both.samples), both)
            else:
                refused |= {(a, b), (b, a)}
    return [group.samples for group in dict.fromkeys(groups.values())]


def _is_one_step(a: _Group, b: _Group, both: _Group) -> bool:
    kept = fixed_words(both.template)
    if a.cases & b.cases:
        # A case sends both. They are two steps, unless this is a loop over things that vary by case.
        lost = [group.proven_words - kept for group in (a, b)]
        if min(lost) > 0 or max(lost) > 2:
            return False
    if a.origin:
        return True
    opening = both.template.parts[0]
    if re.search(r"\n|: ", opening) and words(opening) >= _LABEL_WORDS:
        return True
    sure = _SURE_WORDS if a.proven_words or b.proven_words else _SURE_WORDS // 2
    return kept >= sure or (kept > 0 and kept >= _SURE_SHARE * max(fixed_words(g.template) for g in (a, b)))
