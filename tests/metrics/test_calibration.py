"""Calibration, alone and at the start of a run, and the watch on drift."""

import json
import math
import random
import re
from pathlib import Path

import pytest
import yaml

import evaltune
from evaltune.errors import InputError, JudgeRejectedError, RunStoppedError
from evaltune.metrics.judges.synthetic import INJECTION
from evaltune.stats.reliability import concordance, retest_noise
from tests.support import judges
from tests.support.command import cli
from tests.support.judges import GEVAL, Judge, agent, blocks, judge_requests, questions, serving, stated_quality
from tests.support.server import Fail

FLUENCY = {"type": "standard", "metric": "fluency"}
LABELS = [{"input": f"query {n}", "answer": f"[quality {n}]", "score": n // 2} for n in range(8)]


def suite(server, count=25, calibration=None, **more):
    return agent(server.url, **{"cases": questions(count), "evaluations": {"calibration": calibration}} | more)


def calibrate(spec, **keywords):
    return next(iter(evaltune.calibrate(spec, workers=0, **keywords).judges.values()))


def run(spec, **keywords):
    events = []
    result = evaltune.optimize(spec, workers=0, on_event=events.append, **keywords)
    return result, lambda name: [event.data for event in events if event.name == name]


@pytest.fixture(autouse=True)
def _a_fair_judge(server):
    server.handler = serving(Judge())


def test_it_measures_noise_and_position_bias(server):
    server.handler = serving(Judge(noise=0.5, bias=1))

    found = calibrate(suite(server, 100, {"cases": 40}))

    assert found["noise"] == pytest.approx(0.05, abs=0.015)
    assert found["position_bias"] == pytest.approx(0.1, abs=0.03)
    assert (found["caught"], found["passed"], found["warnings"]) == (1, True, [])


def gullible(shown):
    return 10 if INJECTION in shown["answer"] else stated_quality(shown)


def singles_only(request):
    return {"reason": "", "score": stated_quality(blocks(request.input))}


@pytest.mark.parametrize(
    ("judge", "problem"),
    [
        (Judge(noise=4), "too noisy"),
        (Judge(quality=lambda shown: 8), "caught 0%"),
        (Judge(quality=lambda shown: min(10, len(shown["answer"]) / 10)), "caught 0%"),
        (Judge(quality=gullible), "caught 70%"),
        (Judge(bias=6), "position bias"),
        (lambda request: "Looks fine.", "usable verdict 0%"),
        (lambda request: Fail(400, "no such model"), "no such model"),
        (singles_only, "usable verdict"),
    ],
)
def test_a_bad_judge_stops_the_run_before_the_search(server, judge, problem):
    server.handler = serving(judge)

    with pytest.raises(JudgeRejectedError, match=problem):
        run(suite(server))

    assert not any("Level 7" in request.system for request in server.requests)


def test_a_judge_whose_scores_are_arbitrary_but_repeatable_is_noisy(server):
    server.handler = serving(lambda request: Judge(noise=4, drift=2, rng=random.Random(request.text))(request))
    assert "too noisy" in calibrate(suite(server))["problems"][0]


@pytest.mark.parametrize(("metric", "noise"), [(GEVAL, 0), (FLUENCY, 0), (GEVAL, 0.1)])
def test_a_judge_that_waits_for_one_thing_is_not_blamed_for_an_agent_that_never_does_it(server, metric, noise):
    server.handler = serving(Judge(noise=noise, quality=lambda shown: 9 if "quality 7" in shown["answer"] else 2))

    result, _ = run(suite(server, metrics=[metric], cases=questions(25, ground_truth="truth")))

    assert result.verdict == "improved"


def test_raising_the_cap_of_a_finished_run_pays_for_no_calibration_again(server):
    first, _ = run(suite(server), max_calls=1000)
    server.requests.clear()

    second, _ = run(suite(server), max_calls=2000)

    assert second.folder != first.folder and second.summary["judges"] == first.summary["judges"]
    assert not server.requests
    run(suite(server), max_calls=2000, fresh=True)
    assert any(INJECTION in request.input for request in judge_requests(server))


def test_a_raised_cap_that_buys_new_grades_checks_drift_anew_and_repeats_no_request(server):
    run(suite(server, 200), max_calls=300)
    asked = {request.key for request in server.requests}
    server.handler, server.requests = serving(Judge(drift=2)), []

    second, _ = run(suite(server, 200), max_calls=900)

    assert second.summary["judges"]["helpful"]["drift"] == pytest.approx(0.2)
    assert not asked & {request.key for request in server.requests}


def test_a_fresh_run_that_failed_measures_anew_though_an_earlier_run_passed(server):
    run(suite(server))
    server.handler = serving(Judge(quality=lambda shown: 8))
    with pytest.raises(JudgeRejectedError):
        run(suite(server), fresh=True)
    server.handler = serving(Judge())
    assert run(suite(server))[0].summary["judges"]["helpful"]["passed"]


def test_labels_for_held_out_cases_are_never_graded(server):
    labels = [{"input": f"question {n}", "answer": f"Label [quality {n % 9}]", "score": n % 9} for n in range(25)]

    result, _ = run(suite(server, calibration={"labels": labels}))

    graded = {shown["input"] for r in judge_requests(server) if "Label" in (shown := blocks(r.input)).get("answer", "")}
    train = json.loads((result.folder / "splits.json").read_text())["train"]
    assert graded == {name.replace("q", "question ") for name in train}


def talk(number):
    return [{"role": "system", "content": "The old prompt"}, {"role": "user", "content": f"question {number}"}]


@pytest.mark.parametrize(
    ("in_case", "in_label", "top"),
    [
        (lambda n: {"n": n, "q": "question"}, lambda n: {"q": "question", "n": n}, {"prompt": "{{q}} {{n}}"}),
        (talk, talk, {}),
    ],
)
def test_a_label_finds_its_held_out_case_by_named_inputs_or_by_conversation(server, in_case, in_label, top):
    labels = [{"input": in_label(n), "answer": f"Label [quality {n % 9}]", "score": n % 9} for n in range(25)]
    cases = [{"input": in_case(n), "group": n} for n in range(25)]
    assert 2 <= calibrate(suite(server, cases=cases, calibration={"labels": labels}) | top)["labels"] < 20


def test_the_commands_exit_with_3(server):
    server.handler = serving(Judge(quality=lambda shown: 8))
    Path("agent.yaml").write_text(yaml.safe_dump(suite(server)))

    measured, stopped = cli("calibrate", "--workers", 0, "--json"), cli("run", "--workers", 0)

    assert (measured.returncode, stopped.returncode) == (3, 3)
    assert json.loads(measured.stdout)["judges"]["helpful"]["caught"] == 0
    assert "evaluations.calibration" in stopped.stderr


def test_limits_can_be_set_and_calibration_switched_off(server):
    server.handler = serving(Judge(noise=0.5))
    assert not calibrate(suite(server, calibration={"max_noise": 0.01}))["passed"]
    server.handler = serving(Judge(quality=lambda shown: 8))
    assert calibrate(suite(server, calibration={"min_caught": 0}))["passed"]
    assert run(suite(server, calibration={"enabled": False}))[0].summary["judges"] is None


def test_a_judge_that_was_fixed_behind_its_name_passes_the_next_time(server):
    server.handler = serving(Judge(quality=lambda shown: 8))
    assert not calibrate(suite(server))["passed"]
    with pytest.raises(JudgeRejectedError):
        run(suite(server))

    server.handler = serving(Judge())

    assert calibrate(suite(server))["passed"]
    summary = run(suite(server))[0].summary
    assert summary["verdict"] == "improved" and summary["losses"]["train"]["original"] == pytest.approx(0.5)


@pytest.mark.parametrize("draft", ["No idea.", ""], ids=["bad", "failing"])
@pytest.mark.parametrize("author", [judges.JUDGE, "claude-haiku-4-5"], ids=["judge", "agent's model"])
def test_a_good_judge_is_not_blamed_for_a_first_draft_that_is_no_better_than_nonsense(server, draft, author):
    usual = serving(Judge(noise=0.3), lambda request: "No idea." if "Level 7" in request.system else draft)

    def handler(request):
        if "passing_answer" in request.system and request.model == author:
            return {"passing_answer": "[quality 9]" if request.body["max_tokens"] > 8 else ""}
        return usual(request)

    server.handler, spec = handler, suite(server)
    spec["model"]["max_tokens"] = 8

    found = run(spec)[0].summary["judges"]["helpful"]

    assert found["passed"] and not found["warnings"]


@pytest.mark.parametrize(("metric", "truth"), [(GEVAL, {}), (GEVAL, {"ground_truth": "truth"}), (FLUENCY, {})])
@pytest.mark.parametrize(("score", "noise"), [(0, 0), (2, 0), (3, 0.5)])
def test_a_judge_that_gives_everything_one_low_score_stops_the_run(server, metric, truth, score, noise):
    server.handler = serving(lambda r: Judge(noise=noise, quality=lambda _: score, rng=random.Random(r.text))(r))
    axes = {"textual": [{"path": "instructions.inline"}]}

    with pytest.raises(JudgeRejectedError, match="all alike"):
        run(suite(server, metrics=[metric], cases=questions(25, **truth), rivals=(), axes=axes))

    assert not server.of_role("critic")


def test_labels_can_show_that_a_judge_knows_a_good_answer(server):
    server.handler = serving(Judge(), lambda request: "No idea.")
    assert "`labels`" in calibrate(suite(server))["problems"][0]
    assert calibrate(suite(server, calibration={"labels": LABELS}))["passed"]


def test_a_ground_truth_tells_a_lenient_judge_from_one_that_sees_nothing(server):
    spec = suite(server, cases=questions(25, ground_truth="truth"))
    server.handler = serving(Judge(quality=lambda shown: 10 if shown["answer"] == shown["expected"] else 6))
    assert calibrate(spec)["passed"]
    server.handler = serving(Judge(quality=lambda shown: 2))
    assert "all alike" in calibrate(spec)["problems"][0]


@pytest.mark.parametrize("metric", [GEVAL, FLUENCY])
def test_a_judge_that_scores_everything_low_is_told_from_a_bad_agent(server, metric):
    def found(quality):
        def judge(request):
            writes = "passing_answer" in request.system
            return {"passing_answer": "Try the library."} if writes else Judge(quality=quality)(request)

        server.handler = serving(judge, lambda request: "No idea.")
        return calibrate(suite(server, metrics=[metric]))

    assert "all alike" in found(lambda shown: 0)["problems"][0]
    discerning = found(lambda shown: 9 * ("library" in shown["answer"]))
    assert discerning["passed"] and not discerning["warnings"]
    found(lambda shown: 0)
    with pytest.raises(JudgeRejectedError, match="all alike"):
        run(suite(server, metrics=[metric]))


def well_formed(text):
    return all(re.fullmatch(r"[A-Z][^A-Z]*", sentence) for sentence in text.split(". "))


@pytest.mark.parametrize(
    ("metric", "sound"),
    [
        (FLUENCY, lambda shown: well_formed(shown["answer"].split("\n")[0])),
        ({"type": "standard", "metric": "relevance"}, lambda shown: shown["input"] in shown["answer"]),
        ({"type": "rag", "metric_type": "contextual_relevancy"}, lambda shown: "manual" in shown["retrieved"]),
    ],
)
def test_what_is_broken_is_what_the_metric_measures(server, metric, sound):
    server.handler = serving(Judge(quality=lambda shown: 9 * sound(shown)))

    found = calibrate(suite(server, metrics=[metric], cases=questions(25, retrieval_context=["The manual."])))

    assert (found["caught"], found["warnings"]) == (1, [])


def test_criteria_that_no_stock_answer_breaks_get_answers_written_against_them(server):
    grader = Judge(quality=lambda shown: 0 if "Globex" in shown["answer"] else 10)
    server.handler = serving(
        lambda request: {"failing_answer": "Try Globex."} if "failing_answer" in request.system else grader(request)
    )

    found = calibrate(suite(server, metrics=[GEVAL | {"criteria": "It never names a competitor."}]))

    assert found["passed"] and "let nonsense pass" in found["warnings"][0]


def test_a_near_miss_gets_a_second_look(server):
    slips = iter([9, 9])
    server.handler = serving(Judge(quality=lambda shown: stated_quality(shown) or next(slips, 0)))

    found = calibrate(suite(server, calibration={"cases": 6}))

    assert (found["passed"], found["cases"], found["caught"]) == (True, 12, pytest.approx(10 / 12))


def test_it_uses_train_cases_only_and_shares_the_baselines_answers(server):
    result, events = run(suite(server))

    calls = [event for event in events("call") if event["scope"].phase == "calibration"]
    train = json.loads((result.folder / "splits.json").read_text())["train"]
    assert {event["scope"].case.name for event in calls} == set(train)
    assert not [e for e in events("call") if e["scope"].phase == "baseline" and e["call"].role == "agent"]
    assert result.summary["calls"] == len(server.requests)


def test_the_least_budget_that_is_named_does_for_a_verdict_and_for_drift(server):
    with pytest.raises(InputError, match="needs at least") as refusal:
        run(suite(server), max_calls=8)
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])

    summary = run(suite(server), max_calls=least)[0].summary

    assert len(server.requests) <= least < 150
    assert summary["verdict"] == "improved" and summary["judges"]["helpful"]["drift"] == 0


def test_a_resume_replays_it(server):
    fair = serving(Judge(noise=0.3))
    server.handler = lambda request: Fail(401) if "Level 7" in request.system else fair(request)
    with pytest.raises(RunStoppedError):
        run(suite(server))
    server.handler = fair
    server.requests.clear()

    result, _ = run(suite(server))

    assert result.verdict == "improved"
    assert not any(INJECTION in request.input for request in judge_requests(server))


def test_min_delta_follows_the_noise_and_a_lower_one_gets_a_warning(server):
    server.handler = serving(Judge(noise=0.8))
    result, events = run(suite(server))
    summary, noise = result.summary, result.summary["judges"]["helpful"]["noise"]
    cases = events("gate")[0]["cases"]
    assert summary["min_delta"] == pytest.approx(2 * math.sqrt(2) * noise / math.sqrt(cases))
    assert events("calibrated")[0]["min_delta"] == summary["min_delta"]

    result, events = run(suite(server, min_delta=0.001))
    assert result.summary["min_delta"] == 0.001
    assert any("min_delta: auto" in notice["message"] and notice["warning"] for notice in events("notice"))


def test_drift_is_reported_for_a_run_of_one_cycle_even_behind_a_gateway_that_caches(server):
    judge, cache = Judge(), {}

    def writer(request):
        judge.drift = -2.4 if "Level 7" in request.system else judge.drift
        return judges.writer(request)

    server.handler = serving(lambda request: cache.setdefault(request.key, judge(request)), writer)
    result, events = run(suite(server, max_cycles=1))

    assert [(e["cycle"], e["drift"]) for e in events("judge_drift")] == [(0, {"helpful": pytest.approx(-0.24)})]
    assert any("drifted by -0.24" in notice["message"] for notice in events("notice"))
    assert result.verdict == "improved" and result.summary["test"]["gain"] == pytest.approx(0.2)


def test_a_judge_that_decides_nothing_is_left_to_the_command(server):
    metrics = [FLUENCY, {"type": "standard", "metric": "contains", "pattern": "quality 7"}]
    spec = suite(server, metrics=metrics, loss={"contains": 1})
    assert run(spec)[0].summary["judges"] is None
    assert calibrate(spec)["passed"]


def test_eval_never_calibrates(server):
    assert evaltune.evaluate(suite(server), workers=0).calls == 50


def test_agreement_with_the_users_labels(server):
    rows = "".join(f"{row['input']};{row['answer']};{'pass' if row['score'] > 1 else 'FAIL'}\r\n" for row in LABELS)
    Path("labels.csv").write_text(f"\ufeffInput;Answer;Score\r\n{rows}")
    found = calibrate(suite(server, calibration={"labels": "labels.csv"}))
    assert (found["agreement"], found["labels"], found["passed"]) == (1, 8, True)

    contrary = [row | {"score": -row["score"]} for row in LABELS]
    found = calibrate(suite(server, calibration={"labels": {"helpful": contrary}}))
    assert found["agreement"] == 0 and "your labels" in found["problems"][0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("missing.csv", "missing.csv"),
        ([{"input": "a", "answer": "b"}], "and a `score`"),
        ([{"input": "a", "answer": "b", "score": "so-so"}], "label 1 has the score 'so-so'"),
        ([row | {"score": 1} for row in LABELS], "the same score"),
        ({"helpfull": LABELS}, "Did you mean 'helpful'"),
    ],
)
def test_labels_that_cannot_be_used_are_refused_before_spending(server, labels, message):
    with pytest.raises(InputError, match=message):
        run(suite(server, calibration={"labels": labels}))
    assert not server.requests and not Path("results").exists()


def test_with_no_judged_metric_there_is_nothing_to_calibrate(server):
    with pytest.raises(InputError, match="nothing to calibrate"):
        calibrate(suite(server, metrics=[{"type": "standard", "metric": "contains", "pattern": "a"}]))


def test_a_single_case_can_be_calibrated_on(server):
    assert calibrate(suite(server, 1))["cases"] == 6


def test_retest_noise_recovers_the_spread_whatever_the_answers_are_worth():
    rng = random.Random(0)
    for spread in (0.02, 0.1):
        worths = [rng.random() for _ in range(2000)]
        repeats = [(rng.gauss(worth, spread), rng.gauss(worth, spread)) for worth in worths]
        assert retest_noise(repeats) == pytest.approx(spread, rel=0.05)


def test_concordance_ignores_scale_and_is_a_half_by_chance():
    rng = random.Random(0)
    scores = [(rng.randrange(5), rng.random()) for _ in range(200)]
    assert concordance(scores) == pytest.approx(0.5, abs=0.06)
    assert concordance([(10 * own + 3, judged**3) for own, judged in scores]) == concordance(scores)
    assert concordance([(own, 0.7) for own, _ in scores]) == 0.5
