"""What is sent to each provider through its real SDK, and what its errors mean."""

import asyncio
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web

import evaltune
from evaltune.errors import InputError, RunStoppedError
from evaltune.gateway import fleet, sender
from evaltune.models import local
from tests.support.evals import evaluate, project, right
from tests.support.router import KEY, agent, tickets, write_project
from tests.support.server import Fail, Say, render

OPENAI = {"provider": "openai", "name": "gpt-4o-mini"}
both_providers = pytest.mark.parametrize("model", [{}, OPENAI], ids=["anthropic", "openai"])


@pytest.mark.parametrize(
    ("provider", "suffix", "path"),
    [
        ("anthropic", "", "/v1/messages"),
        ("anthropic", "/v1/", "/v1/messages"),
        ("openai", "/v1", "/v1/chat/completions"),
        ("ollama", "", "/v1/chat/completions"),
        ("ollama", "/v1/", "/v1/chat/completions"),
        ("azure_openai", "/", "/openai/v1/chat/completions"),
        ("azure_openai", "/openai/v1/", "/openai/v1/chat/completions"),
        ("azure_openai", "/openai/deployments/x/chat/completions?api-version=1", "/openai/v1/chat/completions"),
    ],
)
def test_endpoints_as_people_write_them(server, provider, suffix, path):
    server.handler = right
    assert evaluate(server.url + suffix, 2, model={"provider": provider}).loss == 0
    assert {(r.path, r.headers["Authorization"]) for r in server.requests} == {(path, f"Bearer {KEY}")}


@pytest.mark.parametrize(
    ("model", "sent"),
    [
        ({}, {"max_tokens": 64, "temperature": 0.9}),
        ({"top_p": 0.5}, {"max_tokens": 64, "top_p": 0.5}),
        ({"top_p": 1}, {"max_tokens": 64, "temperature": 0.9}),
        ({"top_p": 0.5, "temperature": 0}, {"max_tokens": 64, "temperature": 0}),
        ({"name": "claude-sonnet-5-6", "effort": "low"}, {"max_tokens": 64, "output_config": {"effort": "low"}}),
        (OPENAI | {"top_p": 0.5}, {"max_tokens": 64, "temperature": 0.9, "top_p": 0.5}),
        # At an endpoint a name proves nothing, so a written temperature is sent until it is refused.
        (
            OPENAI | {"name": "gpt-5", "effort": "low"},
            {"max_completion_tokens": 64, "reasoning_effort": "low", "temperature": 0.9},
        ),
    ],
)
def test_each_model_gets_only_the_settings_that_it_takes(server, model, sent):
    evaluate(server.url, 1, model=model)
    body = server.requests[0].body
    assert {key: body[key] for key in body.keys() - {"model", "messages", "system", "stream"}} == sent


def test_two_projects_share_one_local_server_which_ends_with_them(server, monkeypatch):
    @contextmanager
    def serve(name, notify):
        life.append("started")
        yield SimpleNamespace(base_url=f"{server.url}/v1", api_key="local")
        life.append("ended")

    life, server.handler = [], right
    monkeypatch.setattr(local, "serve", serve)
    monkeypatch.setattr(local, "check_installed", lambda: None)
    model = {"model": {"provider": "local", "name": "small"}}
    a, b = (write_project(Path(name), agent(server.url, top=model | {"name": name}), 2) for name in "ab")
    assert evaltune.compare(a, b, workers=0).b["loss"] == 0
    assert life == ["started", "ended"]


def test_a_missing_key_names_its_variable(server):
    with pytest.raises(InputError, match=r"\$\{ELSEWHERE\} is not set"):
        evaluate(server.url, model={"api_key": "${ELSEWHERE}"})
    assert not server.requests


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"api_key": "${ELSEWHERE}"}, r"\$\{ELSEWHERE\} is not set. Export it, or add it to .env.$"),
        ({"api_key": "${EMPTY}"}, "is empty"),
        (OPENAI | {"api_key": None, "endpoint": None}, "Export OPENAI_API_KEY"),
    ],
)
def test_a_forgotten_key_is_named_before_ray_starts(server, monkeypatch, model, message):
    monkeypatch.setenv("EMPTY", "")
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(fleet, "open_pool", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(InputError, match=message):
        evaltune.evaluate(project(server.url, 4, model=model))


def test_an_empty_key_is_not_replaced_by_another(server, monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", "")
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    with pytest.raises(InputError, match=r"\$\{GATEWAY_KEY\} is empty"):
        evaluate(server.url, model={"api_key": "${GATEWAY_KEY}"})
    assert not server.requests


@both_providers
@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (Fail(401), "key was refused"),
        (Fail(404), "Check `name`"),
        (Fail(402), "spend limit"),
        (Fail(400, "Your credit balance is too low to access the API."), "spend limit"),
        (Fail(400, "You have reached your specified API usage limits."), "spend limit"),
        (Fail(429, "Limit reached.", code="enforced_spend_limit_reached"), "spend limit"),
        (Fail(429, "You exceeded your current quota.", code="insufficient_quota"), "spend limit"),
        (Fail(400, "Contact support.", code="organization_on_hold"), "this account"),
    ],
)
def test_what_no_wait_will_lift_stops_at_once_and_scores_nothing(server, model, failure, words):
    server.handler = lambda request: failure
    with pytest.raises(RunStoppedError, match=words):
        evaluate(server.url, 24, model=model)
    assert len(server.requests) <= 16
    server.handler = right
    result = evaluate(server.url, 24, model=model)
    assert (result.loss, result.calls) == (0, 24)


@both_providers
@pytest.mark.parametrize("words", ["billing", "my credit balance", "the spending limit on my card"])
def test_a_400_that_quotes_a_case_is_no_spend_limit(server, model, words):
    cases = [*tickets(3), {"input": f"Help with {words}", "ground_truth": "billing"}]
    server.handler = lambda r: Fail(400, f"Invalid input: {r.input}") if "Help" in r.input else right(r)
    result = evaluate(server.url, cases, model=model)
    assert (result.loss, list(result.failures)) == (0.25, ["rejected"])


def test_a_passing_429_may_point_to_the_billing_page_and_its_wait_is_kept(server):
    refusal = Fail(429, "Slow down, or see /account/billing.", {"retry-after": "0.3"})
    server.handler = lambda request: right(request) if server.requests[1:] else refusal
    result = evaluate(server.url, 1)
    assert (result.loss, result.calls) == (0, 1)
    assert server.requests[1].arrived - server.requests[0].arrived >= 0.3


@both_providers
def test_a_web_page_is_never_an_answer(server, model):
    page = {"text": "<html>Sign in</html>", "content_type": "text/html"}
    server.handler = lambda request: web.Response(**page)
    with pytest.raises(RunStoppedError, match=r"Check `endpoint`.*Sign in"):
        evaluate(server.url, model=model)
    server.handler = lambda request: right(request) if len(server.requests) % 4 else web.Response(**page)
    assert evaluate(server.url, model=model).loss == 0


def test_an_answer_in_parts_is_its_text(server):
    def in_parts(request):
        reply, label = render(request, Say()), right(request)
        texts = [{"type": "text", "text": text} for text in (label[:2], label[2:])]
        reply["choices"][0]["message"]["content"] = [{"type": "thinking", "thinking": []}, *texts]
        return web.json_response(reply)

    server.handler = in_parts
    assert evaluate(server.url, model={"provider": "openai"}).loss == 0


@both_providers
def test_a_refusal_scores_zero(server, model):
    server.handler = lambda request: Say(right(request), stop="refusal")
    result = evaluate(server.url, 2, model=model)
    assert (result.loss, list(result.failures)) == (1, ["refusal"])


@both_providers
def test_a_server_that_reports_no_usage_cannot_pass_a_dollar_cap(server, model):
    def unmetered(request):
        return web.json_response(render(request, Say(right(request))) | {"usage": None})

    server.handler, events = unmetered, []
    budget = {"max_usd": 0.1, "prices": {"m": {"input": 100, "output": 100}}}
    with pytest.raises(RunStoppedError, match="max_usd"):
        evaluate(server.url, 100, model=model | {"name": "m"}, budget=budget, on_event=events.append)
    assert 0 < sum(sum(request.usage) for request in server.answered) * 100 / 1e6 <= 0.1
    assert sum("no token usage" in event.data.get("message", "") for event in events) == 1


LONG = {"instructions": {"inline": "Route the ticket with care. " * 200}}
SONNET = {"name": "claude-sonnet-5-6"}


def overlap_with_first(server, seconds, **settings):
    """How many calls arrived while the first was unanswered. It waits up to `seconds` for one."""
    overlap = []

    async def handler(request):
        if request is server.requests[0]:
            while not server.requests[1:] and time.time() < request.arrived + seconds:
                await asyncio.sleep(0.01)
            overlap.extend(server.requests[1:])
        return right(request)

    server.handler = handler
    assert evaluate(server.url, 6, **settings).calls == len(server.requests) == 6
    return len(overlap)


def test_a_long_prefix_is_marked_and_its_first_real_call_goes_alone(server):
    assert overlap_with_first(server, 0.5, model=SONNET, top=LONG) == 0
    for request in server.requests:
        assert request.body["system"][0]["cache_control"] == {"type": "ephemeral", "ttl": "5m"}
        assert "cache_control" not in str(request.body["messages"])


@pytest.mark.parametrize("settings", [{"model": SONNET}, {"top": LONG}], ids=["short", "short for Haiku 4.5"])
def test_nothing_waits_for_a_prefix_that_is_too_short_to_cache(server, monkeypatch, settings):
    monkeypatch.setattr(sender, "_LONGEST_HEAD_START", 600)
    assert overlap_with_first(server, 30, **settings) > 0


def test_the_mark_stands_after_the_last_demo(server):
    evaluate(server.url, 1, model=SONNET, top=LONG | {"demos": [{"input": "a", "output": "b"}] * 2})
    marked = ["cache_control" in str(message) for message in server.requests[0].body["messages"]]
    assert marked == [False, False, False, True, False]


def test_a_first_case_that_always_fails_does_not_hold_up_the_warming(server):
    server.handler = lambda request: Fail(500) if "<0>" in request.input else right(request)
    result = evaluate(server.url, 6, model=SONNET, top=LONG, execution={"max_outage": 20})
    assert (result.failed, result.cases) == (1, 6)
