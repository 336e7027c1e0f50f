"""Results in plain sentences, the same on the terminal and in the reports."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from optimizer.errors import counted

OUTCOMES = {
    "lead": "new lead",
    "dropped": "dropped",
    "over_ceiling": "over ceiling",
    "skipped": "skipped",
    "cut_short": "cut short",
}
LEAD_HOMES = {
    "improved": "The lead against the original. It is in best.yaml.",
    "unproven": "The lead against the original. It is in candidate.yaml, and not in best.yaml.",
    "unfinished": "The lead so far against the original. It is not in best.yaml.",
}
# The keys of `cost_by`.
COST_GROUPS = {
    "role": "role",
    "phase": "phase",
    "service": "model",
    "tag": "case tag",
    "tool_result": "tool result (estimated)",
}
_LONGEST_VALUE = 40
_STOPS = {
    "no_move": "a whole cycle left the lead where it was",
    "no_progress": "the last cycles gained too little",
    "max_cycles": "it reached its last cycle",
    "plateau": "validation stopped improving",
    "target_loss": "it reached the target loss",
}


def printable(text: str) -> str:
    """One line that cannot steer a terminal, whoever wrote it."""
    return "".join(char if char.isprintable() else " " for char in text)


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def points(share: float) -> str:
    return f"{100 * share:+z.1f}"


def shown_value(value: Any) -> str:
    """A knob's value, a text or a list of demos, as people read it."""
    if isinstance(value, list) and all(isinstance(v, dict) and v.keys() == {"input", "output"} for v in value):
        return "\n\n".join(f"{demo['input']}\n→ {demo['output']}" for demo in value)
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def stop_sentence(reason: str) -> str:
    return f"The search stopped because {_STOPS.get(reason, f'it reached {reason}')}."


def dollars(usd: float) -> str:
    return f"${usd:,.2f}" if usd >= 0.1 or not usd else f"${usd:.2g}" if usd >= 1e-4 else f"${usd:.6f}"


def gain_with_interval(result: Mapping[str, Any]) -> str:
    return f"{points(result['gain'])} points (95% interval {points(result['low'])} to {points(result['high'])})"


def cost_sentence(result: Mapping[str, Any]) -> str:
    sentence = f"It took {counted(result['calls'], 'call')}"
    if unpriced := result.get("unpriced"):
        sentence += (
            f" and {dollars(result['usd'])}" * bool(result["usd"]) + f" (no price is known for {', '.join(unpriced)})"
        )
    else:
        sentence += f" and {dollars(result['usd'])}"
    if reused := result["reused"]["calls"]:
        sentence += f", and reused {counted(reused, 'answer')} paid for before (--fresh asks again)"
    return sentence + "."


def stored_notice(stored_at: datetime | None) -> list[str]:
    """What stands before a result that was only read back."""
    if stored_at is None:
        return []
    return [
        f"This is a stored result from {stored_at.astimezone():%Y-%m-%d %H:%M %Z}. evaltune cannot see changes "
        "behind a URL or in installed libraries. To measure again, add --fresh."
    ]


def verdict_sentence(summary: Mapping[str, Any]) -> str:
    test = summary["test"]
    tested = (
        f" On {counted(test['cases'], 'test case')} the gain is {gain_with_interval(test)}." if test["cases"] else ""
    )
    if summary["verdict"] == "unchanged":
        why = "nothing that was tried beat the original" if summary["trials"] else "the search ended before any trial"
        return f"Unchanged: {why}."
    if summary["rule"] == "raw":
        train = summary["losses"]["train"]
        return (
            f"Improved by the raw rule: loss {train['original']:.3f} to {train['lead']:.3f}. "
            "Nothing was proved, because the same cases chose the change and scored it."
        )
    if summary["verdict"] == "unproven":
        return f"Unproven: {_why_unproven(summary)}, so best.yaml is the original.{tested}"
    if summary["goal"] == "quality":
        return f"Improved: the gain was proven on {counted(summary['validation']['cases'], 'validation case')}.{tested}"
    before, after = (summary["validation"][who][_EXPENSES[summary["goal"]]] for who in ("original", "lead"))
    return (
        f"Improved: {summary['goal']} is {1 - after / before:.0%} lower, and quality was proven to be within "
        f"{100 * summary['tolerance']:g} points of the original's.{tested}"
    )


def remarks(summary: Mapping[str, Any]) -> list[str]:
    """What a reader must know beside the verdict."""
    found = []
    if summary["verdict"] != "unchanged":
        found += _drops(summary)
    test = summary["test"]
    if summary["verdict"] == "improved" and summary["goal"] == "quality" and test["cases"] and test["low"] <= 0:
        found.append("The proof rests on validation. The test cases alone do not confirm the gain.")
    if summary["quarantined"]:
        found.append("Quarantined as overfitted: a lead gained far more on train than on validation.")
    if cases := summary["cases_to_settle"]:
        found.append(f"A suite of about {counted(cases, 'case')}, with the budget to score them, would settle it.")
    if pasted := summary["pasted_cases"]:
        names = ", ".join(pasted[:5]) + ", …" * (len(pasted) > 5)
        found.append(f"The lead's text has the input of {counted(len(pasted), 'train case')} pasted into it: {names}.")
    if seen := summary["held_out_seen"]:
        found.append(
            f"{counted(seen, 'earlier run has', 'earlier runs have')} seen some of these held-out cases. "
            "Each such run is one more chance of luck."
        )
    if lost := summary["unconfirmed"]["calls"]:
        found.append(f"The worst-case price counts for {counted(lost, 'call')} that crashed or got no reply.")
    return found


def sweep_remarks(manifest: Mapping[str, Any]) -> list[str]:
    """In a sweep, "the original" is not the user's file, and best.yaml holds more than the proven change."""
    values = ", ".join(
        f"{'.'.join(map(str, location))} to {clipped(printable(shown_value(value)), _LONGEST_VALUE)}"
        for location, value in manifest["matrix"]
    )
    return [f"The sweep set {values}, in the original and the lead alike, and so in best.yaml."] if values else []


def _drops(summary: Mapping[str, Any]) -> list[str]:
    """A metric that clearly fell, which a better loss would hide. Test speaks before validation."""
    fallen = {
        name: f"{name} fell on {split}: {gain_with_interval(change)}."
        for split, changes in summary["metric_changes"].items()
        for name, change in changes.items()
        if change["high"] is not None and change["high"] < 0
    }
    return [f"The metric {sentence}" for sentence in fallen.values()]


_EXPENSES = {"cost": "usd_per_case", "latency": "latency_ms"}


def _why_unproven(summary: Mapping[str, Any]) -> str:
    validation = summary["validation"]
    if validation is None:
        return "the budget ran out before the lead could be tested"
    if red := [guard["name"] for guard in validation["guards"] if guard["red"]]:
        return f"the lead has a red guard ({', '.join(red)})"
    found = f"on {counted(validation['cases'], 'validation case')} the lead's gain is {gain_with_interval(validation)}"
    if summary["goal"] != "quality" or validation["low"] <= 0:
        return found
    if validation["p_value"] <= validation["alpha"]:
        return f"{found}, which does not exceed min_delta ({points(summary['min_delta'])})"
    return f"{found}, with p = {validation['p_value']:.2g} against a level of {validation['alpha']:.3g}"
