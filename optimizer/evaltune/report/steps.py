"""The model calls of the user's own program: what each step costs, and how a case's steps differ between two agents."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any, NamedTuple

from evaltune.agents.answer import Step
from evaltune.errors import counted
from evaltune.metrics.scored import Scored, steps_of
from evaltune.report.wording import OTHER_STEPS, dollars, step_of

Row = dict[str, Any]

# Of a program that loops, the page shows the first calls and the last.
_MOST_CALLS = 24
# The characters of all steps on a page, and the most that one text takes of them.
_PAGE_CHARS, LONGEST_TEXT = 400_000, 1200
_TEXTS = ("prompt", "input", "reply", "tool_calls", "error")


def per_step(scores: Sequence[Scored]) -> dict[str, Row]:
    """What each step takes of one answer on average, in the order in which the program first made them."""
    calls: dict[str, list[Step]] = defaultdict(list)
    for scored in scores:
        for step in steps_of(scored):
            calls[step.name or OTHER_STEPS].append(step)
    return {
        name: {
            "models": [model for model, _ in Counter(step.model for step in steps).most_common()],
            "calls": len(steps) / len(scores),
            "usd": sum(step.usd for step in steps) / len(scores),
            "tokens": sum(step.tokens for step in steps) / len(scores),
            "latency_ms": 1000 * sum(step.seconds for step in steps) / len(scores),
        }
        for name, steps in calls.items()
    }


class StepCost(NamedTuple):
    name: str
    # Rows of `per_step`, and one of `cost_by`. None where there was no such call.
    original: Row | None
    lead: Row | None
    run: Row | None


def step_costs(spending: Mapping[str, Any]) -> list[StepCost]:
    sides = spending.get("per_case") or {}
    columns = [(sides.get(who) or {}).get("steps", {}) for who in ("original", "lead")]
    columns.append(spending["cost_by"].get("step", {}))
    names = dict.fromkeys(name for column in columns for name in column)
    return [StepCost(name, *(column.get(name) for column in columns)) for name in names]


def step_price(step: Mapping[str, Any], unpriced: Collection[str]) -> str:
    """Of one call, or of a step's calls in a case. With no price under a `cost_max`, or a free model, its tokens."""
    if any(name in unpriced for name in step.get("models") or [step["model"]]):
        return "unknown"
    return counted(round(step["tokens"]), "token") if step["tokens"] and not step["usd"] else dollars(step["usd"])


def step_spend(bill: Mapping[str, Any] | None) -> str:
    """With no price, its tokens."""
    tokens = bill and not bill["usd"] and sum(bill["tokens"].values())
    return counted(tokens, "token") if tokens else dollars(bill["usd"] if bill else 0)


@dataclass(frozen=True)
class CallPair:
    """One call as the original and the lead made it. A side that made no such call is None."""

    original: Row | None
    lead: Row | None
    # Whether the lead's change is in this step. Later steps can then differ because of it.
    changed: bool = False

    @property
    def sides(self) -> list[Row]:
        return [side for side in (self.original, self.lead) if side]

    def differs_in(self, *fields: str) -> bool:
        return any(self.sides[0][field] != self.sides[-1][field] for field in fields)

    @property
    def is_same(self) -> bool:
        return len(self.sides) == 2 and not self.differs_in("model", *_TEXTS)

    @property
    def size(self) -> int:
        """About how many characters the page takes for it."""
        texts = {(field, str(side[field])) for side in self.sides for field in _TEXTS}
        return sum(100 + min(LONGEST_TEXT, len(text)) for _, text in texts)


class CaseSteps(NamedTuple):
    # A row of steps.jsonl.
    case: Row
    first: list[CallPair]
    left_out: int
    last: list[CallPair]


def case_steps(rows: Sequence[Row], patch: Mapping[str, Any]) -> list[CaseSteps]:
    """As many of the first rows as fit on a page."""
    tuned, found, room = {name for path in patch if (name := step_of(path))}, [], _PAGE_CHARS
    for row in rows:
        calls = list(_side_by_side(row["original"]["steps"], row["lead"]["steps"] if row["lead"] else [], tuned))
        left_out = max(0, len(calls) - _MOST_CALLS)
        cut = _MOST_CALLS // 2
        first, last = calls[:cut], calls[cut + left_out :]
        if (room := room - sum(call.size for call in first + last)) < 0:
            break
        found.append(CaseSteps(row, first, left_out, last))
    return found


def _side_by_side(before: Sequence[Row], after: Sequence[Row], tuned: Collection[str]) -> Iterator[CallPair]:
    old_names, new_names = ([step["name"] for step in side] for side in (before, after))
    matcher = SequenceMatcher(None, old_names, new_names, autojunk=False)
    same_so_far = True
    for tag, a, b, c, d in matcher.get_opcodes():
        sides = before[a:b], after[c:d]
        for old, new in zip(*sides, strict=True) if tag == "equal" else _apart(*sides):
            pair = CallPair(old, new)
            # A change under `params` names no step. It shows in the first call that differs.
            first_to_differ = same_so_far and not tuned and pair.differs_in("prompt", "model")
            yield CallPair(old, new, first_to_differ or bool(new and new["name"] in tuned))
            same_so_far &= pair.is_same


def _apart(before: Sequence[Row], after: Sequence[Row]) -> list[tuple[Row | None, Row | None]]:
    return [*zip_longest(before, ()), *zip_longest((), after)]
