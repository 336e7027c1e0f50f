"""Format 1 split every suite 50/30/20. A run that goes on from such a run keeps that, so no case changes sides."""

from contextlib import suppress
from pathlib import Path

from evaltune.errors import InputError
from evaltune.report.run_folder import runs_in
from evaltune.run.project import Project
from evaltune.spec.schema.search import Split


def kept_split(project: Project, fingerprint: str, output: Path) -> Split | None:
    """The split of format 1, if the runs that this one continues have it."""
    runs = [run for place in (output, *sorted(output.glob("sweep-*"))) for run in runs_in(place)]
    if project.search.split or not runs:
        return None
    own = [run for run in runs if run.run_id.startswith(fingerprint)]
    held_out: set[str] | None = None
    for run in own or runs:
        # A damaged run is in no other run's way.
        with suppress(InputError):
            if (own or run.manifest.get("format") == 1) and (
                stored := run.read_json("splits.json", {"validation": list})
            ):
                if held_out is None:
                    splits = project.suite.split(project.search.model_copy(update={"split": Split()}))
                    held_out = {case.name for case in splits.validation}
                if held_out == set(stored["validation"]):
                    return Split()
    return None
