"""The command on real nodes that cannot see the project, while calls fail and nodes die."""

import asyncio
import itertools
import json
import subprocess
import sys

import evaltune
from tests.cluster.machines import HEAD_IP, Machines, wait_until
from tests.support.command import EVALTUNE, rows, run_folders
from tests.support.router import HEAT, KEY, TEXT, agent, router, write_project
from tests.support.server import CUT, Fail, ModelServer, Say
from tests.support.timing import Dice
from tests.support.tools import results

NOTEBOOK = """
import sys, ray, evaltune
from evaltune.gateway import fleet

def setup(members, variables, secrets, real=fleet.Setup):
    assert not any(variables), "values from .env would travel to the nodes"
    return real(members, variables, secrets)

fleet.Setup = setup
ray.init("auto")
evaltune.optimize(sys.argv[1])
"""
GRADER = """
from pathlib import Path

def exact(ctx):
    return ctx.agent_response == ctx.ground_truth and Path("ignored/weights.txt").read_text() == "1"
"""


def test_refusals_cuts_and_dying_machines_change_nothing(tmp_path, server):
    def project(folder, url):
        metrics = [{"type": "code", "grader": "grading:exact"}]
        limits = {"max_cycles": 1, "numeric_phase": {"max_trials": 4}, "textual_phase": {"max_trials": 2}}
        path = write_project(folder, agent(url, metrics=metrics, axes=TEXT | HEAT, **limits), 60)
        (folder / "grading.py").write_text(GRADER)
        (folder / ".gitignore").write_text("ignored/\n")
        (folder / "ignored").mkdir()
        (folder / "ignored/weights.txt").write_text("1")
        return path

    calm = evaltune.optimize(project(tmp_path / "calm", server.url), workers=0, output_dir=tmp_path / "calm/out")
    numbers, dice = itertools.count(), Dice()

    def stormy(request):
        number = next(numbers)
        if number == 60:
            nodes[0].workers()[0].kill()
        if number == 130:
            nodes[1].kill()
        if (roll := dice.roll(request.key)) < 0.2:
            return (Fail(429), Fail(529), CUT)[int(roll * 15)]
        return router(request)

    with Machines(hidden=[tmp_path]) as machines:
        nodes = [machines.add_node(env={"ROUTER_KEY": f"node-{KEY}"}, wait=False) for _ in range(2)]
        for node in (machines.head, *nodes):
            node.wait()
        with machines.on_head_network(), ModelServer(stormy, host=HEAD_IP) as provider:
            # As from a notebook, which has joined the cluster itself and gives no address.
            command = [sys.executable, "-c", NOTEBOOK, project(tmp_path / "storm", provider.url)]
            finished = subprocess.run(machines.on_head(command), capture_output=True, text=True)

    assert finished.returncode == 0, finished.stderr
    assert len(provider.requests) > 130
    # The key came from each node's own environment, and not from the driver's .env.
    assert {request.headers["Authorization"] for request in provider.requests} == {f"Bearer node-{KEY}"}
    [folder] = run_folders()
    summary = json.loads((folder / "summary.json").read_text())
    for key in ("verdict", "patch", "candidate_patch", "losses"):
        assert summary[key] == calm.summary[key]
    assert rows(folder / "trials.jsonl") == rows(calm.folder / "trials.jsonl")
    assert summary["calls"] - summary["unconfirmed"]["calls"] == calm.summary["calls"]


def test_a_node_lost_in_mid_rollout_repeats_only_the_calls_in_flight(tmp_path, server):
    def two_turns(request):
        if not results(request):
            return Say(tools=(("look_up", {"ticket": request.input}),))
        return results(request)[0]

    def project(folder, url):
        tool = {"name": "look_up", "type": "function", "file": "desk.py", "function": "look_up", "description": "Topic"}
        path = write_project(folder, agent(url, top={"tools": [tool]}), 12)
        (folder / "desk.py").write_text("def look_up(ticket: str):\n    return ticket.split()[-1][:6].strip('.')\n")
        return path

    server.handler = two_turns
    expected = evaltune.evaluate(project(tmp_path / "calm", server.url), workers=0)
    assert 0 < expected.loss < 1 and len(server.requests) == 24
    held, released = [], []

    async def second_turns_wait(request):
        if results(request) and not released:
            held.append(request)
            while not released:
                await asyncio.sleep(0.02)
        return two_turns(request)

    with Machines(hidden=[tmp_path]) as machines:
        nodes = [machines.add_node(env={"ROUTER_KEY": KEY}, wait=False) for _ in range(2)]
        for node in (machines.head, *nodes):
            node.wait()
        with machines.on_head_network(), ModelServer(second_turns_wait, host=HEAD_IP) as provider:
            command = [EVALTUNE, "eval", project(tmp_path / "lost", provider.url), "--address", "auto", "--json"]
            with subprocess.Popen(machines.on_head(command), stdout=subprocess.PIPE) as driver:
                wait_until(lambda: len(held) == 12 or driver.poll() is not None)
                nodes[0].kill()
                wait_until(lambda: len(provider.requests) > 24 or driver.poll() is not None)
                released.append(True)
                result = json.loads(driver.communicate()[0])

    assert result["loss"] == expected.loss
    # The nodes had six rollouts each. No first turn is asked again, and no second turn of the node that lived.
    assert [bool(results(request)) for request in provider.requests[24:]] == [True] * 6
    assert len({request.key for request in provider.requests[24:]}) == 6
