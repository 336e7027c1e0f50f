"""Rewriting with a weak proposer: each call writes one line about a few similar cases, and code puts it in the text.

A small model that is asked to rewrite a text tends to answer with something else, and so throws the text away.
Shown many cases at once, it copies one. It can say what a few similar cases have in common.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from evaltune.metrics.scored import Scored
from evaltune.search.proposers.feedback import LONGEST_LABEL, describe_failures
from evaltune.search.proposers.language import changes_language
from evaltune.search.proposers.placeholders import placeholders
from evaltune.search.proposers.text_edits import line_end, with_lines
from evaltune.spec.cases import Case
from evaltune.spec.clipping import clipped

T = TypeVar("T")

_MOST_LABELS = 12
# The share of the wrong answers that marks a label as given too often.
_OVERUSED = 0.25
_EXAMPLES, _MISTAKES, _INPUT_CHARS = 8, 4, 300
_CASES_PER_NOTE, _NOTES_ON_CASES, _CASES_CHARS = 3, 2, 3000

_ON_A_LABEL = (
    'Write a rule that tells when to answer "{label}"{contrast}. '
    "It must fit all these inputs, name their typical words, and have under 30 words."
)
_ON_CASES = (
    "Write a rule or a fact that would have led to better answers in these cases, and that will help in new ones. "
    "It must have under 30 words."
)


class Topic(NamedTuple):
    """What one line is to be about."""

    label: str | None
    cases: str = ""
    # With none, the label's line is only taken out.
    request: str = ""


class Topics:
    def __init__(self, train: Sequence[Case]) -> None:
        by_label: dict[str, list[Case]] = defaultdict(list)
        for case in train:
            if case.label and len(case.label) <= LONGEST_LABEL and "\n" not in case.label:
                by_label[case.label].append(case)
        # Answers that seldom recur are not labels.
        self._by_label = by_label if 1 < len(by_label) <= sum(map(len, by_label.values())) / 3 else {}
        self._turns: Counter[str | None] = Counter()
        self._left_out: set[str] = set()

    def choose(self, text: str, original: str, failures: Sequence[Scored]) -> list[Topic]:
        """At first each label, and later the two that are most confused. With no labels, a few cases each."""
        mistakes = [(scored.case, self._given(scored)) for scored in failures if scored.case.label in self._by_label]
        confusions = Counter((case.label or "", given) for case, given in mistakes if given and given != case.label)
        # Where most failures are of form or of tool use, the meaning of the labels is not the trouble.
        if 2 * confusions.total() <= len(failures):
            return [self._on_cases(failures) for _ in range(min(_NOTES_ON_CASES, len(failures)))]
        added = "\n".join(line for line in text.split("\n") if line.strip() not in original)
        lines = {label: _line_on(label, added) for label in self._by_label}
        # To name a label at all draws a small model to it, so a line can do more harm than good.
        for label, count in Counter(given for _, given in confusions.elements()).most_common():
            if (line := lines[label]) and line not in self._left_out and count >= _OVERUSED * confusions.total():
                self._left_out.add(line)
                return [Topic(label)]
        labels: Sequence[str] = max(confusions, key=lambda pair: confusions[pair] / (1 + self._turns[pair[0]]))
        if not any(lines.values()):
            involved = Counter(label for pair in confusions.elements() for label in pair)
            labels = sorted(sorted(lines, key=lambda label: -involved[label])[:_MOST_LABELS])
        return [self._on_label(label, mistakes) for label in labels]

    def _given(self, scored: Scored) -> str | None:
        answer = scored.answers[-1].text.strip().casefold()
        return next((label for label in self._by_label if label.casefold() == answer), None)

    def _on_label(self, label: str, mistakes: Sequence[tuple[Case, str | None]]) -> Topic:
        """Each turn brings other examples, from the whole of train: their labels cost no call."""
        missed = [case for case, given in mistakes if case.label == label != given][:_MISTAKES]
        others = [case for case in self._by_label[label] if case not in missed]
        examples = [*missed, *self._next(label, others, _EXAMPLES - len(missed))]
        lines = [f'These inputs should get the answer "{label}":', *(f"- {_input(case)}" for case in examples)]
        if strays := [case for case, given in mistakes if given == label != case.label][:_MISTAKES]:
            wrong = [f'- {_input(case)} (it is "{case.label}")' for case in strays]
            lines = [f'These inputs must not get the answer "{label}":', *wrong, "", *lines]
        return Topic(
            label, "\n".join(lines), _ON_A_LABEL.format(label=label, contrast=", and when not to" * bool(strays))
        )

    def _on_cases(self, failures: Sequence[Scored]) -> Topic:
        return Topic(None, describe_failures(self._next(None, failures, _CASES_PER_NOTE), _CASES_CHARS, {}), _ON_CASES)

    def _next(self, label: str | None, pool: Sequence[T], count: int) -> list[T]:
        start = self._turns[label] * count
        self._turns[label] += 1
        return [pool[(start + step) % len(pool)] for step in range(min(count, len(pool)))]


def without_notes(text: str, original: str, labels: Sequence[str] | None = None) -> str:
    """The text less the lines that were added on `labels`, or on any label. A line of the user's always stays."""
    own, end = {line.strip() for line in original.split("\n")}, line_end(text)
    openings = tuple(map(_opening, labels)) if labels is not None else "- "
    return end.join(line for line in text.split(end) if line.strip() in own or not line.startswith(openings))


def with_notes(text: str, original: str, notes: Sequence[tuple[Topic, str]], max_chars: int) -> str:
    """A label's new line replaces its earlier one. A line is left out if it is unusable, or there is no room."""
    for topic, written in notes:
        # A small model often ends its JSON inside the string, and then goes on writing.
        note = " ".join(re.split(r"['\"]?\}\s*[\]}]", written)[0].split())
        if (
            not note
            or note in text
            or re.search(r"[{}]", note)
            or placeholders(note)
            or changes_language(note, original)
        ):
            continue
        if topic.label:
            line = _opening(topic.label) + note.removeprefix(f"{topic.label}: ")
            longer = _with_note(without_notes(text, original, [topic.label]), line)
        else:
            longer = _with_note(text, note)
        # A label is the user's data, and may look like a placeholder too.
        if len(longer) <= max_chars and not placeholders(topic.label or ""):
            text = longer
    return text


def _with_note(text: str, note: str) -> str:
    """Above the closing lines that bring in the input or cue the answer, or it would be read as part of those."""
    lines = text.splitlines(keepends=True)
    end = len(lines)
    while end > 1 and (not (line := lines[end - 1].strip()) or line.endswith((":", "\uff1a")) or placeholders(line)):
        end -= 1
    return with_lines("".join(lines[:end]), [note]) + "".join(lines[end:])


def _line_on(label: str, text: str) -> str | None:
    return next((line.rstrip() for line in text.split("\n") if line.startswith(_opening(label))), None)


def _opening(label: str) -> str:
    return f"- {label}: "


def _input(case: Case) -> str:
    return clipped(" ".join(case.turns[-1].transcript.split()), _INPUT_CHARS)
