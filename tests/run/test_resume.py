"""A run that was stopped goes on where it was, and pays for nothing twice."""

import asyncio
import json
import signal
import time
from pathlib import Path

import pytest

import evaltune
from benchmarks.kills import IN_FLIGHT, measure
from evaltune.errors import EvaltuneError, RunStoppedError
from tests.support.command import outcome_of, rows, run_folders, start, wait_until
from tests.support.evals import evaluate, optimize, project, right
from tests.support.metered import learner
from tests.support.router import HEAT, TEXT, router, tickets
from tests.support.server import HANG, Fail, Say

SHORT = {"max_cycles": 1, "textual_phase": {"max_trials": 2}}


def stop_after(server, calls):
    server.handler = lambda request: router(request) if len(server.requests) <= calls else Fail(401)


def test_kills_at_random_points_change_nothing_and_cost_only_calls_in_flight(tmp_path):
    result = measure(tmp_path, kills=3, workers=0, cases=48, longest_wait=0.05)
    assert result.same and result.kills == 3
    assert result.repeated <= result.unconfirmed <= 3 * IN_FLIGHT


def test_five_repeats_are_five_calls_and_a_resume_makes_none_of_them(server):
    stop_after(server, 17)
    with pytest.raises(RunStoppedError):
        evaluate(server.url, 6, acceptance={"repeats": 5})
    server.handler = router
    assert evaluate(server.url, 6, acceptance={"repeats": 5}).calls == 30
    assert (len(server.answered), server.repeated()) == (30, 24)


def test_the_sampler_goes_on_and_a_torn_write_is_not_in_the_way(server):
    path = project(server.url, 60, axes=TEXT | HEAT, numeric_phase={"max_trials": 6}, **SHORT)
    calm = evaltune.optimize(path, workers=0, output_dir="calm")
    server.requests.clear()
    stop_after(server, calm.summary["calls"] // 3)
    with pytest.raises(RunStoppedError):
        evaltune.optimize(path, workers=0)
    [folder] = run_folders()
    for name in ("trials.jsonl", "events.jsonl", "optuna.journal", ".summary.json.1.part"):
        with (folder / name).open("a") as file:
            file.write('{"torn": ')
    server.handler = router
    evaltune.optimize(path, workers=0)
    assert outcome_of(folder) == outcome_of(calm.folder)
    assert len(server.answered) == calm.summary["calls"]
    assert rows(folder / "events.jsonl") and rows(folder / "optuna.journal") and not [*folder.glob(".*.part")]


def test_a_raised_cap_replays_the_old_search_and_goes_on_from_its_end(server):
    server.handler = lambda request: learner(request, gain=0.02)
    path, keys = project(server.url, 600, axes=TEXT | HEAT), ("patch", "outcome", "cases")
    earlier = []
    for cap in (400, 800, 1200):
        result = evaltune.optimize(path, workers=0, max_calls=cap)
        trials = [[row[key] for key in keys] for row in rows(result.folder / "trials.jsonl")]
        assert trials[: len(earlier)] == earlier and len(trials) > len(earlier) + 4
        # The cap may have cut the last wave short.
        earlier = trials[:-4]
    searched = result.summary["cost_by"]["phase"]
    assert searched["textual"]["calls"] + searched["numeric"]["calls"] < 400 and "baseline" not in searched


def test_a_finished_run_is_read_back_for_free_and_fresh_reuses_nothing(server):
    first = optimize(server.url, 60, **SHORT)
    server.requests.clear()
    again = optimize(server.url, 60, execution={"parallel_test_cases": 3}, model={"api_key": "other"}, **SHORT)
    assert (again.folder, again.summary) == (first.folder, first.summary) and not server.requests
    fresh = evaltune.optimize("agent.yaml", workers=0, fresh=True)
    assert fresh.folder != first.folder and len(server.requests) == first.summary["calls"]


GRADER = "def grade(ctx):\n    return ctx.agent_response == ctx.ground_truth\n"


@pytest.mark.parametrize("changed", ["cases", "seed", "code"])
def test_a_change_starts_a_new_run_that_says_why_and_reuses_what_it_can(server, changed):
    def run(cases, seed, grader):
        Path("graders.py").write_text(grader)
        metrics = [{"type": "code", "grader": "graders:grade"}] if changed == "code" else None
        return optimize(server.url, cases, on_event=events.append, metrics=metrics, seed=seed, **SHORT)

    events, cases = [], tickets(24)
    first = run(cases, 1, GRADER)
    second = run(
        [*cases[:-1], cases[-1] | {"ground_truth": "other"}] if changed == "cases" else cases,
        2 if changed == "seed" else 1,
        GRADER.replace("ctx.ground_truth", "ctx.ground_truth.strip()") if changed == "code" else GRADER,
    )
    assert second.folder != first.folder and second.summary["reused"]["calls"] > 0
    assert any(f"(changed: {changed})" in event.data.get("message", "") for event in events)


def test_another_programs_files_in_the_output_folder_are_left_alone(server):
    Path("results/optimizer/theirs").mkdir(parents=True)
    Path("results/optimizer/theirs/run.json").write_text("[]")
    assert optimize(server.url, 24, **SHORT).summary["trials"]


def test_two_live_processes_never_share_a_folder_and_a_dead_ones_is_taken_over(server):
    server.handler = lambda request: HANG
    path = project(server.url, 24, **SHORT)
    with start("run", path, "--workers", 0) as process:
        try:
            wait_until(lambda: server.requests)
            with pytest.raises(EvaltuneError, match="Another process"):
                evaltune.optimize(path, workers=0)
        finally:
            process.kill()
    server.handler = router
    assert [evaltune.optimize(path, workers=0).folder] == run_folders()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_that_comes_twice_still_keeps_the_answers_in_flight(server, number):
    async def handler(request):
        while not signalled:
            await asyncio.sleep(0.01)
        return Say(right(request), delay=0.5)

    server.handler, signalled = handler, False
    path = project(server.url, 40)
    with start("eval", path, "--workers", 0, "--progress", "json") as process:
        wait_until(lambda: server.in_flight == 16)
        for _ in range(2):
            process.send_signal(number)
            time.sleep(0.05)
        signalled = True
        output, errors = process.communicate()
    assert process.returncode == 130 and "Traceback" not in errors
    assert json.loads(output.splitlines()[-1])["event"] == "error"
    assert evaltune.evaluate(path, workers=0).calls == len(server.requests) == 40
