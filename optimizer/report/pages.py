"""Writes a run's reports from the files in its folder."""

from optimizer.report.run_folder import RunFolder
from optimizer.report.wording import cost_sentence, remarks, verdict_sentence


def write_reports(folder: RunFolder) -> None:
    if summary := folder.summary:
        lines = [
            f"# {summary['agent']}",
            verdict_sentence(summary),
            *remarks(summary),
            cost_sentence(summary),
        ]
        folder.write("report.md", "\n\n".join(lines).encode() + b"\n")
