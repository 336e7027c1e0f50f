"""A run's verdict in plain sentences, with what fell and how far to trust it."""

from collections.abc import Mapping, Sequence
from typing import Any

from evaltune.errors import counted
from evaltune.report.wording import (
    OTHER_STEPS,
    all_calls,
    case_cost_sentences,
    clipped,
    dollars,
    duration,
    gain_with_interval,
    points,
    printable,
    shown_value,
)

_LONGEST_VALUE, _MOST_GROUPS = 40, 5
_EXPENSES = {"cost": "usd_per_case", "latency": "latency_ms"}
_CEILINGS = {
    "cost_max": "a case costs",
    "cost_per_correct_max": "a right answer costs",
    "latency_max_ms": "a case takes",
}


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
    """What a reader must know beside the verdict: what fell, what a case costs, and how far to trust it."""
    return [printable(line) for line in (*_falls(summary), *case_costs(summary), *_cautions(summary))]


def case_costs(summary: Mapping[str, Any]) -> list[str]:
    if per_case := summary.get("per_case"):
        return case_cost_sentences(per_case, summary.get("unpriced", ()))
    if not (look := summary["validation"]):
        return []
    # An older summary has only the price.
    sides = {who: {"usd": look[who]["usd_per_case"], "tokens": 0} for who in ("original", "lead")}
    return case_cost_sentences(sides | {"latency_changed": False})


def _cautions(summary: Mapping[str, Any]) -> list[str]:
    found = []
    test = summary["test"]
    if summary["verdict"] == "improved" and summary["goal"] == "quality" and test["cases"] and test["low"] <= 0:
        found.append("The proof rests on validation. The test cases alone do not confirm the gain.")
    if summary["quarantined"]:
        found.append("Quarantined as overfitted: a lead gained far more on train than on validation.")
    if pasted := summary["pasted_cases"]:
        names = ", ".join(pasted[:5]) + ", …" * (len(pasted) > 5)
        found.append(f"The lead's text has the input of {counted(len(pasted), 'train case')} pasted into it: {names}.")
    if suspects := summary.get("suspect_labels"):
        found.append(suspects_sentence(len(suspects)))
    if seen := summary["held_out_seen"]:
        found.append(
            f"{counted(seen, 'earlier run has', 'earlier runs have')} seen some of these held-out cases. "
            "Each such run is one more chance of luck."
        )
    by_step = summary.get("cost_by", {}).get("step", {})
    others = by_step.get(OTHER_STEPS) if len(by_step) > 1 else None
    # Embeddings have no prompt to tune, and no output.
    if summary["verdict"] != "improved" and others and others["tokens"]["output"]:
        found.append(
            f"{counted(others['calls'], 'model call')} matched no step, and could not be tuned. "
            "To tune such a prompt, add it under `steps` and `axes`."
        )
    if lost := all_calls(summary["unconfirmed"]):
        found.append(f"The worst-case price counts for {counted(lost, 'call')} that crashed or got no reply.")
    return found


def suspects_sentence(count: int) -> str:
    return (
        f"On {counted(count, 'train case')}, nearly every candidate agrees against the ground truth, "
        "which may be wrong. They are listed in suspect_labels.jsonl."
    )


def sweep_remarks(manifest: Mapping[str, Any]) -> list[str]:
    """In a sweep, "the original" is not the user's file, and best.yaml holds more than the proven change."""
    values = ", ".join(
        f"{'.'.join(map(str, location))} to {_short(shown_value(value))}" for location, value in manifest["matrix"]
    )
    return [f"The sweep set {values}, in the original and the lead alike, and so in best.yaml."] if values else []


def _falls(summary: Mapping[str, Any]) -> list[str]:
    """What clearly fell, which a better loss would hide. For a metric, test speaks before validation."""
    # Only validation's guards decide, and one that is red on test alone is told all the same.
    guards = {g["name"]: g for split in ("test", "validation") for g in red_guards(summary[split] or {})}
    decided = {guard["name"] for guard in red_guards(summary["validation"] or {})}
    harms = harm_sentences(
        [{**guard, "only_on_test": name not in decided} for name, guard in guards.items()], summary.get("fell", ())
    )
    fallen = {
        name: f"{name} fell on {split}: {gain_with_interval(change)}."
        for split, changes in summary["metric_changes"].items()
        for name, change in changes.items()
        if change["high"] is not None and change["high"] < 0
    }
    return harms + [f"The metric {sentence}" for sentence in fallen.values()]


def _why_unproven(summary: Mapping[str, Any]) -> str:
    validation = summary["validation"]
    if validation is None:
        return "the budget ran out before the lead could be tested"
    if red := [_short(guard["name"]) for guard in red_guards(validation)]:
        return f"the lead has a red guard ({', '.join(red[:_MOST_GROUPS])}{', …' * (len(red) > _MOST_GROUPS)})"
    found = f"on {counted(validation['cases'], 'validation case')} the lead's gain is {gain_with_interval(validation)}"
    if summary["goal"] != "quality" or validation["low"] <= 0:
        return found
    if validation["p_value"] <= validation["alpha"]:
        return f"{found}, which does not exceed min_delta ({points(summary['min_delta'])})"
    return f"{found}, with p = {validation['p_value']:.2g} against a level of {validation['alpha']:.3g}"


def red_guards(evidence: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [guard for guard in evidence.get("guards", ()) if guard["red"]]


def harm_sentences(guards: Sequence[Mapping[str, Any]], fallen: Sequence[Mapping[str, Any]]) -> list[str]:
    """For red guards, and for the labels and tags that fell without one."""
    named = {guard["name"] for guard in guards}
    groups = [
        f"Cases with {_group(group['name'])} fell from {100 * group['before']:.0f} to {100 * group['after']:.0f} "
        f"points, on {counted(group['cases'], 'case')}."
        for group in fallen
        if group["name"] not in named
    ]
    found = [*map(_guard_sentence, guards), *groups]
    rest = len(found) - _MOST_GROUPS
    return found if rest < 2 else [*found[:_MOST_GROUPS], f"{rest} more labels, tags or guards fell."]


def _guard_sentence(guard: Mapping[str, Any]) -> str:
    where = ", on test only" * guard.get("only_on_test", False)
    return f"Red guard {_short(guard['name'])}{where}: {_guard_clause(guard)}."


def _guard_clause(guard: Mapping[str, Any]) -> str:
    name, before, after = guard["name"], guard["before"], guard["after"]
    kind, _, detail = name.partition(":")
    if name in _CEILINGS:
        shown = duration if name == "latency_max_ms" else dollars
        return f"{_CEILINGS[name]} {shown(after)}, over the ceiling of {shown(guard['ceiling'])}"
    if kind in ("label", "tag"):
        score = "F1" if kind == "label" else "score"
        return f"the {score} of {_group(name)} fell from {100 * before:.0f} to {100 * after:.0f} points"
    cases = {
        "failed_cases": "failed cases",
        "failure": f"cases that fail as {detail}",
        "grounding": "ungrounded answers",
    }
    if kind in cases:
        return f"{cases[kind]} rose from {before:.0%} to {after:.0%}"
    return f"it went from {before:.4g} to {after:.4g}"


def _group(name: str) -> str:
    kind, _, value = name.partition(":")
    return f'the {kind} "{_short(value)}"'


def _short(text: str) -> str:
    return clipped(printable(text), _LONGEST_VALUE)
