"""The limiter in virtual time, so every figure here is exact and the same on any machine."""

import asyncio
import bisect
import random

import pytest

from benchmarks.limiter import World, at_once, down, fixed_window, in_virtual_time, sliding_window, token_bucket
from evaltune.gateway.breaker import CircuitBreaker
from evaltune.gateway.budget import Budget
from evaltune.gateway.limiter.limiter import Limiter, Limits


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def now():
    return asyncio.get_running_loop().time()


def most_within(times, seconds):
    return max(bisect.bisect_left(times, time + seconds) - place for place, time in enumerate(times))


def test_lanes_take_turns_and_each_keeps_its_order():
    async def main():
        limiter, order = Limiter(1, {}), []

        async def call(lane, number):
            permit = await limiter.acquire(lane)
            order.append(f"{lane}{number}")
            await asyncio.sleep(1)
            permit.release("ok")

        await asyncio.gather(*(call(lane, number) for lane in "ab" for number in range(3)))
        return order

    assert in_virtual_time(main()) == ["a0", "b0", "a1", "b1", "a2", "b2"]


@pytest.mark.parametrize("seed", range(10))
def test_no_mix_of_outcomes_and_cancellations_passes_a_limit_or_loses_a_slot(seed):
    async def main():
        rng, held = random.Random(seed), []
        limiter = Limiter(6, {"a": Limits(in_flight=2), "b": Limits(tokens_per_minute=5000)})

        async def call(lane):
            permit = await limiter.acquire(lane, rng.randrange(100))
            held.append(lane)
            try:
                assert len(held) <= 6 and held.count("a") <= 2
                await asyncio.sleep(rng.random())
            finally:
                held.remove(lane)
                permit.release(rng.choice(["ok", "ok", "throttled", "failed", "unused"]))
                permit.release("ok")
                rng.choice(tasks).cancel()

        tasks = [asyncio.create_task(call(rng.choice("abc"))) for _ in range(400)]
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            assert not isinstance(outcome, Exception)
        for _ in range(6):
            await limiter.acquire("d")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(limiter.acquire("d"), 100)

    in_virtual_time(main())


def test_stated_requests_a_minute_are_spread_evenly_and_used():
    world = World(limits=Limits(requests_per_minute=600))
    assert in_virtual_time(world.run(1000)) < 101
    assert most_within(world.sent, 1) <= 11 and most_within(world.sent, 60) <= 601


def test_tokens_are_held_at_their_estimate_and_then_counted_as_used():
    async def main():
        limiter, times = Limiter(100, {"model": Limits(tokens_per_minute=1000)}), []

        async def call(estimate, used):
            permit = await limiter.acquire("model", estimate)
            times.append(now())
            await asyncio.sleep(1)
            permit.release("ok", tokens=used)

        await asyncio.gather(*(call(300, 100) for _ in range(16)), call(5000, 5000))
        return times

    times = in_virtual_time(main())
    assert most_within(times, 0.9) == 3 and most_within(times[:-1], 60) == 8
    assert times[-1] >= times[-2] + 60


def test_slow_start_is_paid_once_and_is_short():
    async def main():
        await world.run(128)
        assert world.sent[-1] < 0.7 and most_within(world.sent, 0.1) < 50
        await world.run(128)
        await asyncio.sleep(30)
        await world.run(128)
        assert world.sent[-1] - world.sent[-128] < 0.001

    world = World()
    in_virtual_time(main())


@pytest.mark.parametrize("retry_after", [False, True])
@pytest.mark.parametrize("server", [token_bucket, fixed_window, sliding_window])
def test_an_unstated_rate_is_found(server, retry_after):
    world = World(server(50), retry_after=retry_after)
    assert 1500 / in_virtual_time(world.run(1500)) > 0.85 * 50
    assert world.refused < 0.03 * len(world.sent)


def test_an_unstated_width_is_found():
    world = World(at_once(4))
    assert 1000 / in_virtual_time(world.run(1000)) > 0.8 * 4 / 0.27
    assert world.refused < 0.03 * len(world.sent)


@pytest.mark.parametrize("retry_after", [False, True])
def test_random_refusals_do_not_collapse_throughput(retry_after):
    calm = in_virtual_time(World().run(4000, share=0.9))
    assert in_virtual_time(World(noise=0.2, retry_after=retry_after).run(4000, share=0.9)) < 1.5 * calm


@pytest.mark.parametrize("doomed", [16, 128])
def test_calls_that_are_always_throttled_do_not_stall_others(doomed):
    async def main():
        world = World(retry_after=True)
        calm = await world.run(1000)
        tasks = [asyncio.create_task(world.call(doomed=True)) for _ in range(doomed)]
        await asyncio.sleep(20)
        assert await world.run(1000) < calm + 10
        assert not any(task.done() for task in tasks)

    in_virtual_time(main())


@pytest.mark.parametrize("retry_after", [False, True])
def test_an_outage_is_probed_one_call_at_a_time_and_then_left_behind(retry_after):
    calm = in_virtual_time(World().run(4000))
    world = World(down(3, 123), retry_after=retry_after)
    assert in_virtual_time(world.run(4000)) < calm + 120 + 8
    probes = [time for time in world.sent if 6 < time < 123]
    assert 20 < len(probes) < 30 and most_within(probes, 1) == 1


def test_an_outage_obeys_retry_after_and_spares_other_lanes():
    async def main():
        limiter, breaker = Limiter(8, {}), CircuitBreaker("down", Budget({}), 900)
        for permit in [await limiter.acquire("down", 0, breaker) for _ in range(8)]:
            permit.release("throttled", retry_after=40)
        began = now()
        await limiter.acquire("up")
        assert now() - began < 0.01
        await limiter.acquire("down", 0, breaker)
        assert now() - began == pytest.approx(40, abs=0.01)

    in_virtual_time(main())


@pytest.mark.parametrize("limits", [Limits(requests_per_minute=120), Limits(tokens_per_minute=1200)])
def test_a_share_scales_the_stated_limits_while_calls_wait(limits):
    async def main():
        limiter, times = Limiter(100, {"model": limits}), []

        async def call():
            (await limiter.acquire("model", 10)).release("ok")
            times.append(now() - began)

        began = now()
        assert not limiter.is_active("model", 5)
        limiter.set_share("model", 0.25)
        calls = asyncio.gather(*(call() for _ in range(300)))
        await asyncio.sleep(119)
        assert len(times) == 60 and limiter.is_active("model", 0)
        limiter.set_share("model", 1)
        await calls
        assert times[-1] < 241 and most_within(times, 59.9) == 120
        await asyncio.sleep(6)
        assert limiter.is_active("model", 10) and not limiter.is_active("model", 5)

    in_virtual_time(main())
