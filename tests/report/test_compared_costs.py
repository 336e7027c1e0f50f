"""`compare` states what a case costs and takes on each side, and never takes an unknown price for 0."""

import json
import re
import time
from statistics import fmean, stdev

import pytest
from scipy.stats import t

import evaltune
from tests.support import router
from tests.support.command import cli
from tests.support.evals import project
from tests.support.server import Say

LONG = {"instructions": {"inline": "Route the ticket, at length."}}


def growing(request):
    number = int(re.search(r"<(\d+)>", request.input)[1])
    return Say(router.router(request), usage=(1000 + 100 * number * ("length" in request.system), 0, 0, 0))


def test_the_change_in_cost_has_the_interval_of_a_paired_t_test(server):
    server.handler = growing
    a, b = project(server.url, 12).rename("a.yaml"), project(server.url, 12, top=LONG)
    result = evaltune.compare(a, b, workers=0)
    rises = [100 * number / 1e6 for number in range(12)]
    mean, reach = fmean(rises), t.ppf(0.975, 11) * stdev(rises) / 12**0.5
    expected = {"a": 0.001, "b": 0.001 + mean, "change": mean, "low": mean - reach, "high": mean + reach}
    assert result.cost_usd == pytest.approx(expected)
    assert "55% more than A's $0.001: a change of +$0.00055 (95% interval +$0.00032 to +$0.00078)." in str(result)


def test_a_side_with_no_price_is_unknown(server):
    server.handler = growing
    a, b = project(server.url, 12).rename("a.yaml"), project(server.url, 12, model={"name": "own"})
    shown = json.loads(cli("compare", a, b, "--workers", 0, "--json").stdout)
    assert shown["cost_usd"] == {"a": pytest.approx(0.001), "b": None, "change": None, "low": None, "high": None}
    assert shown["per_case"]["b"]["usd"] is shown["b"]["usd_per_case"] is None
    assert "The cost of a case is $0.001 with A, and unknown with B." in str(evaltune.compare(a, b, workers=0))


@pytest.mark.parametrize("cases", [1, 6])
def test_latency_is_stated_for_a_function_with_no_price(cases):
    def answer(input, config):
        time.sleep(config.params["wait"])
        return "a"

    sides = ((answer, {"params": {"wait": wait}}) for wait in (0, 0.05))
    result = evaltune.compare(*sides, cases=[(f"q{n}", "a") for n in range(cases)], metrics=["equality"])
    latency = result.latency_ms
    assert latency["b"] >= 50 and latency["change"] == pytest.approx(latency["b"] - latency["a"])
    assert latency["low"] is None if cases == 1 else latency["low"] <= latency["change"] <= latency["high"]
    assert "unknown with A, and unknown with B" in str(result) and "With B, a case takes " in str(result)
