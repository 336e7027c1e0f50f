"""What a service has billed above the worst case that was reserved for it."""

import math
from typing import NamedTuple

from evaltune.gateway.budget import Spend
from evaltune.gateway.ledger import Ledger, amounts_of, bill_of
from evaltune.models.calls import Bill, Service

# So many equal bills, with no other, are a flat price and need no headroom.
_FLAT = 3
_PREFIX = "overrun/"


class Overrun(NamedTuple):
    highest: Bill
    # How many bills were equal to it. 0 once they have differed.
    repeats: int


class Overruns:
    """Kept in the ledger, so that a resume knows them too."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        stored = ledger.recall_all(_PREFIX).items()
        self._seen = {name: Overrun(bill_of(amounts), repeats) for name, (amounts, repeats) in stored}

    def __bool__(self) -> bool:
        return bool(self._seen)

    def worst_case(self, service: Service, stated: Bill) -> Bill:
        if not (seen := self._seen.get(service.name)):
            return stated
        worst = _at_least(stated, seen.highest)
        # Once a limit was seen to be false, the highest bill so far is no limit either, so twice that is reserved.
        return worst if seen.repeats >= _FLAT else worst.plus(worst._replace(calls=0))

    def note(self, service: Service, stated: Bill, bill: Bill, caps: Spend) -> str | None:
        """A warning, the first time. A worst case of 0 that no cap relies on only means that none was stated."""
        usd = exceeds(bill.usd, stated.usd) and (stated.usd or math.isfinite(caps.usd))
        tokens = bill.tokens > stated.tokens > 0
        # With no such cap, a program's request is sent as it is, and may have no limit at all.
        if not (usd or tokens) or (service.is_nested and math.isinf(min(caps.usd, caps.tokens))):
            return None
        seen = self._seen.get(service.name)
        if seen is None:
            now = Overrun(bill, 1)
        else:
            same = seen.repeats and (bill.usd, bill.tokens) == (seen.highest.usd, seen.highest.tokens)
            now = Overrun(_at_least(bill, seen.highest), seen.repeats + 1 if same else 0)
        self._seen[service.name] = now
        if now != seen:
            self._ledger.remember(_PREFIX + service.name, [amounts_of(now.highest), now.repeats])
        if seen:
            return None
        if usd:
            billed, limit, key = f"${bill.usd:.4g}", f"${stated.usd:.4g}", "cost_max"
        else:
            billed, limit, key = f"{bill.tokens:,} tokens", f"{stated.tokens:,}", "tokens_max"
        which, advice = (
            ("the request's worst case", "")
            if service.portable or service.is_nested
            else (f"its {key}", f" Raise {key}.")
        )
        return (
            f"{service.name} billed {billed} for one call, and {which} is {limit}. "
            f"Later calls reserve up to twice the highest bill so far.{advice}"
        )


def exceeds(amount: float, limit: float) -> bool:
    """By more than a rounding error."""
    return amount > limit and not math.isclose(amount, limit)


def _at_least(bill: Bill, other: Bill) -> Bill:
    usage = max(bill.usage, other.usage, key=sum)
    return Bill(bill.calls, usage, max(bill.usd, other.usd), max(bill.list_usd, other.list_usd))
