"""Prices, and caps that hold against the server's own bill."""

import pytest

import evaltune
from benchmarks.caps import one_run
from evaltune.errors import InputError, RunStoppedError
from evaltune.gateway import gateway
from tests.support.evals import evaluate, optimize, project, right
from tests.support.metered import Meter, learner
from tests.support.router import tickets
from tests.support.server import HANG, Fail, Say
from tests.support.timing import budget_clock

OWN_PRICES = {"prices": {"m": {"input": 2, "cache_write": 3, "cache_read": 0.5, "output": 10}}}


@pytest.mark.parametrize(
    ("model", "usage", "millionths"),
    [
        ({}, (9, 0, 17_102, 10), 9 + 1710.2 + 50),
        ({}, (9, 17_102, 0, 10), 9 + 17_102 * 1.25 + 50),
        ({"provider": "openai", "name": "gpt-4o-mini"}, (9, 0, 17_102, 10), 9 * 0.15 + 17_102 * 0.075 + 6),
        ({"name": "m"}, (9, 100, 17_002, 10), 18 + 300 + 8501 + 100),
    ],
)
def test_each_token_is_priced_once_in_its_own_bucket(server, model, usage, millionths):
    server.handler = lambda request: Say(right(request), usage=usage)
    assert evaluate(server.url, 1, model=model, budget=OWN_PRICES).usd == pytest.approx(millionths / 1e6)


def test_a_dollar_cap_needs_a_price(server):
    with pytest.raises(InputError, match=r"budget\.prices"):
        optimize(server.url, model={"name": "unheard-of"}, budget={"max_usd": 1})
    assert not server.requests


def test_a_limit_or_price_for_a_misspelt_model_gets_a_warning(server):
    events, price = [], {"input": 1, "output": 5}
    limits = {"rate_limits": {"claude-haiku-4.5": {"in_flight": 1}, "gpt-4o": {"in_flight": 1}}}
    evaluate(server.url, 1, execution=limits, budget={"prices": {"claude-haiku-45": price}}, on_event=events.append)
    warnings = [event.data["message"] for event in events if event.name == "notice" and event.data["warning"]]
    assert [warning.split("'")[1::2] for warning in warnings] == [
        ["claude-haiku-4.5", "claude-haiku-4-5"],
        ["claude-haiku-45", "claude-haiku-4-5"],
    ]


def test_a_budget_of_eight_calls_is_refused_with_the_least_that_would_do(server):
    with pytest.raises(InputError, match=r"max_calls is 8.* at least \d+") as refusal:
        optimize(server.url, budget={"max_calls": 8})
    assert not server.requests
    least = int(str(refusal.value).split("at least ")[1].split(".")[0])
    assert optimize(server.url, budget={"max_calls": least}).summary["trials"] >= 1
    assert len(server.requests) <= least
    for cap in range(least + 1, least + 8):
        assert optimize(server.url, budget={"max_calls": cap}).summary["trials"] >= 1


def with_a_thinking_proposer(server, cap):
    """At its usual max_tokens, one of its calls reserves over $0.22."""
    proposer = {"provider": "anthropic", "name": "claude-opus-5-6", "endpoint": server.url, "api_key": "sk-test"}
    # The agent is dear too, so that a few hundred of its calls reach the cap.
    prices = {proposer["name"]: {"input": 5, "output": 25}, "claude-haiku-4-5": {"input": 8, "output": 8}}
    budget = {"max_usd": cap, "prices": prices}
    return optimize(server.url, 240, proposer=proposer, budget=budget).summary


def test_a_proposer_gets_less_room_to_think_where_the_cap_cannot_reserve_it_all(server):
    server.handler = lambda request: learner(request, 0.05)
    summary = with_a_thinking_proposer(server, 0.15)
    assert summary["accepted"] and summary["usd"] <= 0.15
    asked, server.requests = {request.text for request in server.of_role("critic")[:1]}, []
    with_a_thinking_proposer(server, 0.16)
    assert not asked & {request.text for request in server.requests}


def test_a_cap_that_no_call_of_the_proposer_fits_is_refused(server):
    with pytest.raises(InputError, match=r"a single call needs at least 0\.04"):
        with_a_thinking_proposer(server, 0.03)
    assert not server.requests


def test_calls_in_flight_cannot_pass_the_cap_even_if_the_server_bills_more_than_it_should(server):
    server.handler = lambda request: Say(right(request), usage=(100_000, 0, 0, 0), delay=0.05)
    path = project(server.url, 64, execution={"parallel_test_cases": 32})
    for cap, calls in [(1, 10), (1.05, 10), (2, 20)]:
        with pytest.raises(RunStoppedError, match="max_usd"):
            evaltune.evaluate(path, workers=0, max_usd=cap)
        assert len(server.requests) == calls


def test_a_cap_that_falls_inside_a_trial_leaves_the_gate_and_the_test_their_money(server):
    """From its second rewrite on, the agent's answers cost several times as much as was planned for."""

    def handler(request):
        expensive = request.role == "agent" and request.system.count("Step.") >= 2
        return Say(learner(request, 0.38), usage=(190, 0, 0, 64) if expensive else (50, 0, 0, 4), delay=0.01)

    server.handler = handler
    summary = optimize(server.url, 400, budget={"max_tokens": 15_000}).summary
    assert sum(sum(request.usage) for request in server.requests) == sum(summary["tokens"].values()) <= 15_000
    assert (summary["stop_reason"], summary["verdict"]) == ("max_tokens", "improved")
    assert summary["test"]["cases"] > 0


@pytest.mark.parametrize("seed", [0, 2, 6, 7], ids=["calm", "max_calls", "max_usd", "max_tokens"])
def test_the_servers_bill_stays_under_the_cap_through_kills_and_retries(seed):
    result = one_run(seed, calls=(150, 300))
    assert 0 < result.used <= 1 + 1e-9
    assert result.overstated > -1e-9
    if not (result.kills or result.troubled):
        assert result.overstated < 1e-9


def test_costs_add_up_by_role_phase_and_tag(server):
    server.handler = meter = Meter()
    cases = [case | {"tags": [case["ground_truth"]]} for case in tickets(120)]
    summary = optimize(server.url, cases, budget={"max_calls": 200}).summary
    by = {name: sum(part["usd"] for part in parts.values()) for name, parts in summary["cost_by"].items()}
    assert [summary["usd"], by["role"], by["phase"]] == pytest.approx([meter.bill["max_usd"]] * 3)
    assert by["tag"] == pytest.approx(summary["cost_by"]["role"]["agent"]["usd"])
    assert summary["list_usd"] > summary["usd"]


@pytest.mark.parametrize("model", [{}, {"provider": "openai", "name": "gpt-4o-mini"}])
def test_what_each_tools_results_cost_is_estimated(server, tmp_path, model):
    def handler(request):
        if len(request.turns) == 1:
            return Say(tools=(("manual", {}), ("clock", {})))
        return "billing"

    (tmp_path / "desk.py").write_text("def manual():\n    return 'word ' * 4000\n\n\ndef clock():\n    return 'noon'\n")
    tools = [
        {"type": "function", "name": name, "description": name, "file": "desk.py", "function": name}
        for name in ("manual", "clock")
    ]
    server.handler = handler
    settings = {"axes": {}, "candidates": [{"model.temperature": 0.1}]}
    summary = optimize(server.url, 12, model=model, top={"tools": tools}, **settings).summary
    manual, clock = (summary["cost_by"]["tool_result"][name] for name in ("manual", "clock"))
    assert manual["estimate"] and manual["calls"] == summary["calls"] / 2
    assert manual["tokens"]["input"] == pytest.approx(5000 * manual["calls"], rel=0.1)
    assert 0 < 100 * clock["usd"] < manual["usd"] < summary["usd"]


@pytest.mark.parametrize("stall", [HANG, Fail(429, headers={"retry-after": "9"})], ids=["hang", "long wait"])
def test_max_minutes_ends_calls_that_hang_or_wait_and_holds_across_resumes(server, stall):
    server.handler = lambda request: stall
    settings = {"budget": {"max_minutes": 0.02}, "execution": {"llm_timeout": 3600}}
    for key in ("first", "resumed"):
        with pytest.raises(RunStoppedError, match="max_minutes"):
            evaluate(server.url, model={"api_key": key}, **settings)
    assert not any("resumed" in str(request.headers) for request in server.requests)


def test_a_search_that_hangs_still_leaves_time_for_a_verdict(server, monkeypatch):
    """An answer takes ten seconds, and so does each of the gateway's ticks while a call hangs."""
    clock, tick, hung = budget_clock(monkeypatch), gateway.Gateway._tick, []

    def handler(request):
        if request.system.count("Step.") >= 3:
            hung.append(request)
            return HANG
        clock.seconds += 10
        return learner(request, 0.3)

    def ticking(self):
        clock.seconds += 10 * any(str(e.call.payload).count("Step.") >= 3 for e in self._pending.values() if hung)
        tick(self)

    monkeypatch.setattr(gateway.Gateway, "_tick", ticking)
    monkeypatch.setattr(gateway, "_TICK_SECONDS", 0.002)
    server.handler = handler
    summary = optimize(server.url, 120, budget={"max_minutes": 120}, execution={"llm_timeout": 3600}).summary
    assert hung
    assert (summary["stop_reason"], summary["verdict"]) == ("max_minutes", "improved")


def test_raising_the_cap_starts_a_run_that_pays_for_no_answer_again(server):
    server.handler = Meter()
    first = optimize(server.url, 400, budget={"max_calls": 200})
    paid, server.requests = {request.key for request in server.requests}, []
    second = optimize(server.url, 400, budget={"max_calls": 400})
    assert second.folder != first.folder and second.summary["reused"]["calls"] > 0
    assert second.summary["calls"] == len(server.requests)
    assert not paid & {request.key for request in server.requests}
