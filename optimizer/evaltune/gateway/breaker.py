"""The circuit breaker: when calls may go, whose fault a failure is, and when a run stops for an outage.

It is *closed* while calls go freely. It *opens* when many in a row fail, or when those lost in flight have cost too
much. After a wait it is *half open*: one call goes as a *probe*, and an answer closes it. A *health check* repeats a
call that worked, to learn whether the service is up when no other call can show it.
"""

import asyncio
import math
from collections import deque
from enum import Enum

from evaltune.errors import RunStoppedError, counted
from evaltune.gateway.accounts import CallAttempt
from evaltune.gateway.budget import NOTHING, Budget, Spend
from evaltune.gateway.connections import LOST, Outcome
from evaltune.gateway.crashes import Crashes, Streak
from evaltune.gateway.pending import CallResult, Dispatch, PendingCall
from evaltune.models.calls import FREE, Call, Fault

# First attempts that must fail in a row, in the order of sending, to open it.
_FAILURES_TO_OPEN, _MOST_FAILURES_TO_OPEN = 8, 128
_FIRST_WAIT, _LONGEST_WAIT = 0.05, 5.0
# A probe that is still out after this long may be hanging, or may be a slow answer. Another may go.
_PROBE_SECONDS = 10.0

# A call that is cut or times out may have been billed, so it keeps its reservation. These are shares of a cap that
# such calls have cost since the last answer. The last leaves no fair verdict, however few calls it took.
_SHARE_TO_OPEN, _SHARE_TO_STOP, _SHARE_TO_SPOIL_VERDICT = 0.1, 0.25, 0.5
# Fewer lost calls in a row are bad luck, however large they are.
_FEWEST_LOST = 3

# The failures that make a fault the case's, on a service that otherwise never fails. Cuts and 500s are quick to repeat.
FAILURES_TO_BLAME = {Fault.CRASH: 3, Fault.TIMEOUT: 3, Fault.SERVER_ERROR: 5, Fault.ERROR_REPLY: 5, Fault.CUT: 6}
_MOST_FAILURES_TO_BLAME = 20
_CHANCE_OF_WRONG_BLAME = 1e-6
# So many later calls must have been answered for a lone failure to need no health check.
_LATER_ANSWERS = 8
# So many calls of a tool may fail with no success in between, before that is taken for an outage.
_FEW_TOOL_CALLS = 3

_SECONDS_BEFORE_NOTICE = 3.0
# A shorter silence is no outage, however little of `max_minutes` is left.
_SHORTEST_OUTAGE = 10.0


class BreakerState(Enum):
    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half open"


class CircuitBreaker:
    """Of one service in one run. It only decides: the limiter holds calls back, and `Retries` sends them."""

    def __init__(self, name: str, budget: Budget, max_outage: float) -> None:
        self._name, self._budget, self._clock, self._max_outage = name, budget, budget.clock, max_outage
        self._opened_at: float | None = None
        self._probe: Dispatch | None = None
        self._probe_at, self._wait, self._failures_to_open = -math.inf, _FIRST_WAIT, _FAILURES_TO_OPEN
        self._in_flight = self._sent = self._last_success = self._successes_since_open = 0
        self._runs: dict[int, int] = {}  # each end of a run of failed calls, to its other end
        # Since the last answer. While the lost calls are `_costly`, so is each probe.
        self._lost, self._lost_calls, self._lost_message = NOTHING, 0, ""
        self._costly, self.costly_probes = False, 0
        self._failing_since: float | None = None
        self._outage_noticed = False
        # Answers, and the failures of calls that were answered later: the service's own noise.
        self._answers = self.passing_faults = 0
        # When the newest successful attempt began, and when those began that were answered last.
        self.good_since = self._answered_at = -math.inf
        self._recent = deque([-math.inf] * _LATER_ANSWERS, _LATER_ANSWERS)
        # How each case failed that was blamed, and how many blamed calls were sent after the last success.
        self._blamed_cases: dict[str | None, Fault] = {}
        self._blamed_in_a_row = 0
        # Calls under way: all, with their start; how many have not failed yet; and those that have crashed for good.
        self.under_way: dict[PendingCall, float] = {}
        self.first_attempts = 0
        self.crashed: set[PendingCall] = set()
        self.crashes = Crashes()
        # What a health check repeats, when one last ended, and when one last failed.
        self.known_good: Call | None = None
        self.checked_at = self.check_failed_at = -math.inf
        self.checking, self.checking_time_outs = asyncio.Lock(), asyncio.Lock()

    # When calls may go. The limiter asks this, for billed calls only.

    @property
    def state(self) -> BreakerState:
        if self._opened_at is None:
            return BreakerState.CLOSED
        return BreakerState.HALF_OPEN if self._probe or self.admits_at <= self._clock.now() else BreakerState.OPEN

    @property
    def admits_at(self) -> float:
        return math.inf if self._costly and self._in_flight else self._probe_at

    def sent(self, call: Dispatch, *, urgent: bool) -> None:
        self._in_flight += 1
        if not call.retry:
            call.number = self._sent = self._sent + 1
        if self._opened_at is not None and not urgent:
            self._probe, self._probe_at, call.costly_probe = call, call.time + _PROBE_SECONDS, self._costly

    def ended(self, call: Dispatch, result: CallResult, now: float, retry_after: float | None) -> None:
        self._in_flight -= 1
        if result == "unused":
            if call is self._probe:
                self._probe, self._probe_at = None, -math.inf
        elif result == "ok" and not self._costly:
            self._succeeded(call)
        elif call is self._probe:
            self._probe, self._wait = None, min(2 * self._wait, _LONGEST_WAIT)
            pause = min(max(1.0, 2 * self._down), self._time_limit()[0] - self._down) if self.costly_probes else 0
            self._probe_at = now + max(self._wait, pause, retry_after or 0)
        elif self._opened_at is None and (self._costly or self._join_run(call.number) >= self._failures_to_open):
            self._opened_at, self._wait, self._runs = now, _FIRST_WAIT, {}
            self._probe_at = now + max(self._wait, retry_after or 0)

    def holds_back(self, pending: PendingCall) -> bool:
        """Asked at the last moment, because a call can wait for money and the disk after the limiter let it go."""
        return (self._costly and not pending.costly_probe) or self.long_streak(pending) is not None

    def _succeeded(self, call: Dispatch) -> None:
        if self._opened_at is not None:
            if call.time < self._opened_at:
                return  # A slow answer to a call from before the outage says nothing about the present.
            # One that ends within a few probes was probably a string of calls that fail on their own.
            needed = 4 * self._failures_to_open if self._wait <= 8 * _FIRST_WAIT else _FAILURES_TO_OPEN
            self._failures_to_open, self._successes_since_open = min(needed, _MOST_FAILURES_TO_OPEN), 0
            self._opened_at, self._probe, self._probe_at = None, None, -math.inf
        self._successes_since_open += 1
        if self._successes_since_open > _FAILURES_TO_OPEN:
            self._failures_to_open = _FAILURES_TO_OPEN
        if call.number > self._last_success:
            self._last_success = call.number
            if self._runs:
                self._runs = {end: other for end, other in self._runs.items() if max(end, other) > call.number}

    def _join_run(self, number: int) -> int:
        """The length of the run of failures that this call is part of, unless a later call has succeeded.

        Failures come back sooner than answers do, so the order of arrival would show runs that are not there.
        """
        if number <= self._last_success:
            return 0
        first, last = self._runs.pop(number - 1, number), self._runs.pop(number + 1, number)
        self._runs[first], self._runs[last] = last, first
        return last - first + 1

    # Whose fault a failure is.

    def record(self, pending: PendingCall, attempt: CallAttempt) -> None:
        """Each attempt that came back, before the limiter hears of it."""
        (outcome, bill, reply), now = attempt, pending.returned_at
        if outcome.fault:
            self.crashes.failed(pending, outcome)
        else:
            self._answers, self._blamed_in_a_row, self._answered_at = self._answers + 1, 0, now
            self._recent.append(began := now - outcome.seconds)
            self.good_since = max(self.good_since, began)
            self.worked(pending.call)
        if reply:
            self._lost, self._lost_calls, self._costly, self.costly_probes = NOTHING, 0, False, 0
            self._failing_since, self._outage_noticed = None, False
            return
        self._failing_since = self._failing_since or now
        self.costly_probes += pending.costly_probe
        if bill != FREE and outcome.fault in (Fault.CUT, Fault.TIMEOUT, Fault.ERROR_REPLY) and outcome is not LOST:
            self._lost, self._lost_message = self._lost.plus(Spend.of(bill)), outcome.message
            self._lost_calls += 1
            self._costly = self._lost_calls >= _FEWEST_LOST and self._lost_share >= _SHARE_TO_OPEN

    def worked(self, call: Call) -> None:
        """Also for an answer that came from the ledger."""
        self.known_good = call
        self.crashes.answered(call)

    def finished(self, pending: PendingCall) -> None:
        del self.under_way[pending]
        self.crashed.discard(pending)
        if not self.under_way:
            self._failing_since = None

    def blame(self, pending: PendingCall, fault: Fault, began: float) -> None:
        self._blamed_in_a_row += self.good_since < began
        if pending.case_id:
            self._blamed_cases[pending.case_id] = fault

    def failures_to_blame(self, fault: Fault) -> float:
        if fault not in FAILURES_TO_BLAME:
            return math.inf
        noise = self.passing_faults / (self.passing_faults + self._answers + 1)
        by_chance = math.ceil(math.log(_CHANCE_OF_WRONG_BLAME) / math.log(noise)) if noise else 0
        return min(_MOST_FAILURES_TO_BLAME, max(FAILURES_TO_BLAME[fault], by_chance))

    def fails_alone(self, pending: PendingCall, fault: Fault, began: float) -> bool:
        """Whether the work that is done already shows that a call, first sent at `began`, fails on its own."""
        if self.first_attempts or not self.known_good:
            return False
        if pending.call.role == "tool":
            # A tool's crash is the death of a process that ran nothing else.
            few = len(self.under_way) + self._blamed_in_a_row <= _FEW_TOOL_CALLS
            return fault == Fault.CRASH or self.good_since > began or few
        known = all(self._blamed_cases.get(other.case_id) == fault for other in self.under_way)
        if known and self._answered_at > self.under_way[pending]:
            # An outage would not pick out just the cases that are known to fail in this way.
            return True
        return len(self.under_way) == 1 and not self.passing_faults and min(self._recent) > began

    def long_streak(self, pending: PendingCall) -> Streak | None:
        """Its candidate's crashes, if they are too many for chance and no outage is known to explain them."""
        if not (streak := self.crashes.streak(pending)):
            return None
        assert streak.outcome.fault
        long = len(streak.inputs) >= self.failures_to_blame(streak.outcome.fault)
        return streak if (long and self.good_since > streak.doubted_at) or streak.confirmed else None

    # When the run stops.

    @property
    def would_stop_for_max_minutes(self) -> bool:
        return self._time_limit()[0] < min(self._down, self._max_outage)

    def stop_if_hopeless(self, outcome: Outcome, waited: float, *, billed: bool) -> str | None:
        """`waited` is for how long this call has met only the world's failures. Returns a notice, once an outage."""
        if self.known_good is None and len(self.crashed) >= len(self.under_way):
            raise RunStoppedError(f"{self._name} fails on every case that it was given: {outcome.message}")
        # Nothing can show whether a tool or a grader hangs for all candidates, or only for one.
        limit, why = self._time_limit(by_max_minutes=billed or outcome.fault != Fault.TIMEOUT)
        down, more = self._down, outcome.retry_after or 0
        waited = max(waited, down)
        if waited + more > self._max_outage or down + more > limit:
            asks = f" and asks for {more:.0f} s more" if more else ""
            raise RunStoppedError(f"{self._name} has failed for {waited:.0f} s{asks}, and {why}: {outcome.message}")
        if down <= _SECONDS_BEFORE_NOTICE or self._outage_noticed or outcome.fault == Fault.CRASH:
            return None
        self._outage_noticed = True
        return f"Waiting for {self._name} ({why}): {outcome.message}"

    def stop_if_too_much_is_lost(self) -> None:
        """A short outage that only takes the search's last money is no reason to: the gate's is still there."""
        if self._lost_share >= (_SHARE_TO_STOP if self._lost_calls >= _FEWEST_LOST else _SHARE_TO_SPOIL_VERDICT):
            raise RunStoppedError(
                f"{self._name} has an outage: it lost {counted(self._lost_calls, 'call')} in a row "
                f"({self._lost_message}). Lost calls may be billed, so they count against the caps, and no more "
                "are risked."
            ) from None

    @property
    def _down(self) -> float:
        """For how many seconds it has only failed."""
        return self._clock.now() - self._failing_since if self._failing_since else 0.0

    @property
    def _lost_share(self) -> float:
        return max((lost / cap for lost, cap in zip(self._lost, self._budget.caps, strict=True) if cap > 0), default=0)

    def _time_limit(self, *, by_max_minutes: bool = True) -> tuple[float, str]:
        """How many seconds an outage may last, and why."""
        half = max(_SHORTEST_OUTAGE, (60 * self._budget.minutes_left + self._down) / 2)
        if by_max_minutes and half < self._max_outage:
            return half, "an outage may take half of what max_minutes had left"
        return self._max_outage, f"execution.max_outage is {self._max_outage:g} s"
