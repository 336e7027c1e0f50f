"""Books every amount twice: in the budget, which decides, and in the ledger, which survives."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from evaltune.gateway.budget import NOTHING, Budget, Nesting, Spend
from evaltune.gateway.connections import Outcome
from evaltune.gateway.ledger import Ledger
from evaltune.gateway.overruns import Overruns, exceeds
from evaltune.gateway.pending import PendingCall
from evaltune.models import format_1
from evaltune.models.calls import FREE, Bill, Call, Failure, Fault, Reply, Service

# No answer arrived, and the provider may have billed the call all the same.
_MAYBE_BILLED = (Fault.TIMEOUT, Fault.CUT, Fault.CRASH, Fault.ERROR_REPLY, Fault.INTERRUPTED)
# After an overrun, the share of what is left that calls in flight may hold. Near a cap, they go one at a time.
_MOST_IN_FLIGHT = 0.25
_IN_FLIGHT, _WARNING = "in_flight", "warning/"


class Reservation(NamedTuple):
    charge: int
    bill: Bill
    # The worst case that the service gave, which `bill` exceeds after an overrun.
    stated: Bill
    # Made by an earlier process, so the budget counts it as paid already.
    inherited: bool = False
    nesting: Nesting = None


class CallAttempt(NamedTuple):
    outcome: Outcome
    bill: Bill
    # None if the call should be tried again.
    reply: Reply | None

    @classmethod
    def of(cls, outcome: Outcome, bill: Bill, nested: Bill = FREE) -> "CallAttempt":
        """`bill` is what the call itself was charged. Its reply shows the whole price."""
        if (fault := outcome.fault) not in (None, Fault.REJECTED):
            return cls(outcome, bill, None)
        failure = Failure(fault.value, outcome.message) if fault else None
        whole = bill if nested is FREE else bill.plus(nested)
        return cls(outcome, bill, Reply(outcome.value, failure, whole, outcome.seconds))


class Accounts:
    def __init__(self, ledger: Ledger, budget: Budget) -> None:
        self.ledger, self.budget = ledger, budget
        # Calls that were in flight when the last process ended.
        self.lost_before: int = ledger.recall(_IN_FLIGHT) or 0
        self._overruns = Overruns(ledger)
        # Each call in flight, by its charge: its service and its stated worst case.
        self._in_flight: dict[int, tuple[Service, Bill]] = {}
        self._abandoned = 0
        self._settled, self._queues = asyncio.Event(), (asyncio.Lock(), asyncio.Lock())
        self._new_warnings: dict[str, str] = {}

    async def reserve(self, pending: PendingCall, stated: Bill, *, at_risk: bool = False) -> Reservation:
        """It is on disk after the ledger's next commit. Raises `CapReachedError`."""
        service = pending.call.service
        nesting: Nesting = "inner" if service.is_nested else "outer" if service.has_nested_calls else None
        while True:
            if self._overruns and at_risk:
                await self._wait_for_room(service, stated)
            worst = self._overruns.worst_case(service, stated)
            await self.budget.reserve(Spend.of(worst), at_risk=at_risk, nesting=nesting)
            # A higher bill may have come in while it waited.
            if worst == self._overruns.worst_case(service, stated) and not (at_risk and self._is_full(service, stated)):
                break
            self.budget.settle(Spend.of(worst), NOTHING, nesting)
        charge = self.ledger.charge("open", pending.purpose, worst)
        if at_risk:
            self._in_flight[charge] = service, stated
            self._note_in_flight()
        return Reservation(charge, worst, stated, nesting=nesting)

    def settle(self, reservation: Reservation, service: Service, outcome: Outcome | None) -> Bill:
        """What the call counts as. With no outcome it was lost in flight, and keeps its reservation."""
        bill = reservation.bill
        if outcome and (outcome.value or outcome.fault not in _MAYBE_BILLED):
            # A rejection costs no money, but it is a call: a candidate that only gets 400s must run out.
            refused = Bill(calls=reservation.stated.calls) if outcome.fault == Fault.REJECTED else FREE
            bill = refused if outcome.fault and not outcome.value else service.bill(outcome.value)
            self.ledger.settle(reservation.charge, bill)
            if warning := self._overruns.note(service, reservation.stated, bill, self.budget.caps):
                self.warn(f"overrun/{service.name}", warning)
        self._count(reservation, bill, lost=outcome is None)
        if self._overruns:
            self._warn_of_passed_caps()
        return bill

    def warn(self, topic: str, message: str) -> None:
        """Keeps the latest message on a topic for the result."""
        if self.ledger.recall(_WARNING + topic) != message:
            self.ledger.remember(_WARNING + topic, message)
            self._new_warnings[topic] = message

    def take_warnings(self) -> list[str]:
        """Those that are new. While calls are in flight, the amount by which a cap was passed is not final."""
        topics = [topic for topic in self._new_warnings if not (topic.startswith("max_") and self._in_flight)]
        return [self._new_warnings.pop(topic) for topic in topics]

    def release(self, reservation: Reservation) -> None:
        """For a call that was never sent."""
        self.ledger.settle(reservation.charge, FREE)
        self._count(reservation, FREE)

    def reuse(self, pending: PendingCall, sources: Sequence[Path] | None) -> Reply | None:
        """Another run's answer, at today's prices, which the user may have changed."""
        assert pending.key
        if (earlier := self._earlier_reply(pending.key, pending, sources)) is None:
            return None
        service = pending.call.service
        bill = service.bill(earlier.value)
        reply = Reply(earlier.value, None, bill.plus(nested_bill(service, earlier.value)), earlier.seconds)
        self.ledger.store(pending.key, reply)
        for nested in service.nested_answers(earlier.value):
            if nested.key not in self.ledger:
                self.reuse(PendingCall(nested.key, Call(nested.service, {}, pending.call.role), pending.scope), None)
        if service.billed:
            self.ledger.charge("reused", pending.purpose, bill)
            self.budget.count_reused(Spend.of(bill))
        return reply

    def itemize(self, pending: PendingCall, outcome: Outcome, bill: Bill) -> None:
        """Notes an answered call's step, and the part of its price that went to reading tool results."""
        if (step := pending.call.step) is not None:
            self.ledger.charge("step", pending.purpose._replace(service=step), bill._replace(calls=1))
        for tool, part in pending.call.service.tool_results(pending.call.payload, outcome.value).items():
            self.ledger.charge("tool_result", pending.purpose._replace(service=tool), part)

    def _earlier_reply(self, key: str, pending: PendingCall, sources: Sequence[Path] | None) -> Reply | None:
        found = self.ledger.earlier_reply(key, sources)
        if not self.ledger.format_1:
            return found
        # The plainest calls have the key that they had in format 1.
        found = found or self.ledger.format_1_reply(key, format_1.old_keys(pending.call, pending.scope.salt))
        return found and Reply(format_1.new_value(pending.call, found.value), seconds=found.seconds)

    async def _wait_for_room(self, service: Service, stated: Bill) -> None:
        async with self._queues[service.is_nested]:
            while self._is_full(service, stated):
                self._settled.clear()
                await self._settled.wait()

    def _is_full(self, service: Service, stated: Bill) -> bool:
        """Calls in flight count at what is known now, which can be far more than they reserved."""
        if not self._overruns:
            return False
        others = [call for call in self._in_flight.values() if not (service.is_nested and call[0].has_nested_calls)]
        if not others:
            return False
        bills = [self._overruns.worst_case(*call) for call in (*others, (service, stated))]
        room = self.budget.left.times(_MOST_IN_FLIGHT)
        return sum(bill.usd for bill in bills) > room.usd or sum(bill.tokens for bill in bills) > room.tokens

    def _warn_of_passed_caps(self) -> None:
        paid, caps = self.budget.paid, self.budget.caps
        cause = "Calls that were already sent cost more than was reserved for them."
        if exceeds(paid.usd, caps.usd):
            self.warn("max_usd", f"max_usd was passed: ${paid.usd:,.4f} was spent of ${caps.usd:,.4f}. {cause}")
        if paid.tokens > caps.tokens:
            used = f"{paid.tokens:,.0f} tokens were used of {caps.tokens:,.0f}"
            self.warn("max_tokens", f"max_tokens was passed: {used}. {cause}")

    def _count(self, reservation: Reservation, bill: Bill, *, lost: bool = False) -> None:
        if self._in_flight.pop(reservation.charge, None):
            self._abandoned += lost
            self._note_in_flight()
            self._settled.set()
        if reservation.inherited:
            self.budget.charge(Spend.of(bill).plus(Spend.of(reservation.bill), -1))
        else:
            self.budget.settle(Spend.of(reservation.bill), Spend.of(bill), reservation.nesting)

    def _note_in_flight(self) -> None:
        self.ledger.remember(_IN_FLIGHT, len(self._in_flight) + self._abandoned)


def nested_bill(service: Service, value: Mapping[str, Any]) -> Bill:
    """Of the calls behind an answer, whether they were paid for now or earlier."""
    own = (nested for nested in service.nested_answers(value) if not nested.shared)
    return reduce(Bill.plus, (nested.service.bill(nested.value) for nested in own), FREE)


def billing_warnings(ledger: Ledger) -> list[str]:
    """What a result must say beside its cost, such as that a cap was passed."""
    return list(ledger.recall_all(_WARNING).values())
