"""Lets the user's code `import evaltune` in a Python that does not have it."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import types
from functools import cache
from typing import Any

from .audit import Audit
from .config import Config
from .grading import GraderContext, GraderResult, Metric, ToolInvocation

_LOAD = """
import json, os, sys
from evaltune import InputError, load
from evaltune.user_code.standalone.audit import Audit
audit = Audit(sys.argv[1], whole_process=True)
try:
    result = {"settings": load(sys.argv[2]).as_dict()}
except InputError as error:
    result = {"error": str(error)}
print(json.dumps([result, audit.take()], default=str))
"""


class EvaltuneError(Exception):
    pass


class InputError(EvaltuneError):
    pass


def stand_in_for_evaltune(own_python: str, audit: Audit) -> None:
    """`load` needs evaltune's libraries, so it runs in `own_python`."""
    # A mere folder of that name has no origin.
    if (spec := importlib.util.find_spec("evaltune")) and spec.origin:
        return
    root = os.getcwd()

    @cache
    def read(path: str) -> Any:
        said = subprocess.run([own_python, "-B", "-P", "-c", _LOAD, root, path], stdout=subprocess.PIPE, check=True)
        result, seen = json.loads(said.stdout.splitlines()[-1])
        for kind, name in seen:
            audit.note(kind, name)
        return result

    def load(path: str | os.PathLike[str]) -> Config:
        if "error" in (result := read(os.path.abspath(path))):
            raise InputError(result["error"])
        return Config.of(result["settings"])

    module = sys.modules["evaltune"] = types.ModuleType("evaltune")
    module.__spec__ = importlib.util.spec_from_loader("evaltune", None)
    given = (Config, GraderContext, GraderResult, Metric, ToolInvocation, EvaltuneError, InputError, load)
    vars(module).update({each.__name__: each for each in given}, __getattr__=_unavailable)


def _unavailable(name: str) -> type:
    """It can be imported, as a script's `main` may need it, and fails only when it is called."""
    if name.startswith("_"):
        raise AttributeError(name)

    def refuse(*_: Any, **__: Any) -> None:
        raise ImportError(f"evaltune.{name} needs evaltune itself. Install it in {sys.executable}")

    return type(name, (), {"__new__": refuse})
