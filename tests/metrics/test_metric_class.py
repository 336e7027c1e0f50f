"""A metric class of the user's own, as an instance and by name."""

import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

import evaltune
from evaltune.errors import InputError
from tests.support.judges import JUDGE
from tests.support.own_code import LEVEL, lines, numbers, project, write
from tests.support.server import Say

DOCS = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text()
SHORT = {"axes": LEVEL, "max_cycles": 1, "numeric_phase": {"max_trials": 1}}
# The very same `eval` runs the user's code again. With another seed, it takes the stored scores that still hold.
SEEDS = itertools.count()
FIXED = """
def note(event):
    with open("events.log", "a") as log:
        print(event, file=log)

class Fixed:
    def __init__(self, value=1, url=None):
        note("built")
        self.value = value if url is None else float(url)

    def score(self, ctx):
        note("scored")
        return self.value
"""
ASKING = """
class Asking:
    async def score(self, ctx):
        try:
            word = ctx.ask(f"Name {ctx.turn_input}")
        except Exception:
            return 0
        return {"score": float(ctx.ask(f"Rate {word}")), "reason": word}
"""


@dataclass
class Fixed(evaltune.Metric):
    value: float
    name: str | None = None

    def score(self, ctx):
        with open("events.log", "a") as log:
            print("scored", file=log)
        return self.value if ctx.turn_input != "raise" else 1 / 0


def answer(input, config):
    return "yes"


def named(grader="Fixed", **keys):
    return {"type": "code", "grader": f"graders.py:{grader}", **keys}


def with_judge(server, metric, **search):
    write({"graders.py": ASKING})
    model = {"provider": "anthropic", "name": JUDGE, "endpoint": server.url, "api_key": "sk-test"}
    return project(cases=4, evaluations={"model": model, "metrics": [metric], "optimizer": search})


def test_the_examples_in_the_docs(capsys):
    _, brevity, use, polite = re.findall(r"```python\n(.*?)```", DOCS, re.DOTALL)
    exec("\n".join([brevity, use, polite]), names := {"__name__": "__main__"})
    assert use.endswith(f"# {capsys.readouterr().out}")
    asked = evaltune.evaluate(answer, cases=["Well?"], metrics=[names["Polite"]()], judge=lambda prompt: "Yes.")
    assert (asked.metrics, asked.calls) == ({"Polite": 1}, 2)

    write({"graders.py": brevity})
    block = yaml.safe_load(re.findall(r"```yaml\n(.*?)```", DOCS, re.DOTALL)[-1])
    path = project("def answer(input, config): return 'It is four, of course.'", cases=1, **block)
    assert evaltune.evaluate(path, workers=0).metrics == {"Brevity": 0.8}


def test_instances_of_one_class_keep_their_own_names_options_and_stored_scores():
    def evaluated(*values):
        metrics = [Fixed(values[0]), Fixed(values[1], name="other")]
        return evaltune.evaluate(answer, cases=numbers(3), metrics=metrics, seed=next(SEEDS)).metrics

    assert evaluated(0.25, 0.5) == evaluated(0.25, 0.5) == {"Fixed": 0.25, "other": 0.5}
    assert len(lines("events.log")) == 6
    assert evaluated(0.5, 0.25) == {"Fixed": 0.5, "other": 0.25}


def test_a_changed_body_of_an_instance_is_never_served_a_stored_score():
    def evaluated(share):
        exec(f"class Mine:\n def score(self, ctx): return self.share()\n def share(self): return {share}", names := {})
        names["Mine"].__module__ = "__main__"
        return evaltune.evaluate(answer, cases=numbers(3), metrics=[names["Mine"]()], seed=next(SEEDS)).metrics

    assert [evaluated(share)["Mine"] for share in (0.25, 0.5, 0.25)] == [0.25, 0.5, 0.25]


def test_a_named_class_is_built_once_and_scores_again_only_after_a_change():
    def evaluated(*values):
        metrics = [named(params={"value": values[0]}), named(name="other", params={"value": values[1]})]
        return evaltune.evaluate(project(metrics=metrics, cases=3), workers=0, seed=next(SEEDS)).metrics

    write({"graders.py": FIXED})
    assert evaluated(0.25, 0.5) == evaluated(0.25, 0.5) == {"Fixed": 0.25, "other": 0.5}
    assert lines("events.log")[:8] == ["built"] * 2 + ["scored"] * 6 and "scored" not in lines("events.log")[8:]
    assert evaluated(0.25, 1) == {"Fixed": 0.25, "other": 1}
    write({"graders.py": FIXED.replace("return self.value", "return self.value / 2")})
    assert evaluated(0.25, 1) == {"Fixed": 0.125, "other": 0.5}


def test_a_changed_option_starts_a_new_run():
    def by_name(value):
        # Elsewhere in an agent file, a `url` is hashed with the servers and not with its block.
        path = project(metrics=[named(params={"url": value})], cases=20, search=SHORT)
        return evaltune.optimize(path, workers=0).folder

    def by_instance(value):
        keys = {"cases": numbers(20), "params": {"level": 1}, "search": SHORT}
        return evaltune.optimize(lambda _, c: str(c.params["level"]), metrics=[Fixed(value)], **keys).folder

    write({"graders.py": FIXED})
    for run in (by_name, by_instance):
        assert run(0.25) == run(0.25) != run(0.5)


@pytest.mark.parametrize("value", [math.nan, 1.5, None])
def test_a_score_that_is_not_from_zero_to_one_stops_the_command(value):
    with pytest.raises(InputError, match=rf"grader Fixed.score returned {value} for case 'n0'.*from 0 to 1"):
        evaltune.evaluate(answer, cases=numbers(1), metrics=[Fixed(value)])


def test_an_exception_fails_its_case():
    result = evaltune.evaluate(answer, cases=["raise", "a", "b", "c"], metrics=[Fixed(1)])
    assert (result.loss, result.failed, list(result.failures)) == (0.25, 1, ["grader"])


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (named(params={"valeu": 1}), "graders.py:Fixed: TypeError: .*unexpected keyword argument 'valeu'"),
        (named(params={"url": "x"}), r"ValueError: could not convert.*\(graders.py, line 9\)"),
        (named("Fixd"), "no such function.*Fixed"),
        (named("Empty"), "has no `score` method"),
        (named("note", params={"value": 1}), "`params` go to the constructor of a class"),
        (named(judge_calls=1), "needs a judge"),
        (Fixed, r"Give an instance, such as Fixed\(\)"),
        ({"type": "code", "grader": Fixed(1), "params": {"value": 1}}, "given by name"),
    ],
)
def test_a_class_that_cannot_be_used_is_refused_before_any_spending(metric, message):
    write({"graders.py": FIXED + "class Empty: ..."})
    calls = []
    with pytest.raises(InputError, match=message):
        evaltune.evaluate(lambda input: calls.append(input), cases=numbers(2), metrics=[metric])
    assert not calls


def test_what_it_asks_the_judge_is_billed_and_paid_for_once(server):
    server.handler = lambda request: Say(stop="refusal") if request.input == "Name 3" else reply(request.input)

    def reply(prompt):
        return "0.5" if prompt.startswith("Rate word") else prompt.replace("Name", "word")

    path = with_judge(server, named("Asking", judge_calls=2))
    first, again = (evaltune.evaluate(path, workers=0) for _ in range(2))
    assert (first.metrics, first.failures.keys(), first.calls) == ({"Asking": 0.375}, {"grader"}, 4 + 7)
    assert first.usd > 0 and again.metrics == first.metrics
    assert len(server.requests) == 7


def test_its_judge_calls_are_bounded_and_count_against_the_caps(server):
    server.handler = lambda request: "1"
    with pytest.raises(InputError, match=r"max_calls is 8, and .* needs at least 12"):
        evaltune.evaluate(with_judge(server, named("Asking", judge_calls=2)), workers=0, max_calls=8)
    with pytest.raises(InputError, match="more often than `judge_calls` allows, which is 0"):
        evaltune.evaluate(with_judge(server, named("Asking")), workers=0)
    assert not server.requests
