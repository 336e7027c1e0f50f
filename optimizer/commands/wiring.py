"""Writes a first agent file around the user's own cases and agent."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from optimizer.errors import InputError
from optimizer.spec.case_columns import Columns, propose_columns
from optimizer.spec.case_files import case_records, read_cases
from optimizer.spec.schema.base import validate
from optimizer.spec.schema.target import TargetSpec
from optimizer.spec.yaml_write import flow

_MOST_LABELS, _LONGEST_LABEL, _CASES_FOR_A_LABEL = 100, 60, 2
_NUMBER = re.compile(r"(.*####\s*)?-?\d+(,\d{3})*(\.\d+)?\s*", re.DOTALL)

_HEAD = """\
# Put your key in .env (see .env.example), then:
#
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
target: {target}"""
_INSTRUCTIONS = """\
# Put your system prompt here. For a long one, write `file: prompt.md` instead.
instructions:
  inline: Give only the answer."""
_EQUALITY = """\
evaluations:
  # An answer must equal its ground truth. For free text, use a judge or a grader of your own.
  metrics:
    - {type: standard, metric: equality, case_insensitive: true, strip_whitespace: true}"""
_NUMERIC = """\
evaluations:
  # An answer must be the right number, and nothing else.
  metrics:
    - {type: standard, metric: numeric, accept_thousands_separators: true}"""
_JUDGED = """\
evaluations:
  # Not every case has a ground truth, so a judge grades the answers. Say what makes one good.
  model: {provider: anthropic, name: claude-sonnet-5-6, api_key: "${ANTHROPIC_API_KEY}"}
  metrics:
    - {type: geval, name: quality, criteria: The answer is correct and complete.}"""
_SEARCH = """\
  optimizer:
    # What the search may change. Everything else stays as you wrote it.
    axes:
      textual:
        - {path: instructions.inline, max_chars: 4000}"""
_BUILT_IN_SEARCH = """\
      demos: {max: 4} # few-shot examples, chosen from the train cases

    # The run stops before it would pass either cap.
    budget: {max_usd: 5.00, max_calls: 2000}"""
_TARGET_SEARCH = """
    # The model that reads the failures and rewrites the instructions.
    proposer: {provider: anthropic, name: claude-sonnet-5-6, api_key: "${ANTHROPIC_API_KEY}"}

    # For a cap in dollars, add max_usd here, and the most that one case can cost as `cost_max` under `target`.
    budget: {max_calls: 2000}"""


def wired_agent(folder: Path, cases_file: Path, target: str | None, sheet: str | None, copy: str | None) -> str:
    """Paths start at the working directory. `copy` names the cases' copy in `folder`, if they get one."""
    columns = _columns(cases_file, sheet)
    cases = read_cases(cases_file, columns=columns, sheet=sheet, base=folder)
    truths = {turn.ground_truth for case in cases for turn in case.turns}
    blocks = [
        _HEAD.format(name=flow(folder.resolve().name or "agent")),
        _TARGET.format(target=flow(_target(target, folder))) if target else _MODEL,
        _INSTRUCTIONS,
        "" if target else _labels(truths, len(cases)),
        "\n".join(_source(copy or _from(folder, cases_file), columns, sheet)),
        _JUDGED if None in truths else _NUMERIC if all(_NUMBER.fullmatch(t or "") for t in truths) else _EQUALITY,
        f"{_SEARCH}\n{_TARGET_SEARCH if target else _BUILT_IN_SEARCH}",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _columns(path: Path, sheet: str | None) -> dict[str, str] | None:
    """None if the file's own names will do."""
    defaults = Columns(None, str(path))
    # Whatever else is wrong with the file comes up when it is read in full.
    with suppress(InputError):
        next(case_records(path, defaults, sheet), None)
    known = {field for name in defaults.seen for field in defaults.fields_of(name)}
    if "turns" in known:
        return None
    proposal = propose_columns([name for name in defaults.seen if not {*defaults.fields_of(name)} - {"input"}])
    return {field: name for field, name in proposal.items() if field not in known} or None


def _source(name: str, columns: dict[str, str] | None, sheet: str | None) -> Iterator[str]:
    yield f"test_cases_file: {flow(name)}"
    if sheet:
        yield f"sheet: {flow(sheet)}"
    if columns:
        yield f"# Guessed from the names of your columns. Check it.\ncolumns: {flow(columns)}"


def _labels(truths: set[str | None], cases: int) -> str:
    labels = sorted(
        truth for truth in truths if truth and len(truth) <= _LONGEST_LABEL and any(map(str.isalpha, truth))
    )
    if len(labels) < len(truths) or not 1 < len(labels) <= min(_MOST_LABELS, cases / _CASES_FOR_A_LABEL):
        return ""
    return (
        "# Holds every answer to one of these labels. Remove it if your agent answers in free text.\n"
        f"response_format:\n  type: string\n  enum: {flow(labels)}"
    )


def _target(target: str, folder: Path) -> dict[str, str]:
    block = {"http" if re.match("https?://", target) else "python": target}
    validate(TargetSpec, block, "--target")
    module, _, function = target.rpartition(":")
    if "python" in block and module.endswith(".py"):
        if not (found := [path for path in (Path(module), folder / module) if path.is_file()]):
            raise InputError(f"--target: there is no file {module}. Check the path.")
        return {"python": f"{_from(folder, found[0])}:{function}"}
    return block


def _from(folder: Path, path: Path) -> str:
    if path.is_absolute():
        return path.as_posix()
    return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
