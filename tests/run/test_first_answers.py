"""The usual mistakes of a first run end it after a few answers, with the fix."""

import re
import sys
from pathlib import Path

import pytest

import evaltune
from evaltune.errors import EvaltuneError, InputError
from tests.support import own_code, router
from tests.support.server import Fail, Say

TOO_LONG = "This model's maximum context length is 4096 tokens. However, you requested 5000 tokens."
MISTAKES = {
    "thinking": (Say("", "length"), r"cut off at max_tokens \(64\), before .* Thinking .* Raise model.max_tokens"),
    "some text": (Say("Let me see, this is", "length"), r"cut off at max_tokens \(64\), as in 'Let me see.* Raise"),
    "context": (Fail(400, TOO_LONG), "context is too short.*--ctx-size"),
    "key": (Fail(401, "no"), "api_key"),
    "key as a 400": (Fail(400, "Invalid API key"), "api_key"),
    "model": (Fail(404, "model: claude-haiku"), "name`"),
    "model as a 400": (Fail(400, "haiku is not a valid model ID"), "name`"),
}
COMMANDS = {"eval": evaltune.evaluate, "run": evaltune.optimize}


def project(server, max_tokens=64, cases=300, **search):
    agent = router.agent(server.url, top={"execution": {"parallel_test_cases": 4}}, **search)
    agent["model"]["max_tokens"] = max_tokens
    return router.write_project(Path(), agent, cases)


def warnings_of(command, path):
    heard = []
    result = command(path, workers=0, on_event=heard.append)
    return result, " ".join(event.message for event in heard if getattr(event, "warning", False))


@pytest.mark.parametrize(
    ("name", "mistake"), [*(("eval", m) for m in MISTAKES), ("run", "thinking"), ("run", "context")]
)
def test_a_mistake_ends_the_command_early_and_the_fix_works(server, name, mistake):
    command, (reply, fix) = COMMANDS[name], MISTAKES[mistake]
    server.handler = lambda request: reply
    search = {"axes": {}, "candidates": [{"model.temperature": 0}], "acceptance": {"rule": "raw"}}
    with pytest.raises(EvaltuneError, match=fix):
        command(project(server, cases=60, **search), workers=0)
    assert len(server.requests) <= 40 and not server.repeated()
    server.handler, before = router.router, len(server.answered)
    command(project(server, 640 if isinstance(reply, Say) else 64, cases=60, **search), workers=0)
    assert len(server.answered) >= before + 40


def test_a_refused_key_is_named_by_its_variable(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-0123456789")
    server.handler, agent = lambda request: Fail(401, "no"), router.agent(server.url)
    del agent["model"]["api_key"]
    with pytest.raises(EvaltuneError, match="check ANTHROPIC_API_KEY, in the environment"):
        evaltune.evaluate(router.write_project(Path(), agent, 4), workers=0)


def test_the_mistake_is_found_again_for_free_and_no_proposer_is_called(server):
    server.handler = lambda request: Say("The ticket", "length")
    for _ in range(2):
        with pytest.raises(InputError, match="All of the first 16 answers"):
            evaltune.optimize(project(server), workers=0)
        assert len(server.requests) == len(server.of_role("agent")) == 16


def test_no_judge_is_calibrated_on_answers_that_were_all_cut_off(server):
    server.handler = lambda request: Say("", "length")
    metrics = [{"type": "geval", "name": "helpful", "criteria": "Is it helpful?"}]
    agent = router.agent(server.url, metrics=metrics)
    agent["evaluations"]["model"] = agent["model"] | {"name": "claude-sonnet-4-5"}
    with pytest.raises(InputError, match="cut off at max_tokens"):
        evaltune.optimize(router.write_project(Path(), agent), workers=0)
    assert {request.system for request in server.requests} == {router.FIRST_DRAFT}


@pytest.mark.parametrize("label", [router.topic_of, lambda text: "sales" if "billing" in text else "billing"])
def test_a_label_that_is_cut_off_on_purpose_is_no_mistake(server, label):
    server.handler = lambda request: Say(label(request.input), "length")
    result, warnings = warnings_of(evaltune.evaluate, project(server, 1, cases=30))
    assert result.cases == 30 and not warnings


def test_a_search_may_raise_max_tokens_itself(server):
    server.handler = lambda r: router.topic_of(r.input) if r.body["max_tokens"] > 64 else Say("", "length")
    axes = {"numeric": [{"path": "model.max_tokens", "type": "categorical", "range": [64, 512]}]}
    assert evaltune.optimize(project(server, cases=60, axes=axes), workers=0).patch == {"model.max_tokens": 512}


@pytest.mark.parametrize(("reply", "fix"), [MISTAKES["some text"], MISTAKES["context"]])
def test_a_mistake_that_harms_only_some_cases_is_a_warning(server, reply, fix):
    server.handler = lambda request: "billing" if "billing" in request.input else reply
    result, warnings = warnings_of(evaltune.evaluate, project(server, cases=24))
    assert result.cases == 24 and "20 of the first 24 answers" in warnings
    assert re.search(fix, warnings)


ASK = """
import json, os, sys, urllib.request
def ask(question):
    body = {"model": "gpt-4o-mini", "max_tokens": 50, "messages": [{"role": "user", "content": question}]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    return json.load(urllib.request.urlopen(url, json.dumps(body).encode()))["choices"][0]["message"]["content"]
def answer(input):
    return ask(input)
def hides_errors(input):
    try:
        return ask(input)
    except OSError:
        return "Sorry."
if __name__ == "__main__":
    print(ask(sys.stdin.read()))
"""
TARGETS = {
    "function": {"python": "app.py:answer"},
    "function that hides errors": {"python": "app.py:hides_errors"},
    "command": {"command": [sys.executable, "-S", "app.py"]},
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("reply", "fix"), [MISTAKES["context"], (Say("Let me", "length"), "Raise the limit that your program gives")]
)
def test_a_mistake_in_the_calls_of_the_users_program_is_found(server, monkeypatch, target, reply, fix):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    server.handler = lambda request: reply
    with pytest.raises(InputError, match=fix):
        evaltune.evaluate(own_code.project(ASK, target=TARGETS[target], cases=4), workers=0)
    assert len(server.requests) == 4


def test_errors_that_the_program_hides_on_some_cases_are_a_warning(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    server.handler = lambda request: "yes" if int(request.input) else Fail(400, TOO_LONG)
    path = own_code.project(ASK, target=TARGETS["function that hides errors"], cases=4)
    result, warnings = warnings_of(evaltune.evaluate, path)
    assert result.loss == 0.25 and re.search("In 1 of the first 4 answers, .*context is too short", warnings)
