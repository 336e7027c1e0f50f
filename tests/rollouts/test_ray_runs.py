"""`evaltune run` on embedded Ray."""

import asyncio
import itertools
import json
import os
import signal

import optuna
import psutil
import pytest
from optuna.storages.journal import JournalFileBackend

import evaltune
from tests.support.command import cli, outcome_of, run_folders, start, wait_until
from tests.support.evals import project
from tests.support.router import DEMOS, HEAT, KEY, TEXT, chance, router
from tests.support.server import Say

SHORT = {"max_cycles": 1, "numeric_phase": {"max_trials": 4}, "textual_phase": {"max_trials": 3}}


def out_of_order(request):
    reply = router(request)
    return Say(reply if isinstance(reply, str) else json.dumps(reply), delay=0.05 * chance(request.arrived))


def test_the_number_of_workers_changes_nothing_and_actors_share_a_study(server):
    server.handler = out_of_order
    path = project(server.url, 60, axes=TEXT | HEAT | DEMOS, **SHORT)
    alone = evaltune.optimize(path, workers=0)
    assert alone.patch
    for workers in (1, 4):
        # A cold start has another hash seed.
        done = cli("run", path, "--workers", workers, "-o", f"on-{workers}", cold=workers == 1)
        assert done.returncode == 0 and KEY not in done.stdout + done.stderr, done.stderr
        [folder] = run_folders(f"on-{workers}")
        assert (folder.name, outcome_of(folder)) == (alone.folder.name, outcome_of(alone.folder))
    assert len(server.requests) == 3 * alone.summary["calls"]

    storage = optuna.storages.JournalStorage(JournalFileBackend(str(folder / "optuna.journal")))
    [name] = optuna.get_all_study_names(storage)
    trials = optuna.load_study(study_name=name, storage=storage).trials
    assert len({json.dumps(trial.params) for trial in trials}) == len(trials)
    shares = [
        (trial.number, worker, share)
        for trial in trials
        for worker, share in trial.user_attrs.items()
        if worker.startswith("worker:")
    ]
    assert any(
        a[0] != b[0] and a[1] != b[1] and max(a[2]["start"], b[2]["start"]) < min(a[2]["end"], b[2]["end"])
        for a, b in itertools.combinations(shares, 2)
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_stops_the_run_resumably_with_ray_gone_and_answers_kept(server, number):
    held, signalled = [], False

    async def handler(request):
        if len(server.requests) > 20 and not signalled:
            held.append(request)
            while not signalled:
                await asyncio.sleep(0.01)
            await asyncio.sleep(1)
        return router(request)

    server.handler = handler
    path = project(server.url, 60, axes=TEXT | HEAT, **SHORT)
    with start("run", path, "--workers", 1) as process:
        wait_until(lambda: held or process.poll() is not None)
        assert held, process.stderr.read()
        ray = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        signalled = True
        errors = process.communicate()[1]
    assert process.returncode == 130 and "resumes" in errors and "Traceback" not in errors, errors
    assert ray and not [each for each in ray if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    summary = evaltune.optimize(path, workers=0).summary
    assert (summary["calls"], summary["unconfirmed"]["calls"]) == (len(server.requests), 0)
