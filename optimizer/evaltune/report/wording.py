"""Figures, prices and values as people read them, the same on the terminal and in the reports."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

from rich.cells import cell_len, set_cell_size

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
# Within this share, two prices are about the same.
_SAME = 0.05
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


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table for a terminal, where some characters are twice as wide as others."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(set_cell_size, cells, widths)).rstrip() for cells in rows]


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


def stored_notice(stored_at: datetime | None) -> list[str]:
    """What stands before a result that was only read back."""
    if stored_at is None:
        return []
    return [
        f"This is a stored result from {stored_at.astimezone():%Y-%m-%d %H:%M %Z}. evaltune cannot see changes "
        "behind a URL or in installed libraries. To measure again, add --fresh."
    ]
