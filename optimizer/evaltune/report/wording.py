"""Results in plain sentences, the same on the terminal and in the reports."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

from evaltune.errors import counted

# The calls of a program whose prompt matches none of its steps.
OTHER_STEPS = "(other)"
OUTCOMES = {
    "lead": "new lead",
    "closer": "closer",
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
PROGRAM_CALLS_NOTE = "One answer of your program counts as one call. Its own model calls are counted only by model."
_LONGEST_VALUE, _MOST_GROUPS = 40, 5
# Within this share, two prices are about the same.
_SAME = 0.05
_CEILINGS = {
    "cost_max": "a case costs",
    "cost_per_correct_max": "a right answer costs",
    "latency_max_ms": "a case takes",
}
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


def abridged(text: str, most: int) -> str:
    """With its middle left out, because a conversation's end matters as much as its start."""
    if len(text) <= most + 50:
        return text
    return f"{text[: most // 2]} [… {len(text) - most:,} characters …] {text[-(most // 2) :]}"


def step_of(path: str) -> str | None:
    """The step that an axis belongs to."""
    return path.split(".")[1] if path.startswith("steps.") else None


def points(share: float) -> str:
    return f"{100 * share:+z.1f}"


def saved(share: float) -> str:
    return f"saves {share:z.0%}"


def shown_value(value: Any, path: str = "") -> str:
    """A knob's value, a text or a list of demos, as people read it."""
    if value is None and step_of(path):
        return "the program's own"
    if isinstance(value, list) and all(isinstance(v, dict) and v.keys() == {"input", "output"} for v in value):
        return "\n\n".join(f"{demo['input']}\n→ {demo['output']}" for demo in value)
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def stop_sentence(reason: str) -> str:
    return f"The search stopped because {_STOPS.get(reason, f'it reached {reason}')}."


def dollars(usd: float) -> str:
    return f"${usd:,.2f}" if usd >= 0.1 or not usd else f"${Decimal(f'{usd:.2g}'):f}"


def duration(milliseconds: float) -> str:
    return f"{milliseconds / 1000:,.1f} s" if milliseconds >= 1000 else f"{milliseconds:.0f} ms"


def gain_with_interval(result: Mapping[str, Any]) -> str:
    return f"{points(result['gain'])} points (95% interval {points(result['low'])} to {points(result['high'])})"


def all_calls(bill: Mapping[str, Any]) -> int:
    """With those that the user's program made."""
    return int(bill["calls"] + bill.get("program_calls", 0))


def cost_sentence(result: Mapping[str, Any]) -> str:
    sentence = f"It took {counted(result['calls'], 'call')}"
    if unpriced := result.get("unpriced"):
        sentence += (
            f" and {dollars(result['usd'])}" * bool(result["usd"]) + f" (no price is known for {', '.join(unpriced)})"
        )
    else:
        sentence += f" and {dollars(result['usd'])}"
    if nested := result.get("program_calls"):
        sentence += f", with your program's {counted(nested, 'model call')}"
    if reused := result["reused"]["calls"]:
        sentence += f", and reused {counted(reused, 'answer')} paid for before (--fresh asks again)"
    carried = result.get("carried") or {}
    if carried.get("calls") or carried.get("usd"):
        spent = counted(int(carried["calls"]), "call") + f" and {dollars(carried['usd'])}" * bool(carried["usd"])
        sentence += f". Earlier runs under the same cap took {spent}"
    return " ".join([f"{sentence}.", *result.get("billing_warnings", ())])


def lacks_price(side: Mapping[str, Any], unpriced: Collection[str]) -> bool:
    """Whether a step of the user's program is missing from the price of a case."""
    return any(model in unpriced for step in side.get("steps", {}).values() for model in step["models"])


def case_cost_sentences(per_case: Mapping[str, Any], unpriced: Collection[str] = ()) -> list[str]:
    """The price of a case, or its tokens where no price is known, and its latency if that clearly changed."""
    before, after = (
        side | {"usd": 0} if side and lacks_price(side, unpriced) else side
        for side in (per_case["original"], per_case["lead"])
    )
    if not after:
        if before["usd"]:
            return [f"A case costs {dollars(before['usd'])}."]
        return [f"A case uses {_tokens(before['tokens'])}."] * bool(before["tokens"])
    found = []
    if before["usd"] and after["usd"]:
        ratio = ratio_words(before["usd"], after["usd"])
        found.append(f"costs {dollars(after['usd'])}, {ratio} the original's {dollars(before['usd'])}")
    elif after["usd"]:
        found.append(f"costs {dollars(after['usd'])}, where the original is free or has no known price")
    elif before["usd"]:
        found.append(f"is free or has no known price, where the original's costs {dollars(before['usd'])}")
    if not (before["usd"] and after["usd"]) and before["tokens"] and after["tokens"]:
        ratio = ratio_words(before["tokens"], after["tokens"], "many")
        found.append(f"uses {_tokens(after['tokens'])}, {ratio} the original's {before['tokens']:,.0f}")
    if per_case["latency_changed"]:
        then, now = before["latency_ms"], after["latency_ms"]
        # A ratio to next to nothing is the clock's.
        ratio = ratio_words(then, now, "long", "longer") if then >= 1 else "against"
        found.append(f"takes {duration(now)}, {ratio} the original's {duration(then)}")
    return [f"With the lead, a case {clause}." for clause in found]


def _tokens(mean: float) -> str:
    return counted(round(mean), "token")


def ratio_words(before: float, after: float, much: str = "much", more: str = "more") -> str:
    ratio = after / before
    if ratio >= 2:
        return f"{round(ratio, 1 if ratio < 10 else None):,g} times as {much} as"
    if abs(ratio - 1) < _SAME:
        return "about the same as"
    return f"{ratio - 1:.0%} {more} than" if ratio > 1 else f"{min(0.99, 1 - ratio):.0%} less than"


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


_EXPENSES = {"cost": "usd_per_case", "latency": "latency_ms"}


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
