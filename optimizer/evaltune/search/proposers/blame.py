"""Which of an agent's texts is rewritten next.

Results decide which text the Critic is asked about, and the Critic may blame another in the same reply. So blame
costs no call, and a Critic that never names a text, or keeps naming the wrong one, only slows the search down.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

# What a rewrite of an untried text is expected to gain.
_PRIOR_GAIN = 0.02
# The share of each text's record that is kept from one trial to the next.
_MEMORY = 0.85
_MOST_MISSES = 3


@dataclass
class _Record:
    trials: float = 0.0
    gain: float = 0.0
    # Trials lost since the last clear gain.
    misses: int = 0
    last_turn: int = 0
    # The Critic sees nothing to gain from it in this phase.
    done: bool = False


class Blame:
    def __init__(self, paths: Iterable[str]) -> None:
        self._records = {path: _Record() for path in paths}
        self._turns, self._most_misses = 0, _MOST_MISSES

    def begin(self, trials: int) -> None:
        # A phase in which nothing is gained must still reach every text.
        self._most_misses = max(1, min(_MOST_MISSES, trials // len(self._records)))
        for record in self._records.values():
            record.done = False

    def suspects(self, weights: Mapping[str, float]) -> list[str]:
        """The texts that may have the next trial, likeliest first. `weights` say how much each could matter at all.

        A text that keeps missing waits until each of the others has had a turn.
        """
        active = {path: record for path, record in self._records.items() if not record.done}
        oldest = min((record.last_turn for record in active.values()), default=0)

        def expected_gain(path: str) -> float:
            return weights[path] * (_PRIOR_GAIN + active[path].gain) / (1 + active[path].trials)

        allowed = (path for path, r in active.items() if r.misses < self._most_misses or r.last_turn == oldest)
        return sorted(allowed, key=expected_gain, reverse=True)

    def record(self, path: str, gain: float, *, kept: bool) -> None:
        """`gain` is the part of a trial's gain that chance does not explain, or 0."""
        for each in self._records.values():
            each.trials, each.gain = _MEMORY * each.trials, _MEMORY * each.gain
        self._turns += 1
        record = self._records[path]
        record.trials, record.gain, record.last_turn = record.trials + 1, record.gain + gain, self._turns
        record.misses = 0 if gain else record.misses + (not kept)

    def finish(self, path: str) -> None:
        self._records[path].done = True


def blamed(gradient: str, paths: Iterable[str]) -> str | None:
    """The path that the gradient starts with."""
    return next((path for path in paths if re.match(rf"\W*{re.escape(path)}[`*'\"\]\s]*[:\uff1a]", gradient)), None)
