"""A log of live traffic: what each cohort was asked, and what it answered."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from evaltune.agents.answer import Answer
from evaltune.errors import InputError
from evaltune.models.calls import Failure
from evaltune.spec.case_files.column_names import fold
from evaltune.spec.case_files.columns import Columns, Record
from evaltune.spec.case_files.reading import case_records
from evaltune.spec.case_files.rows import build_cases
from evaltune.spec.case_files.values import as_text
from evaltune.spec.cases import Case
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
    def __init__(self, columns: Mapping[str, str], source: str) -> None:
        own = {field: columns.get(field, field) for field in (_COHORT, _OUTPUT, _ERROR)}
        super().__init__({field: name for field, name in columns.items() if field not in own}, source)
        self._fields |= {fold(name): [field] for field, name in own.items()}

    def check_ignored(self, *_: Any, **__: Any) -> None:
        """Logs have many columns of their own."""

    def _advice(self, names: Sequence[str]) -> str:
        return "For another name, add to the agent file: canary: {columns: {input: NAME}}"


def read_traffic(path: Path, columns: Mapping[str, str]) -> list[Exchange]:
    """In the log's order. Of a cohort's rows with one `group`, such as one user's, only the first counts."""
    source = str(path)
    records = _finished_records(path, _LogColumns(columns, source))
    # Users do send empty messages, and one of those must not stand in the way of every later check.
    records = [
        row for row in records if as_text(row[1].get("input")) or row[1].keys() & {"turns", "messages"}
    ] or records
    if not records:
        return []
    for field, instead in ((_COHORT, _COHORT), (_OUTPUT, _ERROR)):
        if not any(field in fields or fields.get(instead) for _, fields in records):
            raise InputError(
                f"{source}: no row has '{columns.get(field, field)}'. Each needs cohort, input and output. "
                f"For other names, add to the agent file: canary: {{columns: {{{field}: NAME}}}}"
            )
    found, copies, groups = [], Counter[str](), set()
    for (place, fields), case in zip(records, build_cases(records, source, [path.parent]), strict=True):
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
