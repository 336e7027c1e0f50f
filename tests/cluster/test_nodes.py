"""A joined cluster, whose nodes share neither a network stack nor the driver's files."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster import driver as program
from tests.cluster.driver import Driver
from tests.cluster.machines import ADDRESS, RAY, Machines, wait_until


@pytest.fixture
def machines(tmp_path):
    with Machines(hidden=[tmp_path]) as machines:
        yield machines


def test_a_run_on_nodes_that_come_and_go(machines, tmp_path):
    first = machines.add_node(cpus=2, env={"KEY": "1"})
    machines.head.wait()
    files = {"app.py": "code", "data/ignored.csv": "a,b", ".gitignore": "data/"}
    (tmp_path / "data").mkdir()
    for name, text in {**files, ".env": "KEY=1"}.items():
        (tmp_path / name).write_text(text)

    def start(**options):
        return Driver(tmp_path, wrap=machines.on_head, address="auto", files=list(files), **options)

    with start(needs="ONLY_HERE", workers=1, env={"ONLY_HERE": "1"}) as driver:
        assert driver.next() == {"error": "The worker on node2 cannot start. ONLY_HERE is not set."}

    with start(needs="KEY") as driver:
        assert driver.next() == {"open": 2}
        seen = driver.run(sees=str(tmp_path / "app.py"))
        assert (seen["files"], seen["remote"], seen["sees"]) == (files, True, False)

        second = machines.add_node(env={"KEY": "1"}, wait=False)
        driver.wait_for_note("Worker node3")
        assert {driver.run()["name"].partition("-")[0] for _ in range(4)} == {"node2", "node3"}

        disks = [Path(f"/proc/{node.pid}/root{tmp_path}") for node in (first, second)]
        for number in range(3):
            driver.send(touch=f"{tmp_path}/started{number}", until=f"{tmp_path}/go")
        wait_until(lambda: sum(len(list(disk.iterdir())) for disk in disks) == 3)
        first.kill()
        assert ["lost" in driver.next() for _ in range(2)] == [True, True]
        (disks[1] / "go").touch()
        assert driver.next()["done"]["name"].startswith("node3")
        assert driver.run()["name"].startswith("node3")

        assert second.workers()
        driver.process.kill()
        wait_until(lambda: not second.workers())


def test_a_submitted_job_runs_and_a_stranger_is_told_how_to_join(tmp_path):
    with Machines(hidden=[tmp_path], dashboard=True) as machines:
        node = machines.add_node()
        machines.head.wait()
        # A machine that reaches the head, but has none of Ray's sockets.
        hide = f'mount -t tmpfs none {machines.env["RAY_TMPDIR"]} && exec "$@"'
        stranger = machines.on_head(["unshare", "--mount", "sh", "-c", hide, "sh"])
        with Driver(tmp_path, wrap=lambda command: stranger + command, address=ADDRESS) as driver:
            assert f"ray start --address={ADDRESS} --num-cpus=0" in driver.next()["error"]

        (tmp_path / "app.py").write_text("code")
        command = shlex.join([sys.executable, "-P", program.__file__, json.dumps({"files": ["app.py"]})])
        submit = [RAY, "job", "submit", "--address=http://127.0.0.1:8265", f"--working-dir={tmp_path}", "--"]
        job = machines.on_head([*submit, "sh", "-c", f"echo {{}} | {command}"])
        finished = subprocess.run(job, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stdout + finished.stderr
        lines = finished.stdout.splitlines()
        seen = next(json.loads(line)["done"] for line in lines if line.startswith('{"done"'))
        assert seen["name"].startswith(node.name) and seen["files"] == {"app.py": "code"}
