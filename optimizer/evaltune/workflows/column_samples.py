"""The columns of a case file, each with its first values."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from evaltune.errors import InputError
from evaltune.spec.case_files.column_names import SET_ASIDE, Role, fold, role_of
from evaltune.spec.case_files.columns import NAMED, Columns
from evaltune.spec.case_files.conversations import is_conversation, replies_in, unwrapped
from evaltune.spec.case_files.reading import case_records
from evaltune.spec.case_files.values import looks_structured, structure_in
from evaltune.spec.media import names_media

_SAMPLE_ROWS = 200
# Tracing tools keep a case's inputs, and its expected outputs, in a mapping of their own.
_HOLDS_INPUTS, _HOLDS_OUTPUTS = ("input", "inputs", "fields", "vars"), ("outputs", "referenceoutputs")
# OpenAI's evals keep the whole row in it.
_HOLDS_ROW = "item"
_FEWEST_TO_BE_CONSTANT = 5


class Column(NamedTuple):
    path: str
    role: Role | None
    values: list[Any]

    @property
    def text(self) -> str:
        """The first value, if that is text."""
        return self.values[0] if self.values and isinstance(self.values[0], str) else ""

    @property
    def talk(self) -> Any:
        """The first value, if that is a conversation."""
        return next(filter(is_conversation, map(unwrapped, self.values[:1])), None)

    @property
    def reply_path(self) -> str | None:
        """The path of the text, if the first value is an assistant's message or ends with one."""
        first = self.values[0] if self.values else None
        last = first[-1] if is_conversation(first) and isinstance(first, list) else first
        if not (isinstance(last, Mapping) and isinstance(last.get("content"), str) and replies_in(last)):
            return None
        return f"{self.path}{'' if last is first else '[-1]'}.content"

    @property
    def names_files(self) -> bool:
        """A question may end with a file's name too."""
        is_prose = self.role in ("input", "context") and " " in self.text
        return bool(self.text) and not is_prose and all(isinstance(v, str) and names_media(v) for v in self.values)

    @property
    def is_constant(self) -> bool:
        return len(self.values) >= _FEWEST_TO_BE_CONSTANT and all(value == self.values[0] for value in self.values)

    def quotes(self, other: "Column | None") -> bool:
        """Whether its first value holds that of the other."""
        if not (other and other.text):
            return False
        return json.dumps(other.text)[1:-1] in json.dumps(self.text or self.talk or "", default=str)


def sampled_columns(path: Path, sheet: str | None, names: Sequence[str]) -> Iterator[Column]:
    """A mapping of inputs or outputs stands for a column for each of its keys."""
    for name, values in _sample(path, sheet, names).items():
        role = role_of(name)
        keys = dict.fromkeys(key for value in values if isinstance(value, Mapping) for key in value)
        if fold(name) in _HOLDS_INPUTS:
            role = "input"
        elif fold(name) in _HOLDS_OUTPUTS:
            role, keys = "expected", keys if len(keys) == 1 else {}
        elif name != _HOLDS_ROW:
            keys = {}
        if not keys or not all(re.fullmatch(r"[^.\[\]]+", key) for key in keys):
            yield Column(name, role, values)
            continue
        for key in keys:
            inner = [value[key] for value in values if isinstance(value, Mapping) and value.get(key) is not None]
            yield Column(f"{name}.{key}", role_of(key) if role is None or role_of(key) == "expected" else role, inner)


def _sample(path: Path, sheet: str | None, names: Sequence[str]) -> dict[str, list[Any]]:
    """By column, the values of the first rows. Bookkeeping is not read, since its cells may hold anything."""
    wanted = {str(number): name for number, name in enumerate(names) if role_of(name) not in SET_ASIDE}
    values: dict[str, list[Any]] = {name: [] for name in names}
    with suppress(InputError):
        for _, fields in islice(case_records(path, _Raw(wanted, str(path)), sheet), _SAMPLE_ROWS):
            for number, name in wanted.items():
                cell = fields.get(NAMED + number)
                parsed = structure_in(cell) if isinstance(cell, str) and looks_structured(cell) else None
                values[name] += [] if cell in (None, "") else [cell if parsed is None else parsed]
    return values


class _Raw(Columns):
    def __init__(self, names: Mapping[str, str], source: str) -> None:
        super().__init__({"input": names} if names else None, source)

    def narrowed(self, records: Any) -> Any:
        """Reads no further than is asked."""
        return records
