"""Agents with several texts or steps: what the Critic is shown, and which text gets the trials."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

import evaltune
from benchmarks.simulated import pipeline_app
from evaltune.agents.answer import Answer, Step
from evaltune.metrics.scored import Scored
from evaltune.search.proposers.feedback import describe_failures
from evaltune.search.proposers.rewriter import flaw
from evaltune.spec.cases import Case, Turn
from tests.support.command import rows
from tests.support.router import TOPICS, agent, chance, text_of, topic_of, write_project
from tests.support.server import Say

PROMPTS = {
    "read": "Read the ticket with care.",
    "route": "Route the ticket of {{customer}} to a desk.",
    "answer": "Answer with the name of the desk.",
}
PROGRAM = f"""{Path(pipeline_app.__file__).read_text()}

def answer(ticket):
    note = ask({PROMPTS["read"]!r}, ticket)[0]
    desk = ask(f"Route the ticket of customer {{len(ticket)}} to a desk.", note)[0]
    return ask({PROMPTS["answer"]!r}, desk)[0]
"""
READ, ROUTE, ANSWER = (f"steps.{name}.instructions" for name in PROMPTS)


def models(blame):
    """The second step knows only the topics that it has a rule for. The Critic starts its gradient with `blame`."""

    def respond(request):
        if request.role == "critic":
            [(topic, _)] = Counter(re.findall(r"^expected: (\w+)", request.input, re.MULTILINE)).most_common(1)
            return {"gradient": f"{blame}Rule for {topic}.", "done": False}
        if request.role == "applier":
            return {
                "new_text": f"{text_of(request)} {re.search(r'Rule for [a-z]+[.](?=.</f)', request.input, re.S)[0]}\n"
            }
        if request.system.startswith("Route"):
            known = f"Rule for {topic_of(request.input)}" in request.system
            return f"{request.input} Desk: {topic_of(request.input) if known else 'other'}"
        return request.input.split()[-1] if request.system.startswith("Answer") else f"Noted: {request.input}"

    return respond


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    (tmp_path / "app.py").write_text(PROGRAM)

    def run(handler, trials, paths=(READ, ROUTE, ANSWER), cases=24, **search):
        server.handler = handler
        search |= {"axes": {"textual": [{"path": path} for path in paths]}, "textual_phase": {"max_trials": trials}}
        steps = {name: {"instructions": text} for name, text in PROMPTS.items()}
        top = {"target": {"python": "app.py:answer"}, "steps": steps}
        file = write_project(tmp_path, agent(server.url, top=top, **{"max_cycles": 1} | search), cases)
        result = evaltune.optimize(file, workers=0)
        return result, rows(result.folder / "trials.jsonl")

    return run


def axes_of(trials):
    return [trial["textual_axis"] for trial in trials]


def test_the_text_that_the_critic_blames_gets_the_trials_at_no_extra_call(run, server):
    result, trials = run(models(f"`{ROUTE}`: "), len(TOPICS))

    assert axes_of(trials) == [ROUTE] * len(TOPICS) and len(server.of_role("critic")) == len(TOPICS)
    assert result.verdict == "improved" and result.patch[ROUTE].endswith(".")
    # The first step is paid for once a case, however many candidates there are.
    reads = [request for request in server.requests if request.system == PROMPTS["read"]]
    assert len(reads) == len({request.input for request in reads})


def test_with_a_critic_that_never_blames_the_work_stays_where_it_gains(run):
    _, trials = run(models(""), 5)
    assert axes_of(trials) == [READ, ROUTE, ROUTE, ROUTE, ROUTE]


def test_a_critic_that_always_blames_the_wrong_text_does_not_starve_the_right_one(run):
    result, trials = run(models(f"{ANSWER}: "), 9)

    assert axes_of(trials).count(ANSWER) <= 4 and axes_of(trials).count(ROUTE) >= 4
    assert ROUTE in result.patch


def test_the_critic_sees_the_steps_the_other_texts_and_the_model(run, server):
    run(models(""), 1, [ROUTE])

    [critic], [applier] = server.of_role("critic"), server.of_role("applier")
    assert all(critic.input.count(text) == 1 for text in PROMPTS.values())
    assert "written for the model claude-haiku-4-5" in critic.input
    assert re.search(r"step 2 \{\{customer\}\}: customer \d+\n.*\nstep 2 reply: .*Desk: other", critic.input)
    assert all("fills in" in request.text and "{{customer}}" in request.text for request in (critic, applier))
    assert "begin the gradient" not in critic.system


def test_each_repeat_of_a_shared_step_is_a_sample_of_its_own(run, server):
    def respond(request):
        if request.system == PROMPTS["read"]:
            return Say(f"Noted {chance(len(server.requests))}: {request.input}")
        return models("")(request)

    run(respond, 1, [ROUTE], acceptance={"repeats": 2})

    reads = Counter(request.input for request in server.requests if request.system == PROMPTS["read"])
    assert set(reads.values()) == {2}


def test_under_max_usd_the_gate_and_the_test_are_priced_with_their_shared_steps(run, server):
    """The first step is nearly the whole price, and only the second changes."""

    def respond(request):
        reply = models("")(request)
        reply = reply if isinstance(reply, str) else json.dumps(reply)
        return Say(reply, usage=(1000 if request.system == PROMPTS["read"] else 1, 0, 0, 1))

    result, trials = run(respond, 6, [ROUTE], cases=120, budget={"max_usd": 0.12})

    # Two full rollouts for each of their 23 cases would leave the search too little for a third trial.
    assert len(trials) >= 3 and result.verdict == "improved"
    assert (result.summary["validation"]["cases"], result.summary["test"]["cases"]) == (17, 6)
    assert sum(each.usage[0] + 5 * each.usage[3] for each in server.answered) / 1e6 <= 0.12
    assert trials[0]["usd"] < trials[0]["cases"] * 0.0001


def test_long_tool_loops_are_shown_within_bounds_and_a_fixed_prompt_once():
    fixed = "You look up orders for the support desk, and never guess. "
    steps = tuple(
        Step(None, "m", f"{fixed}Today is day {n}.", "x" * 4000 + str(n), "y" * 4000, (f"lookup({n})",))
        for n in range(50)
    )
    cases = [Case(str(n), str(n), (Turn(f"Order {n}"),), str(n)) for n in range(40)]
    scores = [Scored(case, (Answer("no", steps=steps),), {"right": 0.0}) for case in cases]

    shown = describe_failures(scores[:20], 24_000, {})

    assert len(shown) < 25_000 and shown.count("<case>") >= 2
    assert shown.count(fixed.strip()) == 1 and "lookup(0)" in shown and "lookup(49)" in shown


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        ("Route it.", "drops {{name}}"),
        ("Route {{name}} by {{day}}.", "adds {{day}}"),
        ("Route {{name}} with ${API_KEY}.", "adds ${API_KEY}"),
        ("{{name}}", "empty"),
        ('Route {{name}}, and reply {"desk": {desk}} or %s.', None),
    ],
)
def test_a_rewrite_of_a_step_keeps_its_variables_and_may_hold_other_braces(new, reason):
    found = flaw(new, "Route {{name}} as {plain} text.", 100, is_step=True)
    assert reason in found if reason else found is None
