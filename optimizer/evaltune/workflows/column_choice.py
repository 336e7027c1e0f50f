"""The `columns:` block that `init` writes. Where a file can be read in two ways, it asks instead of guessing."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from evaltune.errors import InputError
from evaltune.report.wording import clipped, printable
from evaltune.spec.case_files.column_names import Role, fold, role_of
from evaltune.spec.case_files.columns import NAMED, Columns
from evaltune.spec.case_files.conversations import is_conversation, unwrapped
from evaltune.spec.case_files.reading import case_records
from evaltune.spec.case_files.rows import is_list_of_answers
from evaltune.spec.case_files.values import as_text, listed, looks_structured, shape_of, structure_in
from evaltune.spec.media import names_media

_SAMPLE_ROWS = 200
_SQUAD = {
    "input": {"context": "paragraphs[].context", "question": "paragraphs[].qas[].question"},
    "any_of": "paragraphs[].qas[].answers[*].text",
}
# Tracing tools keep a case's inputs, and its expected outputs, in a mapping of their own.
_HOLDS_INPUTS, _HOLDS_OUTPUTS = ("input", "inputs", "fields", "vars"), ("outputs", "referenceoutputs")
_HOLDS_ALTERNATIVES = ("ideal", "answers", "aliases", "acceptedanswers")
_FEWEST_TO_BE_CONSTANT = 5


class Choice(NamedTuple):
    """What the user says of the columns. Each is a column's name or a path."""

    inputs: Sequence[str] = ()
    ground_truth: str | None = None
    any_of: str | None = None
    files: str | None = None


class _Column(NamedTuple):
    path: str
    role: Role | None
    values: list[Any]


def choose_columns(
    path: Path, sheet: str | None, choice: Choice, *, files_are_inputs: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """The block, which is empty if the file's own names will do, and the columns that it leaves out."""
    defaults = Columns(None, str(path))
    try:
        next(iter(case_records(path, defaults, sheet)), None)
    except InputError:
        # With its names known, whatever else is wrong with the file comes up when it is read in full.
        if not defaults.seen:
            raise
    names = [name for name in dict.fromkeys(defaults.seen) if name]
    own = {field for name in names for field in defaults.fields_of(name)}
    if "turns" in own and not any(choice):
        return {}, []
    if promptfoo := [name for name in names if re.fullmatch(r"__expected\d+|assert", name)]:
        raise InputError(
            f"{path}: '{promptfoo[0]}' holds promptfoo's assertions, and not answers. Put the bare answers in a "
            "column called ground_truth, and choose a metric, such as contains."
        )
    free = [n for n in names if not {*defaults.fields_of(n)} - {"input", "messages", "ground_truth", "any_of"}]
    columns = list(_columns(path, sheet, free))
    if not any(choice) and any(_is_squad(column) for column in columns):
        return dict(_SQUAD), []
    chooser = _Chooser(path, columns, choice, has_files="files" in own, files_are_inputs=files_are_inputs)
    block = {field: name for field, name in chooser.block.items() if name and not _is_default(defaults, field, name)}
    # With no block at all, the reader refuses a key that it does not know.
    return block or ({"input": chooser.block["input"]} if chooser.left_out else {}), chooser.left_out


class _Chooser:
    def __init__(
        self, path: Path, columns: list[_Column], choice: Choice, *, has_files: bool, files_are_inputs: bool
    ) -> None:
        self._path, self._columns = path, columns
        chosen = {*choice.inputs, *choice[1:]}
        spare = [column for column in columns if column.path not in chosen and column.role != "aside"]
        files = choice.files
        if not (files or has_files or files_are_inputs or choice.inputs):
            files = self._only([c for c in spare if _holds_files(c, path)], "holds the images or PDFs", "--files")
            spare = [column for column in spare if column.path != files]
        alone = bool(files or has_files)
        talks = any(is_conversation(unwrapped(column.values[0])) for column in columns if column.values)
        truth = choice.any_of or choice.ground_truth or self._truth(spare, choice, alone=alone, talks=talks)
        inputs = list(choice.inputs) or self._inputs(spare, truth, alone=alone, with_files=files_are_inputs)
        self.block: dict[str, Any] = {"input": _named(inputs), "files": files}
        if choice.any_of or choice.ground_truth:
            self.block |= {"ground_truth": choice.ground_truth, "any_of": choice.any_of}
        elif truth:
            self.block |= self._answers(next(column for column in columns if column.path == truth))
        self.left_out = [column.path for column in columns if column.path not in {*inputs, *chosen, truth, files}]

    def _truth(self, spare: list[_Column], choice: Choice, *, alone: bool, talks: bool) -> str | None:
        by_role = {role: [c for c in spare if c.role == role] for role in ("expected", "label", "input", None)}
        exact = [c for c in by_role["expected"] if fold(c.path) in ("groundtruth", "expected", "anyof")]
        answers = [column for column in by_role["label"] if fold(column.path) in ("answer", "answers")]
        if found := exact or by_role["expected"] or answers or by_role["label"]:
            return self._only(found, "holds the expected answer", "--ground-truth")
        if talks or choice.inputs or not by_role[None]:
            return None
        # Beside the one input, the only other column can be nothing else.
        if len(by_role[None]) == 1 and (by_role["input"] or alone):
            return by_role[None][0].path
        raise self._unsure("the input and the expected answer")

    def _inputs(self, spare: list[_Column], truth: str | None, *, alone: bool, with_files: bool) -> list[str]:
        paths = [column.path for column in self._columns]
        spare = [column for column in spare if column.path != truth]
        inputs = [c for c in spare if c.role in ("input", "context") or (with_files and _holds_files(c, self._path))]
        if talks := [column for column in spare if column.values and is_conversation(unwrapped(column.values[0]))]:
            return [self._only(talks, "holds the conversation", "--input") or ""]
        # What stands after the answer is a remark on the case. What stands before it may well be needed.
        end = paths.index(truth) if truth in paths and inputs else len(paths)
        unknown = [c for c in spare if c.role is None and c not in inputs and paths.index(c.path) < end]
        if len(unknown) == 1 and not (inputs or alone) and self._role(truth):
            return [unknown[0].path]
        if unknown := [column for column in unknown if not _is_constant(column)]:
            example = [column.path for column in spare if column in inputs or column in unknown]
            raise self._unsure(f"whether '{unknown[0].path}' is an input", example, truth)
        if not (inputs or alone):
            raise self._unsure("the input", (), truth)
        return [column.path for column in inputs]

    def _answers(self, column: _Column) -> dict[str, str]:
        first = column.values[0] if column.values else None
        if isinstance(first, Mapping) and "answer_start" in first:
            return {"any_of": f"{column.path}.text"}
        name = fold(re.split(r"[.\[]", column.path)[-1])
        lists = any(map(is_list_of_answers, column.values))
        if name == "anyof" or (lists and name in _HOLDS_ALTERNATIVES):
            return {"any_of": column.path}
        if lists:
            flag = shlex.quote(column.path)
            raise InputError(
                printable(f"{self._path}: '{column.path}' holds lists, which can mean two things. ")
                + printable(f"If each item is a right answer, add --any-of {flag} (`any_of` in a case). ")
                + printable(f"If the answer is the whole list, add --ground-truth {flag}.")
            )
        return {"ground_truth": column.path}

    def _role(self, path: str | None) -> Role | None:
        return next((column.role for column in self._columns if column.path == path), "expected" if path else None)

    def _only(self, found: Sequence[_Column], what: str, flag: str) -> str | None:
        if len(found) > 1:
            names = " or ".join(f"'{column.path}'" for column in found[:6])
            example = f"{flag} {shlex.quote(found[0].path)}"
            raise InputError(printable(f"{self._path}: it is not clear whether {names} {what}. Say which: {example}"))
        return found[0].path if found else None

    def _unsure(self, what: str, inputs: Sequence[str] = (), truth: str | None = None) -> InputError:
        shown = [f"  {clipped(printable(c.path), 60)}: {_shown(c.values)}" for c in self._columns[:20]]
        flags = [f"--input {shlex.quote(name)}" for name in inputs or ["COLUMN"]]
        flags.append(f"--ground-truth {shlex.quote(truth or 'COLUMN')}")
        lines = [
            printable(f"{self._path}: the names of the columns do not tell {what}. They are, with a first value:"),
            *shown,
            "If that first row is a case, the file has no header. Add a header, such as: input,ground_truth",
            printable(f"Otherwise name each input, and the answer. A path reaches into a row: {' '.join(flags)}"),
        ]
        return InputError("\n".join(lines))


def _columns(path: Path, sheet: str | None, names: Sequence[str]) -> Iterator[_Column]:
    """A mapping of inputs or outputs stands for a column for each of its keys."""
    for name, values in _sample(path, sheet, names).items():
        role: Role | None = "expected" if fold(name) == "anyof" else role_of(name)
        keys = dict.fromkeys(key for value in values if isinstance(value, Mapping) for key in value)
        if fold(name) in _HOLDS_INPUTS:
            role = "input"
        elif fold(name) in _HOLDS_OUTPUTS:
            role, keys = "expected", keys if len(keys) == 1 else {}
        else:
            keys = {}
        if not keys or not all(re.fullmatch(r"[^.\[\]]+", key) for key in keys):
            yield _Column(name, role, values)
            continue
        for key in keys:
            inner = [value[key] for value in values if isinstance(value, Mapping) and value.get(key) is not None]
            yield _Column(f"{name}.{key}", "expected" if role_of(key) == "expected" else role, inner)


def _sample(path: Path, sheet: str | None, names: Sequence[str]) -> dict[str, list[Any]]:
    """By column, the values of the first rows. Bookkeeping is not read, since its cells may hold anything."""
    wanted = {str(number): name for number, name in enumerate(names) if role_of(name) != "aside"}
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


def _named(inputs: Sequence[str]) -> str | dict[str, str] | None:
    if len(inputs) < 2:
        return next(iter(inputs), None)
    short = ["_".join(re.findall(r"\w+", re.sub(r"\[[^\]]*\]", "", path).rpartition(".")[2])) for path in inputs]
    names = [name if name and short.count(name) == 1 else f"{name or 'input'}_{n}" for n, name in enumerate(short, 1)]
    return dict(zip(names, inputs, strict=True))


def _is_default(defaults: Columns, field: str, name: Any) -> bool:
    fields = defaults.fields_of(name) if isinstance(name, str) else []
    return fields == [field] or (field, fields) == ("input", ["messages"])


def _is_squad(column: _Column) -> bool:
    first = next(iter(listed(column.values[0])), None) if column.values else None
    return column.path == "paragraphs" and isinstance(first, Mapping) and "qas" in first


def _holds_files(column: _Column, cases: Path) -> bool:
    def is_file(value: Any) -> bool:
        if isinstance(value, Mapping):
            return value.keys() == {"bytes", "path"}
        if not (isinstance(value, str) and names_media(value)):
            return isinstance(value, bytes)
        return bool(re.match(r"data:|https?://", value)) or any(
            os.path.isfile(f / value) for f in (cases.parent, Path())
        )

    return any(is_file(item) for value in column.values for item in listed(value))


def _is_constant(column: _Column) -> bool:
    return len(column.values) >= _FEWEST_TO_BE_CONSTANT and all(value == column.values[0] for value in column.values)


def _shown(values: Sequence[Any]) -> str:
    first = values[0] if values else ""
    text = shape_of(first, 5) if isinstance(first, Mapping | list | bytes) else as_text(first) or ""
    return clipped(printable(text), 200 if isinstance(first, Mapping | list) else 60)
