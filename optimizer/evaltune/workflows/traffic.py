"""A log of live traffic: what each cohort was asked, and what it answered."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from evaltune.agents.answer import Answer
from evaltune.errors import InputError
from evaltune.models.calls import Failure
from evaltune.spec.case_files.column_names import fold
from evaltune.spec.case_files.columns import Columns, ColumnsBlock, Record, gives_input
from evaltune.spec.case_files.reading import case_records
from evaltune.spec.case_files.rows import build_cases
from evaltune.spec.case_files.values import as_text, texts
from evaltune.spec.cases import Case, case_id
from evaltune.spec.files import read_bytes
from evaltune.spec.identity import digest

_COHORTS = {
    **dict.fromkeys(("control", "original", "baseline", "stable", "old", "a"), False),
    **dict.fromkeys(("canary", "candidate", "tuned", "best", "treatment", "new", "b"), True),
}
_ERROR, _OUTPUT, _COHORT = "error", "output", "cohort"


@dataclass(frozen=True)
class Exchange:
    # From its content, so that it stays the same as the log grows.
    id: str
    canary: bool
    case: Case
    answer: Answer


class _LogColumns(Columns):
    def __init__(self, columns: ColumnsBlock, source: str) -> None:
        own = {field: str(columns.get(field, field)) for field in (_COHORT, _OUTPUT, _ERROR)}
        super().__init__({field: name for field, name in columns.items() if field not in own}, source)
        self._fields |= {fold(name): [field] for field, name in own.items()}

    def check_ignored(self, *_: Any, **__: Any) -> None:
        """Logs have many columns of their own."""

    def _advice(self, names: Sequence[str]) -> str:
        return "For another name, add to the agent file: canary: {columns: {input: NAME}}"


def read_traffic(path: Path, columns: ColumnsBlock, *, named: bool) -> list[Exchange]:
    """In the log's order. Of a cohort's rows with one `group`, such as one user's, only the first counts."""
    source = str(path)
    records = _finished_records(path, _LogColumns(columns, source))
    # Users do send empty messages, and one of those must not stand in the way of every later check.
    records = [row for row in records if _has_input(row[1])] or records
    if not records:
        return []
    cases = build_cases(records, source, [path.parent], named=named)
    rows = [(place, *_with_logged_reply(fields, case)) for (place, fields), case in zip(records, cases, strict=True)]
    for field, instead in ((_COHORT, _COHORT), (_OUTPUT, _ERROR)):
        if not any(field in fields or fields.get(instead) for _, fields, _ in rows):
            raise InputError(
                f"{source}: no row has '{columns.get(field, field)}'. Each needs cohort, input and output. "
                f"For other names, add to the agent file: canary: {{columns: {{{field}: NAME}}}}"
            )
    found, copies, groups = [], Counter[str](), set()
    for place, fields, case in rows:
        canary = _COHORTS.get(fold(str(fields.get(_COHORT))))
        if canary is None:
            raise InputError(
                f"{source}, {place}: the cohort is {fields.get(_COHORT)!r}. "
                "Write control for the original agent, and canary for the tuned one."
            )
        if len(case.turns) > 1:
            raise InputError(f"{source}, {place}: a row has one input and one output. Log each turn by itself.")
        if case.group is None or (canary, case.group) not in groups:
            groups.add((canary, case.group))
            answer = _answer(fields, case)
            content = digest(canary, case.id, answer.text, bool(answer.failure))
            copies[content] += 1
            found.append(Exchange(digest(content, copies[content]), canary, case, answer))
    return found


def _has_input(fields: Mapping[str, Any]) -> bool:
    given = (value for field, value in fields.items() if gives_input(field))
    return any(value.strip() if isinstance(value, str) else value is not None for value in given)


def _with_logged_reply(fields: Mapping[str, Any], case: Case) -> tuple[Mapping[str, Any], Case]:
    """A conversation in a log ends with the agent's own reply, which would always be right as a ground truth."""
    turn = case.turns[0]
    if "turns" in fields or not turn.ground_truth or texts(fields.get("ground_truth")) or turn.any_of:
        return fields, case
    turns = (replace(turn, ground_truth=None),)
    return {_OUTPUT: turn.ground_truth, **fields}, replace(case, id=case_id(turns), turns=turns)


def _finished_records(path: Path, columns: Columns) -> list[Record]:
    """Without a last line that is still being written."""
    content = read_bytes(path)
    try:
        return list(case_records(path, columns))
    except InputError:
        whole = content[: content.rfind(b"\n") + 1]
        if whole or (content.startswith(b"{") and not content.endswith(b"}")):
            with suppress(InputError), TemporaryDirectory() as folder:
                (copy := Path(folder, path.name)).write_bytes(whole)
                return list(case_records(copy, columns))
        raise


def _answer(fields: Mapping[str, Any], case: Case) -> Answer:
    text = as_text(fields.get(_OUTPUT)) or ""
    error = fields.get(_ERROR)
    failed = not text or (bool(error) and str(error).casefold() not in ("false", "0"))
    failure = Failure("logged", str(error or "no answer")) if failed else None
    return Answer(text, retrieved=case.turns[0].retrieval_context, failure=failure)


def paired(exchanges: Iterable[Exchange]) -> list[tuple[Exchange, Exchange]]:
    """(control, canary). Each row meets the latest waiting row of the other cohort.

    So a pair's rows are close in time whatever the cohorts' sizes, and new rows never change old pairs.
    """
    waiting: list[Exchange] = []
    pairs = []
    for exchange in exchanges:
        if waiting and waiting[-1].canary != exchange.canary:
            pairs.append((waiting.pop(), exchange) if exchange.canary else (exchange, waiting.pop()))
        else:
            waiting.append(exchange)
    return pairs
