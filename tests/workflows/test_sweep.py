"""Sweeps: one cap, one fleet, and a fair pick."""

import asyncio
import csv
import itertools
import json
import os
import signal
import threading
from xml.etree import ElementTree

import pytest
import yaml

import evaltune
from evaltune.errors import InputError, RunStoppedError
from evaltune.report.sweep_table import run_labels, run_row
from evaltune.run.options import Options
from evaltune.workflows.sweep import allocator
from evaltune.workflows.sweep.matrix import read_sweep
from tests.support import judges, own_code
from tests.support.command import cli, rows, start
from tests.support.router import HEAT, KEY, TEXT, agent, router, write_project
from tests.support.server import Fail, Say
from tests.support.timing import budget_clock

HAIKU, SONNET = "claude-haiku-4-5", "claude-sonnet-4-5"


def write_sweep(folder, server, matrix, budget=None, cases=120, **search):
    write_project(folder, agent(server.url, **search), cases)
    (folder / "sweep.yaml").write_text(yaml.safe_dump({"agents": ["agent.yaml"], "matrix": matrix, "budget": budget}))
    return folder / "sweep.yaml"


def test_a_sweep_ends_in_a_table_a_csv_and_a_plot(server, tmp_path):
    server.handler = lambda request: "other" if request.model == SONNET and request.role == "agent" else router(request)
    matrix = {"model.name": [HAIKU, SONNET], "seed": [1, 2]}
    path, events = write_sweep(tmp_path, server, matrix, {"max_calls": 2000}, 72), []
    result = evaltune.sweep(path, workers=0, on_event=events.append)
    runs, (pick,) = result.summary["runs"], result.summary["picks"]
    assert result.summary["calls"] == len(server.requests) <= 2000
    assert [run["verdict"] for run in runs] == ["improved", "improved", "unchanged", "unchanged"]
    assert {pick["winner"], *pick["tied"]} == {run["run_id"] for run in runs[:2]}
    for run in runs:
        best = yaml.safe_load((result.folder / run["run_id"] / "best.yaml").read_text())
        assert {"model.name": best["model"]["name"], "seed": best["evaluations"]["optimizer"]["seed"]} == run["values"]
        assert "budget" not in best["evaluations"]["optimizer"]
    # One split for all, so that no run's test cases help to pick it.
    assert len({(result.folder / run["run_id"] / "splits.json").read_text() for run in runs}) == 1
    assert {event.data["sweep"] for event in events if event.name == "run_started"} == {"sweep"}
    with (result.folder / "sweep.csv").open(encoding="utf-8-sig") as table:
        assert [row["run_id"] for row in csv.DictReader(table) if row["winner"] == "True"] == [pick["winner"]]
    assert len(ElementTree.parse(result.folder / "sweep.svg").findall(".//{*}circle")) == 2 * len(runs)
    assert not any(KEY.encode() in file.read_bytes() for file in result.folder.rglob("*") if file.is_file())

    assert evaltune.sweep(path, workers=0).summary == result.summary
    assert len(server.requests) == result.summary["calls"]
    assert f"The sweep set model.name to {HAIKU}" in (result.winners[0] / "report.md").read_text()
    evaltune.apply(result.winners[0])
    assert (tmp_path / "agent.yaml").read_text() == (result.winners[0] / "best.yaml").read_text()


def test_runs_pay_once_for_the_same_request_even_when_fresh(server, tmp_path):
    evaltune.sweep(write_sweep(tmp_path, server, {"description": ["a"]}, {"max_calls": 1000}, 60), workers=0)
    alone = len(server.requests)
    path = write_sweep(tmp_path, server, {"description": ["a", "b", "c"]}, {"max_calls": 3000}, 60)
    result = evaltune.sweep(path, workers=0, fresh=True)
    assert len({run["run_id"] for run in result.summary["runs"]}) == 3
    assert len(server.requests) - alone == result.summary["calls"] <= 1.2 * alone


def test_a_dollar_cap_holds_over_kills(server, tmp_path):
    path = write_sweep(tmp_path, server, {"seed": [1, 2], "model.temperature": [0.1, 0.9]}, {"max_usd": 0.06})
    for kill_at in (150, 400):
        reached = threading.Event()

        def respond(request, kill_at=kill_at, reached=reached):
            if len(server.requests) >= kill_at:
                reached.set()
            return router(request)

        server.handler = respond
        process = start("sweep", path, "--workers", 0)
        assert reached.wait(120)
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
    done = cli("sweep", path, "--workers", 0, "--json")
    summary = json.loads(done.stdout)
    billed = sum(usage[0] + 5 * usage[3] for usage in (request.usage for request in server.answered)) / 1e6
    assert billed <= summary["usd"] + 1e-9 <= 0.06
    assert len(server.requests) <= summary["calls"]
    assert {run["state"] for run in summary["runs"]} == {"finished"}
    assert "Resuming sweep" in done.stderr


def test_an_interrupt_keeps_the_answers_in_flight_of_every_run(server, tmp_path):
    tasks, models = [], set()

    def respond(request):
        is_first = request.model not in models
        models.add(request.model)
        if is_first and len(models) == 2:
            # What Ctrl-C and `stop` do.
            tasks[0].get_loop().call_soon_threadsafe(tasks[0].cancel)
        # One run ends while the other still waits.
        return Say(router(request), delay=is_first * (0.2 * len(models) - 0.1))

    server.handler = respond
    path = write_sweep(tmp_path, server, {"model.name": [HAIKU, SONNET]}, cases=12, axes={})
    with pytest.raises(asyncio.CancelledError):
        evaltune.sweep(path, workers=0, on_event=lambda _: tasks.append(asyncio.current_task()))
    assert evaltune.sweep(path, workers=0).summary["calls"] == len(server.answered) == len(server.requests)


def test_an_agent_files_own_cap_holds(server, tmp_path):
    path = write_sweep(tmp_path, server, {"model.name": [HAIKU, SONNET]}, {"max_calls": 5000})
    write_project(tmp_path, agent(server.url, budget={"max_calls": 200}))
    evaltune.sweep(path, workers=0)
    for model in (HAIKU, SONNET):
        assert 150 < sum(request.model == model for request in server.requests) <= 200


def test_bad_runs_do_not_sink_the_rest_and_a_stopped_one_resumes(server, tmp_path):
    faults = {SONNET: Fail(401, "bad key"), "claude-opus-4-1": Fail(400, "no such model")}
    server.handler = lambda request: faults.get(request.model) or router(request)
    path = write_sweep(tmp_path, server, {"model.name": [HAIKU, *faults, ""]}, {"max_calls": 1500})
    result = evaltune.sweep(path, workers=0)
    assert [run["state"] for run in result.summary["runs"]] == ["finished", "stopped", "failed", "failed"]
    assert "bad key" in str(result)
    del faults[SONNET]
    again = evaltune.sweep(path, workers=0)
    assert [run["verdict"] for run in again.summary["runs"]] == ["improved", "improved", None, None]
    assert again.folder == result.folder
    assert len(server.answered) <= again.summary["calls"] <= 1500


def test_a_sweep_describes_itself_from_its_start_and_logs_its_own_events(server, tmp_path):
    seen = []

    def respond(request):
        seen.extend(json.loads(path.read_text()) for path in tmp_path.glob("results/*/*/matrix.json") if not seen)
        return router(request)

    server.handler = respond
    result = evaltune.sweep(write_sweep(tmp_path, server, {"seed": [1, 2]}, {"max_calls": 400}), workers=0)
    (manifest,), runs = seen, result.summary["runs"]
    assert (manifest["id"], manifest["sweep"], manifest["caps"]) == (result.folder.name, "sweep", {"max_calls": 400})
    assert [(run["run_id"], run["values"]) for run in manifest["runs"]] == [(r["run_id"], r["values"]) for r in runs]
    first, *log, last = rows(result.folder / "events.jsonl")
    assert (first["event"], last["event"]) == ("job_started", "job_completed")
    ends = {row["run_id"]: (row["verdict"], row["calls"]) for row in log if row["event"] == "sweep_run"}
    assert ends == {run["run_id"]: (run["verdict"], run["calls"]) for run in runs}
    assert log[-1]["spent"]["calls"] == sum(run["calls"] for run in runs)


def test_an_outage_of_all_runs_is_resumable(server, tmp_path):
    path, server.handler = write_sweep(tmp_path, server, {"seed": [1, 2]}), lambda _: Fail(401)
    with pytest.raises(RunStoppedError):
        evaltune.sweep(path, workers=0)
    server.handler = router
    assert evaltune.sweep(path, workers=0).summary["complete"]


def test_a_raised_cap_starts_a_sweep_that_replays_each_run(server, tmp_path):
    path = write_sweep(tmp_path, server, {"model.temperature": [0.1, 0.9]}, {"max_calls": 400}, 300, axes=TEXT | HEAT)
    first = evaltune.sweep(path, workers=0)
    asked, paid = {request.key for request in server.requests[:16]}, len(server.requests)
    with pytest.raises(InputError, match="Too little of max_calls"):
        evaltune.sweep(path, workers=0, max_calls=420)
    assert len(server.requests) == paid

    second = evaltune.sweep(path, workers=0, max_calls=560)
    assert second.folder != first.folder
    assert [run["verdict"] for run in second.summary["runs"]] == ["improved"] * 2
    assert not asked & {request.key for request in server.requests[paid:]}
    assert len(server.requests) <= 560


def test_what_a_sweep_of_the_first_release_spent_counts_against_the_cap(server, tmp_path):
    def interrupt(event):
        if event.name == "sweep_run" and next(turns) == 2:
            raise KeyboardInterrupt

    server.handler, turns = router, itertools.count(1)
    path = write_sweep(tmp_path, server, {"model.temperature": [0.1, 0.9]}, {"max_calls": 300})
    with pytest.raises(KeyboardInterrupt):
        evaltune.sweep(path, workers=0, on_event=interrupt)
    # That release gave it another id, and none of these files.
    (folder,) = tmp_path.glob("results/optimizer/sweep-*")
    for name in ("account.json", "matrix.json", "events.jsonl"):
        (folder / name).unlink()
    folder.rename(folder.with_name("sweep-0123456789ab"))
    events = []
    assert evaltune.sweep(path, workers=0, on_event=events.append).summary["complete"]
    assert any("sweep-0123456789ab spent still count" in event.data.get("message", "") for event in events)
    assert len(server.requests) <= 300


def test_values_stay_text_and_a_matrix_alone_is_enough(server, tmp_path):
    texts = ["=1+1", "<script>Rule for billing</script>"]
    result = evaltune.sweep(write_sweep(tmp_path, server, {"instructions.inline": texts}, axes={}), workers=0)
    assert '"\'=1+1"' in (result.folder / "sweep.csv").read_text()
    assert not ElementTree.parse(result.folder / "sweep.svg").findall(".//{*}script")
    assert result.winners[0].name == result.summary["runs"][1]["run_id"]


def test_a_call_that_outlasts_a_runs_share_of_the_time_is_kept_and_the_run_goes_on(server, tmp_path, monkeypatch):
    account = allocator.RunAccount
    monkeypatch.setattr(allocator, "RunAccount", lambda grant: account(grant._replace(minutes=0.5 / 60)))
    server.handler = lambda request: Say(router(request), delay=1.2 * (len(server.requests) == 1))
    path = write_sweep(tmp_path, server, {"description": ["a"]}, {"max_minutes": 10}, 12, axes={})
    result = evaltune.sweep(path, workers=0)
    assert len(server.answered) == len(server.requests) == result.summary["calls"]
    assert result.summary["runs"][0]["stop_reason"] == "no_move"


@pytest.mark.parametrize("search", [{}, {"goal": "cost", "tolerance": 0.05}], ids=["quality", "cost"])
def test_a_final_that_has_no_time_left_still_names_a_winner(server, tmp_path, monkeypatch, search):
    clock, finished = budget_clock(monkeypatch), []

    def slow_ending(event):
        finished.extend([event] * (event.name == "run_completed"))
        clock.seconds = 3600.0 * (len(finished) == 2)

    server.handler = lambda request: "other" if request.model == SONNET and request.role == "agent" else router(request)
    path = write_sweep(tmp_path, server, {"model.name": [SONNET, HAIKU]}, {"max_minutes": 10}, max_cycles=1, **search)
    result = evaltune.sweep(path, workers=0, on_event=slow_ending)
    (pick,), (bad, good) = result.summary["picks"], (run["run_id"] for run in result.summary["runs"])
    assert (pick["winner"], pick["tied"], pick["cases"]) == (good, [bad], 0)
    assert "by their own figures" in str(result)


def test_each_set_of_runs_gets_its_part_of_the_finals_time(server, tmp_path, monkeypatch):
    clock = budget_clock(monkeypatch)

    def a_second_a_call(request):
        clock.seconds += 1
        return router(request)

    def project(cases):
        top = {"execution": {"parallel_test_cases": 1}, "instructions": {"inline": f"Desk {cases}."}}
        return str(write_project(tmp_path / f"{cases}", agent(server.url, axes={}, top=top), cases))

    server.handler = a_second_a_call
    sweep = {"agents": [project(600), project(601)], "matrix": {"description": ["a"]}, "budget": {"max_minutes": 2}}
    picks = evaltune.sweep(sweep, workers=0).summary["picks"]
    assert len(picks) == 2 and all(pick["cases"] for pick in picks)


def test_runs_take_turns_on_a_deploy_hook_and_the_users_own_settings_come_back():
    code = """
        import pathlib
        def deploy(config):
            with open("live.log", "a") as log:
                print(config.params.level, config.params.tone, file=log)
        def answer(input, config):
            level, tone = pathlib.Path("live.log").read_text().split()[-2:]
            assert (int(level), tone) == (config.params.level, config.params.tone)
            return "yes" if int(input) % 10 < int(level) and tone != "rude" else "no"
    """
    search, params = {"candidates": [{"params.level": 9}]}, {"level": 1, "tone": "plain"}
    path = own_code.project(code, target={"deploy": "app.py:deploy"}, cases=60, search=search, params=params)
    result = evaltune.sweep({"agents": [str(path)], "matrix": {"params.tone": ["rude", "kind", "dry"]}}, workers=0)
    assert [run["verdict"] for run in result.summary["runs"]] == ["unchanged", "improved", "improved"]
    assert [run["final"]["failed"] for run in result.summary["runs"]] == [0, 0, 0]
    assert own_code.lines("live.log")[-1] == "1 plain"
    assert len(own_code.lines("live.log")) < result.summary["calls"] / 5


@pytest.mark.parametrize("drift", [2.4, -2.4])
def test_a_judge_that_drifts_across_a_resume_does_not_pick_the_winner(server, tmp_path, drift):
    levels = [5, 6, 4.5] if drift > 0 else [5, 4.5, 6]
    judge, file = judges.Judge(bias=1), judges.agent(server.url, cases=judges.questions(40), rivals=())
    file["evaluations"]["calibration"] = {"enabled": False}
    (tmp_path / "agent.yaml").write_text(yaml.safe_dump(file))
    sweep = {"agents": ["agent.yaml"], "matrix": {"instructions.inline": [f"Level {level}" for level in levels]}}

    def handler(request):
        # The last run is graded only after the resume, and only its grades have drifted.
        in_final = len(list(tmp_path.rglob("summary.json"))) == len(levels)
        late = in_final and request.model == judges.JUDGE and f"[quality {levels[-1]}]" in request.input
        return Fail(401) if late else judges.serving(judge)(request)

    server.handler = handler
    with pytest.raises(RunStoppedError):
        evaltune.sweep(sweep, workers=0)
    drifted = judges.serving(judges.Judge(bias=1, drift=drift))
    server.handler = lambda request: (drifted if f"[quality {levels[-1]}]" in request.input else handler)(request)
    summary = evaltune.sweep(sweep, workers=0).summary
    assert [run["final"]["loss"] for run in summary["runs"]] == pytest.approx([1 - level / 10 for level in levels])
    assert summary["picks"][0]["winner"] == summary["runs"][levels.index(6)]["run_id"]


def test_values_that_look_alike_get_labels_that_differ(server, tmp_path):
    path = write_sweep(tmp_path, server, {}, cases=12)
    models = [agent(server.url)["model"] | {"temperature": heat} for heat in (0.1, 0.9)]
    matrix = {"model": models, "instructions.inline": ["Route the ticket. " * 3 + end for end in "ab"]}
    _, entries, _ = read_sweep({"agents": [str(path.with_name("agent.yaml"))], "matrix": matrix}, Options.of({}))
    labels = run_labels([(entry.agent, entry.values) for entry in entries])
    assert labels[1] == f"model={HAIKU} (value 1) inline=Route the ticket. Route the tic… (value 2)"
    assert len(set(labels)) == len({entry.variant for entry in entries}) == 4


def test_a_run_whose_folder_was_moved_away_is_replayed_and_its_money_still_counts(server, tmp_path):
    server.handler = router
    path = write_sweep(tmp_path, server, {"description": ["a"]}, {"max_calls": 100}, 12, axes={})
    first = evaltune.sweep(path, workers=0)
    (first.winners[0] / "summary.json").unlink()
    assert "Winner: run 1" in evaltune.build_report(first.folder).read_text()
    (first.folder / "sweep.json").unlink()
    first.winners[0].rename(tmp_path / "away")
    again = evaltune.sweep(path, workers=0)
    assert again.winners == first.winners
    assert again.summary["calls"] == first.summary["calls"] == len(server.requests)
    assert again.summary["runs"][0]["calls"] == first.summary["runs"][0]["calls"]


def test_a_gain_must_hold_for_the_number_of_runs():
    summary = {"verdict": "improved", "stop_reason": "no_move", "test": {"cases": 0}}
    summary["validation"] = {"p_value": 0.02, "alpha": 0.05}
    assert [run_row(summary, runs)["proven_among_all"] for runs in (1, 2, 3)] == [True, True, False]


@pytest.mark.parametrize(
    ("matrix", "budget", "message"),
    [
        ({"model.nmae": ["a"]}, None, "Did you mean 'model.name'"),
        ({"model": {"name": ["a"]}}, None, "each whole path"),
        ({"seed": []}, None, "has no values"),
        ({"seed": [1, 2**70]}, None, "JSON cannot hold"),
        ({"seed": [1, 1]}, None, "twice"),
        ({"seed": [1], "evaluations.optimizer.seed": [2]}, None, "also set"),
        ({"seed": list(range(501))}, None, "limit is 500"),
        ({"model.api_key": [KEY]}, None, "no secret"),
        ({"seed": [1, 2]}, {"max_calls": 50}, r"2 runs need at least \d+"),
        ({"model.name": ["unheard-of"]}, {"max_usd": 1}, "budget.prices"),
    ],
)
def test_a_bad_sweep_file_costs_nothing(server, tmp_path, matrix, budget, message):
    with pytest.raises(InputError, match=message):
        evaltune.sweep(write_sweep(tmp_path, server, matrix, budget), workers=0)
    assert not server.requests
    assert not (tmp_path / "results").exists()


def test_more_calls_in_flight_let_more_runs_work_at_a_time(server, tmp_path):
    server.handler, events = router, []
    top, search = {"execution": {"parallel_test_cases": 36}}, {"max_cycles": 1, "textual_phase": {"max_trials": 1}}
    path = write_sweep(tmp_path, server, {"seed": [1, 2, 3, 4, 5, 6]}, {"max_calls": 2000}, 12, top=top, **search)
    evaltune.sweep(path, workers=0, on_event=events.append)
    assert [event.name for event in events if event.name in ("run_started", "run_completed")][:6] == ["run_started"] * 6
