"""A sweep's results as a table, a CSV file and sentences."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson

from evaltune.errors import counted
from evaltune.report.advice import change_lines, higher_cap, use_step
from evaltune.report.escapes import escaped, escaped_json
from evaltune.report.run_folder import TRIALS, RunFolder, address
from evaltune.report.spreadsheet import write_csv
from evaltune.report.sweep_folder import SWEEP_SUMMARY
from evaltune.report.wording import clipped, cost_sentence, dollars, points, printable, remarks

_LONGEST_VALUE = 32

Row = Mapping[str, Any]


def run_labels(cells: Sequence[tuple[str, Mapping[str, Any]]]) -> list[str]:
    """Names each (agent, values) by what tells it from the others."""
    several = len({agent for agent, _ in cells}) > 1
    paths = [path for path in cells[0][1] if len({repr(values[path]) for _, values in cells}) > 1]
    keys = [path.removesuffix(".name").rpartition(".")[2] for path in paths]
    names = keys if len(set(keys)) == len(keys) else paths
    return [
        " ".join(
            [printable(agent)] * (several or not paths)
            + [f"{name}={_short(values[path])}" for name, path in zip(names, paths, strict=True)]
        )
        for agent, values in cells
    ]


def run_row(summary: Row | None, runs: int) -> dict[str, Any]:
    """A finished run's part of its row. Its significance is corrected for the number of `runs`."""
    if not summary:
        return {"verdict": None, "stop_reason": None, "proven_among_all": False, "test": None}
    look = summary["validation"]
    proven = bool(summary["verdict"] == "improved" and look and look["p_value"] <= look["alpha"] / runs)
    # An unproven run's test scored a lead that does not ship.
    tested = summary["verdict"] == "improved" and summary["test"]["cases"]
    return {
        "verdict": summary["verdict"],
        "stop_reason": summary["stop_reason"],
        "proven_among_all": proven,
        "test": {key: summary["test"][key] for key in ("cases", "gain", "low", "high")} if tested else None,
    }


def write_sweep_reports(folder: RunFolder, summary: Row) -> None:
    # Jinja is slow to import.
    from evaltune.report.html import render_sweep_svg

    winners = {pick["winner"] for pick in summary["picks"]}
    folder.write("sweep.csv", write_csv(_csv_row(row, row["run_id"] in winners) for row in summary["runs"]))
    folder.write("sweep.svg", render_sweep_svg(summary).encode())
    # Written last: it is what makes a sweep final.
    content = orjson.dumps(summary, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE).decode()
    folder.write(SWEEP_SUMMARY, escaped_json(content).encode())


def sweep_text(summary: Row, folder: Path) -> str:
    rows = summary["runs"]
    table = [["#", "run", "verdict", "validation loss", "test gain", "$/1,000 cases", "calls", "spent"]]
    table += [[str(number), *_cells(row)] for number, row in enumerate(rows, 1)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    if any(row["verdict"] == "improved" and not row["proven_among_all"] for row in rows):
        lines.append(f"* Not significant after correcting for {len(rows)} runs.")
    lines += [printable(f"Run {n} {r['state']}: {r['error']}") for n, r in enumerate(rows, 1) if r["error"]]
    lines += [line for pick in summary["picks"] for line in _pick_lines(pick, rows, folder)]
    if not summary["picks"]:
        lines.append("No winner: the runs have no validation cases, or the budget ran out.")
    if summary["usd"] > (cap := summary["caps"].get("max_usd", summary["usd"])) + 1e-9:
        lines.append(f"max_usd, which is {dollars(cap)}, was passed: calls cost more than was reserved for them.")
    lines += [cost_sentence({"reused": {"calls": 0}, **summary}), f"Files: {address(folder)}"]
    if not summary["complete"]:
        lines.append("The same command resumes the runs that stopped.")
    elif cap := _cap_reached(summary):
        lines.append(f"To search further, sweep again with a higher cap: {higher_cap(cap, summary['caps'][cap])}")
    return escaped("\n".join(lines))


def _cap_reached(summary: Row) -> str | None:
    stops = {row["stop_reason"] for row in summary["runs"]}
    return next((cap for cap in summary["caps"] if cap in stops or not summary["picks"]), None)


def _cells(row: Row) -> list[str]:
    final, test = row["final"], row["test"]
    return [
        row["label"],
        (row["verdict"] or row["state"]) + "*" * (row["verdict"] == "improved" and not row["proven_among_all"]),
        f"{final['loss']:.3f} ({final['low']:.2f} to {final['high']:.2f})" if final else "",
        f"{points(test['gain'])} ({points(test['low'])} to {points(test['high'])})" if test else "",
        _price(final) if final else "",
        f"{row['calls']:,}",
        dollars(row["usd"]),
    ]


def _price(final: Row) -> str:
    if final["usd_per_case"] or not final["tokens"]:
        return dollars(1000 * final["usd_per_case"])
    return f"{counted(round(final['tokens']), 'token')} a case"


def _pick_lines(pick: Row, rows: Sequence[Row], folder: Path) -> Iterator[str]:
    numbers = {row["run_id"]: number for number, row in enumerate(rows, 1)}
    number, tied = numbers[pick["winner"]], ", ".join(str(numbers[name]) for name in pick["tied"])
    why = "the lowest loss" if pick["goal"] == "quality" else f"the lowest {pick['goal']} within the tolerance"
    basis = f"on the same {counted(pick['cases'], 'validation case')}"
    if not pick["cases"]:
        basis = "by their own figures. The cap left nothing for comparing them on the same cases"
    label, rivals = rows[number - 1]["label"], counted(len(pick["runs"]), "run")
    yield f"Winner: run {number} ({label}), with {why} of {rivals} {basis}."
    if pick["goal"] == "quality" and len(pick["runs"]) > 1:
        runs = "runs" if len(pick["tied"]) > 1 else "run"
        yield (f"  It is not proven better than {runs} {tied}." if tied else "  It is proven better than the rest.")
    yield from (f"  {line}" for line in _winner_lines(RunFolder(folder / pick["winner"])))


def _winner_lines(run: RunFolder) -> Iterator[str]:
    if not ((manifest := run.manifest) and (summary := run.summary)):
        return
    if patch := summary["patch"]:
        yield from (f"Changed {line}" for line in change_lines(patch, manifest["original"], run.read_rows(TRIALS)))
        yield from remarks(summary)
    if not (patch or manifest["matrix"]):
        yield "It is the agent as it stands, so there is nothing to apply."
    elif manifest["file"]:
        yield str(use_step("To use it", manifest, address(run.path)))
    else:
        yield f"To use it: evaltune.load({str(run.path / 'best.yaml')!r})"


def _csv_row(row: Row, winner: bool) -> dict[str, Any]:
    final, test = row["final"] or {}, row["test"] or {}
    return {
        "run_id": row["run_id"],
        "agent": row["agent"],
        **row["values"],
        "verdict": row["verdict"] or row["state"],
        "winner": winner,
        **{key: row[key] for key in ("proven_among_all", "stop_reason", "calls", "usd")},
        **{f"validation_{key}": final.get(key) for key in ("cases", "loss", "low", "high")},
        **{key: final.get(key) for key in ("usd_per_case", "latency_ms")},
        **{f"test_{key}": test.get(key) for key in ("cases", "gain", "low", "high")},
        "error": row["error"],
    }


def _short(value: Any) -> str:
    named = value.get("name", value) if isinstance(value, dict) else value
    return clipped(printable(named if isinstance(named, str) else orjson.dumps(named).decode()), _LONGEST_VALUE)
