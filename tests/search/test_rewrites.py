"""The Critic and the Applier, when they behave and when they do not."""

import json
import re

import pytest
import yaml

import evaltune
from evaltune.errors import RunStoppedError
from tests.support.command import rows, run_folders
from tests.support.router import FIRST_DRAFT, agent, router, text_of, tickets, topic_of, write_project
from tests.support.server import Fail, Say

ONE_STEP = {"textual_phase": {"max_trials": 1}, "max_cycles": 1}


def run(tmp_path, server, cases=60, **settings):
    result = evaltune.optimize(write_project(tmp_path, agent(server.url, **settings), cases), workers=0)
    return result, rows(result.folder / "trials.jsonl")


def run_without_a_verdict(tmp_path, server, **settings):
    with pytest.raises(RunStoppedError, match="No candidate was scored"):
        run(tmp_path, server, **settings)
    [folder] = run_folders()
    return rows(folder / "trials.jsonl")


def replying(role, reply):
    return lambda request: (reply(request) if callable(reply) else reply) if request.role == role else router(request)


def edit(text):
    return {"new_text": text, "summary": "edited"}


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (edit("Route it to ${DESK}."), "drops {{question}}"),
        (edit("Route {{question}}."), "drops ${DESK}"),
        (edit("Route {{question}} to ${DESK} with ${ROUTER_KEY}."), "adds ${ROUTER_KEY}"),
        (edit("  "), "empty"),
        (edit("Route {{question}}  to ${DESK}.\n"), "unchanged"),
        (edit("Route {{question}} to ${DESK}." + " More." * 400), "max_chars"),
        (Say('{"new_text": "Route {{question}} to ${DESK} and', stop="length"), "cut off"),
    ],
)
def test_a_broken_rewrite_is_skipped_and_costs_no_rollout(tmp_path, server, monkeypatch, reply, reason):
    monkeypatch.setenv("DESK", "the-night-desk")
    server.handler = replying("applier", reply)

    top = {"instructions": {"inline": "Route {{question}} to ${DESK}."}}
    [trial] = run_without_a_verdict(tmp_path, server, top=top, **ONE_STEP)

    assert trial["outcome"] == "skipped" and reason in trial["error"] and trial["calls"] == 2
    assert {request.system for request in server.of_role("agent")} == {"Route {{question}} to the-night-desk."}
    assert "the-night-desk" not in server.of_role("critic")[0].text


@pytest.mark.parametrize("role", ["critic", "applier"])
def test_prose_gets_one_retry_and_then_the_trial_is_skipped(tmp_path, server, role):
    server.handler = replying(role, "I think the text should be clearer.")

    [trial] = run_without_a_verdict(tmp_path, server, **ONE_STEP)

    assert trial["outcome"] == "skipped" and len(server.of_role(role)) == 2


def test_a_chain_that_goes_in_circles_ends_before_the_critic_is_asked_the_same_again(tmp_path, server):
    server.handler = replying("applier", edit(FIRST_DRAFT))

    trials = run_without_a_verdict(tmp_path, server, textual_phase={"max_trials": 30, "patience": 30})

    questions = [request.key for request in server.of_role("critic")]
    assert 1 < len(trials) == len(questions) == len(set(questions)) < 30


def test_json_in_a_code_fence_is_read(tmp_path, server):
    server.handler = replying("applier", lambda request: f"Here:\n```json\n{json.dumps(router(request))}\n```")
    assert run(tmp_path, server, **ONE_STEP)[1][0]["outcome"] == "lead"


def test_a_server_without_structured_output_is_asked_again_without_it(tmp_path, server):
    server.handler = lambda request: Fail(400, "unknown field") if request.schema else router(request)
    assert run(tmp_path, server, **ONE_STEP)[1][0]["outcome"] == "lead"


def test_pasted_cases_are_pointed_out_and_cannot_win_the_race(tmp_path, server):
    def pasting(request):
        if request.role == "critic":
            return {"gradient": " ".join(re.findall(r"^input: (.*)", request.input, re.MULTILINE)), "done": False}
        if request.role == "applier":
            return router(request)
        return topic_of(request.input) if request.input in request.system else "other"

    server.handler = pasting
    result, [trial] = run(tmp_path, server, 120, **ONE_STEP)

    assert len(trial["pasted_cases"]) == 20 and trial["gain"] == 0
    assert result.verdict == "unchanged"


def test_a_growing_text_is_told_to_tighten_and_never_passes_max_chars(tmp_path, server):
    server.handler = replying("applier", lambda request: edit(router(request)["new_text"] + " Pad." * 100))

    axes = {"textual": [{"path": "instructions.inline", "max_chars": 1400}]}
    _, trials = run(tmp_path, server, axes=axes, textual_phase={"max_trials": 3}, max_cycles=1)

    assert ["tighten" in request.system for request in server.of_role("applier")][:3] == [False, False, True]
    assert max(len(request.system) for request in server.of_role("agent")) <= 1400
    assert trials[2]["outcome"] == "skipped"


def test_the_critics_prompt_is_bounded_whatever_the_cases_hold(tmp_path, server):
    huge = [row | {"input": row["input"] + " word" * 20_000} for row in tickets(48)]

    run(tmp_path, server, huge, **ONE_STEP)

    [critic] = server.of_role("critic")
    assert len(critic.text) < 30_000 and critic.text.count("<case>") >= 10


def test_the_critic_sees_failures_confusions_and_earlier_attempts(tmp_path, server):
    run(tmp_path, server, textual_phase={"max_trials": 2}, max_cycles=1)

    first, second = (request.input for request in server.of_role("critic"))
    assert "The weakest is equality" in first and "answer: other" in first
    assert "never expected in these cases: 'other'" in first and "Earlier attempts" not in first
    assert re.search(r"- Added: Rule for \w+\.: kept, loss -0\.\d+", second)


def test_the_proposer_takes_the_agents_model_but_not_its_token_limit(tmp_path, server):
    run(tmp_path, server, **ONE_STEP)

    [applier] = server.of_role("applier")
    assert applier.model == "claude-haiku-4-5" and applier.body["max_tokens"] > 2000 / 4


@pytest.mark.parametrize(("chain", "second_start"), [("rebase", FIRST_DRAFT), ("momentum", "Worse 0.")])
def test_a_chain_goes_on_from_the_lead_or_from_the_last_attempt(tmp_path, server, chain, second_start):
    server.handler = replying("applier", lambda _: edit(f"Worse {len(server.of_role('applier')) - 1}."))

    run(tmp_path, server, textual_phase={"max_trials": 2, "chain": chain})

    assert text_of(server.of_role("critic")[1]) == second_start


@pytest.mark.parametrize("path", ["instructions.inline", "instructions.file"])
def test_instructions_in_a_file_are_tuned_like_inline_ones(tmp_path, server, path):
    (tmp_path / "prompts").mkdir()
    (tmp_path / "prompts/system.md").write_text(FIRST_DRAFT)

    top = {"instructions": {"file": "prompts/system.md"}}
    result, _ = run(tmp_path, server, top=top, max_cycles=1, axes={"textual": [{"path": path}]})

    named = yaml.safe_load(result.best.read_text())["instructions"]["file"]
    assert result.verdict == "improved" and "Rule for refund" in (result.folder / named).read_text()
    assert (tmp_path / "prompts/system.md").read_text() == FIRST_DRAFT
    assert evaltune.evaluate(result.best, workers=0).loss < 0.5


def test_several_textual_axes_take_turns_while_none_gains(tmp_path, server):
    axes = {"textual": [{"path": "instructions.inline"}, {"path": "params.note"}]}
    (tmp_path / "app.py").write_text(
        "def answer(text, config):\n    return config.instructions + config.params['note']\n"
    )
    top = {"params": {"note": "A note."}, "target": {"python": "app.py:answer"}}

    _, trials = run(tmp_path, server, top=top, axes=axes, textual_phase={"max_trials": 4})

    assert [trial["textual_axis"] for trial in trials] == ["instructions.inline", "params.note"] * 2


def test_a_text_that_is_proposed_again_runs_the_whole_minimum_sample_once(tmp_path, server):
    server.handler = replying("applier", edit("Worse."))

    _, trials = run(tmp_path, server, 120, textual_phase={"max_trials": 3})

    assert [trial["cases"] for trial in trials] == [20, 60, 0] and "lost twice" in trials[2]["error"]
    assert not [r for r in server.of_role("agent") if sum(other.key == r.key for other in server.requests) > 1]


LONG = "".join(f"Policy {number}: tickets of class {number} wait\n  for {number} hours.\n" for number in range(400))


def long_text(**axis):
    axes = {"textual": [{"path": "instructions.inline", **axis}]}
    return {"top": {"instructions": {"inline": f"{LONG}{FIRST_DRAFT}\n"}}, "axes": axes, **ONE_STEP}


def edits(*pairs):
    return {"edits": [{"old_text": old, "new_text": new} for old, new in pairs], "summary": "edited"}


def test_a_long_text_is_changed_by_edits_and_the_rest_of_it_stays(tmp_path, server):
    reply = edits(
        ("", "Rule for refund."),
        ("class 7 wait for 7 hours.", "class 7 never wait."),
        ("Policy 20: [...] for 22 hours.", "Rule for sales."),
    )
    server.handler = replying("applier", reply)

    _, [trial] = run(tmp_path, server, **long_text())

    expected = LONG.replace("class 7 wait\n  for 7 hours.", "class 7 never wait.")
    expected = expected[: expected.index("Policy 20:")] + "Rule for sales.\n" + expected[expected.index("Policy 23:") :]
    assert len(LONG) > 20_000 and trial["outcome"] == "lead"
    assert trial["patch"] == {"instructions.inline": f"{expected}{FIRST_DRAFT}\nRule for refund.\n"}
    [critic], [applier] = server.of_role("critic"), server.of_role("applier")
    assert LONG in critic.input and LONG in applier.input and applier.schema["required"] == ["edits", "summary"]


def test_a_whole_new_text_is_taken_where_edits_were_asked_for(tmp_path, server):
    server.handler = router
    assert run(tmp_path, server, **long_text())[1][0]["outcome"] == "lead"


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (edits(("", "Rule for refund."), ("Policy 900", "")), "0 times"),
        (edits(("hours", "days")), "400 times"),
        (edits(("Policy 7: tickets", "A"), ("tickets of class 7 ", "B")), "overlaps"),
        ({"edits": ["Rule for refund."], "summary": ""}, "lacks old_text"),
        (edit("Rule for refund."), "would replace all"),
    ],
)
def test_edits_that_do_not_fit_are_asked_for_again_and_never_half_applied(tmp_path, server, reply, reason):
    server.handler = replying("applier", reply)

    [trial] = run_without_a_verdict(tmp_path, server, **long_text())

    _, again = server.of_role("applier")
    assert reason in trial["error"] and reason in again.input


def test_both_roles_see_cases_and_the_critic_learns_what_an_edit_broke(tmp_path, server):
    server.handler = replying("applier", edit("Route the ticket. Rule for billing. Be brief."))

    run(tmp_path, server, textual_phase={"max_trials": 2}, max_cycles=1)

    (first, second), applier = server.of_role("critic"), server.of_role("applier")[0]
    assert re.search(r"<passed>\n- 'Ticket <\d+> is about (\w+)\.', answered '\1'", first.input)
    assert applier.input.count("<case>") == 5
    assert re.search(r"It fixed 0 and broke [1-9], such as 'Ticket <\d+> is about login\.'", second.input)
    assert "It added: Be brief.\n  It removed: Rule for login." in second.input
