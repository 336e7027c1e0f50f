import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from asyncio import sleep
from contextlib import suppress
from pathlib import Path

import numpy
import psutil
import pytest

import evaltune
from evaltune_cluster import link
from evaltune_cluster.actor import PREPARE, ActorRuntime, ActorSetup
from evaltune_cluster.channel import ERROR, REQUEST, RESPONSE
from evaltune_cluster.errors import ClusterError, NotStartedError, WorkerLostError
from evaltune_cluster.objects import from_store, pack, unpack
from evaltune_cluster.pool import Folder
from evaltune_cluster.start import open_pool
from tests.cluster.driver import Driver
from tests.cluster.machines import wait_until
from tests.support import evals
from tests.support.command import outcome_of, start
from tests.support.router import HEAT, router

pytestmark = pytest.mark.usefixtures("cold")

WATCHER = """
import sys

def note(address):
    with open({log!r}, "a") as log:
        print(address, file=log)

def watch(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        note(arguments[0])
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        note(arguments[1][0])

note("watching")
sys.addaudithook(watch)
"""


class Caller:
    """A worker whose jobs are coroutine functions."""

    def __init__(self, place):
        self.place = place

    async def prepare(self):
        return None

    async def run(self, job):
        return await unpack(job)(self.place)

    async def aclose(self):
        pass


class Keyless(Caller):
    async def prepare(self):
        return "The key is not set."


async def opened(workers, make_worker=Caller, address=None, notify=print):
    folders = {"project": Folder(Path("/project"), lambda: pytest.fail("nothing needs shipping"))}

    async def recipe(remote):
        assert not remote
        return make_worker

    async def serve(request, worker):
        if isinstance(request, Exception):
            raise request
        # Work that a request leads to can go to the worker that made it.
        return await pools[0].run(request, worker)

    pools = [
        await open_pool(recipe, serve, workers=workers, address=address, folders=folders, max_wait=60, notify=notify)
    ]
    return pools[0]


def nap(seconds, value=None):
    async def job(place):
        # Not `asyncio.sleep`: for a package that a function names, cloudpickle searches every module.
        await sleep(seconds)
        return os.getpid() if value is None else value

    return pack(job)


def each(things, look):
    """Ray's idle processes and passing files can go at any moment."""
    for thing in things:
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            yield look(thing)


def alive(processes):
    return any(each(processes, lambda p: p.is_running() and p.status() != psutil.STATUS_ZOMBIE))


def scratch_of(processes):
    command = next(filter(None, each(processes, lambda p: p.name() == "raylet" and p.cmdline())))
    return Path(next(part for part in command if part.startswith("--temp_dir=")).partition("=")[2])


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


async def keeps_the_contract(pool, tmp_path):
    async def where(place):
        return place.folders, place.remote

    async def cancellable(place):
        (tmp_path / "started").touch()
        try:
            await asyncio.sleep(600)
        finally:
            (tmp_path / "ended").touch()

    assert await pool.run(pack(where)) == ({"project": Path("/project")}, False)
    slow = asyncio.create_task(pool.run(pack(cancellable)))
    await until((tmp_path / "started").exists)
    assert await asyncio.gather(*(pool.run(nap(0.01, n)) for n in range(1000))) == list(range(1000))
    assert await pool.run(nap(0, "x" * 3_000_000)) == "x" * 3_000_000
    slow.cancel()
    await until((tmp_path / "ended").exists)

    async def ask(place):
        with pytest.raises(KeyError, match="the driver's"):
            await place.ask_driver(KeyError("the driver's"))
        return await place.ask_driver(nap(0)) == os.getpid()

    assert all(await asyncio.gather(*(pool.run(pack(ask)) for _ in range(20))))


def test_the_driver_alone_keeps_the_contract(tmp_path):
    async def main():
        await keeps_the_contract(await opened(0), tmp_path)
        with pytest.raises(ClusterError, match="The key is not set"):
            await opened(0, Keyless)

    asyncio.run(main())


def test_no_workers_means_no_ray_and_no_optuna():
    code = "import sys, evaltune.run.api; assert not {'ray', 'optuna'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_actors_keep_the_contract_and_are_replaced(tmp_path, monkeypatch, capfd):
    async def die(place):
        with (tmp_path / "deaths").open("a") as deaths:
            deaths.write("x")
        os._exit(1)

    async def freeze(place):
        os.kill(os.getpid(), signal.SIGSTOP)
        # Another thread may take the signal, and this one would answer before it is stopped.
        await asyncio.Event().wait()

    async def main():
        pool = await opened(2, notify=lambda _: None)
        try:
            await keeps_the_contract(pool, tmp_path)
            reference = await pool.store(pack(numpy.arange(10**6)))

            async def read(place):
                shared = unpack(await asyncio.to_thread(from_store, reference))
                return int(shared[-1]), shared.flags.writeable

            assert await pool.run(pack(read)) == (10**6 - 1, False)

            spared, lost = await asyncio.gather(pool.run(nap(0.5)), pool.run(pack(die)), return_exceptions=True)
            assert isinstance(spared, int) and isinstance(lost, WorkerLostError)
            await until(lambda: pool.size == 2)
            assert len({*await asyncio.gather(pool.run(nap(0.1)), pool.run(nap(0.1)))}) == 2
            assert (tmp_path / "deaths").read_text() == "x"

            with monkeypatch.context() as patch, pytest.raises(WorkerLostError, match="did not answer"):
                patch.setattr(link, "FROZEN_SECONDS", 3)
                await pool.run(pack(freeze))

            # A second pool shares this Ray, and leaves it up.
            with pytest.raises(ClusterError, match="The key is not set"):
                await opened(1, Keyless)
            assert await pool.run(nap(0, "fine")) == "fine"
            processes = set(psutil.Process().children(recursive=True)) - before
            return processes, scratch_of(processes)
        finally:
            await pool.aclose()

    def settings():
        return [os.environ.get(name) for name in ("HOME", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN")]

    before, environment = set(psutil.Process().children(recursive=True)), settings()
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    processes, scratch = asyncio.run(main())
    assert not alive(processes) and not scratch.exists()
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert settings() == environment
    assert capfd.readouterr().out == ""


def test_a_cancelled_start_leaves_nothing():
    async def main():
        opening = asyncio.create_task(opened(1))
        await until(lambda: set(psutil.Process().children()) - before)
        opening.cancel()
        with pytest.raises(asyncio.CancelledError):
            await opening

    before = set(psutil.Process().children(recursive=True))
    asyncio.run(main())
    wait_until(lambda: not set(psutil.Process().children(recursive=True)) - before)


def test_embedded_ray_is_private_survives_ctrl_c_and_ends_with_its_driver(tmp_path):
    project, home = tmp_path / "project", tmp_path / "home"
    project.mkdir()
    home.mkdir()
    (project / "cluster.py").write_text("raise SystemExit('the user has a file of this name')")
    # Every Python process of this Ray notes the addresses that it looks up or connects to.
    (tmp_path / "sitecustomize.py").write_text(WATCHER.format(log=str(tmp_path / "addresses")))
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with Driver(project, workers=1, env={"HOME": str(home), "SECRET": "sk-hunter2", "PYTHONPATH": path}) as driver:
        assert driver.next() == {"open": 1}
        driver.send(touch=str(tmp_path / "started"), until=str(tmp_path / "go"))
        wait_until((tmp_path / "started").exists)
        os.killpg(driver.process.pid, signal.SIGINT)
        driver.wait_for_note("interrupted")
        (tmp_path / "go").touch()
        assert driver.next()["done"]["home"] == str(home)

        me = psutil.Process(driver.process.pid)
        processes = me.children(recursive=True)
        connections = [c for found in each([me, *processes], psutil.Process.net_connections) for c in found]
        ends = {end.ip for c in connections for end in (c.laddr, c.raddr) if end}
        assert ends and ends <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        # The one that would call cloud metadata addresses.
        assert not any(each(processes, lambda p: "dashboard.py" in " ".join(p.cmdline())))
        scratch = scratch_of(processes)
        assert not any(each(scratch.rglob("*"), lambda f: f.is_file() and b"sk-hunter2" in f.read_bytes()))
        me.kill()
        wait_until(lambda: not alive(processes) and not scratch.exists())
    assert not list(home.iterdir())
    addresses = set((tmp_path / "addresses").read_text().split())
    assert "watching" in addresses and addresses <= {"watching", "127.0.0.1", "::1", "localhost", socket.gethostname()}


def test_a_whole_run_stops_on_sigterm_and_resumes(server):
    def stopping(request):
        if len(server.requests) == 30:
            first.terminate()
        return router(request)

    path = evals.project(server.url, 60, axes=HEAT, max_cycles=1, numeric_phase={"max_trials": 3})
    server.handler = stopping
    with start("run", path, "--workers", 1) as first:
        said = first.communicate()[1]
    # Ray's own handler would print the first.
    assert "SIGTERM received" not in said and first.returncode == 130, said
    resumed = evaltune.optimize(path, workers=1)
    assert len(server.requests) == resumed.summary["calls"]
    assert outcome_of(resumed.folder) == outcome_of(evaltune.optimize(path, workers=0, output_dir="alone").folder)


def test_an_address_that_cannot_be_joined_is_one_clear_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ClusterError, match=f"Cannot join the Ray cluster at {address}"):
            asyncio.run(opened(1, address=address))
    with pytest.raises(ClusterError, match="ray job submit"):
        asyncio.run(opened(1, address="ray://127.0.0.1:10001"))


def test_a_notebooks_own_ray_is_used_and_left_up(tmp_path):
    cell = """
import asyncio, os, ray
from tests.cluster.test_embedded import opened, pack

async def key(place):
    return os.environ["LATE_KEY"], place.remote, ray.get_runtime_context().gcs_address

async def main():
    pool = await opened(2, notify=lambda _: None)
    assert await pool.run(pack(key)) == ("set", False, ray.get_runtime_context().gcs_address)
    await pool.aclose()

ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=10**8)
os.environ["LATE_KEY"] = "set"
asyncio.run(main())
assert ray.is_initialized() and ray.get(ray.put(1)) == 1
"""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks cloud metadata addresses
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        private = {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        }
        root = Path(__file__).parents[2]
        subprocess.run([sys.executable, "-c", cell], env={**os.environ, **private}, cwd=root, check=True)


def test_a_worker_starts_no_job_that_its_driver_may_have_given_up():
    def exchange(number, job, heard):
        _, messages = host.exchange(number, heard, pickle.dumps([(REQUEST, number, job)]))
        while not messages:
            _, messages = host.exchange(number, heard, b"")
        [(kind, _, content)] = pickle.loads(messages)
        return kind, type(content) if kind == ERROR else content

    host = ActorRuntime("far", ActorSetup(pack(Caller), {}, ({}, os.getcwd()), lease=30, stuck_after=300), {})
    assert exchange(1, PREPARE, time.monotonic()) == (RESPONSE, None)
    assert exchange(2, nap(0, "ran"), time.monotonic() - 31) == (ERROR, NotStartedError)
    assert exchange(3, nap(0, "ran"), time.monotonic()) == (RESPONSE, "ran")
