"""What a service has done lately, and what that says about a call that fails."""

import asyncio
import math
import time
from collections import deque
from dataclasses import dataclass, field

from evaltune.gateway.crashes import Crashes, Streak
from evaltune.gateway.losses import Losses
from evaltune.gateway.pending import PendingCall
from evaltune.models.calls import Call, Fault

# The attempts that it takes on a service that otherwise never fails. Cuts and 500s are quick to repeat.
FEWEST_STRIKES = {Fault.CRASH: 3, Fault.TIMEOUT: 3, Fault.SERVER_ERROR: 5, Fault.ERROR_REPLY: 5, Fault.CUT: 6}
_MOST_STRIKES = 20
_CHANCE_OF_WRONG_BLAME = 1e-6
# So many later calls must have been answered for a lone failure to need no witness.
_OVERTAKERS = 8
# So many calls of a tool may fail with no success in between, before that is taken for an outage.
_FEW_TOOL_CALLS = 3


@dataclass
class Health:
    successes: int = 0
    # Strikes against calls that later succeeded: the service's own noise.
    passing_faults: int = 0
    # When the newest successful attempt began, and when those began that were answered last.
    good_since: float = -math.inf
    recent: deque[float] = field(default_factory=lambda: deque([-math.inf] * _OVERTAKERS, _OVERTAKERS))
    answered_at: float = -math.inf
    # How each case failed that was blamed for it.
    culprits: dict[str | None, Fault] = field(default_factory=dict)
    # Calls that were sent after the last success, and blamed.
    blamed: int = 0
    # When the first attempt failed, of those since the last answer.
    failing_since: float | None = None
    outage_noticed: bool = False
    # A call that is known to work. It is repeated only when nothing else can vouch for the service, and never if
    # it is a tool's, which may have side effects.
    witness: Call | None = None
    # When a repeat of it last ended, and when one last failed.
    checked_at: float = -math.inf
    down_at: float = -math.inf
    checking: asyncio.Lock = field(default_factory=asyncio.Lock)
    # Calls under way: all, with their start; those that have not failed yet; and those that have crashed for good.
    under_way: dict[PendingCall, float] = field(default_factory=dict)
    untroubled: int = 0
    struck_out: set[PendingCall] = field(default_factory=set)
    losses: Losses = field(default_factory=Losses)
    crashes: Crashes = field(default_factory=Crashes)

    @property
    def down(self) -> float:
        """For how many seconds it has only failed."""
        return time.monotonic() - self.failing_since if self.failing_since else 0.0

    def strikes_needed(self, fault: Fault) -> float:
        if fault not in FEWEST_STRIKES:
            return math.inf
        noise = self.passing_faults / (self.passing_faults + self.successes + 1)
        by_chance = math.ceil(math.log(_CHANCE_OF_WRONG_BLAME) / math.log(noise)) if noise else 0
        return min(_MOST_STRIKES, max(FEWEST_STRIKES[fault], by_chance))

    def long_streak(self, pending: PendingCall) -> Streak | None:
        """Its candidate's crashes, if they are too many for chance and no outage is known to explain them."""
        if not (streak := self.crashes.streak(pending)):
            return None
        assert streak.outcome.fault
        long = len(streak.inputs) >= self.strikes_needed(streak.outcome.fault) and self.good_since > streak.doubted_at
        return streak if long or streak.confirmed else None

    def speaks_against(self, pending: PendingCall, fault: Fault, began: float) -> bool:
        """Whether the work that is done already shows that a call, first sent at `began`, fails on its own."""
        if self.untroubled or not self.witness:
            return False
        if pending.call.role == "tool":
            # A tool's crash is the death of a process that ran nothing else.
            few = len(self.under_way) + self.blamed <= _FEW_TOOL_CALLS
            return fault == Fault.CRASH or self.good_since > began or few
        known = all(self.culprits.get(case_of(other)) == fault for other in self.under_way)
        if known and self.answered_at > self.under_way[pending]:
            # An outage would not pick out just the cases that are known to fail in this way.
            return True
        return len(self.under_way) == 1 and not self.passing_faults and min(self.recent) > began


def case_of(pending: PendingCall) -> str | None:
    return pending.scope.case.id if pending.scope.case else None
