"""A run that scored no candidate ends with the cause, and is never called unchanged."""

from pathlib import Path

import pytest

import evaltune
from evaltune.errors import EvaltuneError, InputError
from tests.support import own_code
from tests.support.command import cli, rows, run_folders
from tests.support.evals import optimize, project, right
from tests.support.router import DEMOS, FIRST_DRAFT, HEAT, TEXT, router, text_of
from tests.support.server import Fail, Say

CUT_OFF = Say('{"new_text": "Route the', stop="length")
GRADER = {"type": "code", "grader": "mine:grade"}


def replying(role, reply):
    return lambda request: reply if request.role == role else router(request)


def trials():
    [folder] = run_folders()
    return rows(folder / "trials.jsonl")


def has_no_verdict():
    return not any((folder / "summary.json").exists() for folder in run_folders())


def test_the_command_fails_with_the_cause(server):
    server.handler = replying("applier", CUT_OFF)
    finished = cli("run", project(server.url, 60), "--workers", 0)
    assert finished.returncode == 1 and "Unchanged" not in finished.stdout
    assert "6 trials: the Applier's reply was cut off" in finished.stderr and "Traceback" not in finished.stderr


@pytest.mark.parametrize(
    ("handler", "cause"),
    [
        (replying("applier", CUT_OFF), "cut off"),
        (replying("applier", Fail(400, "no such model")), "no such model"),
        (replying("applier", {"new_text": "Route {{it}}.", "summary": ""}), "adds {{it}}"),
        (replying("critic", "It reads well."), "Critic's reply is not usable"),
        (lambda r: Fail(400, "too long") if r.role == "agent" and r.system != FIRST_DRAFT else router(r), "too long"),
    ],
)
def test_a_run_that_scores_nothing_stops_early_and_goes_on_once_mended(server, handler, cause):
    server.handler = handler
    with pytest.raises(EvaltuneError, match=cause):
        optimize(server.url, 48, max_cycles=1)
    assert has_no_verdict() and len(trials()) == 6 and all(cause in trial["error"] for trial in trials())
    paid = {request.key for request in server.answered if request.role == "agent"}
    asked, server.handler = len(server.requests), router

    result = optimize(server.url, 48, max_cycles=1)

    assert result.verdict == "improved" and not paid & {request.key for request in server.requests[asked:]}
    assert [trial["trial_id"] for trial in trials()] == list(range(1, result.summary["trials"] + 1))
    assert trials()[6]["outcome"] == "lead"


def test_settings_that_are_all_rejected_are_no_verdict(server):
    server.handler = lambda r: router(r) if r.body["temperature"] == 0.9 else Fail(400, "temperature is fixed")
    with pytest.raises(EvaltuneError, match=r"numeric phase.*temperature is fixed"):
        optimize(server.url, 60, axes=HEAT)
    assert has_no_verdict() and len(trials()) <= 8


def test_one_useless_phase_is_a_warning_when_another_scores(server):
    server.handler, events = replying("applier", CUT_OFF), []
    path = project(server.url, 60, axes=TEXT | DEMOS, max_cycles=1)
    assert evaltune.optimize(path, workers=0, on_event=events.append).verdict == "improved"
    assert "The textual phase could not score any" in str(events)


@pytest.mark.parametrize("handler", [right, replying("critic", {"gradient": "", "done": True})])
def test_a_perfect_agent_or_a_critic_that_is_done_is_unchanged(server, handler):
    server.handler = handler
    assert optimize(server.url, 60).verdict == "unchanged"


def test_an_agent_that_always_fails_is_tuned_only_if_a_trial_mends_it(server):
    def handler(request):
        if request.role == "applier":
            return {"new_text": text_of(request) + ending, "summary": ""}
        return router(request) if request.role == "critic" else right(request) * ("Speak." in request.system)

    server.handler, ending = handler, " Think."
    with pytest.raises(EvaltuneError, match=r"failed on every case.*wrote nothing"):
        optimize(server.url, 36)
    ending = " Speak."
    assert has_no_verdict() and optimize(server.url, 36).verdict == "improved"


def test_a_cap_that_ends_the_search_before_any_trial_can_be_raised(server):
    def wordy(request):
        return Say(router(request), usage=(2000, 0, 0, 3)) if request.role == "agent" else router(request)

    server.handler, path = wordy, project(server.url, 60)
    with pytest.raises(EvaltuneError, match="max_tokens was reached before any trial"):
        evaltune.optimize(path, workers=0, max_tokens=80_000)
    assert has_no_verdict()
    assert evaltune.optimize(path, workers=0, max_tokens=5_000_000).verdict == "improved"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return output.strp() == expected", "strp"),
        ("return output == expected or output.strp() == expected", "strp"),
        ("return output + 1", "TypeError"),
        ("raise RuntimeError('no licence')", "no licence"),
    ],
)
def test_a_broken_grader_stops_the_run_at_the_baseline(body, cause):
    own_code.write({"mine.py": f"def grade(output, expected): {body}"})
    with pytest.raises(InputError, match=cause):
        evaltune.optimize(own_code.project(cases=60, metrics=[GRADER], search={"axes": own_code.LEVEL}), workers=0)
    assert has_no_verdict() and not trials()


def test_a_grader_that_cannot_parse_the_first_draft_lets_the_search_mend_that():
    own_code.write({"mine.py": "import json\ndef grade(output): return json.loads(output) == [1]"})
    code = "def answer(input, config): return '[1]' if config.params['level'] > 3 else 'One.'"
    path = own_code.project(code, cases=60, metrics=[GRADER], search={"axes": own_code.LEVEL, "max_cycles": 1})
    assert evaltune.optimize(path, workers=0).verdict == "improved"


@pytest.mark.parametrize("rule", ["proven", "raw"])
def test_a_rewrite_that_breaks_str_format_is_dropped_and_its_exception_is_passed_on(server, capsys, rule):
    def handler(request):
        if request.role == "critic":
            return {"gradient": "Show the format.", "done": False}
        addition = ' Reply like {"price": "5 EUR"}.' if len(server.of_role("applier")) == 1 else " Say yes."
        return {"new_text": text_of(request) + addition, "summary": "An example."}

    code = """
        def answer(input, config):
            with open("calls.log", "a") as log:
                print(input if "EUR" in config.instructions else "", file=log)
            prompt = config.instructions.format(question=input)
            return "yes" if "Say yes" in prompt or int(input) % 2 else "no"
    """
    proposer = {"provider": "anthropic", "name": "claude-haiku-4-5", "endpoint": server.url, "api_key": "test"}
    search = {"axes": TEXT, "proposer": proposer, "acceptance": {"rule": rule}, "max_cycles": 1}
    server.handler = handler

    path = own_code.project(code, cases=100, search=search, instructions={"inline": "Answer {question}."})
    assert evaltune.optimize(path, workers=0, progress="plain").verdict == "improved"

    assert trials()[0]["outcome"] == "dropped" and "KeyError: '\"price\"'" in trials()[0]["error"]
    assert len(set(Path("calls.log").read_text().split())) <= 20
    assert "KeyError: '\"price\"'" in server.of_role("critic")[1].input
    assert "KeyError" in capsys.readouterr().err and "brace doubled" in server.of_role("applier")[0].system


def test_empty_answers_are_asked_for_again_once_the_server_is_mended(server):
    server.handler = replying("agent", "")
    with pytest.raises(EvaltuneError, match="failed on every case"):
        optimize(server.url, 60, axes=HEAT, numeric_phase={"max_trials": 2})
    server.handler = right
    assert (
        optimize(server.url, 60, axes=HEAT, numeric_phase={"max_trials": 2}).summary["losses"]["train"]["original"] == 0
    )


def test_so_are_grades_and_the_answers_behind_them_are_not(server, tmp_path_factory):
    switch = tmp_path_factory.mktemp("elsewhere") / "up"
    check = f"assert os.path.exists({str(switch)!r}), 'the database is down'"
    own_code.write({"mine.py": f"import os\ndef grade(output, expected): {check}; return output == expected"})
    with pytest.raises(InputError, match="the database is down"):
        optimize(server.url, 60, metrics=[GRADER])
    switch.touch()
    assert optimize(server.url, 60, metrics=[GRADER]).verdict == "improved" and not server.repeated()
