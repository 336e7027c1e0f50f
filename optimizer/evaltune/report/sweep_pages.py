"""Writes a sweep's reports from the files in its folder."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from evaltune.errors import InputError
from evaltune.report import markdown_text as md
from evaltune.report.pages import incomplete_files, write_reports
from evaltune.report.run_folder import RunFolder
from evaltune.report.spreadsheet import write_csv
from evaltune.report.sweep_folder import SWEEP_SUMMARY, write_for_people
from evaltune.report.sweep_record import SweepRecord
from evaltune.report.sweep_table import (
    HEADINGS,
    closing_notes,
    csv_rows,
    figures,
    table_notes,
    winner_sentences,
    winner_step,
)
from evaltune.report.wording import dollars, shown_value


def write_sweep_results(folder: RunFolder, summary: Mapping[str, Any]) -> None:
    write_sweep_reports(folder, summary)
    # Written last: it is what makes a sweep final.
    write_for_people(folder, SWEEP_SUMMARY, summary)


def write_sweep_reports(folder: RunFolder, summary: Mapping[str, Any] | None = None) -> Path:
    """Needs no lock. Gives the path of report.html."""
    # Jinja is slow to import.
    from evaltune.report.html import render_sweep_html, render_sweep_svg

    with incomplete_files(folder):
        record = SweepRecord(folder, summary)
        linked = [name for name, run in record.runs.items() if _has_reports(run)]
        pages = {
            "sweep.csv": write_csv(csv_rows(record.summary)),
            "sweep.svg": render_sweep_svg(record.summary).encode(),
            "report.html": render_sweep_html(record, linked).encode(),
            "report.md": ("\n\n".join(filter(None, _markdown(record, linked))) + "\n").encode(),
        }
    for name, content in pages.items():
        folder.write(name, content)
    if not summary and not record.summary["complete"] and SweepRecord(folder).summary["complete"]:
        # The sweep has finished meanwhile, and its own reports may just have been overwritten.
        return write_sweep_reports(folder)
    return folder.path / "report.html"


def _has_reports(run: RunFolder) -> bool:
    """Writes them first, unless the run has written its own. A damaged run costs only its link."""
    with suppress(InputError):
        if not (run.summary and all((run.path / name).exists() for name in ("report.html", "report.md"))):
            write_reports(run)
        return True
    return False


def _markdown(record: SweepRecord, linked: list[str]) -> Iterator[str]:
    summary, rows = record.summary, record.summary["runs"]
    yield f"# Sweep {md.text(summary['sweep'])}"
    yield "" if summary["complete"] else f"**{record.progress}**"
    for pick in summary["picks"]:
        first, *rest = map(md.text, winner_sentences(pick, rows))
        yield " ".join([f"**{first}**", *rest])
        if (winner := record.winners.get(pick["winner"])) and winner.summary:
            changes = [f"Changed {line}" for line in winner.change_lines if winner.summary["patch"]]
            yield "\n".join(f"- {md.text(line)}" for line in [winner.headline, *changes, *winner.remarks])
            yield md.step(winner_step(winner.manifest, winner.summary, winner.shown_folder))
    yield from map(md.text, [record.cost, *closing_notes(summary)])
    agents = ["agent"] * (record.has_several_agents or not record.paths)
    table = [
        [
            f"[{number}]({row['run_id']}/report.md)" if row["run_id"] in linked else str(number),
            *(md.cell(row[key]) for key in agents),
            *(md.cell(shown_value(row["values"].get(path))) for path in record.paths),
            *map(md.text, figures(row)),
        ]
        for number, row in enumerate(rows, 1)
    ]
    yield "## Runs\n\n" + md.table(["run", *agents, *map(md.cell, record.paths), *map(md.text, HEADINGS)], table)
    yield from map(md.text, table_notes(summary))
    yield "![Cost against quality](sweep.svg)" * any(row["final"] for row in rows)
    money = [
        f"- `{cap}`: {md.text(spent)} of {md.text(limit)} ({share:.0%})" for cap, spent, limit, share in record.caps
    ]
    money += [f"- The final: {record.final['calls']:,} calls, {dollars(record.final['usd'])}"] * bool(
        record.final["calls"]
    )
    yield "## Money\n\n" + "\n".join(money) if money else ""
