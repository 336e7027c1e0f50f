"""Writes a run's reports from the files in its folder."""

from collections.abc import Iterator
from pathlib import Path

from optimizer.report.markdown import render_markdown
from optimizer.report.outcomes import case_gain
from optimizer.report.record import Record, Row
from optimizer.report.run_folder import RunFolder
from optimizer.report.spreadsheet import write_csv

_TRIAL_COLUMNS = (
    *("trial_id", "cycle", "phase", "outcome", "loss", "gain", "gain_error", "best_loss"),
    *("cases", "failed", "calls", "usd", "edit_summary", "gradient", "error"),
)


def write_reports(folder: RunFolder) -> Path:
    """Needs no lock. Gives the path of report.html."""
    from optimizer.report.html import render_html

    record = Record(folder)
    folder.write("trials.csv", write_csv(_trial_rows(record)))
    if record.pairs:
        folder.write("cases.csv", write_csv(_case_rows(record)))
    folder.write("report.html", render_html(record).encode())
    # Last, because a finished run that has it writes no reports again.
    folder.write("report.md", render_markdown(record).encode())
    if record.summary is None and folder.summary:
        # The run has finished meanwhile, and its own reports may just have been overwritten.
        return write_reports(folder)
    return folder.path / "report.html"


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
