"""BLEU and ROUGE-L, against values worked out by hand."""

import math
import sys

import pytest

import evaltune
from evaltune.errors import InputError
from tests.support.tools import write_agent


def score(folder, server, metric, expected, answer, **keys):
    server.handler = lambda _: answer
    cases = [{"input": "go", "ground_truth": expected}]
    path = write_agent(folder, server.url, [], cases, metrics=[{"type": "standard", "metric": metric} | keys])
    return evaltune.evaluate(path, workers=0).metrics[metric]


@pytest.mark.parametrize("metric", ["bleu", "rouge"])
@pytest.mark.parametrize("text", ["the cat sat on the mat", "η γάτα κάθισε στο χαλί", "猫坐在垫子上", "yes"])
def test_a_perfect_answer_scores_exactly_one(tmp_path, server, metric, text):
    assert score(tmp_path, server, metric, text, text) == 1


@pytest.mark.parametrize(
    ("metric", "expected", "answer", "value"),
    [
        # Every n-gram matches, which leaves the penalty for 4 words out of 6.
        ("bleu", "the cat sat on the mat", "the cat sat on", math.exp(1 - 6 / 4)),
        ("bleu", "猫坐在垫子上", "猫坐在垫", math.exp(1 - 6 / 4)),
        ("bleu", "the cat sat", "dogs bark", 0),
        # Precision 1 and recall 1/2.
        ("rouge", "the cat sat on the mat", "The cat, mat", 2 / 3),
        ("rouge", "猫坐在垫子上", "猫垫上", 2 / 3),
        ("rouge", "the cat sat", "?!", 0),
    ],
)
def test_partial_answers(tmp_path, server, metric, expected, answer, value):
    assert score(tmp_path, server, metric, expected, answer) == pytest.approx(value)


def test_case_insensitive_applies_to_bleu(tmp_path, server):
    assert score(tmp_path, server, "bleu", "the cat sat", "THE CAT SAT", case_insensitive=True) == 1


def test_a_missing_extra_is_refused_before_any_spending(tmp_path, server, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    with pytest.raises(InputError, match="bleu needs the 'text' extra"):
        score(tmp_path, server, "bleu", "a", "a")
    assert not server.requests


def test_a_case_without_ground_truth_is_refused(tmp_path, server):
    with pytest.raises(InputError, match="has no ground_truth"):
        score(tmp_path, server, "rouge", None, "a")
