"""The money part of summary.json."""

from typing import Any

from evaltune.gateway.accounts import billing_warnings
from evaltune.gateway.ledger import Ledger
from evaltune.models.calls import Bill
from evaltune.report.wording import OTHER_STEPS


def spending(ledger: Ledger) -> dict[str, Any]:
    nested = ledger.nested_calls("paid", "open")
    return {
        **amounts(ledger.total("paid", "open")),
        # The model calls of the user's own program. In `calls`, as for `max_calls`, one answer of it is one call.
        "program_calls": sum(nested.values()),
        # Lost in flight. They are part of the totals, at their worst-case price.
        "unconfirmed": amounts(ledger.total("open")) | {"program_calls": sum(ledger.nested_calls("open").values())},
        "reused": amounts(ledger.total("reused")),
        "billing_warnings": billing_warnings(ledger),
        "cost_by": {
            **{
                column: {name: amounts(bill) for name, bill in ledger.totals_by(column).items()}
                for column in ("role", "phase", "tag")
            },
            "service": {
                name: amounts(bill) | {"program_calls": nested.get(name, 0)}
                for name, bill in ledger.totals_by("service").items()
            },
            "step": {name or OTHER_STEPS: amounts(bill) for name, bill in ledger.totals_by("step").items()},
            # What each tool's results cost as input, in the `calls` that read them.
            "tool_result": {
                name: amounts(bill) | {"estimate": True} for name, bill in ledger.totals_by("tool_result").items()
            },
        },
    }


def amounts(bill: Bill) -> dict[str, Any]:
    return {"calls": bill.calls, "usd": bill.usd, "list_usd": bill.list_usd, "tokens": bill.usage._asdict()}
