"""What a finished run changed, in brief, and what to do with it."""

import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from evaltune.errors import counted
from evaltune.report.verdict import red_guards
from evaltune.report.wording import clipped, printable, shown_value
from evaltune.search.planner import UNCAPPED_ANSWERS
from evaltune.spec.candidate import DEMOS
from evaltune.spec.schema.search import CAP_KEYS
from evaltune.spec.stored import RUN_ID

Row = Mapping[str, Any]

_LONGEST_VALUE, _LONGEST_EDIT, _MOST_EDITS = 40, 100, 3


class Step(NamedTuple):
    text: str
    # A command, a flag or an expression, to be copied as it is.
    code: str = ""

    def __str__(self) -> str:
        return f"{self.text}: {self.code}" if self.code else f"{self.text}."


def change_lines(patch: Row, original: Row, trials: Sequence[Row]) -> list[str]:
    """A line for each axis, from its old value to its new one."""
    return [printable(f"{path}: {_change(path, original.get(path), new, trials)}") for path, new in patch.items()]


def _change(path: str, old: Any, new: Any, trials: Sequence[Row]) -> str:
    if path == DEMOS and isinstance(new, list):
        return f"from {len(old or ())} to {counted(len(new), 'demo')}"
    before, after = shown_value(old, path), shown_value(new, path)
    if max(len(before), len(after)) <= _LONGEST_VALUE and "\n" not in before + after:
        quote = '"' * (any(isinstance(text, str) and (" " in text or not text) for text in (old, new)))
        return f"from {quote}{before}{quote} to {quote}{after}{quote}"
    if not isinstance(new, str):
        return f"from {clipped(before, _LONGEST_VALUE)} to {clipped(after, _LONGEST_VALUE)}"
    moves = [trial for trial in trials if trial.get("accepted") and path in trial["params"]]
    # The search may have gone on past the lead that ships.
    while moves and moves[-1]["params"][path] != new:
        moves.pop()
    edits = [
        clipped(" ".join(t["edit_summary"].split()).rstrip("."), _LONGEST_EDIT) for t in moves if t["edit_summary"]
    ]
    shown = edits[:_MOST_EDITS] + [f"and {len(edits) - _MOST_EDITS} more"] * (len(edits) > _MOST_EDITS)
    return f"from {len(old or ''):,} to {counted(len(after), 'character')}" + f" ({'; '.join(shown)})" * bool(shown)


def next_steps(summary: Row, manifest: Row, folder: str) -> list[Step]:
    """The likeliest first."""
    cap = summary["stop_reason"] if summary["stop_reason"] in CAP_KEYS else None
    if summary["verdict"] == "improved":
        further = [_raise_cap("To search further", cap, summary, manifest)] if cap else []
        return [use_step("To use it", manifest, folder), *further]
    if summary["verdict"] == "unproven":
        anyway = use_step("To use the lead anyway", manifest, folder, candidate=True)
        return [*_settle(cap, summary, manifest), anyway]
    if cap:
        return [_raise_cap("To search further", cap, summary, manifest)]
    if summary["goal"] == "quality" and summary["losses"]["train"]["original"] == 0:
        return [Step("The original got every case right that it was asked. Add harder cases, and run again")]
    return [Step("Keep the agent as it is, or add axes or cases and run again")]


def use_step(purpose: str, manifest: Row, folder: str, *, candidate: bool = False) -> Step:
    if not manifest.get("file"):
        return Step(f"{purpose}, take its settings from", "result.candidate_config" if candidate else "result.config")
    if RUN_ID.fullmatch(PurePath(manifest["file"]).parent.name):
        # It tuned another run's result, which `apply` leaves alone.
        return Step(
            f"{purpose}, copy this over your agent file", f"{folder}/{'candidate' if candidate else 'best'}.yaml"
        )
    return Step(purpose, f"evaltune apply {'--candidate ' * candidate}{shlex.quote(folder)}")


def higher_cap(cap: str, limit: float, *, flag: bool = True) -> str:
    amount = f"{2 * limit:.10g}" if cap in ("max_usd", "max_minutes") else math.ceil(2 * limit)
    return f"--{cap.replace('_', '-')} {amount}" if flag else f"{cap}={amount}"


def _settle(cap: str | None, summary: Row, manifest: Row) -> list[Step]:
    look, needed = summary["validation"], summary["cases_to_settle"]
    if look and red_guards(look):
        return [Step("To see what the lead broke, open report.html. More cases would not clear a red guard")]
    if look and summary["goal"] == "quality" and look["p_value"] <= look["alpha"]:
        return [Step("If a gain of this size is worth having, lower min_delta and run again")]
    if look and needed and needed > summary.get("cases", 0):
        grow = Step(f"To settle it, grow the suite to about {counted(needed, 'case')} and run again")
        return [grow, *([_raise_cap("To search further", cap, summary, manifest)] if cap else [])]
    if cap or needed or not look:
        # The suite is large enough, and the budget decides how much of it the gate scores.
        return [_raise_cap("To settle it", cap or next(iter(summary["caps"]), None), summary, manifest)]
    return [Step("The held-out cases show no gain. Keep the agent as it is, or add axes or cases and run again")]


def _raise_cap(purpose: str, cap: str | None, summary: Row, manifest: Row) -> Step:
    flag = bool(manifest.get("file"))
    if manifest.get("matrix") or (cap and cap not in summary["caps"]):
        return Step(f"{purpose}, run its sweep again with a higher cap")
    if cap:
        return Step(f"{purpose}, run again with a higher cap", higher_cap(cap, summary["caps"][cap], flag=flag))
    # With no cap, a run is paced by a default budget. To give it a cap raises none, so it would only be read back.
    budget = higher_cap("max_calls", max(summary["calls"], UNCAPPED_ANSWERS), flag=flag)
    return Step(f"{purpose}, run again with a larger budget", budget + (" --fresh" if flag else ", fresh=True"))
