"""A private Ray node that lives as long as this process's standard input stays open.

The driver runs this module in a session of its own. A terminal's Ctrl-C therefore does not reach the
workers, and however the driver ends, the closed pipe takes the node and its files away.
"""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil

from evaltune_cluster import private_api

_END_SECONDS = 5
_OBJECT_STORE_BYTES = 200 * 2**20
# Ray appends about 70 characters to name its sockets, and a socket's path may have 103.
_LONGEST_TEMP_DIR = 16


def main() -> None:
    cpus = int(sys.argv[-1])
    reply = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    parent = tempfile.gettempdir()
    scratch = Path(tempfile.mkdtemp(prefix="evaltune", dir=parent if len(parent) <= _LONGEST_TEMP_DIR else "/tmp"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        node = private_api.start_node(cpus, _OBJECT_STORE_BYTES, str(scratch))
        print(node.gcs_address, file=reply, flush=True)
        sys.stdin.read()
    except Exception as error:
        print("!", *traceback.format_exception_only(error)[-1].split(), file=reply, flush=True)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end_session()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def _end_session() -> None:
    """Kill every other process of this session, orphans included, and descendants that have left it."""
    me = psutil.Process()
    members = set(me.children(recursive=True))
    deadline = time.monotonic() + _END_SECONDS
    while time.monotonic() < deadline:
        running = False
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                ours = process != me and (process in members or os.getsid(process.pid) == me.pid)
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    running = True
        if not running:
            return
        time.sleep(0.02)
