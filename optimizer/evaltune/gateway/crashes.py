"""Finds a candidate whose settings make the user's agent crash on every case, so that its other calls are not sent."""

import asyncio
import math
import re
from dataclasses import dataclass, field

from evaltune.gateway.connections import Outcome
from evaltune.gateway.pending import PendingCall
from evaltune.models.calls import Call, Fault

# How a function, a command or an endpoint shows an exception.
EXCEPTIONS = (Fault.CRASH, Fault.SERVER_ERROR, Fault.ERROR_REPLY)


class BrokenCandidateError(Exception):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.message)
        self.outcome = outcome


@dataclass
class Streak:
    """One candidate's latest crashes, all alike, on inputs that other candidates have answered."""

    outcome: Outcome
    began: float
    inputs: set[int] = field(default_factory=set)
    # It crashed once more after the service was seen to work.
    confirmed: bool = False
    # When a check last found the service failing for others too.
    doubted_at: float = -math.inf
    checking: asyncio.Lock = field(default_factory=asyncio.Lock)


class Crashes:
    """Of one service. Only trials are cut short: a wrong call there loses a candidate, and cannot fake a gain."""

    def __init__(self) -> None:
        self._answered_inputs: set[int] = set()
        self._working: set[str] = set()
        self._streaks: dict[str, Streak] = {}

    def answered(self, call: Call) -> None:
        if call.settings:
            self._answered_inputs.add(_input_of(call))
            self._working.add(call.settings)
            self._streaks.pop(call.settings, None)

    def failed(self, pending: PendingCall, outcome: Outcome) -> None:
        call = pending.call
        if not call.settings or call.settings in self._working or outcome.fault not in EXCEPTIONS:
            return
        if _input_of(call) not in self._answered_inputs:
            return
        streak = self._streaks.get(call.settings)
        if not (streak and (streak.confirmed or alike(streak.outcome, outcome))):
            streak = self._streaks[call.settings] = Streak(outcome, pending.returned_at)
        streak.inputs.add(_input_of(call))

    def streak(self, pending: PendingCall) -> Streak | None:
        return self._streaks.get(pending.call.settings or "") if pending.scope.trial_id is not None else None


def alike(first: Outcome, second: Outcome) -> bool:
    """Times and ids in a message make no difference."""
    return first.fault == second.fault and len({re.sub(r"\w*\d\w*", "", o.message) for o in (first, second)}) == 1


def _input_of(call: Call) -> int:
    return hash(str(call.payload["input"]))
