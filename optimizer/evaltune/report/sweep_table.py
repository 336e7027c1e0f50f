"""A sweep's results as a table, a CSV file and sentences."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson

from evaltune.errors import counted
from evaltune.report.advice import Step, change_lines, higher_cap, use_step
from evaltune.report.escapes import escaped
from evaltune.report.run_folder import TRIALS, RunFolder, address
from evaltune.report.verdict import remarks
from evaltune.report.wording import aligned, clipped, cost_sentence, dollars, points, printable

HEADINGS = ("verdict", "validation loss", "test gain", "$/1,000 cases", "calls", "spent")
_LONGEST_VALUE = 32

Row = Mapping[str, Any]


def run_labels(cells: Sequence[tuple[str, Mapping[str, Any]]]) -> list[str]:
    """Names each (agent, values) by what tells it from the others."""
    several = len({agent for agent, _ in cells}) > 1
    paths = [path for path in cells[0][1] if len({repr(values[path]) for _, values in cells}) > 1]
    keys = [path.removesuffix(".name").rpartition(".")[2] for path in paths]
    names = keys if len(set(keys)) == len(keys) else paths
    shown = {path: _distinct_texts([values[path] for _, values in cells]) for path in paths}
    return [
        " ".join(
            [printable(agent)] * (several or not paths)
            + [f"{name}={shown[path][repr(values[path])]}" for name, path in zip(names, paths, strict=True)]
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


def sweep_text(summary: Row, folder: Path) -> str:
    rows = summary["runs"]
    table = [["#", "run", *HEADINGS], *([str(n), row["label"], *figures(row)] for n, row in enumerate(rows, 1))]
    lines = aligned(table) + table_notes(summary)
    for pick in summary["picks"]:
        first, *rest = winner_sentences(pick, rows)
        lines += [first, *(f"  {line}" for line in [*rest, *_winner_lines(RunFolder(folder / pick["winner"]))])]
    lines += [cost_sentence({"reused": {"calls": 0}, **summary}), *closing_notes(summary), f"Files: {address(folder)}"]
    return escaped("\n".join(lines))


def table_notes(summary: Row) -> list[str]:
    rows = summary["runs"]
    starred = any(row["verdict"] == "improved" and not row["proven_among_all"] for row in rows)
    errors = [printable(f"Run {n} {row['state']}: {row['error']}") for n, row in enumerate(rows, 1) if row["error"]]
    return [f"* Not significant after correcting for {len(rows)} runs."] * starred + errors


def closing_notes(summary: Row) -> list[str]:
    notes, states = [], {row["state"] for row in summary["runs"]}
    if not summary["picks"] and summary["complete"]:
        notes.append("No winner: the runs have no validation cases, or the budget ran out.")
    if summary["usd"] > (cap := summary["caps"].get("max_usd", summary["usd"])) + 1e-9:
        notes.append(f"max_usd, which is {dollars(cap)}, was passed: calls cost more than was reserved for them.")
    if "stopped" in states:
        notes.append("The same command resumes the runs that stopped.")
    elif not summary["complete"]:
        notes.append("If the sweep has stopped, the command that started it resumes it.")
    elif cap := _cap_reached(summary):
        notes.append(f"To search further, sweep again with a higher cap: {higher_cap(cap, summary['caps'][cap])}")
    return notes


def _cap_reached(summary: Row) -> str | None:
    stops = {row["stop_reason"] for row in summary["runs"]}
    return next((cap for cap in summary["caps"] if cap in stops or not summary["picks"]), None)


def figures(row: Row) -> list[str]:
    """A cell for each of `HEADINGS`."""
    final, test = row["final"], row["test"]
    return [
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


def winner_sentences(pick: Row, rows: Sequence[Row]) -> Iterator[str]:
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
        yield f"It is not proven better than {runs} {tied}." if tied else "It is proven better than the rest."


def winner_step(manifest: Row, summary: Row, folder: str) -> Step:
    if not (summary["patch"] or manifest["matrix"]):
        return Step("It is the agent as it stands, so there is nothing to apply")
    return use_step("To use it", manifest, folder)


def _winner_lines(run: RunFolder) -> Iterator[str]:
    if not ((manifest := run.manifest) and (summary := run.summary)):
        return
    if patch := summary["patch"]:
        yield from (f"Changed {line}" for line in change_lines(patch, manifest["original"], run.read_rows(TRIALS)))
        yield from remarks(summary)
    yield str(winner_step(manifest, summary, address(run.path)))


def csv_rows(summary: Row) -> Iterator[dict[str, Any]]:
    winners = {pick["winner"] for pick in summary["picks"]}
    return (_csv_row(row, row["run_id"] in winners) for row in summary["runs"])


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


def _distinct_texts(values: Sequence[Any]) -> dict[str, str]:
    """By each value's repr. Values that look alike once they are shortened get their place in the matrix."""
    texts = {repr(value): _short(value) for value in values}
    counts = Counter(texts.values())
    return {key: text + f" (value {n})" * (counts[text] > 1) for n, (key, text) in enumerate(texts.items(), 1)}


def _short(value: Any) -> str:
    named = value.get("name", value) if isinstance(value, dict) else value
    return clipped(printable(named if isinstance(named, str) else orjson.dumps(named).decode()), _LONGEST_VALUE)
