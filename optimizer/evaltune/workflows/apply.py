"""`apply`: puts a run's result in place of the original."""

import difflib
import itertools
import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evaltune.errors import EvaltuneError, InputError
from evaltune.report.run_folder import RunFolder
from evaltune.report.tuned_files import patched_sources
from evaltune.report.wording import remarks, sweep_remarks, verdict_sentence
from evaltune.run.files import content_hash, flags_of, matrix_of, original_of
from evaltune.run.identity import Changes, Identity
from evaltune.run.project import PROPOSER, SERVERS, Project
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.redactor import Redactor
from evaltune.spec.space import Space
from evaltune.spec.stored import is_run_folder
from evaltune.user_code.standalone.audit import VARIABLE

# The hashes of what was put in place. It is written first, so that a kill between two files can be mended.
_APPLIED = "applied.json"


@dataclass(frozen=True)
class Change:
    """What `apply` is about to do, or has done."""

    evidence: str
    # Empty if there is nothing to change.
    diff: str
    files: Sequence[Path] = ()
    applied: bool = False
    backups: Sequence[Path] = ()

    def __str__(self) -> str:
        if not self.applied:
            return "Nothing was changed." if self.files else f"{self.evidence}\nThere is nothing to change."
        return "\n".join(
            f"Changed {path}. Its old content is in {backup}"
            for path, backup in zip(self.files, self.backups, strict=True)
        )


@dataclass(frozen=True)
class _FileEdit:
    # As run.json's `sources` name it.
    source: str
    path: Path
    old: bytes
    new: bytes


def apply(run: str | Path, *, candidate: bool = False, approve: Callable[[Change], bool] | None = None) -> Change:
    """Writes the run's proven changes, or its unproven `candidate`, into the files that it was given.

    `approve` sees the evidence and the diff first, and can say no.
    """
    folder = RunFolder.open(Path(run))
    summary = folder.summary
    if summary is None:
        raise InputError(f"{folder.path} has not finished. Resume it with the command that started it.")
    patch, file = _patch(folder, summary, candidate=candidate), _original(folder)
    sources = _edits(file, folder, patch)
    evidence = "\n".join(_evidence(folder, summary, candidate=candidate))
    if not (edits := [edit for edit in sources if edit.new != edit.old]):
        return Change(evidence + " It is in place already." * bool(patch), "")
    _require_same_run(folder, file, sources)
    change = Change(evidence, _diff(edits, file), [edit.path for edit in edits])
    if approve and not approve(change):
        return change
    with folder.locked("Copy the run's folder to a place where you can write, and apply the copy."):
        # A person may have taken long to answer.
        for edit in sources:
            if edit.path.read_bytes() != edit.old:
                raise _changed(edit.path)
        if approve:
            _require_same_run(folder, _original(folder), sources)
        folder.write_json(_APPLIED, {edit.source: content_hash(edit.new) for edit in sources})
        return replace(change, applied=True, backups=_install(edits))


def _patch(folder: RunFolder, summary: Mapping[str, Any], *, candidate: bool) -> Mapping[str, Any]:
    if candidate and not summary["candidate_patch"]:
        raise InputError(f"{folder.path} has no candidate: its verdict is {summary['verdict']}. Leave out --candidate.")
    if not candidate and summary["candidate_patch"] and not matrix_of(folder):
        command = f"evaltune apply --candidate {shlex.quote(str(folder.path))}"
        raise InputError(f"{verdict_sentence(summary)}\nTo use the lead anyway: {command}")
    return dict(summary["candidate_patch" if candidate else "patch"])


def _original(folder: RunFolder) -> AgentFile:
    name = folder.manifest["file"]
    if not name:
        raise InputError(
            f"{folder.path} tuned an agent that was described in Python, so there is no file to change. "
            "Read its best.yaml with evaltune.load."
        )
    path = (folder.project / name).resolve()
    if is_run_folder(path.parent):
        raise InputError(
            f"{folder.path} tuned {path}, which is another run's result and stays as it is. "
            "Copy this run's best.yaml over your agent file."
        )
    if (file := original_of(folder)) is None:
        raise InputError(
            f"The original, {path}, is gone or was a job's copy, and {name} is not here as the run knew it. "
            "Call this in the project's own folder, or copy best.yaml over your agent file."
        )
    return file


def _edits(file: AgentFile, folder: RunFolder, patch: Mapping[str, Any]) -> list[_FileEdit]:
    assert file.path
    try:
        agent, instructions = patched_sources(file, patch, matrix_of(folder))
    except (InputError, OSError):
        if content_hash(file.content) != folder.manifest["sources"]["agent"]:
            raise _changed(file.path) from None
        raise
    edits = [_FileEdit("agent", file.path.resolve(), file.content, agent)]
    if (path := file.instructions_file) and instructions is not None:
        edits.append(_FileEdit("instructions", path.resolve(), path.read_bytes(), instructions))
    return edits


def _require_same_run(folder: RunFolder, file: AgentFile, sources: Sequence[_FileEdit]) -> None:
    """By the identity that `run` uses, so that what `run` would read back for free can be applied."""
    before, written = folder.manifest["sources"], folder.read_json(_APPLIED, {}) or {}
    edited = [edit for edit in sources if content_hash(edit.old) != before.get(edit.source)]
    if folder.manifest["format"] == 1 or any(content_hash(edit.old) == written.get(edit.source) for edit in edited):
        # Such a run has no identity to compare, and one that is half applied has left it behind.
        if foreign := [edit for edit in edited if content_hash(edit.old) != written.get(edit.source)]:
            raise _changed(foreign[0].path)
        return
    file = file.with_settings(flags_of(folder))
    changes = Identity(Project(file), Space.of(file)).changes_since(folder)
    # This shell need not be the one that the agent runs in, and a proposer is no part of the result.
    unknown = {PROPOSER} if edited else {PROPOSER, SERVERS}
    parts = [part for part in changes.parts if part not in unknown]
    used = [item for item in changes.dependencies if item.kind != VARIABLE or item.name in file.dotenv]
    if changes := Changes(parts, used):
        raise _changed(
            edited[0].path if edited and parts else "The project", f" (changed: {changes}).{changes.details}"
        )


def _changed(what: Path | str, details: str = ".") -> InputError:
    return InputError(
        f"{what} has changed since the run{details} The evidence may not hold any more, so nothing was written. "
        "Undo the edit, or start a new run, which reuses the answers that still hold."
    )


def _evidence(folder: RunFolder, summary: Mapping[str, Any], *, candidate: bool) -> Iterator[str]:
    yield from sweep_remarks(folder.manifest)
    yield verdict_sentence(summary)
    yield from remarks(summary)
    if candidate:
        yield "This is the lead that was not proven."


def _diff(edits: Sequence[_FileEdit], file: AgentFile) -> str:
    def lines(content: bytes) -> list[str]:
        return content.decode(json.detect_encoding(content)).splitlines()

    redact = Redactor(file.environment, file.secrets)
    # A model wrote some of this, and must not be able to hide it from the person who approves it.
    return "\n".join(
        "".join(char if char.isprintable() or char == "\t" else ascii(char)[1:-1] for char in redact(line))
        for edit in edits
        for line in difflib.unified_diff(lines(edit.old), lines(edit.new), str(edit.path), str(edit.path), lineterm="")
    )


def _install(edits: Sequence[_FileEdit]) -> list[Path]:
    """Backups lie beside the originals, because those may hold a key and a run's folder must not."""
    backups = [_free_backup_name(edit.path) for edit in edits]
    try:
        for edit, backup in zip(edits, backups, strict=True):
            _write_like(edit.path, backup, edit.old)
        for edit in edits:
            _write_like(edit.path, edit.path, edit.new)
    except OSError as error:
        raise EvaltuneError(f"Cannot write {edit.path}: {error.strerror}. Mend that, and apply again.") from None
    return backups


def _free_backup_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}{f'.{n}' * (n > 1)}.bak") for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _write_like(model: Path, path: Path, content: bytes) -> None:
    """All at once, with the mode and owner of `model`. Until then, only its owner can read it."""
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(handle)
        with suppress(PermissionError, AttributeError):
            os.chown(draft, model.stat().st_uid, model.stat().st_gid)
        shutil.copymode(model, draft)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
