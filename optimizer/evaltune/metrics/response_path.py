"""`response_path`: one field of a JSON answer, such as `a.b[0].c`."""

import re
from dataclasses import replace
from typing import Any

from evaltune.agents.answer import Answer
from evaltune.errors import InputError
from evaltune.models.calls import Failure
from evaltune.models.json_text import as_answer, canonical_json, read_json
from evaltune.spec.cases import Turn
from evaltune.spec.paths import Location

# What metrics get for a field that is null, or rightly absent.
NULL = "null"

_MISSING = object()
# With fewer cases, an optional field may be absent from every ground truth by chance.
_FEW_CASES = 10


def steps_of(path: str) -> Location:
    return tuple(int(index) if index else key for index, key in re.findall(r"\[(\d+)\]|([^.\[\]]+)", path))


def may_be_absent(truth: str) -> bool:
    """Whether a narrowed ground truth is empty, or may be a whole answer that lacks the field."""
    return truth in (NULL, "") or isinstance(read_json(truth), dict | list)


class ResponsePath:
    """A ground truth may be the field alone, or a whole answer.

    An object without the field could be either. Taking the field for a whole answer would pay an agent for leaving
    the field out, so it takes evidence: keys in common with the ground truths that are plainly whole.
    """

    def __init__(self, path: str, source: str) -> None:
        if not re.fullmatch(r"([^.\[\]]+|\[\d+\])(\.[^.\[\]]+|\[\d+\])*", path):
            raise InputError(f"{source}: response_path '{path}' is not a path. Write it like items[0].label.")
        self._path, self._steps = path, steps_of(path)
        # Both are complete before the first grade, since every turn is narrowed to be checked.
        self._whole_keys: set[str | int] = set()
        self._first_inputs: set[str] = set()

    def of_answer(self, answer: Answer, turn: Turn) -> Answer:
        if answer.failure:
            return answer
        data = read_json(answer.text, amid_prose=True)
        value = self._field(data)
        if value in (_MISSING, None) and isinstance(data, dict | list):
            truth = self.of_turn(turn).ground_truth
            if truth == NULL or (truth and truth == turn.ground_truth and self._is_like(read_json(truth), data)):
                return replace(answer, text=truth)
        if value is _MISSING:
            return replace(answer, failure=Failure("unparseable", f"the answer has no {self._path}"))
        return replace(answer, text=as_answer(value))

    def of_turn(self, turn: Turn) -> Turn:
        if len(self._first_inputs) < _FEW_CASES:
            self._first_inputs.add(turn.input)
        data = read_json(turn.ground_truth or "", amid_prose=True)
        keys, value = _keys(data), self._field(data)
        if value is not _MISSING or (isinstance(data, dict) and self._steps[0] in keys):
            self._whole_keys |= keys
        if value is not _MISSING:
            others = (self.of_turn(replace(turn, ground_truth=each, any_of=())) for each in turn.any_of)
            return replace(turn, ground_truth=as_answer(value), any_of=tuple(o.ground_truth or "" for o in others))
        return replace(turn, ground_truth=NULL) if keys & self._whole_keys else turn

    def _is_like(self, truth: Any, answer: Any) -> bool:
        """Whether the answer shows that a ground truth is whole, where the other ground truths do not."""
        if type(truth) is not type(answer) or isinstance(truth, list) != isinstance(self._steps[0], int):
            return False
        if not truth or canonical_json(truth) == canonical_json(answer):
            return True
        return len(self._first_inputs) < _FEW_CASES and bool(_keys(truth) & _keys(answer))

    def _field(self, data: Any) -> Any:
        for step in self._steps:
            if step not in _keys(data):
                return _MISSING
            data = data[step]
        return data


def _keys(data: Any) -> set[str | int]:
    return set(data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ())
