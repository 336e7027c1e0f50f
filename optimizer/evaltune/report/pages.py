"""Writes a run's reports from the files in its folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evaltune.errors import InputError
from evaltune.report.markdown import render_markdown
from evaltune.report.outcomes import case_gain
from evaltune.report.record import Record, Row
from evaltune.report.run_folder import RunFolder
from evaltune.report.spreadsheet import write_csv

_TRIAL_COLUMNS = (
    *("trial_id", "cycle", "phase", "outcome", "loss", "gain", "gain_error", "best_loss"),
    *("cases", "failed", "calls", "usd", "edit_summary", "gradient", "error"),
)


def write_reports(folder: RunFolder) -> Path:
    """Needs no lock. Gives the path of report.html."""
    from evaltune.report.html import render_html

    with incomplete_files(folder):
        record = Record(folder)
        pages = {"trials.csv": write_csv(_trial_rows(record))}
        if record.pairs:
            pages["cases.csv"] = write_csv(_case_rows(record))
        # report.md is last, because a finished run that has it writes no reports again.
        pages |= {"report.html": render_html(record).encode(), "report.md": render_markdown(record).encode()}
    for name, content in pages.items():
        folder.write(name, content)
    if record.summary is None and folder.summary:
        # The run has finished meanwhile, and its own reports may just have been overwritten.
        return write_reports(folder)
    return folder.path / "report.html"


@contextmanager
def incomplete_files(folder: RunFolder) -> Iterator[None]:
    """Reports read nothing but the folder, and go deeper into its files than their shapes are checked."""
    from jinja2 import UndefinedError

    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, UndefinedError) as error:
        raise InputError(f"The files in {folder.path} lack what a report needs ({error!r}). Restore them.") from error


def _trial_rows(record: Record) -> Iterator[Row]:
    for trial in record.trials:
        yield {column: trial[column] for column in _TRIAL_COLUMNS} | trial["params"]


def _case_rows(record: Record) -> Iterator[Row]:
    for pair in record.pairs:
        row = {key: pair[key] for key in ("split", "name", "input", "expected")}
        row |= {"tags": ", ".join(pair["tags"]), "gain": case_gain(pair)}
        for who in ("original", "lead"):
            side = pair[who]
            fields = {"answer": side["answer"], "failure": side["failure"] and side["failure"]["kind"]}
            row |= {f"{who}_{key}": value for key, value in fields.items()}
            row |= {f"{who}.{name}": value for name, value in side["metrics"].items()}
        yield row
