"""Tells a call that always fails from a service that is failing.

A crash or time-out is the candidate's only if it recurs while other calls succeed. Scoring an outage
as zeros would fake a gain or a loss; never scoring a hang would let a candidate stall the run.
"""

import asyncio
import math
from dataclasses import dataclass, field

from optimizer.models.calls import Call, Fault

# The attempts that it takes on a service that otherwise never fails. Cuts and 500s are quick to repeat.
_FEWEST_STRIKES = {Fault.CRASH: 3, Fault.TIMEOUT: 3, Fault.SERVER_ERROR: 5, Fault.CUT: 6}
_MOST_STRIKES = 20
_CHANCE_OF_WRONG_BLAME = 1e-6


@dataclass
class Health:
    """What one service has done lately."""

    successes: int = 0
    # Attempts that failed on calls that later succeeded: the service's own noise.
    passing_faults: int = 0
    # When the newest successful attempt began.
    good_since: float = -math.inf
    # A call that is known to work. It is repeated only when nothing else can vouch for the service.
    witness: Call | None = None
    # Calls under way: all of them, those that have not failed yet, and those that have crashed for good.
    pending: int = 0
    untroubled: int = 0
    struck_out: int = 0
    checks: int = 0
    checking: asyncio.Lock = field(default_factory=asyncio.Lock)

    def succeeded(self, call: Call, started: float, strikes: int) -> None:
        self.successes += 1
        self.passing_faults += strikes
        self.good_since = max(self.good_since, started)
        self.witness = call

    def strikes_needed(self, fault: Fault) -> float:
        if not is_suspect(fault):
            return math.inf
        noise = self.passing_faults / (self.passing_faults + self.successes + 1)
        by_chance = math.ceil(math.log(_CHANCE_OF_WRONG_BLAME) / math.log(noise)) if noise else 0
        return min(_MOST_STRIKES, max(_FEWEST_STRIKES[fault], by_chance))


def is_suspect(fault: Fault) -> bool:
    return fault in _FEWEST_STRIKES
