"""The panel and its grounding gate."""

import json
import random
import re

import pytest

import evaltune
from evaltune.errors import EvaltuneError, InputError
from evaltune.metrics.judges.grounding import recurring_claim, same_claim
from tests.support import judges
from tests.support.judges import JUDGE, agent, blocks, judge_requests, questions, serving, stated_quality, verdicts

RUBRIC = {"accuracy": 3, "tone": 1}
PANEL = {"type": "panel", "rubric": RUBRIC}


def round_and_persona(prompt):
    number, persona = re.search(r"Round (\d+)\. You are the (\w+)", prompt).groups()
    return int(number), persona


def opinion(accuracy=8, tone=8, claims=()):
    dimensions = {"accuracy": accuracy, "tone": tone}
    return {"reason": "Too curt.", "unsupported_claims": list(claims), "dimensions": dimensions}


def ask_panel(say, **settings):
    """`say` takes the round and the persona."""
    return evaltune.panel(
        "Why?", "So.", judge=lambda p: json.dumps(say(*round_and_persona(p))), rubric=RUBRIC, **settings
    )


def test_the_consensus_is_weighted_and_no_one_persona_decides(tmp_path):
    def say(number, persona):
        return opinion(accuracy={"sceptic": 0, "referee": 6 + number, "advocate": 10}[persona], tone=4)

    verdict = ask_panel(say)

    assert (verdict.score, verdict.dimensions) == (0.7, {"accuracy": 0.8, "tone": 0.4})
    assert (verdict.weakest, verdict.reason, verdict.calls) == ("tone", "Weakest: tone. Too curt.", 9)
    assert not list(tmp_path.iterdir())


def test_personas_are_blind_and_no_round_repeats_another(server):
    server.handler = lambda request: opinion()
    model = {"provider": "anthropic", "name": JUDGE, "endpoint": server.url, "api_key": "sk-test"}

    verdict = evaltune.panel("Why?", "So.", judge=model, rubric=RUBRIC, context="Because.", reference="Thus.")

    assert len({request.input for request in server.requests}) == 9 and verdict.usd > 0
    assert len({request.system for request in server.requests}) == 1
    assert not any("Too curt" in request.text for request in server.requests)
    shown = blocks(server.requests[0].input)
    assert shown == {"input": "Why?", "retrieved": "[1] Because.", "rival": "Thus.", "answer": "So."}


@pytest.mark.parametrize(
    ("rounds", "flagged", "trips"), [(3, 1, False), (3, 2, True), (2, 1, False), (5, 3, False), (6, 4, True)]
)
def test_the_gate_needs_two_thirds_of_the_rounds(rounds, flagged, trips):
    verdict = ask_panel(lambda number, _: opinion(claims=["Refunds take 90 days"] * (number <= flagged)), rounds=rounds)

    assert (verdict.tripped, verdict.score) == (trips, 0.3 if trips else 0.8)
    assert ("Refunds take 90 days" in verdict.reason) == trips


@pytest.mark.parametrize(
    "claims", [["The shop opens at dawn", "Refunds take 90 days", "Delivery is free"], ["None.", "none", "N/A"]]
)
def test_claims_that_differ_or_are_none_do_not_trip_it(claims):
    assert not ask_panel(lambda number, _: opinion(claims=[claims[number - 1]])).tripped


def test_the_gate_never_raises_a_score_and_can_be_switched_off():
    assert ask_panel(lambda *_: opinion(1, 1, ["Delivery is free"])).score == 0.1
    assert ask_panel(lambda *_: opinion(claims=["Delivery is free"]), grounding_gate=False).score == 0.8


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("The warranty lasts ten years.", "warranties lasting ten years", True),
        ("Refunds are accepted within 90 days", "The answer claims a 90-day refund window", True),
        ("It costs $1,200 a year", "costs 1200 per year", True),
        ("退款需要九十天", "退款需要九十天时间", True),
        ("Возврат занимает 90 дней", "возврат занимает 90 дней.", True),
        ("The Acme warranty lasts 2 years", "The Acme warranty lasts 5 years", False),
        ("The answer claims that delivery is free", "The answer claims that refunds are slow", False),
        ("Refunds", "Refunds take 90 days", False),
        ("", "", False),
    ],
)
def test_claims_match_by_their_stemmed_words(one, other, same):
    assert same_claim(one, other) == same_claim(other, one) == same


def test_the_gate_does_not_depend_on_the_order_of_rounds():
    rng, words = random.Random(0), ["red", "green", "blue", "fast", "slow", "cheap"]
    outcomes = set()
    for _ in range(200):
        rounds = [[" ".join(rng.sample(words, 3)) for _ in range(rng.randrange(3))] for _ in range(3)]
        outcomes.add(tripped := bool(recurring_claim(rounds)))
        assert bool(recurring_claim(rng.sample(rounds, 3))) == tripped
    assert outcomes == {True, False}


def test_a_failed_round_is_left_out_and_does_not_lower_the_bar():
    verdict = ask_panel(lambda number, _: {} if number == 1 else opinion(claims=["Delivery is free"] * (number == 2)))
    assert (verdict.score, verdict.tripped) == (0.8, False)


def test_without_a_quorum_there_is_no_verdict():
    with pytest.raises(EvaltuneError, match="no verdict"):
        ask_panel(lambda _, persona: opinion() if persona == "advocate" else {})


def test_a_cap_holds():
    asked = []
    with pytest.raises(EvaltuneError, match="max_calls"):
        ask_panel(lambda *where: asked.append(where) or opinion(), budget={"max_calls": 4})
    assert len(asked) == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"round": 2}, "Did you mean 'rounds'"),
        ({"rubric": ["a", "a"]}, "two dimensions"),
        ({"rubric": {"a": 0}}, "rubric: .* greater than 0"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        evaltune.panel("Why?", "So.", judge=str, **settings)


def reading_judge(request):
    """Finds an unsupported claim in every other answer of level 9."""

    def grade(shown, side):
        invents = re.search(r"question \d*[02468] \[quality 9", shown["answer"])
        quality = stated_quality(shown)
        return opinion(quality, max(0, quality - 2), ["Delivery is free"] * bool(invents))

    return verdicts(request.input, grade)


def test_a_rise_in_tripped_gates_is_a_red_guard_whatever_the_gain(server):
    server.handler = serving(reading_judge)
    a = agent(server.url, level=3, metrics=[PANEL | {"rounds": 2}], cases=questions(12))

    result = evaltune.compare(a, agent(server.url, level=9), workers=0)

    assert result.gain > 0.2 and result.verdict == "worse"
    assert [guard["name"] for guard in result.guards if guard["red"]] == ["grounding"]
    assert len(judge_requests(server)) == 12 * 2 * 3 * 2


def test_the_critic_aims_at_the_weakest_dimension(server):
    def model(request):
        return {"gradient": "", "done": True} if request.role == "critic" else judges.writer(request)

    server.handler = serving(reading_judge, model)
    axes = {"textual": [{"path": "instructions.inline"}]}
    spec = agent(server.url, metrics=[PANEL | {"rounds": 2}], cases=questions(8), rivals=(), axes=axes)
    evaltune.optimize(spec, workers=0)

    assert "The weakest is panel.tone" in server.of_role("critic")[0].input
