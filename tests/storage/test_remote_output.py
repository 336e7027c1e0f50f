"""`-o URL`: the remote folder is all that a job needs, and one job at a time works there."""

import asyncio
import gc
import json
import os
import shutil
import signal
import socket
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml
from aiohttp import web

import evaltune
from evaltune.errors import EvaltuneError, InputError, RunStoppedError
from evaltune.storage import change_log
from evaltune.storage.file_store import FileStore
from tests.support.command import cli, outcome_of, start, wait_until
from tests.support.evals import project
from tests.support.router import HEAT, KEY, TEXT, router
from tests.support.s3 import BUCKET, SECRET, s3_server, variables_for
from tests.support.server import Fail, ModelServer

SHORT = {"max_cycles": 1, "textual_phase": {"max_trials": 3}}
IN_FLIGHT = 16


@pytest.fixture
def bucket(tmp_path):
    return f"file://{tmp_path}/bucket"


@pytest.fixture
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr(change_log, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(change_log, "SILENCE_SECONDS", 0.3)


class HoldsAfter:
    """Answers that many calls, and the rest only once it is released."""

    def __init__(self, server, calls):
        self._server, self._calls = server, calls
        self.holding, self.released = threading.Event(), threading.Event()

    async def __call__(self, request):
        while len(self._server.answered) >= self._calls and not self.released.is_set():
            self.holding.set()
            await asyncio.sleep(0.02)
        return router(request)


def kill_with_children(process):
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.communicate()
    return len(family)


def test_a_job_on_a_new_node_resumes_from_s3_alone(server, tmp_path, monkeypatch, quick_heartbeat):
    path, url, cap = project(server.url, 80, axes=TEXT | HEAT, **SHORT), f"s3://{BUCKET}/team", 1500
    calm = evaltune.optimize(path, workers=0, output_dir="calm", max_calls=cap)
    server.requests.clear()
    with s3_server(tmp_path / "s3") as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        server.handler = held = HoldsAfter(server, calm.summary["calls"] // 2)
        first = start("run", path, "-o", url, "--workers", 1, "--max-calls", cap, cold=True)
        assert held.holding.wait(200)
        [running] = evaltune.runs(url)
        assert (running.state, running.folder) == ("running", f"{url}/{calm.folder.name}")
        [copy] = [file.path for file in psutil.Process(first.pid).open_files() if file.path.endswith("ledger.sqlite")]
        # The driver, Ray's head and the worker.
        assert kill_with_children(first) > 3
        shutil.rmtree(Path(copy).parents[1])
        paid = {request.text for request in server.answered if request.role == "critic"}

        held.released.set()
        before = len(server.requests)
        result = evaltune.optimize(path, workers=0, output_dir=url)
        assert outcome_of(result.folder) == outcome_of(calm.folder) and result.verdict == "improved"
        lost = result.summary["unconfirmed"]["calls"]
        assert result.summary["caps"] == {"max_calls": cap} and 0 < lost <= IN_FLIGHT
        assert len(server.requests) <= result.summary["calls"] == calm.summary["calls"] + lost <= cap
        assert not paid & {request.text for request in server.requests[before:]}
        assert f"evaltune apply {running.folder}" in str(result)

        # Each of these starts from the bucket again.
        assert [(run.state, run.verdict) for run in evaltune.runs(url)] == [("finished", "improved")]
        assert f"evaltune apply {running.folder}" in evaltune.build_report(running.folder).read_text()
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
        with pytest.raises(InputError, match=f"Cannot write to {url}: .*Nothing was spent"):
            evaltune.optimize(path, workers=0, output_dir=url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        assert evaltune.apply(running.id[:5], output_dir=url).applied
        assert path.read_text() == calm.best.read_text()
        stored = evaltune.watch(running.folder).folder
        assert not any(key.encode() in file.read_bytes() for file in stored.iterdir() for key in (KEY, SECRET))

        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        with pytest.raises(InputError, match=f"Cannot read {url}: .*credentials.*Nothing was spent"):
            evaltune.optimize(path, workers=0, output_dir=url)


def test_a_finished_run_lies_there_as_plain_files_and_is_read_back_for_free(server, bucket):
    path = project(server.url, 60, **SHORT)
    done = cli("run", path, "-o", bucket, "--workers", 0)
    [folder] = Path("bucket").iterdir()
    assert done.returncode == 0 and f"Files: {bucket}/{folder.name}" in done.stdout, done.stderr
    assert "evaltune-copy" not in done.stdout + done.stderr + (folder / "events.jsonl").read_text()
    assert sorted(os.listdir()) == [".env", "agent.yaml", "bucket", "cases.jsonl"]
    assert len([*(folder / ".log").iterdir()]) == 2
    # It is a run folder like any other.
    copied = shutil.copytree(folder, Path("copied", folder.name))
    calls = len(server.requests)
    assert sqlite3.connect(copied / "ledger.sqlite").execute("SELECT SUM(calls) FROM charges").fetchone() == (calls,)
    for output in (bucket, "copied"):
        assert evaltune.optimize(path, workers=0, output_dir=output).stored_at
    assert len(server.requests) == calls

    # Another seed reuses its answers, and `compare` knows on which cases it was tuned.
    assert evaltune.optimize(path, workers=0, output_dir=bucket, seed=8).summary["reused"]["calls"]
    compared = json.loads(cli("compare", path, folder.name, "-o", bucket, "--workers", 0, "--json").stdout)
    assert f"{bucket}/{folder.name}" in compared["tuned_in"]
    assert Path(compared["folder"].removeprefix("file://"), "scores.jsonl").exists()


def test_a_second_job_is_refused_and_a_silent_one_is_shut_out(server, bucket, monkeypatch):
    path = project(server.url, 60, **SHORT)
    server.handler = held = HoldsAfter(server, 20)
    first = start("run", path, "-o", bucket, "--workers", 0, "--max-calls", 900)
    assert held.holding.wait(100)
    with pytest.raises(EvaltuneError, match=f"Another job .* is working in {bucket}/"):
        evaltune.optimize(path, workers=0, output_dir=bucket)

    first.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(change_log, "SILENCE_SECONDS", 0.3)
    held.released.set()
    result = evaltune.optimize(path, workers=0, output_dir=bucket)
    files = {file: file.read_bytes() for file in Path("bucket").rglob("*") if file.is_file()}
    first.send_signal(signal.SIGCONT)
    assert "another has taken over" in first.communicate()[1] and first.returncode == 1
    assert len(server.requests) <= result.summary["calls"]
    assert files == {file: file.read_bytes() for file in Path("bucket").rglob("*") if file.is_file()}


def test_an_edit_in_mid_run_keeps_the_cap_and_what_was_spent(server, bucket):
    server.handler = lambda request: router(request) if len(server.requests) <= 40 else Fail(401)
    with pytest.raises(RunStoppedError):
        evaltune.optimize(project(server.url, 60), workers=0, output_dir=bucket, max_calls=300)
    server.handler = router
    # From another folder, as a new job would.
    path = shutil.copytree(project(server.url, 60, seed=9).parent, "elsewhere", ignore=lambda *_: ["bucket"])
    summary = evaltune.optimize(Path(path, "agent.yaml"), workers=0, output_dir=bucket).summary
    assert summary["caps"] == {"max_calls": 300} and summary["carried"]["calls"] == 40
    assert len(server.answered) <= 300


def under_way(server, output):
    """A job with calls in flight, and the switch that lets the server go on."""
    server.handler = held = HoldsAfter(server, 20)
    job = start("run", project(server.url, 60, **SHORT), "-o", output, "--workers", 0, "--max-calls", 150)
    assert held.holding.wait(100)
    return job, held.released


def test_a_silent_job_cannot_spend_the_cap_that_its_edited_successor_has_taken(server, bucket, quick_heartbeat):
    first, released = under_way(server, bucket)
    first.send_signal(signal.SIGSTOP)
    released.set()
    path = project(server.url, 60, model={"max_tokens": 65}, **SHORT)
    assert evaltune.optimize(path, workers=0, output_dir=bucket).summary["carried"]["calls"] >= 20
    first.send_signal(signal.SIGCONT)
    assert "another has taken over" in first.communicate()[1] and len(server.requests) <= 150


def test_a_killed_local_run_can_be_moved_into_a_bucket(server, bucket):
    first, released = under_way(server, "bucket")
    with pytest.raises(EvaltuneError, match="Another job"):
        evaltune.optimize("agent.yaml", workers=0, output_dir=bucket)
    kill_with_children(first)
    released.set()
    assert [*Path().glob("bucket/*/ledger.sqlite-wal")]
    assert evaltune.optimize("agent.yaml", workers=0, output_dir=bucket).summary["calls"] >= len(server.requests)
    assert not [*Path().glob("bucket/*/ledger.sqlite-wal")]


def test_a_folder_whose_log_was_not_merged_is_not_resumed_by_its_path(server, bucket):
    first, _ = under_way(server, bucket)
    kill_with_children(first)
    with pytest.raises(InputError, match=f"-o {bucket}"):
        evaltune.optimize("agent.yaml", workers=0, output_dir="bucket")


def test_a_run_counts_as_finished_only_once_all_its_files_are_there(server, bucket, monkeypatch):
    write, written = FileStore.write, []

    def recording(store, name, content):
        write(store, name, content)
        done = name.endswith("status.json") and b'"finished"' in content
        written.append("finished" if done else Path(name).name)

    monkeypatch.setattr(FileStore, "write", recording)
    evaltune.optimize(project(server.url, 30, **SHORT), workers=0, output_dir=bucket)
    before, after = written[: written.index("summary.json")], written[written.index("summary.json") :]
    assert "trials.jsonl" in before and "trials.jsonl" not in after and "finished" not in before
    assert "finished" in after


def test_the_last_runs_cap_is_kept_however_many_evals_follow(server, bucket, monkeypatch):
    monkeypatch.setattr("evaltune.storage.output.MOST_EARLIER_LEDGERS", 1)
    evaltune.optimize(project(server.url, 30, **SHORT), workers=0, output_dir=bucket, max_calls=200)
    evaltune.evaluate("agent.yaml", workers=0, output_dir=bucket)
    result = evaltune.optimize("agent.yaml", workers=0, output_dir=bucket, seed=8)
    assert result.summary["caps"] == {"max_calls": 200}
    # Of the local copies, only the result's own outlasts the call.
    gc.collect()
    assert [path.parent for path in result.folder.parent.rglob("ledger.sqlite")] == [result.folder]


def test_apply_and_canary_work_in_the_current_checkout(server, bucket, monkeypatch, tmp_path):
    original = project(server.url, 48).read_text()
    run = evaltune.optimize("agent.yaml", workers=0, output_dir=bucket).folder.name
    monkeypatch.chdir(shutil.copytree(".", "second", ignore=lambda *_: ["bucket"]))
    assert evaltune.apply(f"{bucket}/{run[:5]}").applied
    assert (tmp_path / "agent.yaml").read_text() == original != Path("agent.yaml").read_text()

    with open("agent.yaml", "a") as file:
        file.write("canary: {log: live.jsonl, rollback: [touch, undone]}\n")
    row = {"input": "Live", "ground_truth": "a"}
    live = [row | {"cohort": ("control", "canary")[n % 2], "output": "ab"[n % 2], "time": n} for n in range(80)]
    Path("live.jsonl").write_text("".join(json.dumps(each) + "\n" for each in live))
    first, second = (evaltune.canary(run, workers=0, output_dir=bucket).rollback for _ in range(2))
    assert first == "The rollback command has run." and Path("undone").exists()
    assert second.endswith(f"delete {bucket}/{run}/canary/rolled_back.")

    for command in (evaltune.build_report, evaltune.canary):
        with pytest.raises(InputError, match=f"{bucket} is not a run"):
            command(bucket)
    (tmp_path / "bucket" / run / "run.json").write_text("{")
    with pytest.raises(InputError, match=f"^{bucket}/{run}/run.json is damaged"):
        evaltune.apply(run, output_dir=bucket)


@pytest.mark.parametrize(
    "url", ["s3://id:hun/ter2@bucket/a", "s3:/id:hunter2@bucket", "nowhere://me:hunter2@host/a", "memory://a?sig=ter2"]
)
def test_no_message_shows_a_urls_password(url):
    with pytest.raises(InputError) as raised:
        evaltune.runs(url)
    assert "ter2" not in str(raised.value)


def test_a_write_to_a_server_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr("evaltune.storage.file_store._CREATE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        for name, value in variables_for(deaf.getsockname()[1]).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(EvaltuneError, match="it does not answer"):
            FileStore(f"s3://{BUCKET}").create("entry", b"")


def test_a_bucket_that_does_not_exist_is_named_before_any_call(server, monkeypatch):
    async def missing(request):
        error = "<Error><Code>NoSuchBucket</Code><Message>The specified bucket does not exist</Message></Error>"
        return web.Response(status=404, text=error)

    # SeaweedFS would create the bucket.
    with ModelServer(routes=[web.route("*", "/{key:.*}", missing)]) as s3:
        for name, value in variables_for(s3.url.rpartition(":")[2]).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(InputError, match=r"s3://typo/results: The specified bucket does not exist"):
            evaltune.optimize(project(server.url, 60), workers=0, output_dir="s3://typo/results")
    assert not server.requests


def test_an_s3_client_that_is_collected_during_a_later_run_closes_quietly(server, monkeypatch):
    async def later_run():
        gc.collect()
        return await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    for name, value in variables_for(int(server.url.rpartition(":")[2])).items():
        monkeypatch.setenv(name, value)
    stores = [FileStore(f"s3://{BUCKET}/any")]
    assert stores[0].read("missing") is None
    stores.append(stores)
    del stores
    assert asyncio.run(later_run()) == []


def test_no_call_is_made_while_the_file_system_is_down(server, bucket, monkeypatch):
    from fsspec.implementations.local import LocalFileSystem

    down, makedirs, refused = threading.Event(), LocalFileSystem.makedirs, []

    def flaky(*arguments, **keywords):
        if down.is_set():
            refused.append(len(server.requests))
            raise ConnectionError("unreachable")
        return makedirs(*arguments, **keywords)

    def answer(request):
        if len(server.requests) == 20:
            down.set()
        return router(request)

    monkeypatch.setattr(LocalFileSystem, "makedirs", flaky)
    server.handler = answer
    with ThreadPoolExecutor() as pool:
        running = pool.submit(evaltune.optimize, project(server.url, 60, **SHORT), workers=0, output_dir=bucket)
        wait_until(lambda: len(refused) >= 3)
        assert len(server.requests) <= 20 + IN_FLIGHT and not running.done()
        down.clear()
    assert running.result().summary["calls"] == len(server.requests) and not server.repeated()


def test_a_killed_sweep_resumes_with_all_its_runs(server, bucket, quick_heartbeat):
    project(server.url, 60, **SHORT)
    sweep = {"agents": ["agent.yaml"], "matrix": {"seed": [1, 2]}, "budget": {"max_calls": 1200}}
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep))
    server.handler = held = HoldsAfter(server, 70)
    first = start("sweep", "-o", bucket, "--workers", 0)
    assert held.holding.wait(100)
    kill_with_children(first)
    held.released.set()
    result = evaltune.sweep("sweep.yaml", workers=0, output_dir=bucket)
    assert len(server.requests) <= result.summary["calls"] <= len(server.requests) + IN_FLIGHT
    assert [run.state for run in evaltune.runs(bucket)] == ["finished"] * 3
    assert f"evaltune apply {bucket}/{result.folder.name}/" in str(result)
    stored = evaltune.sweep("sweep.yaml", workers=0, output_dir=bucket)
    gc.collect()
    assert str(stored).endswith(str(result))
    assert evaltune.apply(result.winners[0].name, output_dir=bucket).applied


def test_a_repeated_eval_starts_again_and_keeps_the_answers(server, bucket):
    path = project(server.url, 12)
    results = [evaltune.evaluate(path, workers=0, output_dir=bucket) for _ in range(3)]
    assert [result.calls for result in results] == [12, 0, 0] and len(server.requests) == 12


def test_a_run_that_cannot_start_leaves_nothing(server, bucket):
    path = project(server.url, 60)
    Path(".env").write_text("ROUTER_KEY=\n")
    with pytest.raises(EvaltuneError, match=r"ROUTER_KEY|key"):
        evaltune.optimize(path, workers=0, output_dir=bucket)
    assert not [*Path().glob("bucket/*")]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (Path("s3://bucket/results"), "has lost a slash. Write s3://bucket/results"),
        ("nowhere://bucket", "Cannot open nowhere://bucket"),
        ("file:///dev/null/results", "Cannot write to file:///dev/null/results"),
        ("memory://runs/*", "must name one folder"),
        ("working_dir_files/results", "which Ray deletes"),
    ],
)
def test_an_output_that_cannot_keep_results_is_refused_before_any_call(server, output, message):
    with pytest.raises(InputError, match=message):
        evaltune.optimize(project(server.url, 60), workers=0, output_dir=output)
    assert not server.requests and not Path("s3:").exists()
