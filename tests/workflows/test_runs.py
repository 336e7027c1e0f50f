"""`runs`, `watch` and `stop`."""

import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

import evaltune
from evaltune.errors import EvaltuneError, InputError
from tests.support.command import cli, rows, run_folders, start, wait_until
from tests.support.evals import project
from tests.support.router import router

SHORT = {"max_cycles": 1, "textual_phase": {"max_trials": 2}}
HAIKU, SONNET = "claude-haiku-4-5", "claude-sonnet-4-5"
TESTS = Path(__file__).parents[1]


def holding(server, condition):
    """The calls that meet it wait for the event."""
    released = threading.Event()

    async def answer(request):
        while condition(request) and not released.is_set():
            await asyncio.sleep(0.02)
        return router(request)

    server.handler = answer
    return released


@pytest.mark.parametrize("remote", [False, True])
def test_a_run_is_listed_watched_stopped_and_resumed(server, tmp_path, remote):
    output = f"file://{tmp_path}/bucket" if remote else "results/optimizer"
    path, released = project(server.url, 60, **SHORT), holding(server, lambda request: request.role == "critic")
    assert "There is no run in" in cli("runs", "-o", output).stdout
    running = start("run", path, "--workers", 0, "--max-calls", 500, "-o", output)
    wait_until(lambda: server.of_role("critic") and "proposing" in "".join(r.note for r in evaltune.runs(output)))
    [listed] = json.loads(cli("runs", "--json", "-o", output).stdout)
    assert (listed["state"], listed["name"], listed["caps"]) == ("running", "router", {"max_calls": 500})
    assert listed["calls"] == len(server.answered)

    watching = start("watch", listed["id"][:4], "-o", output)
    assert "was asked to stop" in cli("stop", listed["folder"], "--no-wait").stdout
    # The answer in flight is waited for.
    assert any("Waiting for 1 call in flight" in line for line in running.stderr)
    released.set()
    assert "has stopped" in cli("stop", listed["id"], "-o", output).stdout
    assert f"stopped {listed['id']}." in running.communicate()[1] and running.returncode == 130
    followed = watching.communicate()[1]
    assert "Baseline: loss" in followed and "has stopped" in followed and watching.returncode == 1

    result = evaltune.optimize(path, workers=0, output_dir=output)
    assert result.summary["calls"] == len(server.requests) and not server.repeated()
    [done] = evaltune.runs(output)
    assert (done.verdict, done.gain, done.calls) == ("improved", result.summary["test"]["gain"], len(server.requests))
    assert "has already finished" in cli("stop", done.id, "-o", output).stdout
    watched = cli("watch", done.id, "-o", output, "--json")
    assert [json.loads(line) for line in watched.stdout.splitlines()] == rows(result.folder / "events.jsonl")
    assert watched.returncode == 0 and "Improved" in watched.stderr


def test_one_run_of_a_sweep_stops_while_the_other_goes_on(server):
    project(server.url, 60, **SHORT)
    sweep = {"agents": ["agent.yaml"], "matrix": {"model.name": [HAIKU, SONNET]}, "budget": {"max_calls": 1500}}
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep))
    released, events = holding(server, lambda request: request.model == SONNET), []
    with ThreadPoolExecutor() as pool:
        working = pool.submit(evaltune.sweep, "sweep.yaml", workers=0, on_event=events.append)
        try:
            wait_until(lambda: any(request.model == SONNET for request in server.requests))
            whole, first, second = evaltune.runs()
            assert (whole.kind, second.sweep, second.name) == ("sweep", whole.id, f"model={SONNET}")
            evaltune.stop(second.id, wait=False)
            wait_until(lambda: any("in flight" in getattr(event, "message", "") for event in events))
        finally:
            released.set()
    assert [row["state"] for row in working.result().summary["runs"]] == ["finished", "stopped"]
    assert [run.state for run in evaltune.runs()] == ["stopped", "finished", "stopped"]
    assert [run.caps for run in evaltune.runs()] == [sweep["budget"], {}, {}]
    assert evaltune.watch(first.folder).verdict == "improved"

    released = holding(server, lambda request: True)
    with ThreadPoolExecutor() as pool:
        working = pool.submit(evaltune.sweep, "sweep.yaml", workers=0, on_event=events.append)
        wait_until(lambda: server.in_flight)
        events.clear()
        evaltune.stop(whole.id.removeprefix("sweep-"), wait=False)
        wait_until(lambda: any("in flight" in getattr(event, "message", "") for event in events))
        released.set()
    with pytest.raises(evaltune.StopRequestedError):
        working.result()

    summary = evaltune.sweep("sweep.yaml", workers=0).summary
    assert summary["complete"] and summary["calls"] == len(server.requests)
    assert evaltune.runs()[0].verdict == "2 of 2 improved" and "Winner" in cli("watch", whole.id).stdout


def test_a_run_that_is_stopped_as_it_starts_leaves_nothing_and_is_reported_as_stopped(server, monkeypatch):
    monkeypatch.setattr("evaltune.gateway.fleet.Fleet.ready", lambda _: asyncio.Event().wait())
    with ThreadPoolExecutor() as pool:
        working = pool.submit(evaltune.optimize, project(server.url, 60), workers=0)
        wait_until(evaltune.runs)
        assert evaltune.stop(evaltune.runs()[0].id).state == "stopped"
    assert isinstance(working.exception(), evaltune.StopRequestedError) and not evaltune.runs()


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_run_that_has_had_no_turn_is_found_at_the_folder_that_is_listed(tmp_path, scheme):
    (sweep := tmp_path / f"sweep-{'a' * 12}").mkdir()
    (sweep / "matrix.json").write_text(json.dumps({"runs": [{"run_id": "b" * 12, "label": "seed=1"}]}))
    _, run = evaltune.runs(f"{scheme}{tmp_path}")
    assert evaltune.stop(run.folder) == run


def test_a_killed_run_is_not_listed_as_running(server):
    holding(server, lambda request: True)
    running = start("run", project(server.url, 60), "--workers", 0)
    wait_until(lambda: server.requests)
    watching = start("watch", evaltune.runs()[0].id)
    watching.stderr.readline()
    watching.terminate()
    assert "The run itself goes on" in watching.communicate()[1] and watching.returncode == 130
    running.kill()
    running.communicate()
    [killed] = evaltune.runs()
    assert killed.state == "stopped" and "killed" in killed.error
    with pytest.raises(EvaltuneError, match="has stopped"):
        evaltune.watch(killed.id)


def test_runs_of_the_first_release_and_damaged_ones_are_listed():
    for name in ("sample_run", "killed_run"):
        shutil.copytree(TESTS / name / "runs", "results/optimizer", dirs_exist_ok=True)
    finished, killed = run_folders()
    damaged = shutil.copytree(finished, finished.with_name(f"{finished.name}-2"))
    (damaged / "summary.json").write_text("{")
    listed = {run.id: run for run in evaltune.runs()}
    assert [listed[folder.name].state for folder in (finished, killed, damaged)] == ["finished", "stopped", "failed"]
    assert listed[killed.name].calls and "damaged" in listed[damaged.name].error
    assert "Baseline: loss" in cli("watch", finished.name).stderr
    with pytest.raises(InputError, match=f"could mean {finished.name}, {damaged.name}"):
        evaltune.stop(finished.name[:6])
    with pytest.raises(InputError, match="no id in results/optimizer starts with it"):
        evaltune.stop("ffff")


def test_the_columns_line_up_beside_wide_characters(tmp_path):
    (sweep := tmp_path / f"sweep-{'a' * 12}").mkdir()
    runs = [{"run_id": "b" * 12, "label": "言語=日本語"}, {"run_id": "c" * 12, "label": "language=en"}]
    (sweep / "matrix.json").write_text(json.dumps({"runs": runs}))
    wide, narrow = cli("runs", "-o", tmp_path).stdout.splitlines()[-2:]
    assert wide.partition("言語=日本語")[2] == narrow.partition("language=en")[2] != ""
