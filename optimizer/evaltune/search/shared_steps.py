"""What two candidates' answers to one case have in common. A model call that both make is paid for once."""

from collections.abc import Sequence

from evaltune.metrics.scored import Pair, Scored
from evaltune.models.calls import Bill


def shared_share(pairs: Sequence[Pair]) -> float:
    """Of the bill of `after`, judges included."""
    whole = sum(after.bill.usd for _, after in pairs)
    return 1 - sum(own_bill(*pair).usd for pair in pairs) / whole if whole else 0.0


def own_bill(before: Scored, after: Scored) -> Bill:
    """The bill of `after`, less the dollars of the steps that `before` has paid for."""
    # A step holds its latency, so a call that was made again never equals the first one.
    paid = {step for answer in before.answers for step in answer.steps}
    shared = sum(step.usd for answer in after.answers for step in answer.steps if step in paid)
    if not (shared and after.agent_bill.list_usd):
        return after.bill
    # Steps have list prices, and the bill may have discounts.
    saved = after.agent_bill.usd * min(1.0, shared / after.agent_bill.list_usd)
    return after.bill._replace(usd=after.bill.usd - saved)
