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
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from evaltune_cluster import private_api
from evaltune_cluster.errors import ClusterError

T = TypeVar("T")

_REACH_SECONDS = 5


@dataclass
class _RaySession:
    address: str | None
    remote: bool = False
    users: int = 0
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


_session: _RaySession | None = None
_calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
_thread_lock = threading.Lock()


class RayConnection:
    """One pool's use of the connection."""

    def __init__(self, notify: Callable[[str], object]) -> None:
        loop = asyncio.get_running_loop()
        self._notify: Callable[[str], object] = lambda message: loop.call_soon_threadsafe(notify, message)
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
            _session = _connect(address, cpus, self._notify)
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


def _connect(address: str | None, cpus: int, notify: Callable[[str], object]) -> _RaySession:
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return _use_existing(address)
    with contextlib.ExitStack() as undo:
        if address:
            _join(address, undo)
        else:
            _embed(cpus, notify, undo)
        return _RaySession(address, remote=address is not None, undo=undo.pop_all())


def _use_existing(address: str | None) -> _RaySession:
    import ray

    if (started_here := private_api.started_here()) is None:
        raise ClusterError("This process uses Ray Client. Run evaltune on the cluster, with `ray job submit`.")
    head = ray.get_runtime_context().gcs_address
    if address not in (None, "auto") and str(address).rpartition(":")[2] != head.rpartition(":")[2]:
        raise ClusterError(
            f"Cannot join {address}: this process is connected to Ray at {head}. "
            "Call ray.shutdown() first, or give no address."
        )
    return _RaySession(address, remote=not started_here)


def _embed(cpus: int, notify: Callable[[str], object], undo: contextlib.ExitStack) -> None:
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    start = "import sys; sys.path.append(sys.argv[1]); from evaltune_cluster import embedded; embedded.main()"
    node = subprocess.Popen(
        [sys.executable, "-P", "-c", start, str(Path(__file__).parents[1]), str(cpus)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, **private_api.NODE_VARIABLES, **token},
        start_new_session=True,
        text=True,
    )
    undo.enter_context(node)
    undo.callback(node.terminate)  # A forked child of the driver may hold the pipe open.
    undo.enter_context(private_api.constants(private_api.LOOPBACK_CONSTANTS))  # This imports Ray while the node starts.
    assert node.stdout
    reply = node.stdout.readline().strip()
    if not reply or reply.startswith("!"):
        cause = reply.lstrip("! ") or "its process ended"
        raise ClusterError(f"Ray did not start: {cause}. Use --workers 0 to run without it.")
    undo.callback(private_api.reload_token)
    undo.enter_context(private_api.overridden(os.environ, token))
    if not private_api.reload_token():
        notify("Before version 2.52 Ray has no tokens, so other users of this machine can reach this run's workers.")
    try:
        _init(reply, undo)
    except Exception as error:
        raise ClusterError(f"Ray did not start: {error}. Use --workers 0 to run without it.") from None


def _join(address: str, undo: contextlib.ExitStack) -> None:
    if "://" in address:
        raise ClusterError(
            f"Cannot join {address}: give the head's HOST:PORT (port 6379 by default) or `auto`, "
            "on a machine of the cluster. From elsewhere, use `ray job submit`."
        )
    try:
        head = private_api.head_address(address)
        # Ray would try a silent address for minutes, and aborts the process on a machine with no node.
        where = urlsplit(f"//{head}")
        socket.create_connection((where.hostname, where.port or 0), _REACH_SECONDS).close()
        if not private_api.has_node_here(head, _REACH_SECONDS):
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

    undo.enter_context(private_api.constants(private_api.DRIVER_CONSTANTS))
    undo.callback(private_api.sigterm_kept()(ray.shutdown))
    if not faulthandler.is_enabled():
        undo.callback(faulthandler.disable)
    with private_api.no_error_listener(), private_api.sigterm_kept():
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)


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
