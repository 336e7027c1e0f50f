"""What the parts of one search share."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from evaltune.events import Events
from evaltune.gateway.ledger import Ledger
from evaltune.metrics.loss import Loss
from evaltune.rollouts.runner import Rollouts
from evaltune.search.planner import BudgetPlanner
from evaltune.spec.schema.search import SearchSpec
from evaltune.spec.splits import Splits


@dataclass(frozen=True)
class Context:
    spec: SearchSpec
    splits: Splits
    # The original's value on every path that the search can move.
    original: Mapping[str, Any]
    loss: Loss
    min_delta: float
    rollouts: Rollouts
    planner: BudgetPlanner
    ledger: Ledger
    events: Events
    # Takes a trial's id in the study storage, the cases that it has run, and its loss so far.
    report_batch: Callable[[int, int, float], Awaitable[None]]
    after_cycle: Callable[[int], Awaitable[None]]
