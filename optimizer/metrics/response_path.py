"""`response_path`: one field of a JSON answer, such as `a.b[0].c`."""

import re
from dataclasses import replace

import orjson

from optimizer.agents.answer import Answer
from optimizer.errors import InputError
from optimizer.models.calls import Failure
from optimizer.models.schemas import sole_object
from optimizer.spec.cases import Turn
from optimizer.spec.paths import value_at

_MISSING = object()


class ResponsePath:
    def __init__(self, path: str, source: str) -> None:
        if not re.fullmatch(r"([^.\[\]]+|\[\d+\])(\.[^.\[\]]+|\[\d+\])*", path):
            raise InputError(f"{source}: response_path '{path}' is not a path. Write it like items[0].label.")
        self._path = path
        self._steps = tuple(int(index) if index else key for index, key in re.findall(r"\[(\d+)\]|([^.\[\]]+)", path))

    def of_answer(self, answer: Answer, turn: Turn) -> Answer:
        if answer.failure:
            return answer
        if (text := self._field(answer.text)) is None:
            return replace(answer, failure=Failure("unparseable", f"the answer has no {self._path}"))
        return replace(answer, text=text)

    def of_turn(self, turn: Turn) -> Turn:
        """A ground truth may be the field alone, or a whole answer that holds it."""
        return replace(turn, ground_truth=self._field(turn.ground_truth or "") or turn.ground_truth)

    def _field(self, text: str) -> str | None:
        try:
            data = orjson.loads(text)
        except orjson.JSONDecodeError:
            data = sole_object(text)
        value = value_at(data, self._steps, _MISSING) if isinstance(data, dict | list) else _MISSING
        if value is _MISSING:
            return None
        return value if isinstance(value, str) else orjson.dumps(value).decode()
