"""A target is priced as what it reports, and a ceiling that proves false cannot pass a cap in silence."""

import itertools
from contextlib import suppress

import pytest

import evaltune
from evaltune.errors import RunStoppedError
from tests.support import evals
from tests.support.own_code import lines, project
from tests.support.server import Say

MINI = {"provider": "openai", "name": "gpt-4o-mini"}
OWN = {"prices": {"mine": {"input": 7, "output": 7}, "gpt-4.1": {"input": 9, "output": 9}}}


def warnings_of(events):
    return [event.data["message"] for event in events if event.name == "notice" and event.data["warning"]]


def reporting(usage, **settings):
    reply = {"output": "yes", "usage": {"input_tokens": 1000, "output_tokens": 0} | usage}
    return project(f"def answer(input): return {reply}", cases=1, search={"budget": OWN}, **settings)


@pytest.mark.parametrize(
    ("name", "block", "usd_per_million"),
    [
        ("gpt-4o", {}, 2.5),
        ("gpt-4o", {"model": MINI}, 2.5),
        ("openai/gpt-4o-2024-08-06", {"model": MINI}, 2.5),
        ("anthropic/claude-haiku-4.5", {"model": MINI}, 1),
        ("gpt-4.1-2025-04-14", {"model": MINI}, 9),
        ("team/mine", {"model": MINI}, 7),
    ],
)
def test_tokens_are_priced_as_the_model_that_the_reply_names(name, block, usd_per_million):
    result = evaltune.evaluate(reporting({"model": name}, **block), workers=0)
    assert (result.usd, result.unpriced) == (pytest.approx(usd_per_million / 1000), [])


def test_a_model_that_nobody_knows_is_not_priced_as_the_model_block():
    events, usage = [], {"model": "unheard-of"}
    path = reporting(usage, model=MINI, target={"cost_max": 0.5})
    assert evaltune.evaluate(path, workers=0, on_event=events.append).usd == 0.5
    assert "'unheard-of', for which no price is known" in warnings_of(events)[0]
    assert evaltune.evaluate(reporting(usage, model=MINI), workers=0).unpriced == ["app.py:answer"]


def billing(price, key="usd"):
    """A target that logs each bill, which `price` gives from the call's `input` and `config`."""
    return f"""
        import time
        def answer(input, config):
            amount = {price}
            with open("bills.log", "a") as log:
                print(amount, file=log)
            time.sleep(0.02)
            return {{"output": "yes" if int(input) % 10 < config.params.level else "no", "usage": {{"{key}": amount}}}}
    """


def billed():
    return sum(map(float, lines("bills.log")))


@pytest.mark.parametrize(
    ("key", "ceiling", "cap"),
    [("usd", {"cost_max": 1}, "max_usd"), ("output_tokens", {"tokens_max": 1}, "max_tokens")],
)
def test_a_false_ceiling_is_reported_and_rising_bills_stay_under_the_cap_across_resumes(key, ceiling, cap):
    path, events = project(billing("25 + 9 * int(input)", key), cases=60, target=ceiling), []
    for limit in (70, 400, 1150):
        with pytest.raises(RunStoppedError, match=cap):
            evaltune.evaluate(path, workers=0, on_event=events.append, **{cap: limit})
        assert limit / 3 < billed() <= limit
    assert f"its {next(iter(ceiling))} is" in warnings_of(events)[0]


def test_a_candidate_that_costs_more_than_the_ceiling_shows_it_with_one_call():
    search = {"candidates": [{"params.level": 9}], "budget": {"max_usd": 3}}
    path = project(
        billing("0.01 if config.params.level == 1 else 0.5"), cases=60, target={"cost_max": 0.01}, search=search
    )
    with pytest.raises(RunStoppedError, match="max_usd"):
        evaltune.optimize(path, workers=0)
    assert "0.5" in lines("bills.log") and billed() <= 3


def test_a_cap_that_calls_in_flight_have_passed_is_reported_with_the_final_amount():
    path, events = project(billing("0.25 if int(input) else 0.01"), cases=40, target={"cost_max": 0.01}), []
    with pytest.raises(RunStoppedError, match="max_usd"):
        evaltune.evaluate(path, workers=0, max_usd=1, on_event=events.append)
    assert len(lines("bills.log")) <= 1 + 16
    assert f"max_usd was passed: ${billed():.4f} was spent of $1.0000" in " ".join(warnings_of(events))


def test_a_model_server_that_bills_more_on_each_call_stays_under_the_cap(server):
    tokens, events = (int(20_000 * 1.5**n) for n in itertools.count()), []
    server.handler = lambda request: Say(evals.right(request), usage=(next(tokens), 0, 0, 0))
    with suppress(RunStoppedError):
        evals.evaluate(
            server.url, 40, budget={"max_usd": 1.4}, execution={"parallel_test_cases": 1}, on_event=events.append
        )
    assert 0.5 < sum(sum(request.usage) for request in server.requests) / 1e6 <= 1.4
    assert "the request's worst case" in warnings_of(events)[0]


FORMATTING = """
import time
def answer(input, config):
    with open("calls.log", "a") as log:
        print(config.instructions, file=log)
    time.sleep(0.01)
    config.instructions.format(question=input)
    {more}
    return "yes" if "Better" in config.instructions or int(input) % 2 else "no"
"""
BROKEN = 'Reply like {"price": "5 EUR"}.'


def with_candidate(text, more="", **budget):
    search = {"candidates": [{"instructions.inline": text}, {"instructions.inline": "Be brief."}], "budget": budget}
    return project(FORMATTING.format(more=more), cases=120, target={"cost_max": 0.01}, search=search)


@pytest.mark.parametrize("budget", [{}, {"max_usd": 5}], ids=str)
def test_a_candidate_that_crashes_on_every_case_costs_a_handful_of_calls(budget):
    path = with_candidate(BROKEN, **budget)
    result = evaltune.optimize(path, workers=0)
    calls = lines("calls.log")
    assert result.verdict == "unchanged" and 3 <= calls.count(BROKEN) <= 5
    assert result.summary["usd"] == pytest.approx(0.01 * len(calls))
    (result.folder / "summary.json").unlink()
    assert evaltune.optimize(path, workers=0).summary["losses"] == result.summary["losses"]
    assert lines("calls.log") == calls


def test_a_passing_fault_that_begins_with_a_candidate_is_not_held_against_it():
    # From the candidate's first call on, eight calls fail, whosever they are.
    more = """calls = open("calls.log").read().splitlines()
    if "Better" in calls and len(calls) - calls.index("Better") <= 8:
        raise RuntimeError("the database is away")"""
    result = evaltune.optimize(with_candidate("Better", more), workers=0)
    assert (result.verdict, result.summary["losses"]["train"]["lead"]) == ("improved", 0)


def test_the_result_says_that_the_last_call_passed_the_cap():
    price, one_by_one = "0.25 if input == '3' else 0.01", {"parallel_test_cases": 1}
    path = project(billing(price), cases=4, target={"cost_max": 0.01}, execution=one_by_one)
    assert "max_usd was passed: $0.2800 was spent of $0.1000" in str(evaltune.evaluate(path, workers=0, max_usd=0.1))


def test_a_function_judge_that_reports_more_than_its_ceiling_is_billed_that():
    code = """
        def answer(input): return "yes"
        def grade(prompt): return {"reason": "Fine.", "score": 5, "usage": {"usd": 0.25}}
    """
    judge = {"python": "app.py:grade", "cost_max": 0.01}
    metric = {"type": "geval", "name": "tone", "criteria": "Polite?", "judge": judge}
    result = evaltune.evaluate(project(code, cases=1, metrics=[metric]), workers=0)
    assert result.usd == 0.25 * (result.calls - 1) > 0 and "its cost_max is $0.01" in str(result)
