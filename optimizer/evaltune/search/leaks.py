"""Train cases that a candidate has been shown the answer to, and that therefore cannot measure it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from evaltune.spec.candidate import DEMOS
from evaltune.spec.cases import Case
from evaltune.spec.identity import digest
from evaltune.spec.variables import escape, map_texts

# A shorter input can turn up in honest instructions by chance.
_SHORTEST_PASTE = 12


class Leaks:
    def __init__(self, train: Sequence[Case]) -> None:
        self._by_input = {_key(demo_input(case)): case for case in train if not (case.turns[0].history or case.media)}

    def demos(self, patch: Mapping[str, Any]) -> list[Case]:
        return [case for demo in patch.get(DEMOS, ()) if (case := self._by_input.get(_key(demo["input"])))]

    def pasted(self, patch: Mapping[str, Any], seen: Iterable[Case]) -> list[Case]:
        """Those of `seen` whose input appears in a rewritten text."""
        text = _plain(" ".join(value for value in patch.values() if isinstance(value, str)))
        if len(text) < _SHORTEST_PASTE:
            return []
        return [case for case in seen if _is_pasted(case, text)]


def demo_input(case: Case) -> Any:
    """As it is written in a patch."""
    inputs = case.turns[0].inputs
    return map_texts(inputs, lambda _, text: escape(text)) if inputs else escape(case.input)


def _key(written: Any) -> str:
    return written if isinstance(written, str) else digest(written)


def _is_pasted(case: Case, text: str) -> bool:
    """Of named inputs, the longest stands for them all. Words beside an image are not the question."""
    first = case.turns[0]
    own = max(map(str, first.inputs.values()), key=len) if first.inputs else first.input
    return len(own) >= _SHORTEST_PASTE and not first.media and _plain(own) in text


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
