"""Slices of a suite, and each side's score on them: the mean quality of a tag, and the F1 of an expected label."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from evaltune.metrics.loss import Loss
from evaltune.metrics.scored import Pair, Scored
from evaltune.spec.cases import Case
from evaltune.stats.sign_flip import p_positive

_LONGEST_NAME = 60
# Only the commonest labels are looked for inside longer answers, which bounds the time.
_MOST_SEARCHED = 200
_TIE = 1e-9


class Slice(NamedTuple):
    # The metric whose label it is. None for a tag.
    metric: str | None
    value: str


class Share(NamedTuple):
    """What one answer adds to a slice, whose score is the sum of its hits over the sum of its weights."""

    cluster: str
    # 0 for before, 1 for after.
    side: int
    hit: float
    weight: float
    # False where a case of another label was answered with this one.
    member: bool = True


@dataclass
class SliceScores:
    name: str
    shares: list[Share] = field(default_factory=list)
    # From cases that were picked for being in this slice.
    extra: list[Share] = field(default_factory=list)

    @cached_property
    def scores(self) -> tuple[float, float]:
        """Before and after. Extra cases sharpen a label's recall, and must not make it look commoner than it is."""
        members = sum(share.member for share in self.shares)
        scale = members / (members + len(self.extra)) if members else 1.0
        hits, weights = [0.0, 0.0], [0.0, 0.0]
        for share in self.shares + self.extra:
            hits[share.side] += share.hit * (scale if share.member else 1)
            weights[share.side] += share.weight * (scale if share.member else 1)
        return hits[0] / max(weights[0], _TIE), hits[1] / max(weights[1], _TIE)

    @cached_property
    def falls(self) -> list[float]:
        """What each cluster that changed adds to the fall, with the ratio linearized at both sides' pooled score."""
        shares = self.shares + self.extra
        pooled = sum(share.hit for share in shares) / sum(share.weight for share in shares)
        falls: dict[str, float] = defaultdict(float)
        for share in shares:
            falls[share.cluster] += (share.hit - pooled * share.weight) * (-1 if share.side else 1)
        return [fall for fall in falls.values() if abs(fall) > _TIE]

    @cached_property
    def p_fell(self) -> float:
        falls = np.array(self.falls)
        if falls.sum() <= _TIE:
            return 1.0
        # Hoeffding's bound reaches below the smallest p-value that resampling can give.
        return min(p_positive(falls), math.exp(-(falls.sum() ** 2) / 2 / (falls**2).sum()))


class _Labelled(NamedTuple):
    """One answer to a turn that has a ground truth."""

    cluster: str
    side: int
    label: str
    answer: str
    score: float


def cluster_of(case: Case) -> str:
    return case.group or case.id


def slices_of(case: Case, loss: Loss) -> dict[Slice, str]:
    """With their names."""
    found = {Slice(None, tag): _name("tag", tag) for tag in case.tags}
    for key in loss.weights:
        found |= {Slice(key, _folded(truth)): _name("label", truth) for _, truth in _truths(case, key, loss)}
    return found


def score_slices(
    pairs: Sequence[Pair], loss: Loss, extra: Mapping[Slice, Sequence[Pair]] | None = None
) -> dict[Slice, SliceScores]:
    """`pairs` are a fair sample, and `extra` holds more cases of some of its slices."""
    names = {key: name for pair in pairs for key, name in slices_of(pair.after.case, loss).items()}
    found = {key: SliceScores(name) for key, name in names.items()}
    for key, share in _shares(pairs, loss):
        found[key].shares.append(share)
    for picked, more in (extra or {}).items():
        found[picked].extra += [share for key, share in _shares(more, loss) if key == picked and share.member]
    return {key: scores for key, scores in found.items() if scores.shares}


def _shares(pairs: Sequence[Pair], loss: Loss) -> Iterator[tuple[Slice, Share]]:
    for pair in (pair for pair in pairs if pair.after.case.tags):
        case, before, after = pair.after.case, *map(loss.quality, pair)
        if before is not None and after is not None:
            for side, quality in enumerate((before, after)):
                yield from ((Slice(None, tag), Share(cluster_of(case), side, quality, 1)) for tag in case.tags)
    for key in loss.weights:
        rows = [
            row
            for pair in pairs
            if key in pair.before.metrics and key in pair.after.metrics
            for side, scored in enumerate(pair)
            for row in _labelled(scored, side, key, loss)
        ]
        labels_in = _label_reader(rows)
        # F1 is hits over the mean of expected and predicted. An answer predicts its own label as far as it
        # scores, and with the rest whichever others it names. So graded scores count too.
        for cluster, side, label, answer, score in rows:
            yield Slice(key, label), Share(cluster, side, score, (1 + score) / 2)
            others = sorted(labels_in(answer) - {label}) if score < 1 else []
            for other in others:
                yield Slice(key, other), Share(cluster, side, 0, (1 - score) / 2 / len(others), member=False)


def _labelled(scored: Scored, side: int, key: str, loss: Loss) -> Iterator[_Labelled]:
    case, path = scored.case, loss.paths.get(key)
    for index, truth in _truths(case, key, loss):
        score = scored.turn_scores.get(f"{key}/{index}") if scored.turn_scores else scored.metrics[key]
        if score is None:
            continue
        answer = scored.answers[min(index, len(scored.answers) - 1)]
        answer = path.of_answer(answer, case.turns[index]) if path else answer
        yield _Labelled(cluster_of(case), side, _folded(truth), "" if answer.failure else _folded(answer.text), score)


def _label_reader(rows: Sequence[_Labelled]) -> Callable[[str], set[str]]:
    """Finds the labels that an answer gives: the one that it is, or that it was right for elsewhere, or holds."""
    counts = Counter(row.label for row in rows)
    right_for: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        if row.score > 0.5:
            right_for[row.answer].add(row.label)
    known = {answer: labels for answer, labels in right_for.items() if len(labels) == 1}
    known |= {label: {label} for label in counts}
    short = [label for label, _ in counts.most_common(_MOST_SEARCHED) if len(label) <= _LONGEST_NAME]
    choices = "|".join(map(re.escape, sorted(short, key=len, reverse=True))) or "(?!)"
    # Not \b, which finds no word in a script that is written without spaces.
    pattern = re.compile(f"(?<![a-z0-9])(?:{choices})(?![a-z0-9])")
    return lambda answer: known.get(answer) or set(pattern.findall(answer))


def _truths(case: Case, key: str, loss: Loss) -> Iterator[tuple[int, str]]:
    path = loss.paths.get(key)
    for index, turn in enumerate(case.turns):
        if truth := ((path.of_turn(turn) if path else turn).ground_truth or "").strip():
            yield index, truth


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def _name(kind: str, value: str) -> str:
    shown = "".join(filter(str.isprintable, " ".join(value[:_LONGEST_NAME].split())))
    return f"{kind}:{shown}" + "…" * (len(value) > _LONGEST_NAME)
