"""Decides which of the user's keys or columns fills which field of a case."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from evaltune.errors import InputError, suggest
from evaltune.spec.case_files.column_names import example_columns, fold
from evaltune.spec.case_files.conversations import check_system
from evaltune.spec.case_files.row_paths import MISSING, Steps, followed, steps_of
from evaltune.spec.case_files.values import looks_structured, shape_of, structure_in
from evaltune.spec.yaml_write import flow

TURN_FIELDS = (
    *("input", "ground_truth", "any_of", "expected_tools", "retrieval_context"),
    *("evaluations", "turn_config", "reference", "files"),
)
CASE_FIELDS = (*TURN_FIELDS, "name", "group", "tags", "turns", "messages", "system")
OTHER_NAMES = {"expected": "ground_truth"}
# Starts the field of each named input.
NAMED = "input."

# The `columns:` block. Only `input` takes a mapping.
ColumnsBlock = Mapping[str, str | Mapping[str, str]]
# Where a case stands, such as "line 7", and its values by field.
Record = tuple[str, Mapping[str, Any]]

# Columns so clearly the expected answer that ignoring them would be a misreading.
_ANSWER_NAMES = ("expectedoutput", "expectedanswer", "answer", "label", "ideal")


def gives_input(field: str) -> bool:
    return field in ("input", "turns", "messages", "files") or field.startswith(NAMED)


class Columns:
    """The user's `columns:` block over the default names."""

    def __init__(self, columns: ColumnsBlock | None, source: str) -> None:
        self.source, self.mapped = source, dict(_flattened(columns or {}, source))
        # The names in the header or row that was looked at last.
        self.seen: Sequence[str] = ()
        # For the fields that lie inside their column.
        self._paths: dict[str, Steps] = {}
        replaced = {field.partition(".")[0] for field in self.mapped}
        # The block has said where the answers are.
        replaced |= {"any_of"} if "ground_truth" in replaced else set()
        defaults = {field: field for field in CASE_FIELDS} | OTHER_NAMES
        self._fields = {fold(name): [field] for name, field in defaults.items() if field not in replaced}
        own: dict[str, list[str]] = {}
        for field, name in self.mapped.items():
            for column in {fold(name), fold(str(steps_of(name)[0]))}:
                own.setdefault(column, []).append(field)
        self._fields |= own

    @property
    def has_paths(self) -> bool:
        return any(len(steps_of(name)) > 1 for name in self.mapped.values())

    def fields_of(self, name: str) -> list[str]:
        return self._fields.get(fold(name), [])

    def starts_a_case(self, names: Iterable[str]) -> bool:
        return self._has_input([field for name in names for field in self.fields_of(name)])

    def standard_name(self, name: str) -> str:
        return next(iter(self.fields_of(name)), name)

    def match(self, names: Sequence[str]) -> dict[str, str]:
        """The name that fills each field. Raises ValueError if that is in doubt, or if none gives the input."""
        found: dict[str, str] = {}
        self.seen = names
        folded = set(map(fold, names))
        for name in names:
            for field in self.fields_of(name):
                if fold(path := self.mapped.get(field, name)) != fold(name):
                    # A column may itself be called `inputs.question`.
                    if fold(path) in folded:
                        continue
                    self._paths[field] = steps_of(path)
                if field in found:
                    raise ValueError(f"both '{found[field]}' and '{name}' give the {field}. Remove one.")
                found[field] = name
        if not self._has_input(found):
            raise ValueError(self.missing(next(filter(gives_input, self.mapped), "input"), names))
        if any(gives_input(field) and field not in ("messages", "files") for field in found):
            # Beside an input, this is a column of the user's own.
            found.pop("messages", None)
        return found

    def narrowed(self, records: Iterable[Record]) -> Iterable[Record]:
        """Follows the paths."""
        records = self._followed(records)
        return map(self._with_system, records) if "system" in self.mapped else records

    def _with_system(self, record: Record) -> Record:
        with self._at(record[0]):
            check_system(record[1])
        return record

    @contextmanager
    def _at(self, place: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise InputError(f"{self.source}, {place}: {error}") from None

    def _followed(self, records: Iterable[Record]) -> Iterable[Record]:
        """If no row has anything at a path, that is said before anything else."""
        if not (self.has_paths or any(field.startswith(NAMED) for field in self.mapped)):
            return records
        rows = list(records)
        cases: list[Record] = []
        for place, fields in rows:
            with self._at(place):
                cases += [(place, each) for each in followed(fields, self._paths)]
        for field in self._paths:
            if cases and all(fields[field] is MISSING for _, fields in cases):
                cell = rows[0][1].get(field)
                shape = shape_of(structure_in(cell) if isinstance(cell, str) and looks_structured(cell) else cell)
                raise InputError(
                    f"{self.source}: no row has '{self.mapped[field]}', which `columns:` names as the {field}. "
                    f"In {rows[0][0]}, '{self._paths[field][0]}' is {shape}. Correct the path."
                )
        # Every case has every named input, in the order of the block.
        named = dict.fromkeys(field for field in self.mapped if field.startswith(NAMED))
        return [(place, named | {k: v for k, v in fields.items() if v is not MISSING}) for place, fields in cases]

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
            if not found.keys() & {"ground_truth", "any_of"} and fold(name) in _ANSWER_NAMES:
                raise ValueError(
                    f"'{name}' would be ignored, and nothing gives the ground_truth. {self._advice(names)}"
                )
            if near := difflib.get_close_matches(fold(name), absent, n=1, cutoff=cutoff):
                raise ValueError(
                    f"'{name}' is not a field of a case. Did you mean '{absent[near[0]]}'? "
                    "To ignore it, add `columns: {input: input}` to the agent file."
                )

    def check_any_of(self, fields: Mapping[str, Any]) -> None:
        """Plain text of that name, beside a ground truth, may be a column of the user's own."""
        text = fields["any_of"]
        if isinstance(text, str) and text[:1] not in "[" and fields.get("ground_truth") and "any_of" not in self.mapped:
            raise ValueError(
                "there is both a ground truth and a text under any_of. If that is right too, add "
                "`columns: {any_of: any_of}`. To ignore it, name the ground truth's column under `columns`."
            )

    def _has_input(self, fields: Iterable[str]) -> bool:
        """Files alone will do, unless `columns:` names an input too."""
        given = set(filter(gives_input, fields))
        return bool(given - {"files"} or (given and not {*filter(gives_input, self.mapped)} - {"files"}))

    def _advice(self, names: Sequence[str]) -> str:
        proposal = example_columns(names) | self.mapped
        block = "".join(f"\n  {field}: {flow(name[:40])}" for field, name in proposal.items())
        return f"Say in the agent file which is which, for example:\n\ncolumns:{block}"


def _flattened(columns: ColumnsBlock, source: str) -> Iterator[tuple[str, str]]:
    for written, name in columns.items():
        if (field := OTHER_NAMES.get(written, written)) not in CASE_FIELDS:
            raise InputError(
                f"{source}: '{field}' under `columns:` is not a field of a case. The field comes first "
                f"and your column second, as in `input: question`. {suggest(field, CASE_FIELDS)}"
            )
        if isinstance(name, str):
            yield field, name
        elif field == "input" and name:
            yield from ((NAMED + key, column) for key, column in name.items())
        else:
            raise InputError(f"{source}: `columns.{field}` takes one column or path. Only `input` can name several.")
