import asyncio
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evaltune
from evaltune.agents.answer import Answer
from evaltune.metrics.json_fields import JsonFields
from evaltune.metrics.metric import Attempt
from evaltune.spec.cases import Case, Turn
from evaltune.spec.schema.metrics import StandardSpec

A, B = {"name": "nut", "qty": 1}, {"name": "bolt", "qty": 2}


def grade(answer, truth, **options):
    metric, turn = (
        JsonFields(StandardSpec(type="standard", metric="json_fields", **options)),
        Turn("", json.dumps(truth)),
    )
    metric.observe(turn)
    text = answer if isinstance(answer, str) else json.dumps(answer)
    return asyncio.run(metric.grade(Attempt(Case("", "", (turn,)), 0, Answer(text)), None))


@pytest.mark.parametrize(
    ("answer", "truth", "options", "score"),
    [
        ({"a": {"b": 1, "c": 2}}, {"a": {"b": 1, "c": 3}}, {}, 1 / 2),
        ({"items": [B, A]}, {"items": [A, B]}, {}, 1),
        ({"items": [B | {"qty": 9}, A | {"qty": 9}]}, {"items": [A, B]}, {}, 1 / 2),
        ({"items": [A]}, {"items": [A, B]}, {}, 1 / 2),
        ({"tags": ["a", "a", "b", "c"]}, {"tags": ["a", "b"]}, {}, 1 / 2),
        ({"a": 1, "po": None, "x": "", "y": []}, {"a": 1}, {}, 1),
        ({"a": 1, "po": "invented"}, {"a": 1, "po": None}, {}, 1 / 2),
        ({}, {"a": 1, "po": None}, {}, 0),
        ({"a": 1, "why": {"b": 1}}, {"a": 1}, {"ignore": ["why"]}, 1),
        ({"total": "10.50"}, {"total": 10.5}, {}, 1),
        ({"total": 10.504}, {"total": 10.5}, {}, 0),
        ({"total": 10.504}, {"total": 10.5}, {"absolute_tolerance": 0.005}, 1),
        ({"total": 101}, {"total": 100}, {"relative_tolerance": 0.01}, 1),
        ({"id": "7", "n": 7}, {"id": "007", "n": "007"}, {}, 0),
        ({"id": 10**17 + 1}, {"id": 10**17}, {}, 0),
        ({"paid": 1, "due": 0}, {"paid": True, "due": False}, {}, 0),
        ({"paid": False, "n": 0}, {}, {}, 0),
        ({"a": "ACME"}, {"a": "Acme"}, {"case_insensitive": True}, 1),
        ({"a": [1]}, {"a": 1}, {}, 0),
        ('Here:\n```json\n{"a": 1}\n```', {"a": 1}, {}, 1),
        ("I cannot.", {"a": 1}, {}, 0),
    ],
)
def test_the_share_of_right_leaves(answer, truth, options, score):
    assert grade(answer, truth, **options).score == pytest.approx(score)


def test_each_field_has_a_score_and_each_wrong_one_a_reason():
    found = grade({"date": "May", "items": [A, B | {"qty": 3}], "<b>": 1}, {"date": "2026-05-01", "items": [B, A]})
    assert found.parts == {"date": 0, "items[].name": 1, "items[].qty": 0.5, "(other)": 0}
    assert found.reason.splitlines()[:2] == ['date: expected "2026-05-01", got "May"', "items[].qty: expected 2, got 3"]


def shuffled(value, chance):
    if isinstance(value, dict):
        return {key: shuffled(value[key], chance) for key in chance.sample(list(value), len(value))}
    return [shuffled(item, chance) for item in chance.sample(value, len(value))] if isinstance(value, list) else value


VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "a", "b"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner, max_size=3),
    max_leaves=10,
)


@given(VALUES, VALUES, st.integers(0, 9))
def test_no_order_changes_a_score(answer, truth, seed):
    chance, score = random.Random(seed), grade([answer], [truth]).score
    assert 0 <= score <= 1 and grade([shuffled(truth, chance)], [truth]).score == 1
    assert grade([shuffled(answer, chance)], [shuffled(truth, chance)]).score == pytest.approx(score)


def test_an_answer_that_fails_scores_zero_on_its_fields():
    cases = [(str(n), {"a": 1}) for n in range(4)]
    answers = [{"a": 1}, {"a": 1}, "", "prose"]
    result = evaltune.evaluate(lambda text: answers[int(text)], cases=cases, metrics=["json_fields"])
    assert result.metrics == {"json_fields": 0.5, "json_fields.a": 0.5}


@pytest.mark.parametrize(
    "metric", ["equality", "contains", "macro_f1", "rouge", lambda output, expected: output == expected]
)
def test_any_of_takes_the_best_answer(metric):
    cases = [{"input": text, "any_of": ["Pier 3", "Dock 3"]} for text in ("Pier 3", "Dock 3", "elsewhere")]
    result = evaltune.evaluate(lambda text: text, cases=cases, metrics=[metric])
    assert [row["quality"] for row in result.rows] == [1, 1, 0]


def test_a_list_as_the_ground_truth_must_say_what_it_means():
    def score(truth, metric="equality", **more):
        return 1 - evaltune.evaluate(lambda _: ["a", "b"], cases=[("q", truth)], metrics=[metric], **more).loss

    with pytest.raises(evaltune.InputError, match=r"can mean two things.*`any_of`"):
        score(["a", "b"])
    assert score('["a", "b"]') == score(["b", "a"], "json_fields") == 1
    assert score(["a", "b"], response_format={"type": "array"}) == 1
