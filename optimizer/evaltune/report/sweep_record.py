"""All that a sweep's reports know of it, read from its folder. It may be unfinished, or still going."""

from collections.abc import Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

from evaltune.errors import counted
from evaltune.gateway.budget import Spend
from evaltune.gateway.ledger import LEDGER, Ledger
from evaltune.report.record import Record, Row
from evaltune.report.run_folder import EVENTS, RunFolder, runs_in
from evaltune.report.sweep_folder import SWEEP_SHAPE, SWEEP_SUMMARY, read_sweep_manifest
from evaltune.report.sweep_table import run_labels, run_row
from evaltune.report.wording import cost_sentence, dollars
from evaltune.spec.stored import RUN_ID


class SweepRecord:
    def __init__(self, folder: RunFolder, summary: Mapping[str, Any] | None = None) -> None:
        """`summary` is for a sweep that is about to write its sweep.json."""
        self.folder = folder
        stored = summary or folder.read_json(SWEEP_SUMMARY, SWEEP_SHAPE)
        # In the shape of sweep.json.
        self.summary = stored if stored and stored["complete"] else self._so_far(stored)

    @cached_property
    def runs(self) -> dict[str, RunFolder]:
        """By id: the runs that have started."""
        return {run.run_id: run for run in sorted(runs_in(self.folder.path), key=lambda run: run.run_id)}

    @cached_property
    def winners(self) -> dict[str, Record]:
        picked = (pick["winner"] for pick in self.summary["picks"])
        return {name: Record(self.runs[name]) for name in picked if name in self.runs and self.runs[name].summary}

    @property
    def paths(self) -> list[str]:
        """The matrix's keys."""
        return list(dict.fromkeys(path for row in self.summary["runs"] for path in row["values"]))

    @property
    def has_several_agents(self) -> bool:
        return len({row["agent"] for row in self.summary["runs"]}) > 1

    @property
    def progress(self) -> str:
        rows = self.summary["runs"]
        done = sum(bool(row["verdict"]) for row in rows)
        return f"Unfinished: {done:,} of {counted(len(rows), 'run')} {'has' if done == 1 else 'have'} a verdict."

    @property
    def cost(self) -> str:
        sentence = cost_sentence({"reused": {"calls": 0}, **self.summary})
        return sentence if self.summary["complete"] else sentence.replace("It took", "So far it has taken", 1)

    @property
    def caps(self) -> list[tuple[str, str, str, float]]:
        """Each cap's name, what has been spent toward it, the cap, and the share that is spent."""
        found = []
        for key, cap in self.summary["caps"].items():
            unit = key.removeprefix("max_")
            spent = self.summary[unit] if unit in self.summary else getattr(self._paid_in_all, unit)
            show = {"usd": dollars, "minutes": "{:,.3g}".format}.get(unit, "{:,.0f}".format)
            found.append((key, show(spent), show(cap), spent / cap))
        return found

    @property
    def final(self) -> Row:
        """The calls and dollars that went to no run."""
        rows = self.summary["runs"]
        return {unit: max(0, self.summary[unit] - sum(row[unit] for row in rows)) for unit in ("calls", "usd")}

    @cached_property
    def _paid(self) -> dict[RunFolder, Spend]:
        paid = {}
        for folder in (self.folder, *self.runs.values()):
            with closing(Ledger.read_only(folder.path / LEDGER)) as ledger:
                paid[folder] = Spend.of(ledger.total("paid", "open"))._replace(minutes=ledger.recall("minutes") or 0.0)
        return paid

    @property
    def _paid_in_all(self) -> Spend:
        return Spend(*map(sum, zip(*self._paid.values(), strict=True)))._replace(
            minutes=self._paid[self.folder].minutes
        )

    def _so_far(self, stored: Mapping[str, Any] | None) -> Row:
        """`stored` is from the last time that the sweep ended, with some runs stopped. It may have gone on since."""
        start = read_sweep_manifest(self.folder) or stored or self._from_runs()
        turns = {row["run_id"]: row for row in self.folder.read_rows(EVENTS) if row["event"] == "sweep_run"}
        earlier = {row["run_id"]: row for row in stored["runs"]} if stored else {}
        rows = []
        for cell in start["runs"]:
            run = self.runs.get(name := cell["run_id"])
            summary, paid = run.summary if run else None, self._paid[run] if run else Spend()
            last = (turns.get(name) or earlier.get(name) or cell) if name else cell
            error = None if summary else last["error"]
            state = last.get("state", "failed") if error else "finished" if summary else "unfinished"
            more = {"state": state, "error": error, "final": earlier.get(name, {}).get("final")}
            rows.append(
                cell | more | {"calls": int(paid.calls), "usd": paid.usd} | run_row(summary, len(start["runs"]))
            )
        paid = self._paid_in_all
        return {
            "sweep": start["sweep"],
            "complete": False,
            "caps": start["caps"],
            "calls": int(paid.calls),
            "usd": paid.usd,
            "unpriced": stored["unpriced"] if stored else [],
            "runs": rows,
            "picks": stored["picks"] if stored else [],
        }

    def _from_runs(self) -> Row:
        """Older releases wrote nothing about a sweep until its end, so its runs must tell."""
        records = [Record(run) for run in self.runs.values()]
        cells = [
            (manifest["file"] or manifest["agent"], {".".join(map(str, at)): value for at, value in manifest["matrix"]})
            for manifest in (record.manifest for record in records)
        ]
        start = next((record.start for record in records if record.start), {})
        runs = [
            {"label": label, "run_id": name, "agent": agent, "values": values, "error": None}
            for name, label, (agent, values) in zip(self.runs, run_labels(cells) if cells else [], cells, strict=True)
        ]
        return {"sweep": start.get("sweep") or self.folder.run_id, "caps": start.get("caps", {}), "runs": runs}


def is_sweep_folder(folder: RunFolder) -> bool:
    """Also a copy under another name."""
    if folder.read_json(SWEEP_SUMMARY, SWEEP_SHAPE) or read_sweep_manifest(folder):
        return True
    name = folder.path.resolve().name
    return name.startswith("sweep-") and bool(RUN_ID.fullmatch(name.removeprefix("sweep-")))
