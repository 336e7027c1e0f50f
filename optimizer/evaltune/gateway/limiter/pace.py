"""Find a limit that the server does not state, from nothing but its refusals.

Time is cut into stages. A stage ends when refusals bunch up more than chance explains. The server was
saturated at both of its ends, so what it accepted in between measures its rate. The next stage starts just
under that rate and creeps over it. Where refusals may be mere noise, a short trial at a much lower rate
decides: if they go on all the same, slowing down is useless, and the lane returns to full speed.
"""

from __future__ import annotations

import bisect
import math
from collections import deque
from dataclasses import dataclass, field

from evaltune.gateway.limiter.width import Width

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


@dataclass(slots=True)
class Call:
    time: float
    others: int  # in flight when it was sent
    retry: bool  # it has failed before, maybe for reasons of its own, so its refusal is no evidence
    number: int = 0  # among the lane's calls
    stage: _Stage | None = None
    index: int = 0  # among its stage's calls
    refused: bool = False


@dataclass
class _Stage:
    began: float  # moved forward by the time that the lane stood idle
    trial: int = 0  # if it is one, the number of calls that it takes to pass
    pause: float = 0.0
    sent: int = 0
    refused: int = 0
    retries_accepted: int = 0
    latest: list[Call] = field(default_factory=list)  # refusals, in the order of sending


@dataclass
class _Doubt:
    """What has happened since the last trial."""

    alarms: int = 0
    cuts_in_a_row: int = 0
    sent: int = 0
    refused: int = 0


class Pace:
    def __init__(self) -> None:
        self.width = Width()
        self._spacing = Spacing()
        self._stage = _Stage(began=0)
        self._rested: float | None = 0
        self._last_second: deque[Call] = deque()
        self._started = 0
        self._limit: float | None = None  # calls a second
        self._set_aside = math.inf  # the limit to return to if lifting it was a mistake
        self._growth_calls = 0.0
        self._doubt = _Doubt()
        self._noise = self._share_before_trial = 0.0

    @property
    def opens_at(self) -> float:
        return self._spacing.opens_at

    def sent(self, call: Call) -> None:
        stage = call.stage = self._stage
        if self._rested is not None:
            stage.began += call.time - self._rested
            self._rested = None
        self._started += 1
        self._spacing.take(call.time, self._rate(call.time))
        self._last_second.append(call)
        while self._last_second[0].time <= call.time - 1:
            self._last_second.popleft()
        if not call.retry:
            stage.sent += 1
            call.index = stage.sent
        if stage.trial and stage.sent >= stage.trial:
            self._end_trial(call.time)

    def rest(self, now: float) -> None:
        """Nothing is waiting or in flight, so the time from now on says nothing about the server."""
        self._rested = now

    def accepted(self, call: Call) -> None:
        self.width.accepted(call.others)
        if call.retry and call.stage:
            call.stage.retries_accepted += 1

    def refused(self, call: Call, now: float) -> None:
        stage, call.refused = self._stage, True
        if call.retry and self._limit and stage.sent > 8 and not stage.refused:
            # First attempts pass, so this call fails on its own. It must not crowd them out.
            self._spacing.give_back(self._rate(now))
        if call.retry or call.stage is not stage:
            return
        self.width.refused()
        if call.index == 1 and 0 < stage.pause < _LONGEST_PAUSE:
            # The server is still saturated, so the stage has not really begun.
            self._begin(_Stage(stage.began, stage.trial, 2 * stage.pause), now)
            return
        stage.refused += 1
        bisect.insort(stage.latest, call, key=lambda call: call.index)
        del stage.latest[:-_REMEMBERED]
        if stage.trial:
            if stage.refused >= _TRIAL_REFUSALS:
                self._end_trial(now)
        elif stage.refused >= call.index and not stage.retries_accepted:
            return  # While nothing passes there is no rate to measure. That is an outage.
        elif bunch := self._bunch():
            self._slow_down(bunch, now)

    def _rate(self, now: float) -> float:
        stage = self._stage
        if self._limit is None:
            n = self._started
            return 80 + 2 * n + (n / 10) ** 2 if n < _SLOW_START_CALLS else math.inf
        if stage.trial:
            return _TRIAL_SPEED * self._limit
        age = max(stage.sent / self._growth_calls, (now - stage.began) / _GROWTH_SECONDS)
        # Long near the limit, then faster and faster, and at last doubling with each unit of age.
        growth = 0.025 * (age + age**3) if age < 3 else 0.75 + 0.7 * (age - 3)
        return self._limit * _MARGIN * math.exp(growth) if age < 20 else math.inf

    def _bunch(self) -> list[Call]:
        """The latest refusals, if there are too many for chance (a likelihood-ratio test)."""
        stage = self._stage
        if self._limit is None and self._noise and stage.sent > 100:
            # The trial was a small sample, and a long stage without an alarm is a better one.
            self._noise += (min(stage.refused / stage.sent, _MOST_NOISE) - self._noise) / _REMEMBERED
        expected = 1.3 * self._noise + _HARMLESS_SHARE
        best, most = [], 8.0 if self._noise else 4.5
        for count in range(4 if self._limit is None else 2, len(stage.latest) + 1):
            calls = stage.latest[-1].index - stage.latest[-count].index + 1
            if count / calls > expected and (evidence := _surprise(count, calls, expected)) > most:
                best, most = stage.latest[-count:], evidence
        return best

    def _slow_down(self, bunch: list[Call], now: float) -> None:
        stage, doubt, first = self._stage, self._doubt, self._limit is None
        was_narrowed = self.width.calls < math.inf
        share = (len(bunch) - 1) / (bunch[-1].index - bunch[0].index)
        limit = self._measure(bunch[-1], share, now)
        if not self._noise and self.width.explains(min(call.others for call in bunch), stage.sent):
            self._limit, self._set_aside, self._started = None, limit, 0
            self._begin(_Stage(now), now)
            return
        if first and self._set_aside < math.inf and (was_narrowed or stage.sent < 100):
            limit, first = min(limit, self._set_aside), False
        change = limit / self._limit if self._limit else 0
        self._limit = limit
        settled = 0.85 < change < 1.15
        self._growth_calls = max(300, 6 * limit) if settled else max(min(100, 15 + 5 * limit), 2 * limit)
        self._share_before_trial = stage.refused / bunch[-1].index
        doubt.alarms += 1
        doubt.cuts_in_a_row = doubt.cuts_in_a_row + 1 if change < 0.97 else 0
        doubt.sent += stage.sent
        doubt.refused += stage.refused
        usual = doubt.refused / doubt.sent
        doubtful = (
            self._noise
            or (first and share < _SPARSE)
            or doubt.cuts_in_a_row >= 4
            or (doubt.alarms >= 6 and usual > 2 * _HARMLESS_SHARE)
        )
        calls = round(_TRIAL_REFUSALS / (share if first else max(usual, self._noise)))
        self._begin(_Stage(now, min(max(calls, 30), 300) if doubtful else 0, _FIRST_PAUSE), now)
        if first and not doubtful:
            # The opening burst has probably used up a second's allowance.
            self._spacing.opens_at = max(self.opens_at, stage.began + 1)

    def _measure(self, last: Call, share: float, now: float) -> float:
        """The rate at which to send, so that the server gets as many calls as it can take."""
        stage = self._stage
        elapsed = max(now - stage.began, 1e-3)
        # Too low if the server had capacity to spare at some time in the stage.
        average = (last.index - stage.refused + stage.retries_accepted) / elapsed
        # Too high if the server allows bursts.
        lately = sum(not call.refused for call in self._last_second if call.time < last.time)
        if self._limit is None:
            if share < _SPARSE:
                return max(lately, average, 1)
            return max(0.8 * lately, min(self._rate(now) / 4, max(average, 20)))
        # After a short stage, most of the last second belongs to the one before.
        limit = max(average, 0.95 * lately if stage.sent > 20 else 0.4 * (lately - 1)) / (1 - self._noise)
        return min(max(limit, self._limit / 3, _SLOWEST), self._rate(now))

    def _end_trial(self, now: float) -> None:
        stage = self._stage
        share = stage.refused / stage.sent if stage.refused > 1 else 0.0
        helped = share < max(0.7 * self._share_before_trial, 1.6 * self._noise) if self._noise else not share
        if not helped:
            self._limit, self._set_aside, self._started = None, 0.85 * (self._limit or math.inf), 0
        self._noise = min((self._noise + share) / 2 if helped and share else share, _MOST_NOISE)
        self._doubt = _Doubt()
        self._begin(_Stage(now), now)

    def _begin(self, stage: _Stage, now: float) -> None:
        self._stage = stage
        self._spacing.opens_at = now + stage.pause


def _surprise(count: int, calls: int, expected: float) -> float:
    """The log-likelihood ratio of the observed share of refusals against the expected one."""
    others = calls - count
    refusals = count * math.log(count / calls / expected)
    return refusals + (others * math.log(others / calls / (1 - expected)) if others else 0)
