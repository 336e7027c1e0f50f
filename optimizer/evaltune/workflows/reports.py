"""`build_report`: the reports of a run or a sweep, from its folder alone."""

from pathlib import Path

from evaltune.errors import InputError
from evaltune.report.pages import write_reports
from evaltune.report.run_folder import RunFolder
from evaltune.report.sweep_pages import write_sweep_reports
from evaltune.report.sweep_record import is_sweep_folder
from evaltune.storage.locate import Place, locate


def build_report(run: Place, *, output_dir: Place | None = None) -> Path:
    """Writes report.html, report.md and the CSV exports, and gives the path of the first.

    It makes no call and takes no lock, so the work may be unfinished, or still going.
    """
    found = locate(run, output_dir)
    # A page in a bucket cannot be opened, so that of the local copy is given.
    found.output.keep()
    try:
        folder = found.fetch()
        return write_sweep_reports(folder) if is_sweep_folder(folder) else write_reports(RunFolder.open(folder.path))
    except OSError as error:
        raise InputError(f"{error.filename or run}: {error.strerror}. Report on a copy of the folder.") from None
