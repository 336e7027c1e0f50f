"""`execution.batch`, through the real SDK."""

import asyncio
from collections import Counter

import pytest
from aiohttp import web

import evaltune
from evaltune.errors import InputError, RunStoppedError
from tests.support.batches import EXPIRED, BatchServer
from tests.support.command import outcome_of, start, wait_until
from tests.support.evals import evaluate, project, right
from tests.support.router import router
from tests.support.server import Fail, Say
from tests.support.timing import budget_clock

BATCH = {"batch": True}
# A dollar for a million tokens, on 30 tokens a call.
PRICES = {"prices": {"claude-haiku-4-5": {"input": 1, "output": 1}}}
CALL = 30e-6


def answer(request):
    return Say(right(request), usage=(25, 0, 0, 5))


@pytest.fixture
def server():
    with BatchServer(answer) as running:
        yield running


def test_a_large_pass_is_one_batch_at_half_price(server):
    result = evaluate(server.url, 150, execution=BATCH, budget=PRICES)
    assert (result.loss, result.calls, len(server.batches), server.requests) == (0, 150, 1, [])
    assert result.usd == pytest.approx(150 * CALL / 2)


def test_a_small_pass_does_not_wait(server):
    assert evaluate(server.url, 40, execution=BATCH).calls == len(server.requests) == 40
    assert not server.batches


def test_a_run_batches_its_large_passes_and_finds_the_same(server):
    server.handler = router
    search = {"max_cycles": 1, "textual_phase": {"max_trials": 2}}
    results = [
        evaltune.optimize(project(server.url, 400, execution={"batch": batch}, **search), workers=0, fresh=True)
        for batch in (False, True)
    ]
    assert outcome_of(results[0].folder) | {"best": ""} == outcome_of(results[1].folder) | {"best": ""}
    plain, batched = (result.summary["cost_by"]["phase"]["gate"] for result in results)
    assert batched["usd"] == pytest.approx(plain["usd"] / 2)
    assert batched["list_usd"] == pytest.approx(plain["list_usd"])


def test_expired_and_errored_entries_are_tried_again_and_rejected_ones_are_not(server):
    seen = Counter()

    def handler(request):
        seen[request.input] += 1
        number = int(request.input.split("<")[1].split(">")[0])
        if number == 0:
            return Fail(400)
        if seen[request.input] == 1 and number <= 30:
            return EXPIRED if number % 2 else Fail(529)
        return EXPIRED if number == 1 and request.path.startswith("batch") else answer(request)

    server.handler = handler
    result = evaluate(server.url, 100, execution=BATCH, budget=PRICES)
    assert [len(lines) for _, lines in server.batches.values()] == [100, 30]
    assert (result.failed, result.calls, len(server.requests)) == (1, 100, 1)
    assert result.usd == pytest.approx(98 * CALL / 2 + CALL)


def test_a_batch_is_reserved_at_half_its_worst_case_before_it_is_sent(server):
    # The server bills the most that it can: 256 tokens of prompt, and all 64 of the answer.
    server.handler = lambda request: Say(right(request), usage=(256, 0, 0, 64))
    with pytest.raises(RunStoppedError, match="max_usd"):
        evaluate(server.url, 200, execution=BATCH, budget=PRICES | {"max_usd": 50.5 * 320e-6 / 2})
    assert (len(server.entries), server.requests) == (50, [])


@pytest.mark.parametrize("moment", ["while it waits", "before it learns the id"])
def test_a_resume_collects_and_does_not_submit_again(server, moment):
    async def never_answer(_):
        await asyncio.sleep(3600)

    server.held, server.on_submit = True, never_answer if moment == "before it learns the id" else None
    # The cap has no room for a second batch, nor for a call on its own.
    path = project(server.url, 120, execution=BATCH, budget=PRICES | {"max_calls": 120})
    with start("eval", path, "--workers", 0) as process:
        wait_until(lambda: server.batches if server.on_submit else server.polls)
        process.kill()
    server.held, server.on_submit = False, None
    result = evaltune.evaluate(path, workers=0)
    assert (result.loss, result.calls, len(server.entries), server.requests) == (0, 120, 120, [])
    assert result.usd == pytest.approx(120 * CALL / 2)


def test_a_submission_whose_reply_was_lost_is_found_again(server):
    async def cut(http):
        http.transport.abort()
        return web.Response()

    server.on_submit = cut
    assert evaluate(server.url, 100, execution=BATCH).calls == len(server.entries) == 100


def test_max_minutes_does_not_wait_for_a_batch_and_a_resume_collects_it(server, monkeypatch):
    server.held, clock = True, budget_clock(monkeypatch)

    def use_up_the_time(event):
        clock.seconds += 60 * ("Submitted" in event.data.get("message", ""))

    with pytest.raises(RunStoppedError, match="max_minutes"):
        evaluate(server.url, 100, execution=BATCH, budget={"max_minutes": 1}, on_event=use_up_the_time)
    server.held = False
    # The cap stays until another is given, and its minute is used up.
    assert evaluate(server.url, 100, budget={"max_minutes": 2}).calls == len(server.entries) == 100
    assert not server.requests


def test_a_server_that_refuses_batches_costs_nothing(server):
    async def refuse(_):
        return web.Response(status=404)

    server.on_submit = refuse
    with pytest.raises(RunStoppedError, match=r"execution\.batch"):
        evaluate(server.url, 100, execution=BATCH)
    assert evaluate(server.url, 100).calls == 100


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"model": {"provider": "ollama"}}, "provider 'ollama'"), ({"budget": {"latency_max_ms": 5}}, "latency")],
)
def test_what_cannot_be_batched_is_an_error_by_name(server, settings, cause):
    with pytest.raises(InputError, match=rf"execution\.batch: .*{cause}"):
        evaluate(server.url, 100, execution=BATCH, **settings)
