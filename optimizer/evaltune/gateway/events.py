"""The events that carry the gateway's own objects, which `evaltune.events` lies too low to import."""

from collections.abc import Sequence

from evaltune.events import DetailEvent, Json, named
from evaltune.gateway.connections import Outcome
from evaltune.gateway.pending import Scope
from evaltune.models.calls import Bill, Call


@named("call")
class CallAttempted(DetailEvent):
    call: Call
    scope: Scope
    outcome: Outcome
    bill: Bill
    workers: int


@named("rollout")
class RolloutCompleted(DetailEvent):
    scope: Scope
    started: float
    done: int
    of: int


@named("settled")
class CallsSettled(DetailEvent):
    """No call is left. `paid` has the final totals, with the calls that were lost in flight."""

    paid: Sequence[Json]
