"""A candidate's settings are put into the program's calls, and a prompt that has changed stops the run."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evaltune
from evaltune.errors import InputError
from evaltune.spec.step_templates import filled, values_in
from tests.support.pipeline import ASK, PIPELINE, POLISH, SOLVE, STEPS, models, program
from tests.support.providers import Say


def evaluate(path, **keywords):
    return evaltune.evaluate(path, workers=0, **keywords)


def test_only_the_named_step_gets_its_text_model_and_temperature(server):
    solve = {"match": SOLVE, "instructions": "Solve this {{kind}} task. Mind it.", "model": "gpt-4o", "temperature": 0}
    result = evaluate(program(steps=STEPS | {"solve": solve}, cases=2))
    assert result.loss == 0 and "asks for gpt-4o-mini, and steps.solve.model sent those calls to gpt-4o." in str(result)
    sent = {(request.system[:5], request.model, request.temperature) for request in server.answered}
    assert sent == {("Name ", "gpt-4o-mini", None), ("Solve", "gpt-4o", 0), ("Say i", "gpt-4o-mini", None)}


def test_a_prompt_in_the_users_message_is_a_step_too(server):
    server.handler = lambda _: "yes"
    code = ASK + "\nanswer = lambda q: ask('', '', messages=[{'role': 'user', 'content': f'Sort {q}, now.'}])"
    steps = {"sort": {"match": "Sort {{it}}, now.", "instructions": "Please sort {{it}}."}}
    evaluate(program(code, steps=steps, cases=[{"input": "{{it}} \\1 \ud7ff", "ground_truth": "yes"}]))
    assert server.answered[0].input == "Please sort {{it}} \\1 \ud7ff."


@pytest.mark.parametrize(
    ("old", "new", "step", "shown"),
    [
        (POLISH, "Say it in one short word.", "polish", "one short word"),
        ("} task.", "} task today.", "solve", "task today"),
        (POLISH, "Be brief!", "polish", "Be brief!"),
    ],
)
def test_a_prompt_that_no_longer_matches_stops_the_run(server, old, new, step, shown):
    path = program(PIPELINE.replace(old, new), steps=STEPS, cases=200, budget={"max_usd": 1})
    with pytest.raises(InputError, match=rf"steps\.{step}: the program's prompt no longer matches") as refused:
        evaluate(path)
    assert shown in str(refused.value).partition("The program sends")[2] and len(server.answered) < 3 * 60


def test_a_step_that_is_left_out_of_the_file_is_left_alone(server):
    assert evaluate(program(steps={"solve": STEPS["solve"]}, cases=40)).loss == 0.5


def test_a_shared_step_counts_in_both_sides_cost_and_latency(server):
    server.handler = lambda request: Say(models(request), delay=0.2 * request.system.startswith("Name"))
    old = program(steps=STEPS, cases=8, folder="old")
    polish = {"match": POLISH, "instructions": POLISH.replace("one", "ONE")}
    result = evaltune.compare(old, program(steps=STEPS | {"polish": polish}, cases=8, folder="new"), workers=0)
    assert len(server.answered) == 8 * 4
    assert result.cost_usd["a"] == pytest.approx(result.cost_usd["b"])
    assert min(result.latency_ms["a"], result.latency_ms["b"]) >= 200


PIECES = st.text("ab{} \n\\$", max_size=6)


@given(st.lists(st.tuples(PIECES, PIECES), max_size=4), PIECES)
def test_a_template_matches_whatever_is_filled_in_and_gives_the_same_text_back(parts, end):
    template = "".join(f"{fixed}.{{{{v{number}}}}}" for number, (fixed, _) in enumerate(parts)) + "." + end
    text = filled(template, {f"v{number}": value for number, (_, value) in enumerate(parts)})
    assert filled(template, values_in(text, template)) == text
    assert values_in("x" + text, template) is None
