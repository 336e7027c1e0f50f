"""The process's one connection to Ray, shared by its open pools.

Ray's control calls block, so they all run in order on one daemon thread. That keeps the driver's loop
free, keeps `ray.init` from taking over SIGTERM, and means no call can follow `ray.shutdown`, which
would make Ray start a default instance by itself.
"""

from __future__ import annotations

import asyncio
import contextlib
import faulthandler
import functools
import logging
import os
import queue
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from evaltune_cluster.errors import ClusterError

T = TypeVar("T")

# Ray reads these from the environment when it is imported, which may have happened already.
_DRIVER_CONSTANTS = {
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,  # it would take over SIGTERM
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,  # `uv run` would upload the working directory, `.env` and all
}
_NODE_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on Linux too
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # the user's code keeps its GPUs
}
_REACH_SECONDS = 5


@dataclass
class _Session:
    address: str | None
    remote: bool = False
    users: int = 0
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


_session: _Session | None = None
_calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
_thread_lock = threading.Lock()


class Connection:
    """One pool's hold on Ray."""

    def __init__(self) -> None:
        self.remote = False
        self._held = False

    async def open(self, address: str | None, cpus: int) -> None:
        """Join `address`, or RAY_ADDRESS, or the Ray that is initialised, or start one with `cpus` CPUs."""
        await _in_order(lambda: self._hold(address or os.environ.get("RAY_ADDRESS") or None, cpus))

    def call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        def while_held() -> T:
            if not self._held:
                raise ClusterError("The connection to Ray is closed.")
            return function()

        return _in_order(while_held)

    def close(self) -> asyncio.Future[None]:
        """Let go, after any `open` that is still under way."""
        return _in_order(self._release)

    def _hold(self, address: str | None, cpus: int) -> None:
        global _session
        address = None if address == "local" else address
        if _session is None:
            _session = _connect(address, cpus)
        elif address not in (None, "auto", _session.address):
            raise ClusterError(f"Cannot join {address}: another run in this process uses a different Ray.")
        _session.users += 1
        self._held, self.remote = True, _session.remote

    def _release(self) -> None:
        global _session
        if self._held and _session:
            self._held = False
            _session.users -= 1
            if not _session.users:
                ending, _session = _session, None
                ending.undo.close()


def _connect(address: str | None, cpus: int) -> _Session:
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return _borrow(address)
    with contextlib.ExitStack() as undo:
        if address:
            _join(address, undo)
        else:
            _embed(cpus, undo)
        return _Session(address, remote=address is not None, undo=undo.pop_all())


def _borrow(address: str | None) -> _Session:
    import ray

    node = ray._private.worker._global_node
    if node is None:
        raise ClusterError("This process uses Ray Client. Run evaltune on the cluster, with `ray job submit`.")
    if address not in (None, "auto") and str(address).rpartition(":")[2] != node.gcs_address.rpartition(":")[2]:
        raise ClusterError(
            f"Cannot join {address}: this process is connected to Ray at {node.gcs_address}. "
            "Call ray.shutdown() first, or give no address."
        )
    return _Session(address, remote=not node.is_head())


def _embed(cpus: int, undo: contextlib.ExitStack) -> None:
    login = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    start = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    node = subprocess.Popen(
        [sys.executable, "-P", "-c", start, str(Path(__file__).with_name("embedded.py")), str(cpus)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, **_NODE_SETTINGS, **login},
        start_new_session=True,
        text=True,
    )
    undo.enter_context(node)
    undo.callback(node.terminate)  # A forked child of the driver may hold the pipe open.
    undo.enter_context(_constants({"ENABLE_RAY_CLUSTER": False}))  # This imports Ray while the node starts.
    assert node.stdout
    reply = node.stdout.readline().strip()
    if not reply or reply.startswith("!"):
        cause = reply.lstrip("! ") or "its process ended"
        raise ClusterError(f"Ray did not start: {cause}. Use --workers 0 to run without it.")
    undo.callback(_reload_login)
    undo.enter_context(_overridden(os.environ, login))
    _reload_login()
    try:
        _init(reply, undo)
    except Exception as error:
        raise ClusterError(f"Ray did not start: {error}. Use --workers 0 to run without it.") from None


def _join(address: str, undo: contextlib.ExitStack) -> None:
    import ray
    from ray._private import services

    if "://" in address:
        raise ClusterError(
            f"Cannot join {address}: give the head's HOST:PORT (port 6379 by default) or `auto`, "
            "on a machine of the cluster. From elsewhere, use `ray job submit`."
        )
    try:
        head = services.canonicalize_bootstrap_address(address)
        # Ray would try a silent address for minutes, and aborts the process on a machine with no node.
        where = urlsplit(f"//{head}")
        socket.create_connection((where.hostname, where.port or 0), _REACH_SECONDS).close()
        nodes = ray._raylet.GcsClient(head).get_all_node_info(timeout=_REACH_SECONDS).values()
        if not any(node.state == node.ALIVE and os.path.exists(node.raylet_socket_name) for node in nodes):
            raise ConnectionError(
                f"this machine is not one of its nodes. Run `ray start --address={head} --num-cpus=0` "
                "here first, or use `ray job submit`"
            )
        _init(address, undo)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ClusterError(f"Cannot join the Ray cluster at {address}: {cause}.") from None


def _init(address: str, undo: contextlib.ExitStack) -> None:
    import ray

    undo.enter_context(_constants(_DRIVER_CONSTANTS))
    undo.callback(ray.shutdown)
    if not faulthandler.is_enabled():
        undo.callback(faulthandler.disable)
    # That listener prints to stdout, which is for results. The pool tells of lost workers itself.
    with _overridden(vars(ray._private.worker), {"listen_error_messages": lambda *_: None}):
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)


def _reload_login() -> None:
    """Ray reads its authentication settings once, and keeps them."""
    import ray

    ray._raylet.Config.initialize("")
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


def _constants(values: Mapping[str, bool]) -> contextlib.AbstractContextManager[None]:
    from ray._private import ray_constants

    return _overridden(vars(ray_constants), values)


@contextlib.contextmanager
def _overridden(settings: MutableMapping[str, T], values: Mapping[str, T]) -> Iterator[None]:
    before = {name: settings[name] for name in values if name in settings}
    settings.update(values)
    try:
        yield
    finally:
        for name in values:
            settings.pop(name, None)
        settings.update(before)


def _in_order(function: Callable[[], T]) -> asyncio.Future[T]:
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()  # It runs even if its caller has stopped waiting.

    def call() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    with _thread_lock:
        _start_thread()
    _calls.put(call)
    return asyncio.wrap_future(outcome)


@functools.cache
def _start_thread() -> None:
    def serve() -> Any:
        while True:
            _calls.get()()

    threading.Thread(target=serve, name="evaltune-ray", daemon=True).start()
