"""Answers that the user has scored, for calibration to compare a judge with."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from evaltune.errors import InputError
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.case_files.conversations import without_shared_system
from evaltune.spec.case_files.reading import read_cases
from evaltune.spec.case_files.rows import parse_cases
from evaltune.spec.cases import Case, has_named_inputs
from evaltune.spec.identity import digest

MOST_LABELS = 40
# A label is read as a case, so it may come in every format that cases do.
_COLUMNS = {"reference": "answer", "group": "score"}
_WORDS = dict.fromkeys(("pass", "true", "yes", "good"), 1.0) | dict.fromkeys(("fail", "false", "no", "bad"), 0.0)
_FORMAT = "Each label has an `input`, an `answer`, and a `score`: a number on any scale, or pass or fail."


class Label(NamedTuple):
    case: Case
    answer: str
    score: float


def read_labels(
    source: str | list[dict[str, Any]], file: AgentFile, suite: Sequence[Case], train: Sequence[Case]
) -> list[Label]:
    """Those that are not about a held-out case. Of many, a sample that spans their scores."""
    where = f"{file.source}: evaluations.calibration.labels"
    try:
        rows = without_shared_system(_rows(source, file, suite))
        file.labelled_read.extend(rows)
        by_input = {_asked(case): case for case in suite if len(case.turns) == 1}
        labels = [_label(row, number, by_input.get(_asked(row))) for number, row in enumerate(rows, 1)]
    except InputError as error:
        raise InputError(f"{where}: {error}\n{_FORMAT}") from None
    if len({label.score for label in labels}) < 2:
        raise InputError(f"{where}: all answers have the same score. Add both better and worse ones.")
    held_out = set(map(_asked, suite)) - set(map(_asked, train))
    labels = [label for label in labels if _asked(label.case) not in held_out]
    if len({label.score for label in labels}) < 2:
        raise InputError(
            f"{where}: labels for validation and test cases are left out, and no two of the others differ in "
            "score. Label more answers, best of all to inputs that are not among your cases."
        )
    labels.sort(key=lambda label: (label.score, label.case.id, label.answer))
    count = min(len(labels), MOST_LABELS)
    return [labels[round(step * (len(labels) - 1) / (count - 1))] for step in range(count)]


def _rows(source: str | list[dict[str, Any]], file: AgentFile, suite: Sequence[Case]) -> list[Case]:
    named = has_named_inputs(suite)
    if isinstance(source, str):
        rows = read_cases(file.root / source, columns=_COLUMNS, base=file.root, named=named)
    else:
        rows = parse_cases(source, "the list", base=file.root, columns=_COLUMNS, named=named)
    if named and not has_named_inputs(rows):
        raise InputError("the cases have named inputs. Give each label's `input` as such a mapping, in JSON or YAML.")
    return rows


def _asked(case: Case) -> str:
    """Whatever the order of the named inputs."""
    turn = case.turns[0]
    return digest(turn.inputs, turn.media) if turn.inputs and len(case.turns) == 1 else case.transcript


def _label(row: Case, number: int, known: Case | None) -> Label:
    turn, written = row.turns[0], (row.group or "").strip().lower()
    try:
        score = _WORDS[written] if written in _WORDS else float(written)
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise InputError(f"label {number} has the score {written!r}.")
    if turn.reference is None:
        raise InputError(f"label {number} has no answer.")
    own = known.turns[0] if known else replace(turn, reference=None)
    merged = replace(
        own,
        ground_truth=turn.ground_truth or own.ground_truth,
        retrieval_context=turn.retrieval_context or own.retrieval_context,
    )
    return Label(replace(row, turns=(merged,)), turn.reference, score)
