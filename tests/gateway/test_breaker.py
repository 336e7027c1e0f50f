"""The circuit breaker in the real gateway, with a simulated service, in virtual time."""

import asyncio
import math
import random
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from benchmarks.limiter import in_virtual_time
from evaltune.errors import RunStoppedError
from evaltune.gateway.breaker import BreakerState, CircuitBreaker
from evaltune.gateway.budget import Budget
from evaltune.gateway.connections import Outcome
from evaltune.gateway.gateway import Gateway, Scope
from evaltune.gateway.ledger import Ledger
from evaltune.gateway.limiter.limiter import Limiter
from evaltune.models.calls import Call, Fault, Service

MAX_OUTAGE = 900
WORLDS = [Fault.THROTTLED, Fault.UNAVAILABLE]
EITHERS = [Fault.SERVER_ERROR, Fault.CUT, Fault.TIMEOUT]
SEEDS = range(12)


def now():
    return asyncio.get_running_loop().time()


@dataclass(frozen=True)
class Model(Service):
    address: str = "here"
    billed = portable = True
    name = "model"

    @property
    def identity(self):
        return self.address


class LedgerInMemory(Ledger):
    """Virtual time cannot wait for the thread that commits."""

    async def committed(self):
        await asyncio.sleep(0)

    def save_soon(self):
        pass


class World:
    """Stands in for the workers. `fault_of` says how each call fails, if it does."""

    size, catalogs, execution = 1, (), SimpleNamespace(max_outage=MAX_OUTAGE, llm_timeout=10)

    def __init__(self, seed, fault_of, caps=None):
        random.seed(seed)
        self.fault_of, self.caps = fault_of, caps or {}
        self.limiter = Limiter(random.choice([1, 4, 16, 64]), {})
        self.answered, self.failed, self.deployed = [], [], None

    async def ready(self):
        pass

    async def send(self, call, *_):
        began, fault = now(), self.fault_of(call)
        await asyncio.sleep(call.service.timeout if fault == Fault.TIMEOUT else random.uniform(0.1, 1))
        (self.failed if fault else self.answered).append((began, call.payload["case"]))
        return Outcome({} if fault else {"text": "yes"}, fault, seconds=now() - began)

    def run(self, cases, services=(Model(10),)):
        """The cases that were blamed."""

        async def main():
            self.budget = Budget(self.caps)
            events = SimpleNamespace(emit=lambda *_, **__: None, notice=lambda *_, **__: None)
            gateway, scope = Gateway(self, ledger, self.budget, events), Scope("baseline")
            calls = [Call(services[case % len(services)], {"case": case}, "agent") for case in range(cases)]
            try:
                replies = await asyncio.gather(*(gateway.submit(gateway.key(c, scope), c, scope) for c in calls))
            finally:
                self.ended = now()
                await gateway.aclose()
            return {case for case, (reply, _) in enumerate(replies) if reply.failure}

        with closing(LedgerInMemory(None)) as ledger:
            return in_virtual_time(main())


def outage(seed, fault, seconds, caps=None):
    """It begins after some answers, which may be none or all but one of 60."""
    answers, span = random.Random(seed).choice([0, 1, 20, 59]), []

    def fault_of(call):
        if not span and len(world.answered) >= answers:
            span.extend([now(), now() + seconds])
        return fault if span and now() < span[1] else None

    world = World(seed, fault_of, caps)
    return world, span


def test_it_opens_lets_one_probe_through_and_closes():
    async def main():
        limiter, breaker = Limiter(20, {}), CircuitBreaker("model", Budget({}), MAX_OUTAGE)
        for permit in [await limiter.acquire("model", 0, breaker) for _ in range(8)]:
            assert breaker.state is BreakerState.CLOSED
            permit.release("failed")
        waiting = {asyncio.create_task(limiter.acquire("model", 0, breaker)) for _ in range(6)}
        for result in ("failed", "failed", "ok"):
            assert breaker.state is BreakerState.OPEN
            await asyncio.sleep(5)
            (probe,) = {task for task in waiting if task.done()}
            waiting.remove(probe)
            assert breaker.state is BreakerState.HALF_OPEN
            probe.result().release(result)
        assert breaker.state is BreakerState.CLOSED
        await asyncio.wait_for(asyncio.gather(*waiting), 0.1)

    in_virtual_time(main())


@pytest.mark.parametrize("fault", WORLDS + EITHERS)
def test_an_outage_that_ends_is_never_blamed_on_a_case(fault):
    for seed in SEEDS:
        world, _ = outage(seed, fault, random.Random(seed).choice([2, 30, 300]))
        assert world.run(60) == set(), seed
        # Only a health check pays for an answer again.
        assert len(world.answered) <= 60 + 1, seed


@pytest.mark.parametrize("fault", EITHERS)
def test_exactly_the_cases_that_always_fail_are_blamed_amid_noise(fault):
    for seed in SEEDS:
        bad = set(random.Random(seed).sample(range(60), 1 + seed))

        def fault_of(call, bad=bad):
            noise = random.choice(WORLDS + EITHERS) if random.random() < 0.05 else None
            return fault if call.payload["case"] in bad else noise

        assert World(seed, fault_of).run(60) == bad, seed


@pytest.mark.parametrize("fault", WORLDS + EITHERS)
def test_an_endless_outage_stops_the_run_at_max_outage(fault):
    for seed in SEEDS[:4]:
        world, span = outage(seed, fault, math.inf)
        with pytest.raises(RunStoppedError, match="max_outage"):
            world.run(200)
        assert MAX_OUTAGE - 1 < world.ended - span[0] < MAX_OUTAGE + 60, seed


@pytest.mark.parametrize("fault", [Fault.CUT, Fault.TIMEOUT])
def test_lost_calls_take_about_a_quarter_of_a_cap_and_probes_grow_rare(fault):
    for seed in SEEDS:
        world, _ = outage(seed, fault, math.inf, {"max_calls": 300})
        world.limiter = Limiter(16, {})
        with pytest.raises(RunStoppedError, match="outage"):
            world.run(200)
        assert len(world.failed) <= 300 / 4 + 1, seed
        assert world.budget.paid.calls == len(world.failed) + len(world.answered), seed
        assert sum(began > world.ended / 2 for began, _ in world.failed) <= 3, seed


def test_a_model_that_is_down_at_one_address_neither_stalls_nor_borrows_the_health_of_the_other():
    world = World(0, lambda call: Fault.SERVER_ERROR if call.service.address == "down" and now() < 300 else None)
    world.limiter = Limiter(16, {})
    assert world.run(200, (Model(10, "up"), Model(10, "down"))) == set()
    assert max(began for began, case in world.answered if case % 2 == 0) < 15
