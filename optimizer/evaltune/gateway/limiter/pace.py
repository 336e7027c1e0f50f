"""Find a limit that the server does not state, from nothing but its refusals.

Time is cut into intervals. One ends when refusals bunch up more than chance explains. The server was
saturated at both of its ends, so what it accepted in between measures its rate. The next interval starts just
under that rate and creeps over it. Where refusals may be mere noise, a short trial at a much lower rate
decides: if they go on all the same, slowing down is useless, and the lane returns to full speed.
"""

from __future__ import annotations

import bisect
import math
from collections import deque
from dataclasses import dataclass, field

from evaltune.gateway.limiter.width import Width
from evaltune.gateway.pending import Dispatch

_SLOW_START_CALLS = 256
_HARMLESS_SHARE = 0.01
_MOST_NOISE = 0.5  # beyond this share, refusals always call for another trial
_SPARSE = 0.4  # a first bunch of refusals with a lower share may be noise
_MARGIN = 0.95
_TRIAL_SPEED = 0.6
_TRIAL_REFUSALS = 5
_GROWTH_SECONDS = 120.0
_SLOWEST = 1 / 60
_REMEMBERED = 32  # refusals
_FIRST_PAUSE, _LONGEST_PAUSE = 0.15, 1.0
# Timers fire late. Calls may make up for this many seconds, or high rates could not be reached.
_CATCH_UP = 0.02


class Spacing:
    """Even gaps between calls."""

    def __init__(self) -> None:
        self.opens_at = -math.inf

    def take(self, now: float, rate: float) -> None:
        self.opens_at = max(self.opens_at, now - _CATCH_UP) + 1 / rate

    def give_back(self, rate: float) -> None:
        self.opens_at -= 1 / rate


@dataclass
class _Interval:
    began: float  # moved forward by the time that the lane stood idle
    trial: int = 0  # if it is one, the number of calls that it takes to pass
    pause: float = 0.0
    sent: int = 0
    refused: int = 0
    retries_accepted: int = 0
    latest: list[Dispatch] = field(default_factory=list)  # refusals, in the order of sending


@dataclass
class _SinceTrial:
    """What has happened since the last trial."""

    alarms: int = 0
    cuts_in_a_row: int = 0
    sent: int = 0
    refused: int = 0


class Pace:
    def __init__(self) -> None:
        self.width = Width()
        self._spacing = Spacing()
        self._interval = _Interval(began=0)
        self._rested: float | None = 0
        self._last_second: deque[Dispatch] = deque()
        self._started = 0
        self._limit: float | None = None  # calls a second
        self._set_aside = math.inf  # the limit to return to if lifting it was a mistake
        self._growth_calls = 0.0
        self._since_trial = _SinceTrial()
        self._noise = self._share_before_trial = 0.0

    @property
    def opens_at(self) -> float:
        return self._spacing.opens_at

    def sent(self, call: Dispatch) -> None:
        interval = call.interval = self._interval
        if self._rested is not None:
            interval.began += call.time - self._rested
            self._rested = None
        self._started += 1
        self._spacing.take(call.time, self._rate(call.time))
        self._last_second.append(call)
        while self._last_second[0].time <= call.time - 1:
            self._last_second.popleft()
        if not call.retry:
            interval.sent += 1
            call.index = interval.sent
        if interval.trial and interval.sent >= interval.trial:
            self._end_trial(call.time)

    def rest(self, now: float) -> None:
        """Nothing is waiting or in flight, so the time from now on says nothing about the server."""
        self._rested = now

    def accepted(self, call: Dispatch) -> None:
        self.width.accepted(call.others)
        if call.retry and call.interval is self._interval:
            self._interval.retries_accepted += 1

    def refused(self, call: Dispatch, now: float) -> None:
        interval, call.refused = self._interval, True
        if call.retry and self._limit and interval.sent > 8 and not interval.refused:
            # First attempts pass, so this call fails on its own. It must not crowd them out.
            self._spacing.give_back(self._rate(now))
        if call.retry or call.interval is not interval:
            return
        self.width.refused()
        if call.index == 1 and 0 < interval.pause < _LONGEST_PAUSE:
            # The server is still saturated, so the interval has not really begun.
            self._begin(_Interval(interval.began, interval.trial, 2 * interval.pause), now)
            return
        interval.refused += 1
        bisect.insort(interval.latest, call, key=lambda call: call.index)
        del interval.latest[:-_REMEMBERED]
        if interval.trial:
            if interval.refused >= _TRIAL_REFUSALS:
                self._end_trial(now)
        elif interval.refused >= call.index and not interval.retries_accepted:
            return  # While nothing passes there is no rate to measure. That is an outage.
        elif bunch := self._bunch():
            self._slow_down(bunch, now)

    def _rate(self, now: float) -> float:
        interval = self._interval
        if self._limit is None:
            n = self._started
            return 80 + 2 * n + (n / 10) ** 2 if n < _SLOW_START_CALLS else math.inf
        if interval.trial:
            return _TRIAL_SPEED * self._limit
        age = max(interval.sent / self._growth_calls, (now - interval.began) / _GROWTH_SECONDS)
        # Long near the limit, then faster and faster, and at last doubling with each unit of age.
        growth = 0.025 * (age + age**3) if age < 3 else 0.75 + 0.7 * (age - 3)
        return self._limit * _MARGIN * math.exp(growth) if age < 20 else math.inf

    def _bunch(self) -> list[Dispatch]:
        """The latest refusals, if there are too many for chance (a likelihood-ratio test)."""
        interval = self._interval
        if self._limit is None and self._noise and interval.sent > 100:
            # The trial was a small sample, and a long interval without an alarm is a better one.
            self._noise += (min(interval.refused / interval.sent, _MOST_NOISE) - self._noise) / _REMEMBERED
        expected = 1.3 * self._noise + _HARMLESS_SHARE
        best, most = [], 8.0 if self._noise else 4.5
        for count in range(4 if self._limit is None else 2, len(interval.latest) + 1):
            calls = interval.latest[-1].index - interval.latest[-count].index + 1
            if count / calls > expected and (evidence := _surprise(count, calls, expected)) > most:
                best, most = interval.latest[-count:], evidence
        return best

    def _slow_down(self, bunch: list[Dispatch], now: float) -> None:
        interval, since, first = self._interval, self._since_trial, self._limit is None
        was_narrowed = self.width.calls < math.inf
        share = (len(bunch) - 1) / (bunch[-1].index - bunch[0].index)
        limit = self._measure(bunch[-1], share, now)
        if not self._noise and self.width.explains(min(call.others for call in bunch), interval.sent):
            self._limit, self._set_aside, self._started = None, limit, 0
            self._begin(_Interval(now), now)
            return
        if first and self._set_aside < math.inf and (was_narrowed or interval.sent < 100):
            limit, first = min(limit, self._set_aside), False
        change = limit / self._limit if self._limit else 0
        self._limit = limit
        settled = 0.85 < change < 1.15
        self._growth_calls = max(300, 6 * limit) if settled else max(min(100, 15 + 5 * limit), 2 * limit)
        self._share_before_trial = interval.refused / bunch[-1].index
        since.alarms += 1
        since.cuts_in_a_row = since.cuts_in_a_row + 1 if change < 0.97 else 0
        since.sent += interval.sent
        since.refused += interval.refused
        usual = since.refused / since.sent
        may_be_noise = (
            self._noise
            or (first and share < _SPARSE)
            or since.cuts_in_a_row >= 4
            or (since.alarms >= 6 and usual > 2 * _HARMLESS_SHARE)
        )
        calls = round(_TRIAL_REFUSALS / (share if first else max(usual, self._noise)))
        self._begin(_Interval(now, min(max(calls, 30), 300) if may_be_noise else 0, _FIRST_PAUSE), now)
        if first and not may_be_noise:
            # The opening burst has probably used up a second's allowance.
            self._spacing.opens_at = max(self.opens_at, interval.began + 1)

    def _measure(self, last: Dispatch, share: float, now: float) -> float:
        """The rate at which to send, so that the server gets as many calls as it can take."""
        interval = self._interval
        elapsed = max(now - interval.began, 1e-3)
        # Too low if the server had capacity to spare at some time in the interval.
        average = (last.index - interval.refused + interval.retries_accepted) / elapsed
        # Too high if the server allows bursts.
        lately = sum(not call.refused for call in self._last_second if call.time < last.time)
        if self._limit is None:
            if share < _SPARSE:
                return max(lately, average, 1)
            return max(0.8 * lately, min(self._rate(now) / 4, max(average, 20)))
        # After a short interval, most of the last second belongs to the one before.
        limit = max(average, 0.95 * lately if interval.sent > 20 else 0.4 * (lately - 1)) / (1 - self._noise)
        return min(max(limit, self._limit / 3, _SLOWEST), self._rate(now))

    def _end_trial(self, now: float) -> None:
        interval = self._interval
        share = interval.refused / interval.sent if interval.refused > 1 else 0.0
        helped = share < max(0.7 * self._share_before_trial, 1.6 * self._noise) if self._noise else not share
        if not helped:
            self._limit, self._set_aside, self._started = None, 0.85 * (self._limit or math.inf), 0
        self._noise = min((self._noise + share) / 2 if helped and share else share, _MOST_NOISE)
        self._since_trial = _SinceTrial()
        self._begin(_Interval(now), now)

    def _begin(self, interval: _Interval, now: float) -> None:
        self._interval = interval
        self._spacing.opens_at = now + interval.pause


def _surprise(count: int, calls: int, expected: float) -> float:
    """The log-likelihood ratio of the observed share of refusals against the expected one."""
    others = calls - count
    refusals = count * math.log(count / calls / expected)
    return refusals + (others * math.log(others / calls / (1 - expected)) if others else 0)
