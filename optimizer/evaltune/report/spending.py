"""The money part of summary.json."""

from typing import Any

from evaltune.gateway.accounts import billing_warnings
from evaltune.gateway.ledger import Ledger
from evaltune.models.calls import Bill


def spending(ledger: Ledger) -> dict[str, Any]:
    paid = ledger.total("paid", "open")
    return {
        **amounts(paid),
        # Lost in flight. They are part of the totals, at their worst-case price.
        "unconfirmed": amounts(ledger.total("open")),
        "reused": amounts(ledger.total("reused")),
        "billing_warnings": billing_warnings(ledger),
        "cost_by": {
            **{
                column: {name: amounts(bill) for name, bill in ledger.totals_by(column).items()}
                for column in ("role", "service", "phase", "tag")
            },
            # What each tool's results cost as input, in the `calls` that read them.
            "tool_result": {
                name: amounts(bill) | {"estimate": True} for name, bill in ledger.totals_by("tool_result").items()
            },
        },
    }


def amounts(bill: Bill) -> dict[str, Any]:
    return {"calls": bill.calls, "usd": bill.usd, "list_usd": bill.list_usd, "tokens": bill.usage._asdict()}
