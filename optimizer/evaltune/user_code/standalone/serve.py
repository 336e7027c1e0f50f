"""A child process: imports one of the user's modules, then answers requests, a line of JSON each."""

from __future__ import annotations

import atexit
import faulthandler
import importlib
import importlib.util
import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

from .attribution import FunctionCall, claim_process
from .audit import INTERPRETER, Audit
from .calling import describe_error
from .engine import Done, Engine
from .grading import grader_of, stand_in_for_holodeck
from .http_hooks import install
from .stand_in import stand_in_for_evaltune

_PR_SET_PDEATHSIG = 1


def main() -> None:
    incoming, outgoing = _take_pipes()
    _die_with_parent()
    # `ray job stop` signals every descendant of the driver, which then waits for the calls that are in here.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    faulthandler.enable()
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(incoming, requests), daemon=True).start()
    # The second is evaltune's Python, if this is another.
    name, own_python = sys.argv.pop(1), sys.argv.pop()
    writing, audit = threading.Lock(), Audit(os.getcwd(), whole_process=True, packages=bool(own_python))
    audit.note(INTERPRETER, "")

    def reply(number: int, result: dict[str, Any]) -> None:
        with writing:
            outgoing.write(json.dumps([number, result, audit.take()]).encode() + b"\n")
            outgoing.flush()

    try:
        if own_python:
            stand_in_for_evaltune(own_python, audit)
        with _recording_import(requests.get(), partial(reply, 0)):
            module = _import(name)
    except BaseException as error:
        reply(0, {"raised": describe_error(error)})
        return
    audit.note_package(module.__name__)
    reply(0, {})
    engine, find = Engine(), cache(partial(_find, module))
    while True:
        request = requests.get()
        done = partial(reply, request["number"])
        if "function" not in request:
            engine.ping(done)
            continue
        try:
            function = find(request["function"], request["kind"], request["params"])
        except BaseException as error:
            done({"raised": describe_error(error)})
            continue
        if function is None:
            done({"missing": [key for key, value in vars(module).items() if callable(value)]})
            continue
        # Alone, a call stays on the thread that imported it, as SQLite and signal handlers require.
        run = engine.run if request["alone"] else engine.submit
        run(function, request, done)


@contextmanager
def _recording_import(settings: dict[str, Any], reply: Done) -> Iterator[None]:
    """A module can call a model as it is imported, to embed its documents for example."""
    if settings["paths"]:
        claim_process()
        install(*settings["paths"])
    call = FunctionCall(settings["gateway"], alone=True)
    if settings["may_defer"]:

        def leave() -> None:
            # Nothing can be paid for yet, so the first case will start this process again.
            reply({"deferred": True})
            os._exit(0)

        call.url = leave  # type: ignore[method-assign]
    try:
        yield
    finally:
        call.end()


def _find(module: ModuleType, name: str, kind: str, params: str) -> Any:
    """None if there is no such function. A metric class is built with `params`, which are JSON."""
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if kind != "grader" or found is None:
        return found
    if isinstance(found, type):
        found = found(**json.loads(params))
        return getattr(found, "score", found)
    if json.loads(params):
        raise TypeError("`params` go to the constructor of a class, and this is not one")
    return grader_of(found)


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """The user's code reads an empty stdin, and whatever it prints goes to stderr."""
    incoming, outgoing = os.dup(0), os.dup(1)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr

    def let_go() -> None:
        os.dup2(nothing, incoming, inheritable=False)
        os.dup2(nothing, outgoing, inheritable=False)

    # A fork that held the pipes would hide this process's death.
    os.register_at_fork(after_in_child=let_go)
    return os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb")


def _die_with_parent() -> None:
    """The end of stdin does this too, but not while native code holds the interpreter's lock."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _listen(incoming: BinaryIO, requests: queue.SimpleQueue[dict[str, Any]]) -> None:
    try:
        for line in incoming:
            requests.put(json.loads(line))
        # Lets the user's tracing and logs flush. A normal exit would wait for threads that hang.
        atexit._run_exitfuncs()
    finally:
        os.killpg(0, signal.SIGKILL)


def _package_root(path: Path) -> Path:
    """The folder from which a file is imported: its own, or the one above its outermost package."""
    return next((folder for folder in path.parents if not (folder / "__init__.py").is_file()), path.parent)


def _import(name: str) -> ModuleType:
    root = Path.cwd()
    sys.path.insert(0, str(root))
    stand_in_for_holodeck()
    if not name.endswith(".py"):
        return importlib.import_module(name)
    path = Path(os.path.abspath(name))
    sys.path.insert(1, str(path.parent))
    top = _package_root(path)
    sys.path.append(str(top))
    # Under its real name where it has one, so that relative imports and pickling work.
    for relative in (Path(name), path.relative_to(top)):
        dotted, spec = ".".join(relative.with_suffix("").parts), None
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(dotted)
        if spec and spec.origin == str(path):
            return importlib.import_module(dotted)
    spec = importlib.util.spec_from_file_location(f"_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
