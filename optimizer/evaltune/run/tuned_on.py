"""The cases that an agent was tuned on, which therefore cannot measure it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaltune.errors import InputError
from evaltune.report.run_folder import RunFolder, address, runs_in
from evaltune.report.sweep_folder import SWEEP_SHAPE, SWEEP_SUMMARY
from evaltune.report.wording import shown_value
from evaltune.run.project import Project
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.case_files.values import as_text
from evaltune.spec.cases import Case
from evaltune.spec.identity import digest
from evaltune.spec.paths import value_at
from evaltune.spec.splits import Splits
from evaltune.spec.stored import DEFAULT_OUTPUT, is_run_folder
from evaltune.storage.output import Output

# A text is still a run's after an edit by hand, if it has this share of the pieces that the run added.
_PIECE_CHARS, _FEWEST_PIECES, _SHARE_KEPT = 8, 20, 0.75
# A shorter input can stand in honest instructions by chance.
_SHORTEST_PASTE = 20
_MISSING = object()


@dataclass(frozen=True)
class TunedOn:
    # A case gives away its whole cluster.
    clusters: set[str | None]
    # The folders of the runs that used any of them.
    runs: list[str]


@dataclass(frozen=True)
class _Run:
    folder: RunFolder
    manifest: Mapping[str, Any]
    summary: Mapping[str, Any]
    won_sweep: bool

    @property
    def patch(self) -> Mapping[str, Any]:
        return self.summary["patch"] or self.summary["candidate_patch"] or {}

    @property
    def chosen_on_validation(self) -> bool:
        """A lead that failed its only look owes nothing to those cases."""
        summary = self.summary
        several_looks = (summary["validation"] or {}).get("look", 1) > 1
        stopped = summary["stop_reason"] in ("plateau", "target_loss")
        return bool(self.won_sweep or summary["patch"] or several_looks or stopped)


def tuned_on(projects: Sequence[Project], cases: Sequence[Case], output: Output) -> TunedOn:
    output.fetch([project.spec.name for project in projects])
    runs = _finished_runs([project.file for project in projects], output.path)
    clusters = {case.group for project in projects for case in _shown(project, cases)}
    used = []
    for path, splits in _splits_used([project.file for project in projects], runs).items():
        if found := {case.group for case in _in_splits(RunFolder(path), splits, cases)}:
            clusters |= found
            used.append(address(path))
    return TunedOn(clusters, used)


def _finished_runs(files: Sequence[AgentFile], output: Path) -> list[_Run]:
    """Those in the output folder, in the default one, and beside a run whose file was given. Sweeps' runs too."""
    default = Path(DEFAULT_OUTPUT)
    places = [output, default, *(file.root / default for file in files)]
    own = [file.path.resolve().parent for file in files if file.path and is_run_folder(file.path.resolve().parent)]
    places += [folder.parent for folder in own]
    folders = [run.path for place in places for inner in (place, *place.glob("sweep-*")) for run in runs_in(inner)]
    found: dict[Path, _Run] = {}
    for folder in map(RunFolder, [*folders, *own]):
        # A damaged run must be in no other command's way.
        with suppress(InputError):
            if folder.path.resolve() not in found and (summary := folder.summary):
                sweep = RunFolder(folder.path.parent).read_json(SWEEP_SUMMARY, SWEEP_SHAPE) or {"picks": []}
                won = any(pick["winner"] == folder.run_id and len(pick["runs"]) > 1 for pick in sweep["picks"])
                found[folder.path.resolve()] = _Run(folder, folder.manifest, summary, won)
    return list(found.values())


def _splits_used(files: Sequence[AgentFile], runs: Sequence[_Run]) -> dict[Path, set[str]]:
    """By run, the splits that chose something in these agents."""
    used: dict[Path, set[str]] = {}
    # Each is an agent, and the values that it had before some run.
    agents: list[tuple[AgentFile, Mapping[str, Any]]] = [(file, {}) for file in files]
    followed: set[tuple[int, Path]] = set()
    for file, earlier in agents:
        for run in runs:
            path = run.folder.path
            if (id(file), path) in followed:
                continue
            if _holds_lead(file, earlier, run):
                used.setdefault(path, set()).update(["train", *["validation"] * run.chosen_on_validation])
                # What that run started from may have been tuned as well.
                followed.add((id(file), path))
                agents.append((file, {**earlier, **run.manifest["original"]}))
            elif run.won_sweep and not run.summary["patch"] and _holds_matrix(file, run):
                used.setdefault(path, set()).add("validation")
    return used


def _holds_lead(file: AgentFile, earlier: Mapping[str, Any], run: _Run) -> bool:
    """It has all of the lead's values, or one that nobody would have written without the run."""
    own_file = run.folder.path / ("best.yaml" if run.summary["patch"] else "candidate.yaml")
    if not run.patch:
        return False
    if file.path and file.path.resolve() == own_file.resolve():
        return True
    values = {path: earlier[path] if path in earlier else _value(file, path) for path in run.patch}
    original = run.manifest["original"]
    return values == run.patch or any(_stems_from(values[p], new, original.get(p)) for p, new in run.patch.items())


def _holds_matrix(file: AgentFile, run: _Run) -> bool:
    if file.path and file.path.resolve().parent == run.folder.path.resolve():
        return True
    matrix = run.manifest["matrix"]
    return bool(matrix) and all(value_at(file.written, tuple(at), _MISSING) == value for at, value in matrix)


def _value(file: AgentFile, path: str) -> Any:
    try:
        return file.value(path)
    except InputError:
        return _MISSING


def _stems_from(value: Any, tuned: Any, original: Any) -> bool:
    if isinstance(tuned, float):
        return bool(value == tuned != round(tuned, 2))
    if not (isinstance(tuned, str | list) and isinstance(value, type(tuned))):
        return False
    added = _pieces(tuned) - _pieces(original)
    return len(added) >= _FEWEST_PIECES and len(added & _pieces(value)) >= _SHARE_KEPT * len(added)


def _pieces(value: Any) -> set[str]:
    text = _plain(shown_value(value))
    return {text[start : start + _PIECE_CHARS] for start in range(len(text) - _PIECE_CHARS + 1)}


def _in_splits(run: RunFolder, splits: set[str], cases: Sequence[Case]) -> list[Case]:
    stored = run.read_json("splits.json", {"train": list, "validation": list})
    if stored is None:
        raise InputError(f"{run.path} tuned this agent, and has no splits.json to say on which cases. Restore it.")
    names = {name for split in splits for name in stored[split]}
    named = [case for case in cases if case.name in names]
    if "inputs" not in stored:
        # An older run knows its cases only by name.
        return named
    inputs = {key for split in splits for key in stored["inputs"][split]}
    same = [case for case in cases if _input_hash(case) in inputs]
    # Names also find a case that was edited, unless this is another suite that numbers its cases alike.
    return same + named if 2 * sum(case.name in names for case in same) > len(named) else same


def input_hashes(splits: Splits) -> dict[str, list[str]]:
    """For splits.json, so that a case is still known after it has been renamed."""
    return {"train": list(map(_input_hash, splits.train)), "validation": list(map(_input_hash, splits.validation))}


def _input_hash(case: Case) -> str:
    return digest([_plain(turn.transcript) for turn in case.turns])[:16]


def _shown(project: Project, cases: Sequence[Case]) -> Iterator[Case]:
    """Those that stand in the agent's demos, or in its instructions with their answer."""
    spec = project.spec
    demos = {_plain(as_text(demo.input) or "") for demo in spec.demos or ()}
    text = _plain(spec.instructions.inline or "") if spec.instructions else ""
    for case in cases if demos or len(text) >= _SHORTEST_PASTE else ():
        asked = _plain(case.turns[0].transcript)
        if asked in demos or (len(asked) >= _SHORTEST_PASTE and asked in text and _plain(case.label or "") in text):
            yield case


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def tuned_where(runs: Sequence[str]) -> str:
    return f"in {', '.join(runs[:3])}{', …' * (len(runs) > 3)}" if runs else "they stand in its demos or instructions"
