"""What a command that is not a run has paid."""

from dataclasses import dataclass
from typing import Any

from evaltune.gateway.accounts import billing_warnings
from evaltune.gateway.gateway import Gateway
from evaltune.report.spending import amounts
from evaltune.run.project import Project


@dataclass(frozen=True)
class Paid:
    calls: int
    # The model calls of the user's own program, one answer of which is one of `calls`.
    program_calls: int
    usd: float
    reused: dict[str, Any]
    # Models and targets whose calls are missing from `usd`.
    unpriced: list[str]
    # Such as that a ceiling was false, or that a cap was passed.
    billing_warnings: list[str]


def paid_by(gateway: Gateway, *projects: Project) -> dict[str, Any]:
    bill = gateway.ledger.total("paid", "open")
    unpriced = sorted({name for project in projects for name in project.catalog.unpriced})
    return {
        "calls": bill.calls,
        "program_calls": sum(gateway.ledger.nested_calls("paid", "open").values()),
        "usd": bill.usd,
        "reused": amounts(gateway.ledger.total("reused")),
        "unpriced": unpriced,
        "billing_warnings": billing_warnings(gateway.ledger),
    }
