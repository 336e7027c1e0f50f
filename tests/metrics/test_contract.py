"""What every kind of metric promises: built-in ones, judges, a grader and a user's class."""

import json
import runpy

import pytest

import evaltune
from tests.support.judges import verdicts
from tests.support.own_code import write

GRADERS = """
def same(ctx):
    return ctx.agent_response == ctx.ground_truth

class Same:
    def __init__(self, right=1):
        self.right = right

    def score(self, ctx):
        return self.right * same(ctx)

class Later(Same):
    async def score(self, ctx):
        return same(ctx)

class Asking:
    judge_calls = 1

    def score(self, ctx):
        return float(ctx.ask(f"Rate {ctx.agent_response}"))
"""
KINDS = {
    **{
        name: {"type": "standard", "metric": name}
        for name in ("equality", "macro_f1", "contains", "regex", "numeric", "bleu", "rouge", "expected_tools")
    },
    "geval": {"type": "geval", "criteria": "It is right."},
    "panel": {"type": "panel", "rounds": 1},
    "function": {"type": "code", "grader": "graders.py:same"},
    "class": {"type": "code", "grader": "graders.py:Same", "params": {"right": 1.0}},
    **{name: {"type": "code", "instance": name} for name in ("Same", "Later", "Asking")},
}
CASES = [{"input": f"question {n}", "ground_truth": "42", "expected_tools": ["add"]} for n in range(4)]


def answer(input, config):
    """Right on the first `right` cases, and fails on the last if it is told to."""
    number = int(input[-1])
    if number == 3 and config.params.get("fails"):
        return ""
    right = number < config.params["right"]
    text = "42" if right else "7"
    text = json.dumps({"sum": text, "note": "42 or 7"}) if config.params.get("json") else text
    return {"output": text, "tool_calls": ["add"] * right}


def judge(prompt):
    if prompt.startswith("Rate"):
        return str(int(prompt == "Rate 42"))
    return json.dumps(verdicts(prompt, lambda shown, _: {"reason": "So.", "score": 10 * (shown["answer"] == "42")}))


@pytest.fixture(params=KINDS)
def metric(request):
    write({"graders.py": GRADERS})
    block = {"name": "mine"} | KINDS[request.param]
    if name := block.pop("instance", None):
        block["grader"] = runpy.run_path("graders.py")[name]()
    return block


def evaluated(metric, seed=0, **params):
    return evaltune.evaluate(answer, cases=CASES, metrics=[metric], judge=judge, params=params, seed=seed)


def share(metric, right):
    return pytest.approx(2 * right / (1 + right) if metric.get("metric") == "macro_f1" else right)


def test_right_scores_one_and_wrong_or_failed_zero_and_a_replay_pays_nothing(metric):
    # The very same command would run the user's code again.
    first, again = (evaluated(metric, seed, right=2, fails=True) for seed in (0, 1))
    assert first.metrics["mine"] == share(metric, 0.5) and first.failed == 1
    assert (again.metrics, again.failed, again.calls) == (first.metrics, 1, 0)


def test_response_path_shows_it_one_field(metric):
    assert evaluated(metric | {"response_path": "sum"}, right=1, json=True).metrics["mine"] == share(metric, 0.25)


def test_a_pair_is_scored_as_its_sides_are(metric):
    worse, better = ((answer, {"params": {"right": right}}) for right in (1, 4))
    result = evaltune.compare(worse, better, cases=CASES, metrics=[metric], judge=judge)
    assert 1 - result.gain == share(metric, 0.25)
