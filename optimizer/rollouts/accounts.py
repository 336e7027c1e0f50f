"""Books every amount twice: in the budget, which decides, and in the ledger, which survives."""

from typing import NamedTuple

from optimizer.models.calls import FREE, Bill, Failure, Fault, Reply, Service
from optimizer.rollouts.budget import Budget, Spend
from optimizer.rollouts.errand import Errand
from optimizer.rollouts.ledger import Ledger, amounts_of, bill_of
from optimizer.rollouts.worker import Outcome

# No answer arrived, and the provider may have billed the call all the same.
_MAYBE_BILLED = (Fault.TIMEOUT, Fault.CUT, Fault.CRASH, Fault.INTERRUPTED)


class Reservation(NamedTuple):
    charge: int
    bill: Bill
    # Made by an earlier process, so the budget counts it as paid already.
    inherited: bool = False


class Attempt(NamedTuple):
    outcome: Outcome
    bill: Bill

    @property
    def reply(self) -> Reply | None:
        """None if the call should be tried again."""
        value, fault, message = self.outcome[:3]
        if fault not in (None, Fault.REJECTED):
            return None
        return Reply(value, Failure(fault.value, message) if fault else None, self.bill, self.outcome.seconds)


class Accounts:
    def __init__(self, ledger: Ledger, budget: Budget) -> None:
        self.ledger, self.budget = ledger, budget

    async def reserve(self, errand: Errand, worst: Bill, *, at_risk: bool = False) -> Reservation:
        """It is on disk after the ledger's next commit. Raises `CapReachedError`."""
        # A server that has billed more than the worst case once is expected to do so again.
        if dearest := self.ledger.recall(_dearest(errand.call.service)):
            worst = _at_least(worst, bill_of(dearest))
        await self.budget.reserve(Spend.of(worst), at_risk=at_risk)
        return Reservation(self.ledger.charge("open", errand.purpose, worst), worst)

    def settle(self, reservation: Reservation, service: Service, outcome: Outcome | None) -> Bill:
        """What the call counts as. With no outcome it was lost in flight, and keeps its reservation."""
        bill = worst = reservation.bill
        if outcome and outcome.fault not in _MAYBE_BILLED:
            # A rejection costs no money, but it is a call: a candidate that only gets 400s must run out.
            refused = Bill(calls=1) if outcome.fault == Fault.REJECTED else FREE
            bill = refused if outcome.fault else service.bill(outcome.value)
            self.ledger.settle(reservation.charge, bill)
        if bill.usd > worst.usd or bill.tokens > worst.tokens:
            known = self.ledger.recall(_dearest(service))
            self.ledger.remember(_dearest(service), amounts_of(_at_least(bill, bill_of(known) if known else FREE)))
        self._count(reservation, bill)
        return bill

    def release(self, reservation: Reservation) -> None:
        """For a call that was never sent."""
        self.ledger.settle(reservation.charge, FREE)
        self._count(reservation, FREE)

    def reuse(self, errand: Errand) -> Reply | None:
        """Another run's answer, at today's prices, which the user may have changed."""
        assert errand.key
        if (earlier := self.ledger.earlier_reply(errand.key)) is None:
            return None
        service = errand.call.service
        reply = Reply(earlier.value, None, service.bill(earlier.value), earlier.seconds)
        self.ledger.store(errand.key, reply)
        if service.billed:
            self.ledger.charge("reused", errand.purpose, reply.bill)
            self.budget.count_reused(Spend.of(reply.bill))
        return reply

    def itemize(self, errand: Errand, outcome: Outcome) -> None:
        """Notes the part of an answered call's price that went to reading tool results."""
        for tool, part in errand.call.service.tool_results(errand.call.payload, outcome.value).items():
            self.ledger.charge("tool_result", errand.purpose._replace(service=tool), part)

    def _count(self, reservation: Reservation, bill: Bill) -> None:
        if reservation.inherited:
            self.budget.charge(Spend.of(bill).plus(Spend.of(reservation.bill), -1))
        else:
            self.budget.settle(Spend.of(reservation.bill), Spend.of(bill))


def _dearest(service: Service) -> str:
    return f"dearest/{service.name}"


def _at_least(bill: Bill, other: Bill) -> Bill:
    usage = max(bill.usage, other.usage, key=sum)
    return Bill(bill.calls, usage, max(bill.usd, other.usd), max(bill.list_usd, other.list_usd))
