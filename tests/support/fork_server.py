"""Runs `evaltune` commands in forks of one process that has imported the SDKs, which saves each about 3 s.

A test starts a small client in place of the command. The fork takes over the client's standard streams, arguments,
environment and folder. The client ends as the fork does, and if the client is killed, so is the fork.
"""

import atexit
import gc
import importlib
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

ADDRESS = "EVALTUNE_TEST_FORK_SERVER"
_ROOT = str(Path(__file__).parents[2])
_PRELOADED = (
    "evaltune.cli",
    "evaltune.models.clients.openai",
    "evaltune.telemetry.telemetry",
    "evaltune_cluster.actor_pool",
    "ray",
)
_CLIENT = """
import marshal, os, signal, socket, sys

link = socket.socket(socket.AF_UNIX)
link.connect(sys.argv[1])
socket.send_fds(link, [b"."], [0, 1, 2, int(sys.argv[2])])
os.close(int(sys.argv[2]))
link.sendall(marshal.dumps((sys.argv[3:], dict(os.environ), os.getcwd())))
status = int(link.recv(16))
if status < 0:
    if status != -signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
os._exit(status)
"""


class Forked:
    """Like a `Popen` in a session of its own. `pid` and the signals are the fork's, and all else is the client's."""

    def __init__(self, command, **options):
        reading, writing = os.pipe()
        client = [sys.executable, "-I", "-S", "-c", _CLIENT, os.environ[ADDRESS], str(writing), *command]
        self._client = subprocess.Popen(client, pass_fds=[writing], **options)
        os.close(writing)
        with open(reading) as announcement:
            self.args, self.pid = command, int(announcement.readline())

    def __getattr__(self, name):
        return getattr(self._client, name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._client.__exit__(*error)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextmanager
def running():
    """Gives the address of a server that ends with this process. It imports nothing before its first client."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        command = [sys.executable, "-P", __file__, str(listener.fileno())]
        options = {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()], "start_new_session": True}
        with subprocess.Popen(command, cwd=folder, **options) as server:
            # If the server dies, a client is refused, and does not wait.
            listener.close()
            try:
                yield address
            finally:
                server.kill()


def _serve(listener):
    """Returns only in a fork, once that is ready to run the command."""
    gc.disable()
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        link, _ = listener.accept()
        if not gc.get_freeze_count():
            _warm_up()
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with link:
            if not os.fork():
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return _fork_command(link)
    sys.exit()


def _warm_up():
    """A small run imports what a run needs, builds the SDK's schemas and compiles the report's templates."""
    sys.path.append(_ROOT)
    from tests.support import evals, router, server

    sys.path.remove(_ROOT)
    with server.ModelServer(router.router) as model:
        evals.optimize(model.url, 30, axes=router.HEAT, max_cycles=1, numeric_phase={"max_trials": 1})
    for name in _PRELOADED:
        importlib.import_module(name)
    # A fork would lack them.
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join(10)
        assert not thread.is_alive(), thread
    gc.freeze()


def _fork_command(link):
    _, descriptors, _, _ = socket.recv_fds(link, 1, 4)
    with link.makefile("rb") as request:
        command, environment, folder = marshal.load(request)
    if pid := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        _watch(pid, link)
    os.setsid()
    *streams, announcement = descriptors
    os.write(announcement, b"%d\n" % os.getpid())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    for descriptor in descriptors:
        os.close(descriptor)
    # The server's objects remember what kind of file each stream was.
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, tempfile.tempdir = command, None
    gc.enable()


def _watch(pid, link):
    def kill_with_the_client():
        link.recv(1)
        os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_with_the_client, daemon=True).start()
    with suppress(OSError):
        link.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _exit_at_once():
    """Taking thousands of modules apart would cost more than many a command."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    status = 1
    # The first to be registered is the last to run.
    atexit.register(_exit_at_once)
    _serve(socket.socket(fileno=int(sys.argv[1])))
    try:
        sys.modules["evaltune.cli"].main()
    except SystemExit as ending:
        status = ending.code or 0
