"""Writes a first agent file around the user's own cases and agent."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from evaltune.errors import InputError, counted
from evaltune.metrics.json_fields import field_names
from evaltune.models.json_text import read_json
from evaltune.report.wording import clipped, printable
from evaltune.spec.case_files.conversations import shared_system
from evaltune.spec.case_files.reading import read_cases
from evaltune.spec.cases import Case
from evaltune.spec.schema.base import validate
from evaltune.spec.schema.target import TargetSpec
from evaltune.spec.variables import escape
from evaltune.spec.yaml_write import flow
from evaltune.user_code.interpreter import Interpreter
from evaltune.workflows.column_choice import Choice, choose_columns

_MOST_LABELS, _LONGEST_LABEL, _CASES_FOR_A_LABEL = 100, 60, 2
_MOST_WORDS_TO_MATCH = 6
_SHOWN_CHARS = 70
_PLAIN_TASK = "Give only the answer."
_NUMBER = re.compile(r"(.*####\s*)?-?\d+(,\d{3})*(\.\d+)?\s*", re.DOTALL)

_KEY_FIRST = "# Put your key in .env (see .env.example), then:\n"
_HEAD = """\
{first}#
#   evaltune plan agent.yaml    checks this file and estimates the cost; spends nothing
#   evaltune eval agent.yaml    scores the agent as it stands
#   evaltune run agent.yaml     searches for a better one; never changes this file
name: {name}"""
_MODEL = """\
model:
  provider: anthropic
  name: claude-haiku-4-5
  api_key: ${ANTHROPIC_API_KEY}"""
_TARGET = """\
# Your agent. It gets each input with the instructions below, and must use them.
# A function is called as answer(input, config), and finds them in config.instructions.
# A command reads them, and the input, as JSON on its stdin.
target: {target}"""
_PROGRAM = """\
# Your program. It runs as it is.
target: {target}"""
_JUDGE = '{provider: anthropic, name: claude-sonnet-5-6, api_key: "${ANTHROPIC_API_KEY}"}'
_OWN_JUDGE = """
  # This is your program's own model, which may favour its own answers. Name another if you can, and remove this line.
  allow_self_judge: true"""
_INSTRUCTIONS = """\
# Put your system prompt here. For a long one, write `file: prompt.md` instead.
instructions:
  inline: {text}"""
_PROMPT = """\
# The user's message, which each case's inputs are filled into.
prompt: {template}"""
_LABELS = """\
# Holds every answer to one of these labels. Remove it if your agent answers in free text.
response_format:
  type: string
  enum: {labels}"""
_METRICS = {
    "equality": """\
  # An answer must equal its ground truth. For free text, use a judge or a grader of your own.
  metrics:
    - {type: standard, metric: equality, case_insensitive: true, strip_whitespace: true}""",
    "numeric": """\
  # An answer must be the right number, and nothing else.
  metrics:
    - {type: standard, metric: numeric, accept_thousands_separators: true}""",
    "json_fields": """\
  # An answer is JSON, and scores the share of its fields that are right. Lists may be in any order.
  metrics:
    - {type: standard, metric: json_fields}""",
    "a judge": """\
  # The ground truths are free text or incomplete, so a judge grades the answers. Say what makes one good.
  model: JUDGE
  metrics:
    - {type: geval, name: quality, criteria: The answer is correct and complete.}""",
}
_SEARCH = """\
  optimizer:
    # What the search may change. Everything else stays as you wrote it.
    axes:
      textual:
        - {path: instructions.inline}"""
_PROMPT_AXIS = "        - {path: prompt}"
_DEMOS_AXIS = "      demos: {max: 4} # few-shot examples, chosen from the train cases"
_BUILT_IN_SEARCH = """
    # The run stops before it would pass either cap.
    budget: {max_usd: 5.00, max_calls: 2000}"""
_TARGET_SEARCH = """
    # The model that reads the failures and rewrites the instructions.
    proposer: {provider: anthropic, name: claude-sonnet-5-6, api_key: "${ANTHROPIC_API_KEY}"}

    # For a cap in dollars, add max_usd here. If evaltune cannot see your agent's model calls, as behind a URL,
    # also add the most that one case can cost as `cost_max` under `target`.
    budget: {max_calls: 2000}"""


class Tuning(NamedTuple):
    """What was found by running the user's program."""

    target: dict[str, Any]
    steps: str
    search: str
    # The block of a model that can be reached with the program's own key.
    model: dict[str, Any]
    notes: list[str]


class Wiring:
    """Paths start at the working directory. `copy` names the cases' copy in `folder`, if they get one."""

    def __init__(
        self,
        folder: Path,
        cases_file: Path,
        target: str | None,
        sheet: str | None,
        copy: str | None,
        choice: Choice,
        *,
        unchanged: bool,
        interpreter: str | None = None,
    ) -> None:
        """An `unchanged` program is given a file's path as its input, as it is in production."""
        columns, left_out = choose_columns(cases_file, sheet, choice, files_are_inputs=unchanged)
        cases = read_cases(cases_file, columns=columns, sheet=sheet, base=folder)
        truths = {turn.ground_truth for case in cases for turn in case.turns}
        title = columns.get("ground_truth")
        if title and title in truths and len(truths) <= len(cases) / _CASES_FOR_A_LABEL:
            raise InputError(
                f"{cases_file}: the first row looks like a case. Add a header, such as: input,ground_truth"
            )
        self.system, self.has_media = shared_system(cases), any(case.media for case in cases)
        self._inputs = list(cases[0].turns[0].inputs or ())
        self._takes_demos = any(case.can_be_a_demo for case in cases)
        self._labels = _labels(truths, len(cases))
        self._metric = _metric(truths, self._labels)
        self._fields = field_names(case.label or "" for case in cases) if self._metric == "json_fields" else []
        # What was guessed, for the user to check.
        self.guesses = list(_guesses(cases, columns, left_out, self._metric, folder))
        self.settings: dict[str, Any] = {
            "name": folder.resolve().name or "agent",
            "target": target and _with_interpreter(_target(target, folder), interpreter, folder),
            "test_cases_file": copy or _from(folder, cases_file),
            "sheet": sheet,
            "columns": columns or None,
        }

    def agent_file(self, found: Tuning | None = None) -> str:
        name, target, cases_file, sheet, columns = self.settings.values()
        judge = flow(found.model) if found else _JUDGE
        metrics = _METRICS[self._metric].replace("JUDGE", judge + _OWN_JUDGE * bool(found))
        if found:
            agent, search = [_PROGRAM.format(target=flow(found.target)), found.steps], found.search
        elif target:
            agent, search = [_TARGET.format(target=flow(target)), self._instructions], f"{_SEARCH}\n{_TARGET_SEARCH}"
        else:
            labels = [_LABELS.format(labels=flow(self._labels))] if self._labels and self._metric == "equality" else []
            template = "\n".join(f"{name}: {{{{{name}}}}}" for name in self._inputs)
            agent = [_MODEL, self._instructions, *[_PROMPT.format(template=flow(template))] * bool(template), *labels]
            axes = [_SEARCH, *[_PROMPT_AXIS] * bool(template), *[_DEMOS_AXIS] * self._takes_demos]
            search = "\n".join([*axes, _BUILT_IN_SEARCH])
        head = _HEAD.format(first="" if found else _KEY_FIRST, name=flow(name))
        source = "\n".join(_source(cases_file, columns, sheet))
        return "\n\n".join([head, *agent, source, f"evaluations:\n{metrics}", search]) + "\n"

    @property
    def _instructions(self) -> str:
        fields = f"Reply with JSON alone, with these fields: {', '.join(self._fields)}"
        return _INSTRUCTIONS.format(text=flow(escape(self.system or (fields if self._fields else _PLAIN_TASK))))


def _guesses(
    cases: list[Case], columns: dict[str, Any], left_out: list[str], metric: str, folder: Path
) -> Iterator[str]:
    yield f"Found {counted(len(cases), 'case')}, to be scored by {metric}. The first:"
    first = cases[0].turns[0]
    shown = [*(first.inputs or {"input": first.input}).items(), *(("file", each.title) for each in first.all_media)]
    for field, text in (*shown, ("ground_truth", cases[0].label or "(none)")):
        yield f"  {printable(field)}: {clipped(printable(str(text)), _SHOWN_CHARS)}"
    if columns:
        yield printable(f"Check this in {folder / 'agent.yaml'}: columns: {flow(columns)}")
    if left_out:
        yield clipped(printable(f"Not used: {', '.join(left_out)}"), 3 * _SHOWN_CHARS)


def _source(name: str, columns: dict[str, Any] | None, sheet: str | None) -> Iterator[str]:
    yield f"test_cases_file: {flow(name)}"
    if sheet:
        yield f"sheet: {flow(sheet)}"
    if columns:
        yield f"# Which of your columns holds what. Check it.\ncolumns: {flow(columns)}"


def _labels(truths: set[str | None], cases: int) -> list[str]:
    """The ground truths, in one letter case each, if they are a few recurring words."""
    if not all(truth and len(truth) <= _LONGEST_LABEL and any(map(str.isalpha, truth)) for truth in truths):
        return []
    labels = sorted({truth.casefold(): truth for truth in sorted(filter(None, truths))}.values())
    return labels if 1 < len(labels) <= min(_MOST_LABELS, cases / _CASES_FOR_A_LABEL) else []


def _metric(truths: set[str | None], labels: list[str]) -> str:
    texts = [truth for truth in truths if truth]
    if None in truths:
        return "a judge"
    if all(map(_NUMBER.fullmatch, texts)):
        return "numeric"
    if all(text.startswith(("{", "[")) and isinstance(read_json(text), dict | list) for text in texts):
        return "json_fields"
    # No agent matches a sentence word for word.
    prose = median(len(text.split()) for text in texts) > _MOST_WORDS_TO_MATCH
    return "a judge" if prose and not labels else "equality"


def _target(target: str, folder: Path) -> dict[str, Any]:
    block = {_kind(target): target}
    spec = validate(TargetSpec, block, "--target")
    if spec.http:
        return block
    if spec.command:
        return {"command": [_moved(word, folder, is_program=not n) for n, word in enumerate(spec.command)]}
    module, _, function = target.rpartition(":")
    if module.endswith(".py"):
        if not (found := [path for path in (Path(module), folder / module) if path.is_file()]):
            raise InputError(f"--target: there is no file {module}. Check the path.")
        return {"python": f"{_from(folder, found[0])}:{function}"}
    # A module's name is looked up from the agent file's folder, which may not be this one.
    path = Path(module.replace(".", "/") + ".py")
    moved = path.is_file() and not (folder / path).is_file()
    return {"python": f"{_from(folder, path)}:{function}"} if moved else block


def _with_interpreter(target: dict[str, Any], interpreter: str | None, folder: Path) -> dict[str, Any]:
    if not interpreter:
        return target
    if "python" not in target:
        raise InputError("--interpreter runs a Python function, and --target names none. Leave it out.")
    if not Interpreter(interpreter, written=True).locate(Path.cwd(), os.environ):
        raise InputError(f"--interpreter: {interpreter} is neither a Python nor a virtual environment. Check the path.")
    if not os.path.exists(interpreter):
        return target | {"interpreter": interpreter}
    return target | {"interpreter": _from(folder, Path(interpreter))}


def _kind(target: str) -> str:
    if re.match("https?://", target):
        return "http"
    is_function = re.fullmatch(r"\S+:[\w.]+", target) or os.path.isfile(target.rpartition(":")[0])
    return "command" if not is_function and (len(target.split()) > 1 or shutil.which(target)) else "python"


def _moved(word: str, folder: Path, *, is_program: bool) -> str:
    """A command runs in the agent file's folder, which may not be this one."""
    if folder.resolve() == Path.cwd() or not os.path.isfile(word) or (is_program and os.sep not in word):
        return word
    path = _from(folder, Path(word))
    return f"./{path}" if is_program and "/" not in path else path


def _from(folder: Path, path: Path) -> str:
    if path.is_absolute():
        return path.as_posix()
    return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
