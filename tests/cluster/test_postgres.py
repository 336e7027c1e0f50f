"""Studies through the command, on a PostgreSQL that these tests start and stop."""

import json
import shutil
import subprocess
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState

from tests.cluster.machines import require
from tests.support.command import cli, outcome_of, rows, run_folders, start
from tests.support.router import HEAT, TEXT, agent, router, write_project

SCRIPT = Path(__file__).parents[2] / ".ci/postgres"
SEARCH = {"axes": HEAT, "max_cycles": 1, "numeric_phase": {"max_trials": 4}}


def control(*arguments):
    return subprocess.run([SCRIPT, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


@pytest.fixture
def url(monkeypatch):
    require(Path("/usr/lib/postgresql").exists(), "needs PostgreSQL; .ci/postgres installs it")
    monkeypatch.setenv("EVALTUNE_STORAGE", url := control())
    yield url
    control("stop", url)


def project(server, folder="one", max_outage=120, **search):
    file = agent(server.url, top={"execution": {"max_outage": max_outage}}, **SEARCH | search)
    return write_project(Path(folder), file, 60)


def assert_clean(said, url):
    password = url.rpartition("@")[0].rpartition(":")[2]
    assert "Traceback" not in said and password not in said, said
    assert not any(password.encode() in file.read_bytes() for file in Path().rglob("*") if file.is_file())


def stop_in_the_first_trial(server, url):
    def handler(request):
        if request.body["temperature"] != 0.9:
            server.handler = router
            control("down", url)
        return router(request)

    server.handler = handler


def test_runs_of_one_agent_all_finish_and_each_leaves_a_readable_study(server, url):
    search = {"axes": TEXT | HEAT, "max_cycles": 2, "textual_phase": {"max_trials": 1}}
    one, copy = project(server, **search), project(server, "copy", **search)
    runs = [
        start("run", path.name, "--workers", 0, "-o", output, cwd=path.parent)
        for path, output in ((one, "a"), (one, "b"), (copy, "a"))
    ]
    for run in runs:
        assert_clean(said := "".join(run.communicate()), url)
        assert run.returncode == 0, said

    [folder] = run_folders("one/a")
    numeric = [row for row in rows(folder / "trials.jsonl") if row["phase"] == "numeric"]
    names = optuna.get_all_study_names(url)
    assert len(names) == 3 and {row["cycle"] for row in numeric} == {0, 1}
    for name in names:
        study = optuna.load_study(study_name=name, storage=url)
        assert name.startswith(f"router/{folder.name}/") and study.metric_names == ["loss"]
        # Both cycles are in one study, and the second tries no point of the first again.
        tried = [trial for trial in study.trials if trial.user_attrs["evaltune"]["outcome"] != "start"]
        assert len({json.dumps(trial.params) for trial in tried}) == len(numeric)
        for trial, row in zip(tried, numeric, strict=True):
            assert trial.params == row["params"]
            assert [trial.value, trial.user_attrs["loss"]] == pytest.approx([row["loss"]] * 2)
            assert max(trial.intermediate_values) == row["cases"]
            assert trial.state == (TrialState.COMPLETE if row["outcome"] == "lead" else TrialState.PRUNED)
        assert {trial.state for trial in tried} == {TrialState.COMPLETE, TrialState.PRUNED}
        assert max(len(trial.intermediate_values) for trial in tried) > 1


def test_a_run_waits_for_a_database_that_is_down_at_the_start_and_again_later(server, url):
    control("down", url)
    with start("run", project(server), "--workers", 1) as run:
        said = ""
        for outage in range(2):
            while said.count("Waiting for it") <= outage and (line := run.stderr.readline()):
                said += line
            if not outage:
                assert not server.requests
                stop_in_the_first_trial(server, url)
            control("up", url)
        said += run.stderr.read()
    assert_clean(said, url)
    assert run.returncode == 0 and said.count("Cannot use the study storage") == 2, said
    [folder] = run_folders()
    assert len(server.requests) == json.loads((folder / "summary.json").read_text())["calls"]


def test_a_longer_outage_stops_the_run_and_the_resume_pays_nothing_twice(server, url, monkeypatch):
    path = project(server, max_outage=1)
    assert cli("run", path, "--workers", 0, "-o", "calm").returncode == 0
    calls = len(server.requests)
    stop_in_the_first_trial(server, url)
    # First it goes down in mid-run, and then it is down at the start.
    for workers in (1, 0):
        stopped = cli("run", path, "--workers", workers)
        assert_clean(said := " ".join((stopped.stdout + stopped.stderr).split()), url)
        assert stopped.returncode == 1 and "down for 1 s" in said and "the same command resumes" in said, said
    control("up", url)
    shutil.copytree("results/optimizer", "copied")
    assert cli("run", path, "--workers", 0).returncode == 0
    assert len(server.requests) == 2 * calls
    assert outcome_of(*run_folders()) == outcome_of(*run_folders("calm"))

    # A copy of the stopped run has a study of its own.
    assert cli("run", path, "--workers", 0, "-o", "copied").returncode == 0
    assert len(optuna.get_all_study_names(url)) == 3
    server.requests.clear()

    # A wrong password is the user's mistake, and is not waited for.
    monkeypatch.setenv("EVALTUNE_STORAGE", url.replace("@", "wrong@"))
    refused = cli("run", path, "--workers", 0, "-o", "refused")
    assert_clean(refused.stderr, url)
    assert (refused.returncode, len(server.requests)) == (2, 0)
