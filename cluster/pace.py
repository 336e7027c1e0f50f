"""How fast a lane may send."""

import math
from dataclasses import dataclass


@dataclass(slots=True)
class Call:
    time: float
    others: int  # in flight when it was sent
    suspect: bool
    number: int = 0


class Spacing:
    """Even gaps between calls."""

    def __init__(self) -> None:
        self.opens_at = -math.inf

    def take(self, now: float, rate: float) -> None:
        self.opens_at = max(self.opens_at, now - 0.02) + 1 / rate

    def give_back(self, rate: float) -> None:
        self.opens_at -= 1 / rate


class Pace:
    width = math.inf
    opens_at = -math.inf

    def sent(self, call: Call) -> None: ...
    def accepted(self, call: Call) -> None: ...
    def refused(self, call: Call, now: float, retry_after: float | None) -> None: ...
    def rest(self, now: float) -> None: ...
