"""`build_report`: a run's reports, from its folder alone."""

from pathlib import Path

from evaltune.errors import InputError
from evaltune.report.pages import write_reports
from evaltune.report.run_folder import RunFolder


def build_report(run: str | Path) -> Path:
    """Writes report.html, report.md and the CSV exports, and gives the path of the first.

    It makes no call and takes no lock, so the run may be unfinished, or still going.
    """
    try:
        return write_reports(RunFolder.open(Path(run)))
    except OSError as error:
        raise InputError(f"{error.filename or run}: {error.strerror}. Report on a copy of the folder.") from None
