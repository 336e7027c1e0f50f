"""Keeps an outage from eating the cap.

A call that is cut or times out may have been billed, so it keeps its reservation. Trying again is then not free.
"""

import asyncio
from dataclasses import dataclass, field

from evaltune.gateway.accounts import Attempt
from evaltune.gateway.budget import NOTHING, Spend
from evaltune.gateway.connections import LOST
from evaltune.models.calls import Fault

# Shares of a cap. From the first on, only a few probes go out. At the second, the run stops. The third
# leaves no fair verdict, however few calls it took.
_DEAR, _RUINOUS, _MOST = 0.1, 0.25, 0.5
# Fewer lost calls in a row are bad luck, however large they are.
_FEWEST = 3


class HeldBackError(Exception):
    """The call was not sent, because too many before it were lost."""


@dataclass
class Losses:
    """One service's calls that were lost in flight since its last answer."""

    spend: Spend = NOTHING
    count: int = 0
    last_message: str = ""
    probes: int = 0
    probing: asyncio.Lock = field(default_factory=asyncio.Lock)

    def note(self, attempt: Attempt) -> None:
        outcome, bill = attempt
        if attempt.reply:
            self.spend, self.count, self.probes = NOTHING, 0, 0
        elif bill.calls and outcome.fault in (Fault.CUT, Fault.TIMEOUT, Fault.ERROR_REPLY) and outcome is not LOST:
            self.spend, self.count, self.last_message = self.spend.plus(Spend.of(bill)), self.count + 1, outcome.message

    def are_dear(self, caps: Spend) -> bool:
        return self.count >= _FEWEST and self._share(caps) >= _DEAR

    def are_ruinous(self, caps: Spend) -> bool:
        return self._share(caps) >= _RUINOUS

    def explain_a_reached_cap(self, caps: Spend) -> bool:
        """A short spell that only takes a search's last money does not. The gate's is still there."""
        return self._share(caps) >= (_RUINOUS if self.count >= _FEWEST else _MOST)

    def _share(self, caps: Spend) -> float:
        return max((lost / cap for lost, cap in zip(self.spend, caps, strict=True) if cap > 0), default=0.0)
