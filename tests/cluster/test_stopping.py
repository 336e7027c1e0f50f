"""`ray job stop` and a container's stop keep the answers that arrive within their grace."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import pytest
import yaml

import evaltune
from tests.cluster.machines import HEAD_IP, RAY, Machines, require, wait_until
from tests.support.command import EVALTUNE
from tests.support.evals import project, right
from tests.support.router import KEY
from tests.support.server import ModelServer

DEPLOY = Path(__file__).parents[2] / "deploy"
PATH = f"{Path(EVALTUNE).parent}:{os.environ['PATH']}"


class Held:
    """A handler whose answers wait for `release`."""

    due = float("inf")

    def release(self, after=0):
        self.due = time.monotonic() + after

    async def __call__(self, request):
        while time.monotonic() < self.due:
            await asyncio.sleep(0.02)
        return right(request)


def test_ray_job_stop_keeps_slow_answers_under_the_grace_that_the_rayjob_sets(tmp_path):
    head = yaml.safe_load((DEPLOY / "kuberay/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]["headGroupSpec"]
    settings = {entry["name"]: entry["value"] for entry in head["template"]["spec"]["containers"][0].get("env", [])}
    held = Held()
    with Machines(hidden=[tmp_path], dashboard=True) as machines:
        machines.add_node(env={"ROUTER_KEY": KEY})
        machines.head.wait()

        def job(verb, *arguments):
            command = machines.on_head([RAY, "job", verb, "--address=http://127.0.0.1:8265", *arguments])
            subprocess.run(command, check=True)

        def ask(field):
            token = {"Authorization": f"Bearer {machines.env['RAY_AUTH_TOKEN']}"}
            request = Request("http://127.0.0.1:8265/api/jobs/slow" + "/logs" * (field == "logs"), headers=token)
            with build_opener(ProxyHandler({})).open(request) as reply:
                return json.load(reply)[field]

        with machines.on_head_network(), ModelServer(held, host=HEAD_IP) as provider:
            path = Path(project(provider.url, 20)).resolve()
            command = [EVALTUNE, "eval", path, "-o", tmp_path / "out"]
            environment = json.dumps({"env_vars": settings})
            job("submit", "--no-wait", "--submission-id=slow", f"--runtime-env-json={environment}", "--", *command)
            wait_until(lambda: provider.in_flight == 16 or ask("status") == "FAILED")
            assert provider.in_flight == 16, ask("logs")
            job("stop", "--no-wait", "slow")
            wait_until(lambda: "Waiting for 16 calls in flight" in ask("logs"), 30)
            # Past Ray's own 3 s, and the 10 s that a grader gets.
            held.release(after=11)
            wait_until(lambda: ask("status") == "STOPPED")
            held.release()
            resumed = evaltune.evaluate(path, workers=0, output_dir=tmp_path / "out")
    assert resumed.calls == len(provider.requests) == 20


def test_under_rays_default_grace_the_stop_and_the_resume_say_what_is_lost(server):
    server.handler = held = Held()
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
    server.handler = held = Held()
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
    server.handler = held = Held()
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
