"""Runs `evaltune` commands and the workers of xdist and of Ray as forks of one process that has imported the SDKs.

That saves each of them 3 s or more. `fork_client.py` is started in their place.
"""

import atexit
import gc
import importlib
import marshal
import os
import runpy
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
# With this folder on PYTHONPATH, Ray's workers are forks too.
STARTUP = str(Path(__file__).with_name("startup"))
_ROOT = str(Path(__file__).parents[2])
# Not Ray, which reads its settings from the environment as it is imported.
_PRELOADED = (
    "evaltune.cli",
    "evaltune.models.clients.openai",
    "evaltune.telemetry.telemetry",
)
_PRELOADED_FOR_TESTS = (
    "boto3",
    "google.genai",
    "hypothesis.strategies",
    "openpyxl",
    "pandas",
    "pypdf",
    "pytest",
    "scipy.stats",
    "sqlalchemy.orm",
)


def client(announcement="-"):
    """A command that takes `-c CODE`, or a script and its arguments, as Python does."""
    script = str(Path(__file__).with_name("fork_client.py"))
    return [sys.executable, "-I", "-S", script, os.environ[ADDRESS], str(announcement)]


class Forked:
    """Like a `Popen` in a session of its own. `pid` and the signals are the fork's, and all else is the client's."""

    def __init__(self, command, **options):
        reading, writing = os.pipe()
        self._client = subprocess.Popen([*client(writing), *command], pass_fds=[writing], **options)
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
    """Returns only in a fork, once that has taken its client's place."""
    gc.disable()
    warm = False
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        link, _ = listener.accept()
        with link, link.makefile("rb") as request:
            streams = socket.recv_fds(link, 1, 3)[1]
            arguments, environment, folder = marshal.load(request)
            if not warm:
                _warm_up(_PRELOADED + _PRELOADED_FOR_TESTS * _is_code(arguments))
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
                warm = True
            if not os.fork():
                listener.close()
                _fork_and_watch(link, streams)
                return _take_over(streams, arguments, environment, folder)
        for stream in streams:
            os.close(stream)
    sys.exit()


def _is_code(arguments):
    return arguments[0].startswith("-")


def _warm_up(modules):
    """A small run imports what a run needs, builds the SDK's schemas and compiles the report's templates."""
    sys.path.append(_ROOT)
    from tests.support import evals, router, server

    sys.path.remove(_ROOT)
    with server.ModelServer(router.router) as model:
        evals.optimize(model.url, 30, axes=router.HEAT, max_cycles=1, numeric_phase={"max_trials": 1})
    for name in modules:
        importlib.import_module(name)
    # A user's process has none of these.
    for name in [name for name in sys.modules if name.partition(".")[0] == "tests"]:
        del sys.modules[name]
    # A fork would lack them.
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join(10)
        assert not thread.is_alive(), thread
    gc.freeze()


def _fork_and_watch(link, streams):
    """Returns in the child. The parent stays to tell the client how that ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (pid := os.fork()):
        os.setsid()
        link.sendall(b"%d\n" % os.getpid())
        return

    def kill_with_the_client():
        with suppress(OSError):
            link.recv(1)
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)

    for stream in streams:
        os.close(stream)
    threading.Thread(target=kill_with_the_client, daemon=True).start()
    with suppress(OSError):
        link.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _take_over(streams, arguments, environment, folder):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # The server's objects remember what kind of file each stream was.
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, tempfile.tempdir = arguments, None
    gc.enable()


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
        if _is_code(sys.argv):
            exec(sys.argv.pop(), {"__name__": "__main__"})
        else:
            sys.path.insert(0, os.path.dirname(sys.argv[0]))
            runpy.run_path(sys.argv[0], run_name="__main__")
        status = 0
    except SystemExit as ending:
        status = ending.code or 0
