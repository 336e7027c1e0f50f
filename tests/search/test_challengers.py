"""Under `goal: cost`, a cheaper setting that falls short is tuned, and then proved against the original."""

import pytest

import evaltune
from benchmarks.simulated.cheap_model import PROGRAM, PROMPT, CheapModel, agent
from tests.support.command import rows
from tests.support.server import Say

TEXT = "instructions.inline"


def run(server, tmp_path, world, handler=None, cases=200, **search):
    server.handler = handler or world
    search = {"tolerance": 0.1, "budget": {"max_calls": 1200}, "max_cycles": 1} | search
    result = evaltune.optimize(agent(server.url, world.rows(cases), **search), workers=0, output_dir=tmp_path)
    return result, rows(result.folder / "trials.jsonl")


def stop_once_matched(world):
    """The Critic has no advice on how to save more."""
    return lambda request: {"gradient": "", "done": True} if "fewer tokens" in request.system else world(request)


def test_a_cheap_model_that_needs_two_more_sentences_gets_them_one_by_one_and_is_proved(server, tmp_path):
    world = CheapModel(missing=2, insight=1, churn=0)

    result, trials = run(server, tmp_path, world, stop_once_matched(world))

    assert [trial["outcome"] for trial in trials] == ["dropped", "closer", "lead"]
    assert result.verdict == "improved" and result.summary["saving"] > 0.85
    assert world.true_loss(result.patch["model.name"], result.patch[TEXT]) == pytest.approx(0)
    assert {request.system for request in server.of_role("agent") if request.model == "dear"} == {PROMPT}
    critic = server.of_role("critic")[0]
    assert "written for the model cheap" in critic.input and "scores higher" in critic.system


def test_a_step_moves_to_a_cheap_model_that_needs_one_more_sentence(server, tmp_path, monkeypatch):
    world = CheapModel(insight=1, churn=0)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    (tmp_path / "app.py").write_text(PROGRAM)

    result, _ = run(server, tmp_path, world, stop_once_matched(world), step=True)

    assert result.verdict == "improved" and result.summary["saving"] > 0.4
    assert result.patch == {"steps.decide.model": "cheap", "steps.decide.instructions": f"{PROMPT} Mind kind 0. "}
    assert "written for the model cheap" in server.of_role("critic")[0].input


def test_a_hopeless_model_costs_little_and_takes_no_trials_from_the_original(server, tmp_path):
    result, trials = run(server, tmp_path, CheapModel(missing=0, loss=0.4, churn=0))

    on_cheap = [trial for trial in trials if trial["patch"].get("model.name") == "cheap"]
    assert result.verdict == "unchanged"
    assert (len(on_cheap), len(trials)) == (1 + 5, 1 + 5 + 12)
    # At a tenth of the price, all its answers cost less than one trial of 32 cases on the dear model.
    assert sum(request.model == "cheap" for request in server.requests) / 10 < 32


def test_a_written_limit_holds_for_a_cheaper_setting_too(server, tmp_path):
    _, trials = run(server, tmp_path, CheapModel(missing=0, loss=0.4), textual_phase={"max_trials": 2})
    assert [trial["phase"] for trial in trials] == ["numeric", "textual", "textual"]


def test_a_listed_cheap_model_gets_demos_when_no_text_helps(server, tmp_path):
    world = CheapModel(missing=0, loss=0.5, churn=0)

    def respond(request):
        return Say("yes") if len(request.turns) > 1 else stop_once_matched(world)(request)

    axes = {"textual": [{"path": TEXT}], "demos": {"max": 2}}
    result, _ = run(server, tmp_path, world, respond, axes=axes, candidates=[{"model.name": "cheap"}])

    assert result.verdict == "improved" and result.patch.keys() == {"model.name", "demos"}


def test_a_text_that_uses_up_the_saving_is_not_kept(server, tmp_path):
    world = CheapModel(insight=1, churn=0)

    def respond(request):
        reply = stop_once_matched(world)(request)
        return Say(reply.text, usage=(5000, 0, 0, 1)) if "Mind kind" in request.system else reply

    result, trials = run(server, tmp_path, world, respond, textual_phase={"max_trials": 1})

    assert result.verdict == "unchanged"
    assert trials[-1]["gain"] > 0 and trials[-1]["outcome"] == "dropped"
