"""Find an unstated limit on calls in flight."""

import math


class Width:
    """A limit on calls in flight, for a server that counts those rather than calls a second."""

    def __init__(self) -> None:
        self.calls = math.inf
        self._found = 0
        self._widest_accepted = 0
        self._last_alarm = 0
        self._matches, self._matches_needed = 0, 1
        self._until_wider = self._step = 0

    def explains(self, refused_at: int, sent: int) -> bool:
        """Whether refusals keep coming at one width, the widest that was ever accepted. If so, keep to it."""
        if self._found:
            self.calls, self._found, self._widest_accepted = math.inf, 0, 0
            self._matches_needed *= 2
        widths = (refused_at, self._last_alarm, self._widest_accepted)
        # Until calls have ended and made room for others, a limit on either count looks the same.
        match = min(widths) >= max(1, 0.85 * max(widths) - 0.7) and sent > 2 * refused_at
        self._matches = self._matches + 1 if match else 0
        self._last_alarm = refused_at
        if self._matches >= self._matches_needed:
            self.calls = self._found = min(refused_at, self._widest_accepted)
            self._matches = 0
            self.refused()
        return bool(self._found)

    def accepted(self, others: int) -> None:
        self._widest_accepted = max(self._widest_accepted, others + 1)
        if 0 < self._found <= others + 1:
            self._until_wider -= 1
            if self._until_wider <= 0:
                self.calls += 1
                self._until_wider = self._step = max(1, self._step // 2)

    def refused(self) -> None:
        if self._found:
            self.calls = max(self._found, self.calls - 1)
            self._until_wider = self._step = max(100, 4 * self._found)
