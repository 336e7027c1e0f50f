"""Two users on one real Ray cluster."""

import subprocess
import time
from contextlib import ExitStack

from tests.cluster.driver import Driver
from tests.cluster.machines import HEAD_IP, Machines, wait_until
from tests.support.command import EVALTUNE
from tests.support.evals import right
from tests.support.router import KEY, agent, write_project
from tests.support.server import ModelServer, Say

NODES_ASKED_FOR = "[len(g['bundles']) for g in ray.util.placement_group_table().values() if g['state'] == 'PENDING']"


def test_two_runs_get_workers_on_every_node_and_divide_a_limit(tmp_path):
    def nodes_of(driver, jobs):
        return sorted(driver.run()["name"].partition("-")[0] for _ in range(jobs))

    def share(driver, state, tokens=0.0, key="one"):
        return driver.run(usage={key: (state, tokens)})[key]

    with Machines(hidden=[tmp_path]) as machines, ExitStack() as stack:
        machines.add_node(cpus=2)
        machines.head.wait()
        first, second = (
            stack.enter_context(Driver(tmp_path, wrap=machines.on_head, address="auto", workers=workers))
            for workers in (None, 3)
        )
        assert first.next() == second.next() == {"open": 2}
        # No CPU is reserved, and the autoscaler is asked for a second node, for the worker that is missing.
        assert machines.ask(f"[ray.available_resources()['CPU'], {NODES_ASKED_FOR}]") == [2, [2]]

        machines.add_node(cpus=2, wait=False)
        first.wait_for_note("4 at work"), second.wait_for_note("3 at work")
        assert nodes_of(first, 4) == ["node2", "node2", "node3", "node3"]
        assert nodes_of(second, 3) == ["node2", "node2", "node3"]
        assert machines.ask(f"[ray.available_resources()['CPU'], {NODES_ASKED_FOR}]") == [4, []]

        assert share(first, "busy") == share(second, "busy", key="another") == 1
        # The newcomer gets its half only once the other has been told to give it up.
        assert [share(second, "busy"), share(first, "busy"), share(second, "busy")] == [0, 0.5, 0.5]
        assert [share(first, "idle"), share(second, "busy")] == [0, 1]
        assert [share(second, "ended"), share(first, "idle")] == [0, 1]
        # Tokens that a run has used count for a minute, even if it has ended.
        assert [share(first, "ended", tokens=0.75), share(second, "busy")] == [0, 0.25]


def test_a_stated_rate_holds_across_drivers_and_returns_when_one_is_killed(tmp_path):
    def start(name, api_key, **limit):
        file = agent(provider.url, top={"execution": {"rate_limits": {"*": limit or {"requests_per_minute": 600}}}})
        file["model"]["api_key"], file["instructions"] = api_key, {"inline": name}
        command = [EVALTUNE, "eval", write_project(tmp_path / name, file, 3000), "--address", "auto", "-o", name]
        driver = stack.enter_context(subprocess.Popen(machines.on_head(command)))
        stack.callback(driver.kill)
        wait_until(lambda: arrivals(name))
        return driver

    def arrivals(name=""):
        return [request.arrived for request in provider.requests if name in request.system]

    def most_in(seconds, times):
        return max((sum(first <= other < first + seconds for other in times) for first in times), default=0)

    # The drivers know the key by different names, and only the node has it.
    with Machines(hidden=[tmp_path]) as machines, ExitStack() as stack:
        node = machines.add_node(env={"ANNAS": f"node-{KEY}", "BENS": f"node-{KEY}"})
        machines.head.wait()
        with machines.on_head_network():
            provider = stack.enter_context(ModelServer(right, host=HEAD_IP))
        anna, ben = start("anna", "${ANNAS}"), start("ben", "${BENS}")
        before = len(arrivals("anna"))
        wait_until(lambda: min(len(arrivals("anna")) - before, len(arrivals("ben"))) >= 35)
        joined = arrivals("ben")[0]
        shared = [arrived for arrived in arrivals() if arrived >= joined]
        # Two drivers on their own would send 20 a second, and so 35 too many. A busy machine holds a few back.
        assert len(shared) <= 10 * (shared[-1] - shared[0]) + 20

        anna.kill()
        before = len(arrivals("ben"))
        wait_until(lambda: most_in(2, arrivals("ben")[before:]) >= 18)
        ben.terminate(), ben.wait()
        wait_until(lambda: not any(each.workers("Evaltune") for each in (machines.head, node)))
        assert machines.ask("ray.util.list_named_actors(all_namespaces=True)") == []

        # The first to come uses up a minute's tokens at once, so the second gets only the call that any run may make.
        provider.handler = lambda request: Say(right(request), usage=(990, 0, 0, 10))
        start("cleo", "${ANNAS}", tokens_per_minute=40_000)
        wait_until(lambda: len(arrivals("cleo")) >= 35)
        start("dan", "${BENS}", tokens_per_minute=40_000)
        time.sleep(3)
        # With half of the limit it would make 20.
        assert sum(arrived < arrivals("cleo")[0] + 59 for arrived in arrivals("dan")) <= 5
