"""Stored runs of format 1, which every later evaltune must still open.

`evaltune run agent.yaml -o runs` of 0.1.0 made them, against the loopback router. The reports of `sample_run` were
taken out. `killed_run` had `--max-calls 300`, and was killed with 100 answers recorded and 4 calls in flight.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

import evaltune
from evaltune.errors import InputError
from evaltune.gateway.ledger import Ledger
from evaltune.spec.project_files import project_files
from tests.support.evals import project
from tests.support.router import KEY, router
from tests.support.server import ModelServer


@pytest.fixture
def run():
    shutil.copytree(Path(__file__).parents[1] / "sample_run", "project")
    [folder] = Path("project/runs").iterdir()
    return folder


def read(path):
    return json.loads(path.read_text())


def test_its_reports_are_built(run):
    summary, page = read(run / "summary.json"), evaltune.build_report(run).read_text()
    assert summary["format"] == 1
    for text in (page, (run / "report.md").read_text()):
        assert "Improved" in text and "Rule for refund" in text
        assert f"{100 * summary['test']['gain']:+.1f} points" in text
    assert len((run / "trials.csv").read_text().splitlines()) == 1 + summary["trials"]


def test_it_is_applied(run):
    original = Path("project/agent.yaml").read_bytes()
    assert evaltune.apply(run).applied
    assert Path("project/agent.yaml").read_bytes() == (run / "best.yaml").read_bytes() != original


def test_its_canary_is_judged(run):
    rows = [
        {"cohort": cohort, "input": f"{cohort} {n}", "output": "yes" if n % 10 < right else "no", "ground_truth": "yes"}
        for n in range(400)
        for cohort, right in (("control", 5), ("canary", 9))
    ]
    Path("live.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("project/.env").write_text(f"ROUTER_KEY={KEY}")
    assert evaltune.canary(run, "live.jsonl", workers=0).verdict == "promote"


def test_a_killed_run_goes_on_with_its_answers_and_its_spending(monkeypatch):
    monkeypatch.setenv("ROUTER_KEY", KEY)
    for name in ("killed", "anew"):
        shutil.copytree(Path(__file__).parents[1] / "killed_run", name)
    shutil.rmtree("anew/runs")
    # The server's address is part of an answer's key.
    with ModelServer(router, host="127.0.0.77", port=47123) as server:
        evaltune.optimize("anew/agent.yaml", workers=0, output_dir="anew/runs", max_calls=300)
        first_answers = {request.key for request in server.requests[:60]}
        server.requests.clear()
        summary = evaltune.optimize("killed/agent.yaml", workers=0, output_dir="killed/runs", max_calls=300).summary
    old, new = (read(path) for path in Path("killed/runs").glob("*/splits.json"))
    assert all(old[split] == new[split] for split in ("train", "validation", "test"))
    assert summary["carried"]["calls"] == 104
    assert summary["calls"] == len(server.requests) <= 300 - 104
    assert summary["reused"]["calls"] >= 60 and not first_answers & {request.key for request in server.requests}


def test_its_ledger_holds_the_bill_and_every_answer(run):
    summary, path = read(run / "summary.json"), run / "ledger.sqlite"
    with closing(sqlite3.connect(path)) as database:
        keys = [key for (key,) in database.execute("SELECT key FROM replies")]
    with closing(Ledger(path)) as ledger:
        assert ledger.total("paid").calls == len(keys) == summary["calls"]
        assert sum(ledger.reply(key).bill.usd for key in keys) == pytest.approx(summary["usd"])
    # With no summary, the report has only the events and the ledger to go by.
    (run / "summary.json").unlink()
    assert f"So far it has taken {summary['calls']} calls" in evaltune.build_report(run).read_text()


@pytest.mark.parametrize("command", [evaltune.build_report, evaltune.apply, evaltune.canary])
def test_a_newer_format_is_refused_by_name(run, command):
    (run / "run.json").write_text(json.dumps(read(run / "run.json") | {"format": 3}))
    with pytest.raises(InputError, match=f"{run.name} has format 3, and this evaltune reads up to 2"):
        command(run)


@pytest.mark.parametrize("content", ["", "{", "[]", "null", "{}", '{"format": "1"}', '{"format": 1}'])
@pytest.mark.parametrize("name", ["run.json", "summary.json", "events.jsonl", "pairs.jsonl"])
def test_a_damaged_file_is_named(run, name, content):
    (run / name).write_text(content + "\n")
    more = {"run.json": [evaltune.apply, evaltune.canary], "summary.json": [evaltune.apply]}
    for command in [evaltune.build_report, *more.get(name, [])]:
        with pytest.raises(InputError, match=f"{name} is damaged"):
            command(run)


@pytest.mark.parametrize("name", ["run.json", "summary.json"])
def test_no_missing_key_gives_a_traceback(run, name):
    whole, refused = read(run / name), set()
    for key in whole:
        (run / name).write_text(json.dumps({k: value for k, value in whole.items() if k != key}))
        for command in (evaltune.build_report, partial(evaltune.apply, approve=lambda change: False)):
            try:
                command(run)
            except InputError as error:
                assert key in str(error)
                refused.add(key)
    assert refused & {"format", "verdict"}


def test_a_damaged_ledger_is_not_reported_as_nothing_spent(run):
    (run / "summary.json").unlink()
    (run / "ledger.sqlite").write_text("no database" * 100)
    with pytest.raises(InputError, match=r"ledger\.sqlite is damaged"):
        evaltune.build_report(run)


@pytest.mark.parametrize("name", ["run.json", "events.jsonl", "trials.jsonl", "ledger.sqlite"])
def test_a_damaged_run_is_not_resumed_and_is_in_no_other_runs_way(server, name):
    path = project(server.url, 24, max_cycles=1, textual_phase={"max_trials": 1})
    folder = evaltune.optimize(path, workers=0).folder
    (folder / "summary.json").unlink()
    (folder / name).write_text("{}\n" * 100 if name == "ledger.sqlite" else "{}\n")
    server.requests.clear()
    with pytest.raises(InputError, match=f"{name} is damaged"):
        evaltune.optimize(path, workers=0)
    assert not server.requests
    assert evaltune.optimize(path, workers=0, fresh=True).folder != folder


def test_a_finished_run_writes_a_missing_best_yaml_again_and_names_a_missing_run_json(server):
    path = project(server.url, 60, max_cycles=1)
    result = evaltune.optimize(path, workers=0)
    moved = result.best.rename("tuned.yaml")
    assert evaltune.optimize(path, workers=0).best.read_bytes() == moved.read_bytes()
    (result.folder / "run.json").unlink()
    with pytest.raises(InputError, match=r"run\.json is damaged \(it is missing"):
        evaltune.optimize(path, workers=0)


def test_another_programs_run_json_makes_no_run_folder(run):
    Path("project/data").mkdir()
    for folder in ("project", "project/data"):
        Path(folder, "run.json").write_text('{"project": "theirs"}')
    shutil.copy(run / "best.yaml", "project")
    assert "Rule for refund" in evaltune.load("project/best.yaml").instructions
    assert evaltune.apply(run).applied
    shipped = set(project_files(Path("project")))
    assert Path("project/data/run.json") in shipped and run / "run.json" not in shipped
    with pytest.raises(InputError, match="is not a run folder"):
        evaltune.build_report("project")


def test_the_folder_above_a_run_is_refused_with_the_runs_name(run):
    with pytest.raises(InputError, match=f"is not a run folder. Give one such as {run}"):
        evaltune.build_report(run.parent)
