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
from evaltune.report.run_folder import RunFolder, address
from evaltune.report.tuned_files import patched_sources
from evaltune.report.verdict import remarks, sweep_remarks, verdict_sentence
from evaltune.run.files import content_hash, flags_of, matrix_of, original_of
from evaltune.run.identity import Changes, Identity
from evaltune.run.project import PROPOSER, SERVERS, Project
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.redactor import Redactor
from evaltune.spec.space import Space
from evaltune.spec.stored import is_run_folder
from evaltune.storage.locate import Place, locate
from evaltune.user_code.fingerprints import Item
from evaltune.user_code.standalone.audit import FILE, VARIABLE
from evaltune.workflows.write_back import WriteBack, with_matches, write_back

# The hashes of what was put in place. It is written first, so that a kill between two files can be mended.
_APPLIED = "applied.json"
_NOT_YET = (
    "Your program is not yet changed to what was proved. The evidence holds only once you have made these edits too. "
    "evaltune works with the agent file both before and after you do."
)


@dataclass(frozen=True)
class Change:
    """What `apply` is about to do, or has done."""

    evidence: str
    # Empty if there is nothing to change.
    diff: str
    files: Sequence[Path] = ()
    applied: bool = False
    backups: Sequence[Path] = ()
    # The proven values that cannot be written into the user's program, each with what to do.
    by_hand: Sequence[str] = ()

    def __str__(self) -> str:
        if self.files and not self.applied:
            return "Nothing was changed."
        pairs = zip(self.files, self.backups, strict=True)
        done = "\n".join(f"Changed {path}. Its old content is in {backup}" for path, backup in pairs)
        if not self.by_hand:
            return done or f"{self.evidence}\nThere is nothing to change."
        return "\n\n".join([done or self.evidence, *self.by_hand, _NOT_YET])


@dataclass(frozen=True)
class _FileEdit:
    # As run.json's `sources` name it.
    source: str
    path: Path
    old: bytes
    new: bytes
    # That of a file of the program. The agent's own files show theirs.
    encoding: str | None = None


def apply(
    run: Place,
    *,
    candidate: bool = False,
    output_dir: Place | None = None,
    approve: Callable[[Change], bool] | None = None,
) -> Change:
    """Writes the run's proven changes, or its unproven `candidate`, into the files that it was given and the program.

    `approve` sees the evidence and the diff first, and can say no.
    """
    found = locate(run, output_dir)
    folder = RunFolder.open(found.fetch().path)
    summary = folder.summary
    if summary is None:
        raise InputError(f"{address(folder.path)} has not finished. Resume it with the command that started it.")
    patch, file = _patch(folder, summary, candidate=candidate), _original(folder)
    sources, program = _edits(file, folder, patch)
    redact = Redactor(file.environment, file.secrets)
    evidence = "\n".join(_evidence(folder, summary, candidate=candidate))
    by_hand = [redact(str(each)) for each in program.by_hand]
    if not (edits := [edit for edit in sources if edit.new != edit.old]):
        return Change(evidence + "\nThe result is in place already." * bool(patch and not by_hand), "", by_hand=by_hand)
    _require_same_run(folder, file, sources, program)
    evidence = "\n".join([evidence, *(redact(each.headline) for each in program.by_hand)])
    change = Change(evidence, _diff(edits, redact), [edit.path for edit in edits], by_hand=by_hand)
    if approve and not approve(change):
        return change
    with folder.locked("Copy the run's folder to a place where you can write, and apply the copy."):
        # A person may have taken long to answer.
        for edit in sources:
            if edit.path.read_bytes() != edit.old:
                raise _changed(edit.path)
        if approve:
            _require_same_run(folder, _original(folder), sources, program)
        hashes = {edit.source: content_hash(edit.new) for edit in sources}
        places = {path: _source(file, where) for path, where in program.written.items()}
        folder.write_json(_APPLIED, _applied(folder) | hashes | places)
        found.output.publish(folder.path / _APPLIED)
        return replace(change, applied=True, backups=_install(edits))


def _patch(folder: RunFolder, summary: Mapping[str, Any], *, candidate: bool) -> Mapping[str, Any]:
    if candidate and not summary["candidate_patch"]:
        raise InputError(
            f"{address(folder.path)} has no candidate: its verdict is {summary['verdict']}. Leave out --candidate."
        )
    if not candidate and summary["candidate_patch"] and not matrix_of(folder):
        command = f"evaltune apply --candidate {shlex.quote(address(folder.path))}"
        raise InputError(f"{verdict_sentence(summary)}\nTo use the lead anyway: {command}")
    return dict(summary["candidate_patch" if candidate else "patch"])


def _original(folder: RunFolder) -> AgentFile:
    name = folder.manifest["file"]
    if not name:
        raise InputError(
            f"{address(folder.path)} tuned an agent that was described in Python, so there is no file to change. "
            "Read its best.yaml with evaltune.load."
        )
    path = (folder.project / name).resolve()
    if is_run_folder(path.parent):
        raise InputError(
            f"{address(folder.path)} tuned {path}, which is another run's result and stays as it is. "
            "Copy this run's best.yaml over your agent file."
        )
    if (file := original_of(folder)) is None:
        raise InputError(
            f"The original, {path}, is gone or was a job's copy, and {name} is not here as the run knew it. "
            "Call this in the project's own folder, or copy best.yaml over your agent file."
        )
    return file


def _edits(file: AgentFile, folder: RunFolder, patch: Mapping[str, Any]) -> tuple[list[_FileEdit], WriteBack]:
    """The program's files come first: until they have a step's text, the agent file must still match the old one."""
    assert file.path
    applied = _applied(folder)
    try:
        agent, instructions = patched_sources(file, patch, matrix_of(folder))
        program = write_back(
            file, folder, patch, [key for key in applied if _is_as_applied(file, applied, applied[key])]
        )
    except (InputError, OSError):
        if content_hash(file.content) != folder.manifest["sources"]["agent"]:
            raise _changed(file.path) from None
        raise
    encoding = json.detect_encoding(agent)
    agent = with_matches(agent.decode(encoding), program.matches).encode(encoding) if program.matches else agent
    edits = [
        _FileEdit(_source(file, path), path, old.content, new.content, old.encoding)
        for path, (old, new) in program.edits.items()
    ]
    edits.append(_FileEdit("agent", file.path.resolve(), file.content, agent))
    if (path := file.instructions_file) and instructions is not None:
        edits.append(_FileEdit("instructions", path.resolve(), path.read_bytes(), instructions))
    return edits, program


def _applied(folder: RunFolder) -> dict[str, str]:
    """The hash of each file that `apply` wrote, and for each value that went into the program, its file."""
    return dict(folder.read_json(_APPLIED, {}) or {})


def _source(file: AgentFile, path: Path) -> str:
    return f"./{os.path.relpath(path, file.root)}"


def _is_as_applied(file: AgentFile, applied: Mapping[str, str], source: str) -> bool:
    path = file.root / source
    return source in applied and path.is_file() and content_hash(path.read_bytes()) == applied[source]


def _require_same_run(folder: RunFolder, file: AgentFile, sources: Sequence[_FileEdit], program: WriteBack) -> None:
    """By the identity that `run` uses, so that what `run` would read back for free can be applied."""
    before, written = folder.manifest["sources"], _applied(folder)
    own = [edit for edit in sources if edit.path not in program.edits]
    edited = [edit for edit in own if content_hash(edit.old) != before.get(edit.source)]
    is_begun = any(content_hash(edit.old) == written.get(edit.source) for edit in edited)
    if folder.manifest["format"] == 1 or is_begun:
        # Such a run has no identity to compare, and one that is half applied has left it behind.
        if foreign := [edit for edit in edited if content_hash(edit.old) != written.get(edit.source)]:
            raise _changed(foreign[0].path)
        # A text that was put in by hand has changed the code, and all that is left is to take `match` out.
        if not program.edits and all(file.spec.steps[step].match for step, match in program.matches.items() if match):
            return
    file = file.with_settings(flags_of(folder))
    changes = Identity(Project(file), Space.of(file)).changes_since(folder)
    # This shell need not be the one that the agent runs in, and a proposer is no part of the result.
    unknown = {PROPOSER} if edited else {PROPOSER, SERVERS}
    parts = [part for part in changes.parts if part not in unknown and not is_begun]

    def counts(item: Item) -> bool:
        if item.kind == FILE:
            return not _is_as_applied(file, written, _source(file, (file.root / item.name).resolve()))
        return item.kind != VARIABLE or item.name in file.dotenv

    if changes := Changes(parts, list(filter(counts, changes.dependencies))):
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


def _diff(edits: Sequence[_FileEdit], redact: Redactor) -> str:
    def lines(edit: _FileEdit) -> Iterator[str]:
        old, new = (each.decode(edit.encoding or json.detect_encoding(each)) for each in (edit.old, edit.new))
        return difflib.unified_diff(old.splitlines(), new.splitlines(), str(edit.path), str(edit.path), lineterm="")

    # A model wrote some of this, and must not be able to hide it from the person who approves it.
    return "\n".join(
        "".join(char if char.isprintable() or char == "\t" else ascii(char)[1:-1] for char in redact(line))
        for edit in edits
        for line in lines(edit)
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
