"""Train cases that a candidate has been shown the answer to, and that therefore cannot measure it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from evaltune.spec.candidate import DEMOS
from evaltune.spec.cases import Case
from evaltune.spec.variables import escape

# A shorter input can turn up in honest instructions by chance.
_SHORTEST_PASTE = 12


class Leaks:
    def __init__(self, train: Sequence[Case]) -> None:
        self._by_input = {escape(case.input): case for case in train}

    def demos(self, patch: Mapping[str, Any]) -> list[Case]:
        return [case for demo in patch.get(DEMOS, ()) if (case := self._by_input.get(demo["input"]))]

    def pasted(self, patch: Mapping[str, Any], seen: Iterable[Case]) -> list[Case]:
        """Those of `seen` whose input appears in a rewritten text."""
        text = _plain(" ".join(value for value in patch.values() if isinstance(value, str)))
        if len(text) < _SHORTEST_PASTE:
            return []
        return [case for case in seen if len(case.input) >= _SHORTEST_PASTE and _plain(case.input) in text]


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
