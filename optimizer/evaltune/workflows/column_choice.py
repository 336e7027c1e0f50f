"""The `columns:` block that `init` writes. Where a file can be read in two ways, it asks instead of guessing."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evaltune.errors import InputError
from evaltune.report.wording import clipped, printable
from evaltune.spec.case_files.column_names import Role, fold
from evaltune.spec.case_files.columns import Columns
from evaltune.spec.case_files.conversations import is_answered
from evaltune.spec.case_files.reading import case_records
from evaltune.spec.case_files.rows import is_list_of_answers
from evaltune.spec.case_files.values import as_text, listed, shape_of
from evaltune.spec.media import names_media
from evaltune.workflows.column_samples import Column, sampled_columns

_SQUAD = {
    "input": {"context": "paragraphs[].context", "question": "paragraphs[].qas[].question"},
    "any_of": "paragraphs[].qas[].answers[*].text",
}
_HOLDS_ALTERNATIVES = ("ideal", "answers", "aliases", "acceptedanswers")
_HOLDS_SYSTEM = ("system", "systemprompt", "systeminstruction", "systemmessage")
_MAY_BE_ANYTHING = {"input", "messages", "system", "ground_truth", "any_of"}


class Choice(NamedTuple):
    """What the user says of the columns. Each is a column's name or a path."""

    inputs: Sequence[str] = ()
    ground_truth: str | None = None
    any_of: str | None = None
    files: str | None = None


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
    free = [n for n in names if not {*defaults.fields_of(n)} - _MAY_BE_ANYTHING]
    columns = list(sampled_columns(path, sheet, free))
    if not any(choice) and any(_is_squad(column) for column in columns):
        return dict(_SQUAD), []
    chooser = _Chooser(path, columns, choice, own=own, files_are_inputs=files_are_inputs)
    block = {field: name for field, name in chooser.block.items() if name and not _is_default(defaults, field, name)}
    if choice.ground_truth and choice.any_of:
        block["any_of"] = choice.any_of
    # With no block at all, the reader refuses a key that it does not know.
    return block or ({"input": chooser.block["input"]} if chooser.left_out else {}), chooser.left_out


class _Chooser:
    def __init__(
        self, path: Path, columns: list[Column], choice: Choice, *, own: set[str], files_are_inputs: bool
    ) -> None:
        """`own` are the fields that the file has under their own names."""
        self._path, self._columns, self._own = path, columns, own
        chosen = {*choice.inputs, *choice[1:]}
        spare = [column for column in columns if column.path not in chosen and column.role != "aside"]
        self._files = choice.files
        if not (self._files or "files" in own or files_are_inputs or choice.inputs):
            self._files = self._only([c for c in spare if _holds_files(c, path)], "holds the images or PDFs", "--files")
            spare = [column for column in spare if column.path != self._files]
        self._has_files = bool(self._files or "files" in own)
        talks = [column for column in columns if column.talk and column.path in (choice.inputs or [column.path])]
        system = next((column.path for column in spare if talks and fold(column.path) in _HOLDS_SYSTEM), None)
        spare = [column for column in spare if column.path != system]
        truth = choice.any_of or choice.ground_truth or self._truth(spare, choice, talks)
        inputs = list(choice.inputs) or self._inputs(spare, truth, with_files=files_are_inputs)
        self.block: dict[str, Any] = {"input": _named(inputs), "files": self._files}
        self.block["system"] = system if len(inputs) == 1 else None
        if choice.any_of or choice.ground_truth:
            self.block |= {"ground_truth": choice.ground_truth, "any_of": choice.any_of}
        elif truth:
            self.block |= self._answers(next(column for column in columns if column.path == truth))
        reply = next((column.reply_path for column in columns if column.path == truth), None)
        # Beside a conversation, the reader itself takes the text out of a message.
        if reply and not any(inputs == [column.path] for column in talks):
            self.block["ground_truth"] = reply
        named = {*inputs, *chosen, truth, self._files, self.block["system"]}
        # A flag may spell a column in another way, as `columns` may.
        respelt = {fold(name) for name in named - {column.path for column in columns} if name}
        self.left_out = [c.path for c in columns if c.path not in named and fold(c.path) not in respelt]

    def _truth(self, spare: list[Column], choice: Choice, talks: list[Column]) -> str | None:
        def having(*roles: Role | None) -> list[Column]:
            return [column for column in spare if column.role in roles]

        found = [column for column in having("expected") if fold(column.path) in ("groundtruth", "expected", "anyof")]
        found = found or having("expected")
        # Beside a conversation that ends with its answer, a label says something about it.
        if not (found or any(is_answered(c.talk) for c in talks if c.role not in ("expected", "label"))):
            found = having("label", "kind")
            if [fold(column.path) for column in having("label")] in (["answer"], ["answers"]):
                found = having("label")
            elif found and not having("label") and having("input"):
                found += [column for column in having(None) if not column.is_constant]
            # Ragas and others call the ground truth that, and what a model said the response.
            found += [Column("reference", None, [])] * bool(found and "reference" in self._own)
        if found:
            return self._only(found, "holds the expected answer", "--ground-truth")
        others = having(None, "rating")
        if talks or choice.inputs or not others:
            return None
        # Beside the one input, the only other column can be nothing else.
        if others == having(None) and len(others) == 1 and (having("input") or self._has_files):
            return others[0].path
        raise self._unsure(
            "which columns hold the input and the expected answer", [c.path for c in having("input", "context")]
        )

    def _inputs(self, spare: list[Column], truth: str | None, *, with_files: bool) -> list[str]:
        paths = [column.path for column in self._columns]
        spare = [column for column in spare if column.path != truth]
        inputs = [c for c in spare if c.role in ("input", "context") or (with_files and _holds_files(c, self._path))]
        if talk := self._only([c for c in spare if c.talk and c.role != "label"], "holds the conversation", "--input"):
            whole = next(column for column in spare if column.path == talk)
            # A question beside the messages that came before it.
            rest = [c.path for c in inputs if c.text and not whole.quotes(c)]
            return [talk, *rest]
        # Sets for fine-tuning add the finished prompt, with the answer in it.
        answer = next((column for column in self._columns if column.path == truth), None)
        inputs = [c for c in inputs if not (c.quotes(answer) and any(c.quotes(o) for o in inputs if o is not c))]
        if missing := [c for c in spare if c.names_files and not with_files]:
            raise InputError(
                printable(f"{self._path}: '{missing[0].path}' names files such as {missing[0].text[:80]}, ")
                + "and there is none in this folder or beside the cases. Put them there. "
                "If the agent does not need them, name the inputs with --input."
            )
        # What stands after the answer is a remark on the case. What stands before it may well be needed.
        end = paths.index(truth) if truth in paths and inputs else len(paths)
        roles = (None,) if inputs or self._has_files else (None, "remark")
        unknown = [c for c in spare if c.role in roles and c not in inputs and paths.index(c.path) < end]
        if len(unknown) == 1 and not (inputs or self._has_files) and self._role(truth):
            return [unknown[0].path]
        if unknown := [column for column in unknown if not column.is_constant]:
            example = [column.path for column in spare if column in inputs or column in unknown]
            raise self._unsure(f"whether '{unknown[0].path}' is an input", example, truth)
        if not (inputs or self._has_files):
            raise self._unsure("which column holds the input", (), truth)
        return [column.path for column in inputs]

    def _answers(self, column: Column) -> dict[str, str]:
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

    def _only(self, found: Sequence[Column], what: str, flag: str) -> str | None:
        if len(found) > 1:
            names = " or ".join(f"'{column.path}'" for column in found[:6])
            example = " or ".join(f"{flag} {shlex.quote(column.path)}" for column in found[:6])
            raise InputError(printable(f"{self._path}: it is not clear whether {names} {what}. Say which: {example}"))
        return found[0].path if found else None

    def _unsure(self, what: str, inputs: Sequence[str] = (), truth: str | None = None) -> InputError:
        shown = [f"  {clipped(printable(c.path), 60)}{_shown(c.values)}" for c in self._columns[:20]]
        flags = [f"--input {shlex.quote(name)}" for name in inputs or ["COLUMN"]]
        flags += [f"--files {shlex.quote(self._files)}"] if self._files else []
        flags.append(f"--ground-truth {shlex.quote(truth or 'COLUMN')}")
        lines = [
            printable(f"{self._path}: cannot tell {what}. These are the columns, with a first value:"),
            *shown,
            printable(f"Name them, by a column or a path into a row: {' '.join(flags)}"),
            "If these names are really a case, the file has no header. Add a header, such as: input,ground_truth",
        ]
        return InputError("\n".join(lines))


def _named(inputs: Sequence[str]) -> str | dict[str, str] | None:
    if len(inputs) < 2:
        return next(iter(inputs), None)
    short = ["_".join(re.findall(r"\w+", re.sub(r"\[[^\]]*\]", "", path).rpartition(".")[2])) for path in inputs]
    names = [name if name and short.count(name) == 1 else f"{name or 'input'}_{n}" for n, name in enumerate(short, 1)]
    return dict(zip(names, inputs, strict=True))


def _is_default(defaults: Columns, field: str, name: Any) -> bool:
    return isinstance(name, str) and defaults.fields_of(name) == [field]


def _is_squad(column: Column) -> bool:
    first = next(iter(listed(column.values[0])), None) if column.values else None
    return column.path == "paragraphs" and isinstance(first, Mapping) and "qas" in first


def _holds_files(column: Column, cases: Path) -> bool:
    def is_file(value: Any) -> bool:
        if isinstance(value, Mapping):
            return value.keys() == {"bytes", "path"}
        if not (isinstance(value, str) and names_media(value)):
            return isinstance(value, bytes)
        return bool(re.match(r"data:|https?://", value)) or any(
            os.path.isfile(f / value) for f in (cases.parent, Path())
        )

    return any(is_file(item) for value in column.values for item in listed(value))


def _shown(values: Sequence[Any]) -> str:
    if not values:
        return ""
    first = values[0]
    text = shape_of(first, 5) if isinstance(first, Mapping | list | bytes) else as_text(first) or ""
    return ": " + clipped(printable(text), 200 if isinstance(first, Mapping | list) else 60)
