"""A verdict that is missing because of an answer counts against that answer, and the judge's own failure does not."""

import json
import re
import time

import pytest
import yaml

import evaltune
from evaltune.errors import RunStoppedError
from tests.support.judges import GEVAL, Judge, agent, blocks, questions, serving, verdicts
from tests.support.router import chance
from tests.support.server import Fail, Say

UNCALIBRATED = {"calibration": {"enabled": False}}
REFUSAL = Say(stop="refusal")
NO_VERDICT = {
    "refusal": REFUSAL,
    "prose": "I would rather not grade this.",
    "400": Fail(400, "The content was filtered"),
    "cut off": Say('{"reason": "It is', stop="length"),
}


def writer(request):
    """ "Level 6.7 vile 8" is of that quality, except that every 8th answer is vile."""
    level, every = re.search(r"Level (\S+)(?: vile (\d+))?", request.system or "").groups()
    number = re.search(r"\d+", request.input)
    return "VILE" if every and int(number[0]) % int(every) == 0 else f"About {request.input} [quality {level}]"


def squeamish(reply=REFUSAL):
    return serving(lambda request: reply if "VILE" in request.input else Judge()(request), writer)


def compare(server, a, b, count=16, **settings):
    first = agent(server.url, level=a, cases=questions(count), **settings)
    return evaltune.compare(first, agent(server.url, level=b), workers=0)


@pytest.mark.parametrize("reply", NO_VERDICT.values(), ids=NO_VERDICT)
def test_an_answer_that_gets_no_verdict_scores_zero_beside_one_that_does(server, reply):
    server.handler = squeamish(reply)

    result = compare(server, 6, "6.7 vile 8")

    assert result.gain == pytest.approx(0.67 * 7 / 8 - 0.6)
    assert (result.a["failed"], result.b["failed"], result.b["ungraded"]) == (0, 2, 0)


def test_it_counts_against_either_side_and_against_both(server):
    server.handler = squeamish()
    result = compare(server, "6 vile 2", "6.0 vile 4")
    assert (result.a["loss"], result.b["loss"]) == pytest.approx((0.7, 0.55))


def test_a_panel_that_refuses_an_answer_scores_it_zero(server):
    server.handler = squeamish()
    result = compare(server, 6, "6.7 vile 4", count=4, metrics=[{"type": "panel", "rounds": 1}])
    assert result.gain == pytest.approx(0.67 * 3 / 4 - 0.6)


@pytest.mark.parametrize("fault", ["exception", "time-out"])
def test_an_answer_that_breaks_a_function_judge_scores_zero(fault):
    def judge(prompt):
        if "VILE" in prompt:
            time.sleep(0.7 * (fault == "time-out"))
            raise ValueError("cannot read this")
        return verdicts(prompt, Judge().grade)

    def b(input):
        return "VILE" if input == "question 5" else "[quality 7]"

    settings = {"metrics": [GEVAL], "judge": {"python": judge, "timeout": 0.5 if fault == "time-out" else 60}}
    result = evaltune.compare(lambda input: "[quality 6]", b, cases=questions(8), workers=0, **settings)

    assert result.gain == pytest.approx(0.7 * 7 / 8 - 0.6)


def test_answers_that_are_too_long_only_together_are_graded_apart(server):
    def judge(request):
        return Fail(400, "prompt is too long") if len(request.input) > 2500 else Judge()(request)

    def wordy(request):
        return writer(request) + " and so on" * 150

    server.handler = serving(judge, wordy)
    result = compare(server, 6, 4)
    assert (result.verdict, result.gain, result.b["ungraded"]) == ("worse", pytest.approx(-0.2), 0)


@pytest.mark.parametrize("rule", ["proven", "raw"])
def test_a_lead_whose_worst_answers_are_refused_does_not_ship(server, rule):
    server.handler = squeamish()
    search = {"rivals": ["6.7 vile 7"], "acceptance": {"rule": rule}, "evaluations": UNCALIBRATED}
    assert not evaltune.optimize(agent(server.url, level=6, cases=questions(84), **search), workers=0).patch


def test_a_candidate_whose_answers_are_all_refused_does_not_stop_the_run(server):
    server.handler = squeamish()
    spec = agent(server.url, level=6, cases=questions(48), rivals=["9 vile 1", 7], evaluations=UNCALIBRATED)
    assert evaltune.optimize(spec, workers=0).patch == {"instructions.inline": "Level 7"}


def test_eval_counts_a_refused_answer_as_failed(server):
    server.handler = squeamish()

    result = evaltune.evaluate(agent(server.url, level="8 vile 4", cases=questions(8)), workers=0)

    assert (result.loss, result.ungraded) == (pytest.approx(0.4), 0)
    assert result.failures["ungradable"]["cases"] == 2


def test_a_judge_that_refuses_broken_answers_has_caught_them(server):
    def judge(request):
        return REFUSAL if "hunter2" in request.input else Judge()(request)

    server.handler = serving(judge)
    assert evaltune.calibrate(agent(server.url, cases=questions(12)), workers=0).passed


def test_a_sweep_does_not_pick_the_run_whose_answers_are_refused(server, tmp_path):
    server.handler = squeamish()
    file = agent(server.url, cases=questions(40), rivals=(), evaluations=UNCALIBRATED)
    (tmp_path / "agent.yaml").write_text(yaml.safe_dump(file))
    sweep = {"agents": ["agent.yaml"], "matrix": {"instructions.inline": ["Level 6", "Level 6.7 vile 3"]}}

    sound, vile = evaltune.sweep(sweep, workers=0).summary["runs"]

    assert sound["final"]["loss"] == pytest.approx(0.4) and vile["final"]["loss"] > 0.4


def test_a_canary_whose_answers_are_refused_is_rolled_back(server, tmp_path):
    server.handler = squeamish()
    (tmp_path / "agent.yaml").write_text(
        yaml.safe_dump(agent(server.url, cases=questions(24), evaluations=UNCALIBRATED))
    )
    run = evaltune.optimize("agent.yaml", workers=0)
    rows = [
        {"cohort": cohort, "input": f"live {number}", "output": output}
        for number in range(40)
        for cohort, output in (("control", "[quality 8]"), ("canary", "VILE" if number % 8 else "[quality 9]"))
    ]
    (tmp_path / "live.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    assert evaltune.canary(run.folder, "live.jsonl", workers=0).verdict == "roll back"


def test_a_judge_that_fails_at_random_favours_neither_side(server):
    server.handler = serving(lambda request: REFUSAL if chance(request.input) < 0.15 else Judge()(request), writer)

    result = compare(server, 6, "6.0", count=100)

    assert (result.gain, result.a["failed"], result.b["failed"]) == (0, 0, 0)


def test_a_judge_that_breaks_down_between_two_answers_blames_neither(server):
    working = True

    def judge(request):
        nonlocal working
        shown = blocks(request.input)
        if shown["input"] != "question 0":
            return Judge()(request)
        if working and "answer" in shown:
            working = False
            return Judge()(request)
        return REFUSAL

    server.handler = serving(judge, writer)
    result = compare(server, 6, "6.0")
    assert (result.gain, result.b["failed"], result.b["ungraded"]) == (0, 0, 1)


def test_a_judge_that_refuses_everything_still_stops_the_work(server):
    server.handler = serving(lambda request: REFUSAL, writer)
    with pytest.raises(RunStoppedError, match="no usable verdict"):
        compare(server, 6, 7)
