"""Decides which of the user's keys or columns fills which field of a case."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from evaltune.errors import InputError, suggest
from evaltune.spec.yaml_write import flow

TURN_FIELDS = (
    *("input", "ground_truth", "expected_tools", "retrieval_context"),
    *("evaluations", "turn_config", "reference", "files"),
)
CASE_FIELDS = (*TURN_FIELDS, "name", "group", "tags", "turns")
OTHER_NAMES = {"expected": "ground_truth"}

# Words in a column's name, the likeliest first.
_USUAL_WORDS = {
    "ground_truth": ("answer", "label", "target", "output", "category", "intent", "response", "class"),
    "input": ("input", "question", "prompt", "query", "text", "instruction", "message", "sentence", "body"),
}
_EXPECTED = re.compile(r"\b(expected|ground ?truth|(truth|ideal|gold|golden)\b|(correct|true) \w)")
# Bookkeeping, and what some model answered earlier.
_ASIDE = re.compile(
    r"\b(id|index|idx|no|nr|number|unnamed|date|time|timestamp|created|notes?|comments?|status|difficulty"
    r"|model|actual|predicted|prediction|generated)\b|#"
)
_LONGEST_NAME = 20
# Columns so clearly the expected answer that ignoring them would be a misreading.
_ANSWER_NAMES = ("expectedoutput", "expectedanswer", "answer", "label")


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """A column's name without letter case, spaces and invisible marks: 'Ground Truth' is ground_truth."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def propose_columns(names: Sequence[str]) -> dict[str, str]:
    """A likely `columns:` block for a file with these columns."""
    proposal, spare = _by_words(names)
    if spare and "input" not in proposal:
        proposal["input"] = spare.pop(0)
    # An answer stands to the right of its question, if anything does.
    if spare and "ground_truth" not in proposal:
        proposal["ground_truth"] = min(spare, key=lambda name: names.index(name) < names.index(proposal["input"]))
    return {field: proposal[field] for field in ("input", "ground_truth") if field in proposal}


def reads_like_a_header(cells: Sequence[str]) -> bool:
    return len(_by_words([cell for cell in cells if len(cell) <= _LONGEST_NAME])[0]) == len(_USUAL_WORDS)


def _by_words(names: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The fields that the names' words suggest, and the other names that could fill one."""
    phrases = {name: _phrase(name) for name in names if name}
    expected = [name for name, phrase in phrases.items() if _EXPECTED.search(phrase)]
    proposal = {"ground_truth": min(expected, key=lambda name: bool(_ASIDE.search(phrases[name])))} if expected else {}
    spare = [name for name, phrase in phrases.items() if name not in expected and not _ASIDE.search(phrase)]
    for whole in (True, False):
        for field, usual in _USUAL_WORDS.items():
            found = [n for word in usual for n in spare if word in ([phrases[n]] if whole else phrases[n].split())]
            if found and field not in proposal:
                proposal[field] = found[0]
                spare.remove(found[0])
    return proposal, spare


def _phrase(name: str) -> str:
    """'idealAnswer' and 'Ideal_answer:' are both 'ideal answer'."""
    return " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


class Columns:
    """The user's `columns:` block over the default names."""

    def __init__(self, columns: Mapping[str, str] | None, source: str) -> None:
        self.mapped = {OTHER_NAMES.get(field, field): name for field, name in (columns or {}).items()}
        for field in self.mapped:
            if field not in CASE_FIELDS:
                raise InputError(
                    f"{source}: '{field}' under `columns:` is not a field of a case. The field comes first "
                    f"and your column second, as in `input: question`. {suggest(field, CASE_FIELDS)}"
                )
        # The names in the header or row that was looked at last.
        self.seen: Sequence[str] = ()
        defaults = {field: field for field in CASE_FIELDS} | OTHER_NAMES
        self._fields = {fold(name): [field] for name, field in defaults.items() if field not in self.mapped}
        for name in self.mapped.values():
            self._fields[fold(name)] = [f for f, other in self.mapped.items() if fold(other) == fold(name)]

    def fields_of(self, name: str) -> list[str]:
        return self._fields.get(fold(name), [])

    def starts_a_case(self, names: Iterable[str]) -> bool:
        return any(field in ("input", "turns") for name in names for field in self.fields_of(name))

    def standard_name(self, name: str) -> str:
        return next(iter(self.fields_of(name)), name)

    def match(self, names: Sequence[str]) -> dict[str, str]:
        """The name that fills each field. Raises ValueError if that is in doubt."""
        found: dict[str, str] = {}
        self.seen = names
        for name in names:
            for field in self.fields_of(name):
                if field in found:
                    raise ValueError(f"both '{found[field]}' and '{name}' give the {field}. Remove one.")
                found[field] = name
        return found

    def missing(self, field: str, names: Sequence[str]) -> str:
        """What to say when none of the names fills the field."""
        self.seen = names
        listed = ", ".join(f"'{name[:40]}'" for name in names[:30] if name) or "none"
        if field in self.mapped:
            return (
                f"there is no column '{self.mapped[field]}', which `columns:` names as the {field}. "
                f"The columns are: {listed}. {suggest(self.mapped[field], filter(None, names))}"
            )
        near = difflib.get_close_matches(field, names, n=1, cutoff=0.75)
        typo = f"Did you mean '{field}' for '{near[0]}'? " if near else ""
        return f"there is no '{field}' column. The columns are: {listed}. {typo}{self._advice(names)}"

    def check_ignored(self, names: Sequence[str], fields: Iterable[str], cutoff: float) -> None:
        """Raises ValueError if a name that would be ignored looks like one of the fields."""
        if self.mapped:
            return
        found = self.match(names)
        absent = {fold(field): field for field in fields if OTHER_NAMES.get(field, field) not in found}
        for name in names:
            if self.fields_of(name):
                continue
            if "ground_truth" not in found and fold(name) in _ANSWER_NAMES:
                raise ValueError(
                    f"'{name}' would be ignored, and nothing gives the ground_truth. {self._advice(names)}"
                )
            if near := difflib.get_close_matches(fold(name), absent, n=1, cutoff=cutoff):
                raise ValueError(
                    f"'{name}' is not a field of a case. Did you mean '{absent[near[0]]}'? "
                    "To ignore it, add `columns: {input: input}` to the agent file."
                )

    def _advice(self, names: Sequence[str]) -> str:
        proposal = propose_columns(names) | self.mapped
        block = "".join(f"\n  {field}: {flow(name[:40])}" for field, name in proposal.items())
        return f"Say in the agent file which is which, for example:\n\ncolumns:{block}"
