"""Notice that every call to a model fails, and let one through at a time until one succeeds."""

import math

from evaltune.gateway.limiter.pace import Call

_FAILURES, _MOST_FAILURES = 8, 128  # first attempts in a row, in the order of sending
_FIRST_WAIT = 0.05
_LONGEST_WAIT = 5.0
# A probe that is still out after this long may be hanging, or may be a slow answer. Another may go.
_PROBE_SECONDS = 10.0


class Outage:
    def __init__(self) -> None:
        self.active = False
        self.opens_at = -math.inf
        self._sent = 0
        self._last_success = 0
        self._runs: dict[int, int] = {}  # each end of a run of failed calls, to its other end
        self._probe: Call | None = None
        self._wait = _FIRST_WAIT
        self._began = -math.inf
        self._needed = _FAILURES
        self._successes = 0  # since the last outage

    def sent(self, call: Call) -> None:
        if not call.retry:
            self._sent += 1
            call.number = self._sent
        if self.active:
            self._probe = call
            self.opens_at = call.time + _PROBE_SECONDS

    def succeeded(self, call: Call) -> None:
        # A slow answer to a call from before the outage says nothing about the present.
        if self.active and call.time < self._began:
            return
        if self.active:
            # One that ends within a few probes was probably a string of calls that fail on their own.
            brief = self._wait <= 8 * _FIRST_WAIT
            self._needed = min(4 * self._needed, _MOST_FAILURES) if brief else _FAILURES
            self._successes = 0
        self._successes += 1
        if self._successes > _FAILURES:
            self._needed = _FAILURES
        self.active, self.opens_at, self._probe = False, -math.inf, None
        if call.number > self._last_success:
            self._last_success = call.number
            self._runs = {end: other for end, other in self._runs.items() if max(end, other) > call.number}

    def failed(self, call: Call, now: float, retry_after: float | None) -> None:
        if call is self._probe:
            self._probe = None
            self._wait = min(2 * self._wait, _LONGEST_WAIT)
        elif self.active or call.number <= self._last_success or self._join_run(call.number) < self._needed:
            return
        else:
            self.active, self._began, self._wait = True, now, _FIRST_WAIT
            self._runs.clear()
        self.opens_at = now + max(self._wait, retry_after or 0)

    def unused(self, call: Call) -> None:
        if call is self._probe:
            self._probe, self.opens_at = None, -math.inf

    def _join_run(self, number: int) -> int:
        """The length of the run of failures that this call is part of.

        Failures come back sooner than answers do, so the order of arrival would show runs that are not there.
        """
        first, last = self._runs.pop(number - 1, number), self._runs.pop(number + 1, number)
        self._runs[first], self._runs[last] = last, first
        return last - first + 1
