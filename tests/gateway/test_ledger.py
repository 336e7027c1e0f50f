"""Properties of the ledger and the budget, under random orders of events."""

import asyncio
import random
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evaltune.gateway.budget import NOTHING, Budget, CapReachedError, Spend
from evaltune.gateway.ledger import Ledger, Purpose
from evaltune.models.calls import FREE, Bill, Failure, Reply, Usage
from tests.support.timing import ControlledClock

PURPOSE = Purpose("agent", "model", "baseline")


def bill(tokens):
    return Bill(1, Usage(tokens), tokens / 1000, tokens / 1000)


@pytest.mark.parametrize("seed", range(40))
def test_no_order_of_calls_passes_a_cap_or_leaves_one_waiting(seed):
    dice = random.Random(seed)
    caps = dice.choice([{"max_calls": 50}, {"max_tokens": 1500}, {"max_usd": 1.5, "max_calls": 70}])
    budget, at_risk = Budget(caps), []
    budget.set_aside = dice.choice([NOTHING, Spend(10, 300, 0.3)])

    async def call():
        worst = Spend.of(bill(dice.randint(1, 100)))
        await budget.reserve(worst)
        at_risk.append(worst)
        actual = worst
        try:
            exposed = budget.paid
            for each in at_risk:
                exposed = exposed.plus(each)
            assert all(amount <= cap + 1e-9 for amount, cap in zip(exposed, budget.caps, strict=True))
            for _ in range(dice.randint(1, 20)):
                await asyncio.sleep(0)
            actual = dice.choice([NOTHING, worst, Spend.of(bill(dice.randint(0, worst.tokens)))])
        finally:
            at_risk.remove(worst)
            budget.settle(worst, actual)

    async def main():
        tasks = [asyncio.create_task(call()) for _ in range(300)]
        for task in dice.sample(tasks, 40):
            await asyncio.sleep(0)
            task.cancel()
        return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 20)

    endings = {type(ending) for ending in asyncio.run(main())}
    assert CapReachedError in endings
    assert endings <= {CapReachedError, asyncio.CancelledError, type(None)}
    # At most one call has borrowed from what was set aside, and that one not a whole call.
    spare = budget.left.plus(budget.set_aside, -1)
    assert spare.calls >= 0 and spare.tokens >= -100 and spare.usd >= -0.1


@given(st.lists(st.integers(1, 400), min_size=1, max_size=30), st.integers(400, 2000))
def test_calls_in_flight_hold_at_most_half_of_a_cap_unless_one_goes_alone(sizes, cap):
    budget, in_flight = Budget({"max_tokens": cap}), []

    async def call(tokens):
        await budget.reserve(worst := Spend(1, tokens), at_risk=True)
        in_flight.append(tokens)
        assert len(in_flight) == 1 or sum(in_flight) <= cap / 2
        await asyncio.sleep(0)
        in_flight.remove(tokens)
        budget.settle(worst, NOTHING)

    async def main():
        await asyncio.wait_for(asyncio.gather(*map(call, sizes)), 20)

    asyncio.run(main())


@pytest.mark.parametrize("seed", range(5))
def test_minutes_count_time_at_work_over_all_resumes_and_not_between_them(tmp_path, seed):
    dice, clock, worked = random.Random(seed), ControlledClock(), 0
    clock.seconds = 0
    while worked <= 600:
        clock.seconds += dice.randint(0, 10_000)
        with closing(Ledger(tmp_path / "ledger.sqlite", clock=clock)) as ledger:
            budget = Budget({"max_minutes": 10}, *ledger.spent(), clock=clock)
            asyncio.run(budget.reserve(NOTHING))
            budget.settle(NOTHING, NOTHING)
            clock.seconds += (seconds := dice.uniform(1, 300))
            worked += seconds
            assert budget.minutes_left == pytest.approx(10 - worked / 60)
    with pytest.raises(CapReachedError, match="max_minutes"):
        asyncio.run(budget.reserve(NOTHING))


def test_the_last_word_on_a_decision_is_the_one_on_disk(tmp_path):
    dice, expected = random.Random(0), {}
    for _ in range(10):
        with closing(Ledger(tmp_path / "ledger.sqlite")) as ledger:
            assert ledger.recall_all("x/") == expected
            for value in range(8):
                if dice.random() < 0.2:
                    ledger.commit()
                name = dice.choice("ab")
                if dice.random() < 0.4:
                    ledger.forget(f"x/{name}")
                    expected.pop(name, None)
                else:
                    ledger.remember(f"x/{name}", value)
                    expected[name] = value


@pytest.mark.parametrize("seed", range(5))
def test_what_was_committed_is_on_disk_whatever_else_is_being_written(tmp_path, seed):
    dice, path, kept = random.Random(seed), tmp_path / "ledger.sqlite", []

    async def call(ledger, key):
        worst = bill(dice.randint(50, 100))
        charge = ledger.charge("open", PURPOSE, worst)
        await ledger.committed()
        await asyncio.sleep(dice.random() / 50)
        actual = dice.choice([None, FREE, bill(dice.randint(1, 50))])
        kept.append(actual or worst)
        if actual:
            ledger.settle(charge, actual)
            reply = Reply({"text": key}, None, actual, 0.5)
            ledger.store(key, reply)
            assert dice.random() < 0.8 or ledger.reply(key) == reply
            await ledger.committed()
            with closing(Ledger(None, [path])) as other:
                assert other.earlier_reply(key) == reply

    async def main():
        with closing(Ledger(path)) as ledger:
            await asyncio.gather(*(call(ledger, f"{len(kept)}-{number}") for number in range(40)))

    for _ in range(2):
        asyncio.run(main())
    with closing(Ledger(path)) as ledger:
        assert ledger.spent()[0][:3] == pytest.approx(
            [sum(getattr(each, unit) for each in kept) for unit in ("calls", "tokens", "usd")]
        )


def test_a_decision_is_made_once(tmp_path):
    for choice in (0, 2):
        with closing(Ledger(tmp_path / "ledger.sqlite")) as ledger:
            assert ledger.decide("size", lambda choice=choice: choice) == 0


def test_other_runs_lend_answers_but_no_failures_and_a_damaged_ledger_lends_nothing(tmp_path):
    paths = [tmp_path / "damaged.sqlite", tmp_path / "good.sqlite"]
    paths[0].write_bytes(b"not a database" * 100)
    with closing(Ledger(paths[1])) as ledger:
        ledger.store("answered", Reply({"text": "yes"}))
        ledger.store("failed", Reply({}, Failure("timeout", "")))
    with closing(Ledger(None, paths)) as ledger, closing(Ledger(None, paths, fresh=True)) as fresh:
        assert ledger.earlier_reply("answered").value == {"text": "yes"}
        assert ledger.earlier_reply("failed") is fresh.earlier_reply("answered") is None
