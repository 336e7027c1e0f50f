"""`execution.batch` at OpenAI. What all providers' batches share is tested with the gateway."""

from collections import Counter

import pytest
from aiohttp import web

import evaltune
from evaltune.errors import RunStoppedError
from tests.support.providers import Fail, Say, chat
from tests.support.providers.exchange import as_served
from tests.support.providers.harbour import WITH_TOOLS, right, use_tools
from tests.support.providers.openai_batches import OpenAiBatchServer
from tests.support.timing import budget_clock

CASES = [{"input": f"{number} to Oslo", "ground_truth": "Pier 7"} for number in range(100)]
BATCH = {"cases": CASES, "execution": {"batch": True}}


@pytest.fixture
def harbour(at):
    return at("openai-chat", OpenAiBatchServer)


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_large_pass_is_one_batch_at_half_price(harbour, api):
    result = harbour.evaluate(right, model={"temperature": 1, "api": api}, **BATCH)
    assert (result.loss, result.calls, harbour.server.sizes, harbour.server.singles) == (0, 100, [100], [])
    assert result.usd == pytest.approx(sum(request.usd for request in harbour.server.requests) / 2)


def test_reasoning_goes_back_from_one_batch_to_the_next(harbour):
    result = harbour.evaluate(use_tools, tools=WITH_TOOLS, model={"api": "responses"}, **BATCH)
    assert (result.loss, result.failures, len(harbour.server.answered)) == (0, {}, 300)
    assert len(harbour.server.singles) < 100


def test_a_default_that_a_whole_batch_was_refused_for_is_left_out_of_the_next(harbour):
    result = harbour.evaluate(right, **BATCH)
    assert (result.loss, harbour.server.sizes, harbour.server.singles) == (0, [100, 100], [])
    assert len(harbour.server.refused) == 100


def test_expired_and_errored_entries_are_tried_again_and_rejected_ones_are_not(harbour):
    seen = Counter()

    def behaviour(request):
        number = int(request.input.split()[0])
        seen[number] += 1
        if number == 0:
            return Fail(400)
        return Fail(408 if number % 2 else 500) if number <= 30 and seen[number] == 1 else right(request)

    result = harbour.evaluate(behaviour, model={"name": "gpt-4o"}, **BATCH)
    assert (result.failed, result.calls, harbour.server.sizes, harbour.server.singles) == (1, 100, [100, 30], [])


def test_a_batch_that_fails_as_a_whole_costs_nothing_and_its_calls_go_one_by_one(harbour):
    harbour.server.failure = "Enqueued token limit reached."
    assert harbour.evaluate(right, model={"name": "gpt-4o"}, **BATCH).calls == len(harbour.server.singles) == 100


def test_a_submission_whose_reply_was_lost_is_found_again(harbour):
    async def cut(http):
        http.transport.abort()
        return web.Response()

    harbour.server.on_submit = cut
    assert harbour.evaluate(right, model={"name": "gpt-4o"}, **BATCH).calls == len(harbour.server.requests) == 100


def test_a_resume_collects_and_does_not_submit_again(harbour, monkeypatch):
    def use_up_the_time(event):
        clock.seconds += 60 * ("Submitted" in event.data.get("message", ""))

    harbour.server.handler, harbour.server.held, clock = right, True, budget_clock(monkeypatch)
    path = harbour.write(model={"name": "gpt-4o"}, budget={"max_minutes": 1}, **BATCH)
    with pytest.raises(RunStoppedError, match="max_minutes"):
        evaltune.evaluate(path, workers=0, on_event=use_up_the_time)
    harbour.server.held = False
    result = harbour.evaluate(right, model={"name": "gpt-4o"}, budget={"max_minutes": 2}, **BATCH)
    assert (result.loss, len(harbour.server.requests)) == (0, 100)


def test_an_entry_without_usage_counts_at_its_worst_case(harbour):
    def unmetered(request):
        return web.json_response(chat.reply(request, as_served(request, Say("Pier 7"))) | {"usage": None})

    harbour.server.handler = unmetered
    result = evaltune.evaluate(harbour.write(model={"name": "gpt-4o"}, **BATCH), workers=0)
    # 1,000 tokens of output at $10 a million, halved.
    assert (result.loss, harbour.server.sizes, result.usd > 100 * 0.005) == (0, [100], True)
