"""How much of a sweep's money a run deserves, judged by its train cases alone."""

import math
from dataclasses import dataclass

from evaltune.events import BaselineCompleted, Event, TrialCompleted

# A run that has gained nothing may be a slow starter, and one that has gained much needs no help to prove it.
_LEAST_GAIN, _AMPLE_GAIN = 0.02, 0.08
# A loss is measured on few cases, so even 0 may leave room.
_LEAST_HEADROOM = 0.1
# A lowered cap can leave a run no grant at all.
_FEWEST_SHARES = 0.1


@dataclass
class TrainRecord:
    """A listener that follows one run's search."""

    goal: str = "quality"
    trials: int = 0
    # What the race believes that the lead has gained. For a cost or latency goal, that is a saving.
    standing: float = 0.0
    # The same without luck: the race is lenient, so each accepted gain counts less its standard error.
    clear_gain: float = 0.0
    headroom: float = 1.0

    def __call__(self, event: Event) -> None:
        if isinstance(event, TrialCompleted):
            self.trials += event.gain is not None
            if event.accepted:
                self.standing = self.standing if event.standing is None else event.standing
                self.clear_gain += max(0.0, (event.gain or 0.0) - (event.gain_error or 0.0))
        if self.goal != "quality":
            self.clear_gain, self.headroom = max(0.0, self.standing), max(0.0, 1 - self.standing)
        elif isinstance(event, BaselineCompleted | TrialCompleted):
            self.headroom = event.loss if isinstance(event, BaselineCompleted) else event.best_loss

    def weight(self, shares: float) -> float:
        """Grants follow it in proportion. `shares` is the run's grant so far, in even shares.

        The roots keep the grants close together, because a few trials are weak evidence.
        """
        gain = min(_AMPLE_GAIN, _LEAST_GAIN + self.clear_gain)
        return math.sqrt(gain * (self.headroom + _LEAST_HEADROOM) / math.sqrt(max(shares, _FEWEST_SHARES)))
