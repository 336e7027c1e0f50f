"""Scores and verdicts, through `evaluate` and `compare`."""

import json

import pytest

import evaltune
from tests.support.command import cli
from tests.support.router import FIRST_DRAFT, TOPICS, agent, chance, topic_of, write_project
from tests.support.server import Say

ALL_RULES = " ".join(f"Rule for {topic}." for topic in TOPICS)


def evaluate(tmp_path, server, answers_and_truths, metrics, **settings):
    server.handler = lambda request: answers_and_truths[int(request.input)][0]
    cases = [{"input": str(n), "ground_truth": truth} for n, (_, truth) in enumerate(answers_and_truths)]
    described = agent(server.url, metrics=[{"type": "standard"} | metric for metric in metrics], **settings)
    return evaltune.evaluate(write_project(tmp_path, described, cases), workers=0)


@pytest.mark.parametrize(
    ("metric", "answer", "truth", "score"),
    [
        ({"metric": "equality"}, "Paris", "paris", 0),
        ({"metric": "equality", "case_insensitive": True}, "Paris", "paris", 1),
        ({"metric": "equality", "strip_whitespace": True, "strip_punctuation": True}, " Paris.\n", "Paris", 1),
        ({"metric": "equality"}, "cafe\u0301", "caf\u00e9", 1),
        ({"metric": "equality"}, '{"b": 1, "a": 2}', '{"a":2,"b":1}', 1),
        ({"metric": "contains"}, "It is Paris.", "Paris", 1),
        ({"metric": "contains", "pattern": "sorry"}, "It is Paris.", "Paris", 0),
        ({"metric": "regex"}, "Order 12345", r"\d{5}$", 1),
        ({"metric": "regex", "pattern": "^order", "case_insensitive": True}, "Order 1", "x", 1),
        ({"metric": "numeric"}, " 4.0 ", "4", 1),
        ({"metric": "numeric"}, "about 4", "4", 0),
        ({"metric": "numeric"}, "nan", "4", 0),
        ({"metric": "numeric", "absolute_tolerance": 0.1}, "1.1", "1.0", 1),
        ({"metric": "numeric", "relative_tolerance": 0.01}, "102", "100", 0),
        ({"metric": "numeric", "accept_percent": True}, "25%", "0.25", 1),
        ({"metric": "numeric", "accept_thousands_separators": True}, "1,200", "1200", 1),
        ({"metric": "numeric", "accept_thousands_separators": True}, "1,2", "12", 0),
    ],
)
def test_exact_metrics(tmp_path, server, metric, answer, truth, score):
    assert evaluate(tmp_path, server, [(answer, truth)], [metric]).loss == 1 - score


def test_macro_f1_is_over_the_suite_and_the_loss_weighs_only_what_it_names(tmp_path, server):
    answers = [("a", "a")] * 6 + [("a", "b"), ("b", "b"), ("junk", "c"), ("c", "c")]
    metrics = [{"metric": "macro_f1"}, {"metric": "equality"}, {"metric": "contains", "pattern": "z"}]

    result = evaluate(tmp_path, server, answers, metrics, loss={"macro_f1": 3, "equality": 1})

    f1 = (12 / 13 + 2 / 3 + 2 / 3) / 3
    assert result.metrics == pytest.approx({"macro_f1": f1, "equality": 0.8, "contains": 0})
    assert result.loss == pytest.approx(1 - (3 * f1 + 0.8) / 4)
    assert result.low < result.loss < result.high


def test_a_failed_answer_scores_0_and_stays_in_the_mean(tmp_path, server):
    answers = [("a", "a"), ("", "a"), (Say("a", stop="refusal"), "a"), ("a", "a")]

    result = evaluate(tmp_path, server, answers, [{"metric": "equality"}])

    assert (result.loss, result.failed, set(result.failures)) == (0.5, 2, {"empty", "refusal"})


def test_a_string_enum_holds_the_answer_to_its_labels(tmp_path, server):
    answers = [({"answer": "yes"}, "yes"), ('"no"', "no"), ("no", "no"), ("maybe", "yes")]
    top = {"response_format": {"type": "string", "enum": ["yes", "no"]}}

    result = evaluate(tmp_path, server, answers, [{"metric": "equality"}], top=top)

    assert (result.loss, set(result.failures)) == (0.25, {"unparseable"})
    assert server.requests[0].schema["properties"]["answer"]["enum"] == ["yes", "no"]


def two_agents(tmp_path, server, a, b, cases=120):
    return [
        write_project(tmp_path, agent(server.url, top={"instructions": {"inline": text}}), cases, name)
        for text, name in ((a, "a.yaml"), (b, "b.yaml"))
    ]


def test_compare_is_a_ci_check(tmp_path, server):
    a, b = two_agents(tmp_path, server, FIRST_DRAFT, ALL_RULES)

    better, worse = (cli("compare", *pair, "--json", "--workers", 0) for pair in ((a, b), (b, a)))

    assert (better.returncode, worse.returncode) == (0, 3)
    up, down = json.loads(better.stdout), json.loads(worse.stdout)
    assert (up["verdict"], down["verdict"]) == ("better", "worse")
    assert 0 < up["low"] < up["gain"] < up["high"] and down["gain"] == pytest.approx(-up["gain"])
    assert not any(guard["red"] for guard in up["guards"])


def test_agents_that_agree_everywhere_are_the_same(tmp_path, server):
    result = evaltune.compare(*two_agents(tmp_path, server, FIRST_DRAFT, FIRST_DRAFT + " Please."), workers=0)
    assert (result.verdict, result.gain) == ("same", 0) and result.low < 0 < result.high


def test_noise_is_unproven(tmp_path, server):
    server.handler = lambda request: topic_of(request.input) if chance(request.text) < 0.5 else "other"
    assert evaltune.compare(*two_agents(tmp_path, server, "One.", "Two."), workers=0).verdict == "unproven"


def test_a_group_counts_once_however_many_cases_it_has(tmp_path, server):
    cases = [{"input": f"{n} about refund", "ground_truth": "refund", "group": f"g{n % 3}"} for n in range(90)]

    result = evaltune.compare(*two_agents(tmp_path, server, FIRST_DRAFT, ALL_RULES, cases), workers=0)

    assert result.gain > 0.5 and result.verdict == "unproven" and result.low < 0
