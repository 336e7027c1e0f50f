"""From a sweep file to its runs, each checked as far as it can be for free."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evaltune.errors import InputError
from evaltune.report.sweep_table import run_labels
from evaltune.run.caps import Request, source_name, written_caps
from evaltune.run.optimize import Run
from evaltune.run.options import BUDGET, SEARCH, SETTINGS, Options
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.paths import locate
from evaltune.spec.schema.base import validate
from evaltune.spec.schema.sweep import SweepBudget, SweepSpec
from evaltune.spec.variables import VARIABLE, expand, read_dotenv, secret_fields
from evaltune.spec.yaml_file import read_yaml
from evaltune.telemetry.attributes import public_cell


@dataclass
class MatrixEntry:
    """One cell of the matrix."""

    agent: str
    values: Mapping[str, Any]
    # None if the cell does not make a valid agent, which `error` then explains.
    run: Run | None = None
    error: str | None = None
    run_id: str = ""
    # The caps of its own agent file.
    caps: Mapping[str, float] = field(default_factory=dict)
    # What tells it from the other cells in telemetry, which carries no text of the agent's.
    variant: str = ""


def read_sweep(
    source: str | Path | Mapping[str, Any], options: Options
) -> tuple[SweepSpec, list[MatrixEntry], Request]:
    """The caps among `options` are the sweep's. Its other settings hold for every run."""
    if isinstance(source, Mapping):
        data, where, root, name = dict(source), "sweep", Path(), "sweep"
    else:
        data, where, root, name = read_yaml(Path(source)), str(source), Path(source).parent, Path(source).stem
    spec = _validated(data, where, root, options)
    path = None if isinstance(source, Mapping) else Path(source)
    known_as = source_name(path, spec.name or name, options.output)
    request = Request(
        "sweep", known_as, spec.budget.caps, list(options.cap_flags), written_caps(data.get("budget"), {})
    )
    shared = replace(options, settings=options.other_settings)
    entries = [
        MatrixEntry(agent, dict(zip(spec.matrix, values, strict=True)))
        for agent in spec.agents
        for values in itertools.product(*spec.matrix.values())
    ]
    files: dict[str, AgentFile] = {}
    for entry in entries:
        try:
            file = files[entry.agent] = files.get(entry.agent) or shared.agent_file(root / entry.agent)
            _prepare(entry, file, spec, shared, where)
        except InputError as error:
            entry.error = str(error)
    if not any(entry.run for entry in entries):
        raise InputError(entries[0].error)
    _name_runs_and_share_splits(entries)
    _name_variants(entries, spec)
    return spec.model_copy(update={"name": spec.name or name}), entries, request


def _validated(data: Any, where: str, root: Path, options: Options) -> SweepSpec:
    if isinstance(data, dict):
        # The matrix keeps its variables, which each run replaces and best.yaml shows as written.
        plain = {key: value for key, value in data.items() if key != "matrix"}
        data |= expand(plain, read_dotenv(Path.cwd(), root) | dict(os.environ), where)
    spec = validate(SweepSpec, data, where)
    for path, values in spec.matrix.items():
        location = tuple(re.sub(r"\[.*?\]", "", path).split("."))
        for _, text in (found for value in values for found in secret_fields(value, location)):
            if not VARIABLE.search(text):
                raise InputError(
                    f"{where}: matrix.{path}: these values are written to the results, so they can hold "
                    "no secret. Use a ${VARIABLE} for it."
                )
    return spec.model_copy(update={"budget": validate(SweepBudget, spec.budget.caps | options.cap_flags, where)})


def _prepare(entry: MatrixEntry, file: AgentFile, spec: SweepSpec, options: Options, where: str) -> None:
    keys, matrix = file.spec.model_dump(by_alias=True), {}
    for path, value in entry.values.items():
        try:
            location = (*SEARCH, *SETTINGS[path]) if path in SETTINGS else locate(keys, path)
        except InputError as error:
            raise InputError(f"{where}: matrix: {entry.agent}: {error}") from None
        if location in matrix or location in options.settings:
            raise InputError(f"{where}: matrix: '{path}' is also set by another path or a flag. Keep one.")
        matrix[location] = value
    file = file.with_settings(matrix)
    entry.caps = file.spec.evaluations.optimizer.budget.caps
    # Under the sweep's dollar cap, every model needs a price.
    caps = {(*BUDGET, key): min(cap, entry.caps.get(key, cap)) for key, cap in spec.budget.caps.items()}
    entry.run = Run(file.with_settings(caps), options, matrix=matrix)


def _name_runs_and_share_splits(entries: Sequence[MatrixEntry]) -> None:
    """Runs on one suite get one split, or one run's test cases would be another's validation cases."""
    copies: Counter[str] = Counter()
    firsts: dict[str, Run] = {}
    for entry in entries:
        if run := entry.run:
            copies[run.identity.fingerprint] += 1
            number = copies[run.identity.fingerprint]
            entry.run_id = run.identity.fingerprint + f"-{number}" * (number > 1)
            run.split_like(firsts.setdefault(run.identity.parts["cases"], run))


def _name_variants(entries: Sequence[MatrixEntry], spec: SweepSpec) -> None:
    valid = [(entry, entry.run.project.file) for entry in entries if entry.run]
    cells = [(entry.agent, public_cell(entry.values, spec.matrix, file)) for entry, file in valid]
    for (entry, _), label in zip(valid, run_labels(cells), strict=True):
        entry.variant = label
