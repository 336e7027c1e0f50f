"""An agent's cases, from wherever its file says they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from evaltune.errors import InputError, counted
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.case_files.conversations import without_shared_system
from evaltune.spec.case_files.reading import read_cases
from evaltune.spec.case_files.rows import parse_cases
from evaltune.spec.cases import Case
from evaltune.spec.schema.search import SearchSpec
from evaltune.spec.splits import (
    Splits,
    clustered,
    count_clusters,
    default_shares,
    in_drawing_order,
    split_by_files,
    split_by_shares,
)


@dataclass(frozen=True)
class Suite:
    source: str
    # With `group` naming each one's cluster.
    cases: Sequence[Case]
    # Set when the user gave a file for each split.
    files: dict[str, Sequence[Case]] | None = None

    @classmethod
    def of(cls, file: AgentFile) -> "Suite":
        spec, split_files = file.spec, file.spec.evaluations.optimizer.split_files
        given = {"test_cases": file.inline_cases, "test_cases_file": spec.test_cases_file}
        given["evaluations.optimizer.split"] = split_files or None
        sources = [key for key, value in given.items() if value is not None]
        if len(sources) > 1:
            raise InputError(f"{file.source}: cases come from both {' and '.join(sources)}. Keep one.")
        suite = cls._of_split_files(file) if split_files else cls._of_one_source(file)
        file.cases_read[:] = suite.cases
        return suite

    @classmethod
    def _of_one_source(cls, file: AgentFile) -> "Suite":
        spec = file.spec
        cases = _read(file, spec.test_cases_file, "test_cases_file") if spec.test_cases_file else _inline(file)
        if not cases:
            raise InputError(f"{file.source}: there are no cases. Add `test_cases` or `test_cases_file`.")
        return cls(file.source, clustered(without_shared_system(cases)))

    @classmethod
    def _of_split_files(cls, file: AgentFile) -> "Suite":
        names = file.spec.evaluations.optimizer.split_files
        read = {part: _read(file, name, f"evaluations.optimizer.split.{part}") for part, name in names.items()}
        cases = clustered(without_shared_system([case for part in read.values() for case in part]))
        remaining = iter(cases)
        return cls(file.source, cases, {part: list(islice(remaining, len(read[part]))) for part in read})

    def split(self, search: SearchSpec) -> Splits:
        if search.acceptance.rule == "raw":
            return Splits(in_drawing_order(self.cases, search.seed))
        if self.files:
            splits = split_by_files(self.files, search.seed)
        else:
            shares = list(search.split.parts.values()) if search.split else default_shares(count_clusters(self.cases))
            splits = split_by_shares(self.cases, shares, search.seed)
        if not (splits.train and splits.validation):
            raise InputError(
                f"{self.source}: the cases form {counted(count_clusters(self.cases), 'cluster')} "
                "by input, near-copies and `group`, which leaves train or validation empty. "
                "Add cases that differ, or set `acceptance.rule: raw`."
            )
        return splits


def _read(file: AgentFile, name: str, key: str) -> list[Case]:
    path = file.root / name
    if not path.is_file():
        raise InputError(f"{file.source}: {key}: there is no file {path}. Paths start at the agent file's folder.")
    spec = file.spec
    return read_cases(path, columns=spec.columns, sheet=spec.sheet, base=file.root, named=bool(spec.prompt))


def _inline(file: AgentFile) -> list[Case]:
    rows = file.inline_cases or []
    if not isinstance(rows, list):
        raise InputError(f"{file.source}: test_cases: this must be a list. For a file, use `test_cases_file`.")
    spec = file.spec
    return parse_cases(
        rows, f"{file.source}: test_cases", base=file.root, columns=spec.columns, named=bool(spec.prompt)
    )
