"""A container's stop keeps the answers that arrive within its grace. test_guide.py has `ray job stop`."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import evaltune
from tests.cluster.machines import require, wait_until
from tests.support.command import EVALTUNE
from tests.support.evals import project, right
from tests.support.held import Held

DEPLOY = Path(__file__).parents[2] / "deploy"
PATH = f"{Path(EVALTUNE).parent}:{os.environ['PATH']}"


def test_under_rays_default_grace_the_stop_and_the_resume_say_what_is_lost(server):
    server.handler = held = Held(right)
    path, events = project(server.url, 20), []
    in_a_job = os.environ | {"RAY_JOB_CONFIG_JSON_ENV_VAR": "{}"}
    command = [EVALTUNE, "eval", path, "--workers", "0"]
    with subprocess.Popen(command, env=in_a_job, stderr=subprocess.PIPE, text=True) as driver:
        wait_until(lambda: server.in_flight == 16)
        driver.terminate()
        said = next((line for line in driver.stderr if "Waiting" in line), "")
        driver.kill()
    assert "16 calls" in said and "after 3 s" in said and "RAY_JOB_STOP_WAIT_TIME_S=150" in said
    held.release()
    evaltune.evaluate(path, workers=0, on_event=events.append)
    assert any("16 calls were in flight" in event.data["message"] for event in events if event.name == "notice")


@pytest.fixture
def container():
    """As in a container, evaltune-drain sees no process but those that this command starts."""
    command = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    require(subprocess.run([*command, "true"]).returncode == 0, "needs process namespaces")
    return command


def test_a_container_stops_its_driver_before_ray(server, container):
    server.handler = held = Held(right)
    path = project(server.url, 20)
    # The shell stands for `ray start`: when it ends, so does all else.
    node = ["sh", "-c", '"$@" & exec sleep 600', "sh", EVALTUNE, "eval", path, "--workers", "0"]
    with subprocess.Popen([*container, sys.executable, DEPLOY / "drain.py", *node], stderr=subprocess.PIPE) as outer:
        try:
            wait_until(lambda: server.in_flight == 16)
            psutil.Process(outer.pid).children()[0].send_signal(signal.SIGTERM)
            assert any(b"Waiting for 16 calls" in line for line in outer.stderr)
            held.release(after=0.5)
            outer.wait(60)
        finally:
            outer.kill()
    assert evaltune.evaluate(path, workers=0).calls == len(server.requests) == 20


@pytest.mark.parametrize(("cause", "code"), [("eviction", 143), ("stop", 0)])
def test_the_rayjob_asks_for_a_retry_after_an_eviction_but_not_after_a_stop(server, container, cause, code):
    server.handler = held = Held(right)
    path = project(server.url, 20)
    job = [DEPLOY / "evaltune-job", "eval", path, "--workers", "0"]
    pod = ["sh", "-c", '"$@" & read hook; eval "$hook"; wait $!', "sh", *job]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*container, *pod], env=os.environ | {"PATH": PATH}, **pipes) as outer:
        try:
            wait_until(lambda: server.in_flight == 16)
            if cause == "eviction":
                print(shlex.join([sys.executable, str(DEPLOY / "drain.py")]), file=outer.stdin)
            else:
                psutil.Process(outer.pid).children()[0].children()[0].children()[0].terminate()
            outer.stdin.close()
            assert any("Waiting for 16 calls" in line for line in outer.stderr)
            held.release()
            assert outer.wait(60) == code
        finally:
            outer.kill()
    assert evaltune.evaluate(path, workers=0).calls == len(server.requests) == 20


def test_the_rayjob_fails_on_bad_input():
    assert subprocess.run([DEPLOY / "evaltune-job", "run", "missing.yaml"], env={"PATH": PATH}).returncode == 2
