"""Writes a run's folder: what stands there from the start, and what makes it final."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaltune.report.run_folder import PAIRS, STEPS, SUMMARY, SUSPECTS, RunFolder
from evaltune.report.summary import pair_rows, step_rows, summarize, suspect_row
from evaltune.report.tuned_files import tuned_files
from evaltune.run.caps import RAY_UPLOADS
from evaltune.run.project import Project
from evaltune.run.tuned_on import input_hashes
from evaltune.search.context import Context
from evaltune.search.loop import SearchResult
from evaltune.search.suspect_labels import Suspect
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.paths import Location
from evaltune.spec.splits import Splits
from evaltune.spec.stored import FORMAT, MANIFEST, damaged, url_of


@dataclass(frozen=True)
class RunFiles:
    folder: RunFolder
    project: Project
    # A sweep's values for this run. They are part of every agent that it hands back.
    matrix: Mapping[Location, Any]

    def write_start(
        self, splits: Splits, parts: Mapping[str, str], original: Mapping[str, Any], flags: Mapping[Location, Any]
    ) -> None:
        self._write_agent({}, "best")
        self.folder.write_json("splits.json", splits.as_json() | {"inputs": input_hashes(splits)})
        names = {"format": FORMAT, "agent": self.project.spec.name}
        tuned = {"parts": parts, "original": original, "matrix": list(self.matrix.items()), "flags": [*flags.items()]}
        self.folder.write_json(MANIFEST, names | self._origin() | tuned)

    def write_results(
        self, finding: SearchResult, context: Context, suspects: Sequence[Suspect], more: dict[str, Any]
    ) -> None:
        folder, summary = self.folder, summarize(finding, context)
        self._write_agents(summary)
        folder.write_rows(PAIRS, pair_rows(finding, context.loss))
        for name, rows in ((STEPS, step_rows(finding, context.loss)), (SUSPECTS, [*map(suspect_row, suspects)])):
            if rows:
                folder.write_rows(name, rows)
        summary["suspect_labels"] = [suspect.case.name for suspect in suspects]
        (folder.path / "report.md").unlink(missing_ok=True)
        names = {"format": FORMAT, "run_id": folder.run_id, "agent": self.project.spec.name}
        # Written last: it is what makes a run final.
        folder.write_json(SUMMARY, names | summary | more | {"unpriced": sorted(self.project.catalog.unpriced)})

    def follow_edits(self, summary: Mapping[str, Any]) -> None:
        """After an edit that changes no result, such as a comment, a finished run's agents get it too.

        They are also written again if best.yaml has been moved away.
        """
        manifest, origin = self.folder.manifest, self._origin()
        if not manifest:
            raise damaged(self.folder.path / MANIFEST, "it is missing")
        stale = manifest["sources"] != origin["sources"] or not (self.folder.path / "best.yaml").exists()
        if manifest["file"] == origin["file"] and stale:
            self._write_agents(summary)
            self.folder.write_json(MANIFEST, manifest | origin)

    def _origin(self) -> dict[str, Any]:
        file = self.project.file
        return {
            "project": self.folder.way_to(file.root),
            "file": file.path and os.path.relpath(file.path.resolve(), file.root),
            "sources": source_hashes(file),
        }

    def _write_agents(self, summary: Mapping[str, Any]) -> None:
        self._write_agent(summary["patch"], "best")
        if summary["candidate_patch"]:
            self._write_agent(summary["candidate_patch"], "candidate")

    def _write_agent(self, patch: Mapping[str, Any], stem: str) -> None:
        for name, content in tuned_files(self.project.file, patch, stem, self.matrix).items():
            self.folder.write(name, content)


def source_hashes(file: AgentFile) -> dict[str, str]:
    """For telling later whether the original has changed."""
    contents = {"agent": file.content}
    if file.instructions_content is not None:
        contents["instructions"] = file.instructions_content
    return {name: content_hash(content) for name, content in contents.items()}


def content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def matrix_of(folder: RunFolder) -> dict[Location, Any]:
    return {tuple(location): value for location, value in folder.manifest["matrix"]}


def flags_of(folder: RunFolder) -> dict[Location, Any]:
    return {tuple(location): value for location, value in folder.manifest.get("flags", ())}


def original_of(folder: RunFolder) -> AgentFile | None:
    """The file that a run was given, as it stands now, with the values that a sweep laid over it.

    A run that was made elsewhere takes the current folder for its project, if the very same file lies there.
    One in a bucket belongs to no checkout, so it prefers the current folder if that has an agent of its name.
    """
    manifest = folder.manifest
    if not (name := manifest["file"]):
        return None
    here = Path(name).is_file()
    in_checkout = here and url_of(folder.path) and AgentFile.read(Path(name)).spec.name == manifest["agent"]
    if in_checkout or RAY_UPLOADS in folder.project.parts or not (folder.project / name).is_file():
        if not (in_checkout or (here and content_hash(Path(name).read_bytes()) == manifest["sources"]["agent"])):
            return None
        folder.write_json(MANIFEST, manifest | {"project": folder.way_to(Path.cwd())})
    return AgentFile.read(folder.project / name).with_settings(matrix_of(folder))
