"""Judges and proposers that think before they answer."""

import json
from pathlib import Path

import pytest

import evaltune
from evaltune.models.catalog import Catalog
from evaltune.models.chat import Prompt
from evaltune.spec.agent_file import AgentFile
from tests.support.providers import Fail, Say
from tests.support.providers.harbour import leaks

CASES = [{"input": f"Ferry {number} to Oslo", "ground_truth": "Pier 7"} for number in range(60)]
SEARCH = {"axes": {"textual": [{"path": "instructions.inline"}]}, "max_cycles": 1}
BETTER = "Name the pier. Oslo has Pier 7."
DRAFT = 'Perhaps {"gradient": "None.", "done": true}, or {"new_text": "Guess.", "summary": "-"}? '
CUT_OFF = "Could not finish the message because max_tokens or model output limit was reached."


def proposing(thinking):
    def behaviour(request):
        if request.role == "critic":
            return Say(json.dumps({"gradient": "Say that Oslo has Pier 7.", "done": False}), thinking(request))
        if request.role == "applier":
            return Say(json.dumps({"new_text": BETTER, "summary": "Named the pier."}), thinking(request))
        return "Pier 7" if "Pier 7" in request.system else "Pier 1"

    return behaviour


def tune(harbour, behaviour, **settings):
    harbour.server.handler = behaviour
    result = evaltune.optimize(harbour.write(cases=CASES, search=SEARCH, **settings), workers=0)
    assert dict(result.patch) == {"instructions.inline": BETTER}, harbour.server.refused
    assert result.summary["usd"] == pytest.approx(harbour.server.usd)
    return result


def unnamed(harbour):
    """A name that gives no hint of what the model is."""
    harbour.server.models["helpdesk"] = harbour.traits
    return {"name": "helpdesk"}


@pytest.mark.parametrize("account", ["self-hosted", "deepseek-as-openai", "gemini", "azure_openai", "anthropic"])
def test_a_proposer_that_thinks_for_9000_tokens_is_asked_again_with_more_room(at, account):
    harbour = at(account)
    tune(harbour, proposing(lambda request: DRAFT * 420), model=unnamed(harbour))
    cut_off = [request for request in harbour.server.answered if request.usage[3] == request.limit]
    # Once it is known to need the room, it gets it at once.
    assert len(cut_off) == 2


def test_so_is_one_whose_thinking_shows_only_in_the_total_and_left_room_for_half_an_answer(at):
    harbour = at("gemini-as-openai")
    tune(harbour, proposing(lambda request: "Hm. " * (min(request.limit, 3000) - 5)), model=unnamed(harbour))


def test_so_is_one_of_which_openai_says_it_with_a_400(at):
    harbour, answer = at("azure_openai"), proposing(lambda request: "")
    tune(harbour, lambda r: Fail(400, CUT_OFF) if r.role != "agent" and r.limit < 4000 else answer(r))


def test_a_proposer_has_room_for_the_thinking_budget_that_it_takes_over(at):
    harbour = at("anthropic")
    thinks = {"max_tokens": 9000, "extra_body": {"thinking": {"type": "enabled", "budget_tokens": 8000}}}
    tune(harbour, proposing(lambda request: DRAFT), model={"name": "claude-haiku-4-5"} | thinks, budget={"max_usd": 50})


def test_a_judges_draft_inside_its_thinking_is_not_its_verdict(at):
    def behaviour(request):
        if request.system == "Name the pier.":
            return "Pier 7"
        return Say(json.dumps({"reason": "Right.", "score": 10}), '{"reason": "Wrong.", "score": 0}? No. ' * 300)

    harbour = at("self-hosted")
    judge = harbour.account.model(harbour.server) | {"name": "gpt-4o"}
    metrics = [{"type": "geval", "name": "right", "criteria": "It names a pier.", "model": judge}]
    result = harbour.evaluate(behaviour, metrics=metrics)
    assert (result.loss, result.failures) == (0, {})


@pytest.mark.parametrize(("execution", "seconds"), [({}, 600), ({"llm_timeout": 120}, 120)])
def test_the_default_time_limit_grows_with_the_room_and_a_written_one_stays(at, execution, seconds):
    file = AgentFile.read(Path(at("anthropic").write(execution=execution)))
    model = Catalog(file).model(file.spec.model)
    limits = [model.api.time_limit(model.api.encode(model.sized(n).spec, Prompt("", []))) for n in (1000, 12_000)]
    assert limits == [120, seconds]


def test_no_key_in_headers_or_extra_body_reaches_a_runs_folder_or_a_proposer(at, monkeypatch):
    secrets = ["gw-7Qx2Lp9Zr4Tk8Vb1", "tk-3Hn6Jd5Wc0Ys7Ma2", "ex-9Bf4Gu1Ke6Rz3Xo8", "vr-5Cq8Nt2Pd7Lw4Hy6"]
    monkeypatch.setenv("GATE", secrets[0])
    monkeypatch.setenv("TENANT_KEY", secrets[3])
    headers = {"x-gate": "${GATE}", "Helicone-Auth": f"Bearer {secrets[1]}"}
    model = {"headers": headers, "extra_body": {"api_key": secrets[2], "user": "${TENANT_KEY}"}}
    harbour, answer = at("self-hosted"), proposing(lambda request: "")
    echo = Fail(400, f"Not for {' or '.join(secrets)}.")
    result = tune(
        harbour, lambda r: echo if r.role == "agent" and r.input.endswith("3 to Oslo") else answer(r), model=model
    )
    assert not leaks(secrets, result, [request.text for request in harbour.server.requests])
    assert {(request.body["api_key"], request.body["user"]) for request in harbour.server.requests} == {(*secrets[2:],)}
