"""The limiter against simulated servers, in virtual time: `python -m benchmarks.limiter`.

The limiter and its circuit breaker are the real ones. Servers, network and the driver's retries are models.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import random
import selectors
import statistics
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from evaltune.gateway.breaker import CircuitBreaker
from evaltune.gateway.budget import Budget
from evaltune.gateway.limiter.limiter import Limiter, Limits

T = TypeVar("T")
ONE_WAY = 0.01  # seconds between the limiter and the server, batching included


def in_virtual_time(main: Coroutine[Any, Any, T]) -> T:
    """Run `main` on a loop whose clock jumps to the next timer."""
    now = 0.0

    class Jump(selectors.SelectSelector):
        def select(self, timeout: float | None = None) -> list[Any]:
            nonlocal now
            if timeout is None:
                raise RuntimeError("Every task is waiting, and no timer is set.")
            now += timeout + 1e-9
            return []

    class Loop(asyncio.SelectorEventLoop):
        def time(self) -> float:
            return now

    with asyncio.Runner(loop_factory=lambda: Loop(Jump())) as runner:
        return runner.run(main)


class Rule(Protocol):
    def __call__(self, now: float, busy: int, /) -> float:
        """Zero to accept a call; otherwise the seconds until one would be accepted."""


def unlimited(now: float, busy: int) -> float:
    return 0


def token_bucket(rate: float, seconds: float = 1) -> Rule:
    size = level = max(rate * seconds, 1)
    last = 0.0

    def rule(now: float, busy: int) -> float:
        nonlocal level, last
        level, last = min(size, level + (now - last) * rate), now
        if level < 1:
            return (1 - level) / rate
        level -= 1
        return 0

    return rule


def fixed_window(rate: float, seconds: float = 1) -> Rule:
    phase = random.uniform(0, seconds)
    window, count = -1, 0

    def rule(now: float, busy: int) -> float:
        nonlocal window, count
        if (current := int((now + phase) / seconds)) != window:
            window, count = current, 0
        count += 1
        return 0 if count <= rate * seconds else (window + 1) * seconds - now - phase

    return rule


def sliding_window(rate: float, seconds: float = 1) -> Rule:
    accepted: deque[float] = deque()

    def rule(now: float, busy: int) -> float:
        while accepted and accepted[0] <= now - seconds:
            accepted.popleft()
        if len(accepted) >= rate * seconds:
            return accepted[0] + seconds - now
        accepted.append(now)
        return 0

    return rule


def at_once(most: int) -> Rule:
    return lambda now, busy: 0 if busy < most else 1


def down(start: float, end: float) -> Rule:
    return lambda now, busy: 1 if start <= now < end else 0


@dataclass
class World:
    """A server, and a driver that retries each call with a back-off."""

    rule: Rule = unlimited
    latency: float = 0.25
    noise: float = 0.0  # the share of calls that get a 429, a 529 or a cut connection at random
    retry_after: bool = False
    in_flight: int = 128
    limits: Limits = field(default_factory=Limits)
    sent: list[float] = field(default_factory=list)
    refused: int = 0
    busy: int = 0

    def __post_init__(self) -> None:
        self.limiter = Limiter(self.in_flight, {"model": self.limits})
        self.breaker = CircuitBreaker("model", Budget({}), math.inf)

    async def call(self, *, doomed: bool = False) -> None:
        loop = asyncio.get_running_loop()
        for attempt in itertools.count():
            permit = await self.limiter.acquire("model", 0, self.breaker, failures=attempt)
            self.sent.append(loop.time())
            await asyncio.sleep(ONE_WAY * random.uniform(0.5, 1.5))
            unlucky = random.random() < self.noise
            wait = 1 if doomed or unlucky else self.rule(loop.time(), self.busy)
            if not wait:
                self.busy += 1
                await asyncio.sleep(self.latency * random.uniform(0.7, 1.3))
                self.busy -= 1
            await asyncio.sleep(ONE_WAY)
            if not wait:
                permit.release("ok")
                return
            self.refused += 1
            cut = unlucky and random.random() < 1 / 3
            told = math.ceil(wait) if self.retry_after and not cut else None
            permit.release("failed" if cut else "throttled", retry_after=told)
            await asyncio.sleep(max(told or 0, min(0.1 * 2**attempt, 5) * random.uniform(0.5, 1)))

    async def run(self, calls: int, *, share: float = 1.0) -> float:
        """The seconds until `share` of the calls are answered."""
        loop = asyncio.get_running_loop()
        began, ends = loop.time(), []
        left = iter(range(calls))

        async def caller() -> None:
            for _ in left:
                await self.call()
                ends.append(loop.time())

        await asyncio.gather(*(caller() for _ in range(4 * self.in_flight)))
        return ends[round(share * calls) - 1] - began


def row(label: str, make: Callable[[bool], World], calls: int, capacity: float, share: float = 1.0) -> None:
    used, refused = [], []
    for seed in range(16):
        random.seed(seed)
        world = make(bool(seed % 2))
        seconds = in_virtual_time(world.run(calls, share=share)) - world.latency
        used.append(share * calls / seconds / capacity)
        refused.append(world.refused / len(world.sent))
    print(
        f"| {label} | {calls} | {statistics.mean(used):.0%} ({min(used):.0%}) "
        f"| {statistics.mean(refused):.1%} ({max(refused):.1%}) |"
    )


def main() -> None:
    print("| server | calls | capacity used (worst) | refused (worst) |\n|---|---|---|---|")
    for kind in (token_bucket, fixed_window, sliding_window):
        for rate, seconds, latency, calls in (
            (50, 1, 0.25, 500),
            (50, 1, 0.02, 1000),
            (50, 1, 0.25, 3000),
            (50, 1, 2, 3000),
            (5, 1, 1, 500),
            (300, 1, 0.1, 5000),
            (5, 60, 2, 2000),
        ):
            label = f"{kind.__name__.replace('_', ' ')}, {rate * seconds} in {seconds} s, {latency} s a call"
            row(label, lambda told: World(kind(rate, seconds), latency, retry_after=told), calls, rate)  # noqa: B023
    row("token bucket, 50 a second, bursts of 5", lambda told: World(token_bucket(50, 0.1), retry_after=told), 1000, 50)
    for most in (4, 32):
        row(f"{most} calls at once", lambda told: World(at_once(most), retry_after=told), 2000, most / 0.27)  # noqa: B023
    full = 128 / 0.27
    row("no limit", lambda told: World(), 5000, full)
    for noise, calls in ((0.05, 5000), (0.2, 1000), (0.2, 5000), (0.5, 5000)):
        label = f"no limit, {noise:.0%} fail at random"
        row(label, lambda told: World(noise=noise, retry_after=told), calls, full, share=0.9)  # noqa: B023
    label = "token bucket, 50 a second, and 20% fail at random"
    row(label, lambda told: World(token_bucket(50), noise=0.2, retry_after=told), 3000, 50, share=0.9)


if __name__ == "__main__":
    main()
