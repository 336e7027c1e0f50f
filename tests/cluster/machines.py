"""Real Ray nodes on one computer, each in namespaces of its own. Needs root and iproute2.

The nodes reach each other and nothing else. The head has no CPU, so all workers run on other nodes, and
those see an empty directory in place of each `hidden` one.

    with Machines(hidden=[tmp_path]) as machines:
        machines.add_node(env={"OPENAI_API_KEY": "..."})
        machines.head.wait()
        with machines.on_head_network():
            server = ...  # listens on HEAD_IP, where every node reaches it
        subprocess.run(machines.on_head(["evaltune", "run", "agent.yaml", "--address", "auto"]))
"""

import contextlib
import ctypes
import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

HEAD_IP = "10.213.0.1"
ADDRESS = f"{HEAD_IP}:6379"
RAY = str(Path(sys.executable).with_name("ray"))


def require(available, reason):
    if not available:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


class Node:
    def __init__(self, name, setup, ray_start, env, log):
        self.name, self.log = name, log
        # The shell holds the namespaces. If the tests are killed, its input closes and it ends its group.
        script = f"set -e; hostname {name}; ip link set lo up; {setup}; echo; read go; {ray_start} >{log} 2>&1 &"
        self._shell = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", f"{script} cat; kill -9 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=env,
            cwd="/",
            start_new_session=True,
        )
        assert self._shell.stdout.readline(), f"cannot set up the namespaces of {name}"
        self.pid = self._shell.pid
        self.network = f"/proc/{self.pid}/ns/net"
        self._network_id = os.readlink(self.network)
        self._hold = os.open(self.network, os.O_RDONLY)  # While it is open, no other namespace gets that id.

    def ip(self, *commands):
        for command in commands:
            subprocess.run(["nsenter", f"--net={self.network}", "ip", *command.split()], check=True)

    def start(self):
        self._shell.stdin.write(b"\n")
        self._shell.stdin.flush()

    def wait(self):
        wait_until(lambda: self.log.exists() and "Ray runtime started" in self.log.read_text())

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process.pid != os.getpid() and os.readlink(f"/proc/{process.pid}/ns/net") == self._network_id:
                    found.append(process)
        return found

    def workers(self, kind="EvaltuneWorker"):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if kind in "".join(process.cmdline()[:1]):
                    found.append(process)
        return found

    def kill(self):
        if self._shell.returncode is None:
            with open(self._hold), self._shell:
                while processes := self.processes():
                    for process in processes:
                        with contextlib.suppress(psutil.Error):
                            process.kill()
                    time.sleep(0.05)


class Machines:
    """With `start=False` the head has no Ray, for a test that starts its own there."""

    def __init__(self, hidden, *, dashboard=False, start=True):
        self._hidden, self._dashboard, self._start = list(hidden), dashboard, start
        self.nodes = []

    def __enter__(self):
        usable = all(map(shutil.which, ["unshare", "nsenter", "ip"]))
        require(usable and subprocess.run(["unshare", "--net", "true"]).returncode == 0, "needs network namespaces")
        self._scratch = Path(tempfile.mkdtemp(prefix="nodes", dir="/tmp"))
        home, self._temp = self._scratch / "home", self._scratch / "t"
        home.mkdir()
        self._temp.mkdir()
        # Without this file and these settings, Ray asks cloud metadata addresses and reports to its makers.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {
            "HOME": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_TMPDIR": str(self._temp),
            # Under `uv run`, Ray's own daemons would try to upload their working directory.
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
        }
        if path := os.environ.get("PYTHONPATH"):  # It may hold another version of Ray.
            self.env["PYTHONPATH"] = path
        bridge = f"ip link add lan type bridge; ip addr add {HEAD_IP}/24 dev lan; ip link set lan up"
        options = f"--head --node-ip-address={HEAD_IP} --num-cpus=0 --include-dashboard={self._dashboard}"
        self.head = self._node("head", bridge, options, {})
        if self._start:
            self.head.start()
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def add_node(self, cpus=1, env=None, *, wait=True):
        number = len(self.nodes) + 1
        address = f"{HEAD_IP[:-1]}{number}"
        mounts = [f"mount -t tmpfs none {shlex.quote(str(path))}" for path in [*self._hidden, self._temp]]
        options = f"--address={ADDRESS} --node-ip-address={address} --num-cpus={cpus}"
        node = self._node(f"node{number}", "; ".join(mounts), options, env or {})
        self.head.ip(f"link add {node.name} type veth peer name eth0 netns {node.pid}")
        self.head.ip(f"link set {node.name} master lan up")
        node.ip(f"addr add {address}/24 dev eth0", "link set eth0 up")
        node.start()
        if wait:
            node.wait()
        return node

    def ask(self, expression):
        """The value of a Python expression, for a driver on the head that has imported `ray`."""
        code = f"import json, ray; ray.init('auto'); print('=', json.dumps({expression}))"
        said = subprocess.run(self.on_head([sys.executable, "-c", code]), capture_output=True, text=True)
        assert said.returncode == 0, said.stderr
        return next(json.loads(line[2:]) for line in said.stdout.splitlines() if line.startswith("= "))

    def on_head(self, command):
        """`command`, made to run on the head with the cluster's token. It keeps its process id."""
        settings = [f"{name}={value}" for name, value in self.env.items()]
        return ["nsenter", f"--net={self.head.network}", "env", *settings, *map(str, command)]

    @contextlib.contextmanager
    def on_head_network(self):
        """Sockets, threads and processes that this thread makes in the block belong to the head's network."""
        libc = ctypes.CDLL(None)
        with open("/proc/thread-self/ns/net") as ours, open(self.head.network) as heads:
            assert libc.setns(heads.fileno(), 0) == 0
            try:
                yield
            finally:
                assert libc.setns(ours.fileno(), 0) == 0

    def _node(self, name, setup, options, env):
        ray_start = f"{RAY} start --block --disable-usage-stats --object-store-memory=100000000 {options}"
        env = {"PATH": f"{Path(RAY).parent}:{os.environ['PATH']}", "PYTHONUNBUFFERED": "1", **self.env, **env}
        node = Node(name, setup, ray_start, {**env, "TMPDIR": str(self._temp)}, self._scratch / f"{name}.log")
        self.nodes.append(node)
        return node
