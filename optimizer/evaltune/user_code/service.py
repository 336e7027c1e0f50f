"""The user's Python function as a service."""

import math
import sys
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from inspect import ismethod
from pathlib import Path
from typing import Any, Literal, NamedTuple

from evaltune.errors import InputError, suggest
from evaltune.gateway.proxy.route import ROUTE, Route
from evaltune.gateway.stopwatch import Stopwatch
from evaltune.models.calls import CallError, Connection, Fault, Service, UserCode, WorkerContext
from evaltune.models.catalog import Catalog
from evaltune.models.http_faults import status_error
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.identity import digest
from evaltune.user_code.hosts import ProcessHost, Seen, ThreadHost
from evaltune.user_code.interpreter import Interpreter
from evaltune.user_code.process_pool import ImportNeedsGatewayError, ProcessPool, message_of
from evaltune.user_code.settings_lock import SettingsLock
from evaltune.user_code.standalone.templates import placeholders
from evaltune.user_code.values import Reachable

Kind = Literal["tool", "grader", "target", "deploy", "judge"]

_MAX_ISOLATED = 8
_NEVER_CONNECTED = frozenset(
    {"ConnectionRefusedError", "gaierror", "ConnectError", "ConnectTimeout", "ClientConnectorError"}
)
_BROKE = frozenset({"ConnectionError", "APIConnectionError", "TransportError", "ClientConnectionError"})
# After these, a tool's broken connection is taken to be its answer.
_TOOL_RETRIES = 2


@dataclass(frozen=True)
class PythonFunction(Service):
    kind: Kind
    # As the user wrote it, or a function object's name.
    label: str
    root: str
    source: str
    # Counted from the start of the function. `timeout` is endless, as it would count the wait for a process.
    seconds: float
    # If set, each process runs one call at a time, and there are up to this many processes.
    processes: int | None = None
    function: Any = field(default=None, compare=False, repr=False)
    # These distinguish function objects of one name: in the ledger, and in a fleet.
    serial: int = 0
    address: int = field(default=0, repr=False)
    # Whether calls with different settings must not overlap.
    exclusive: bool = False
    # For a metric class: its constructor's arguments as JSON, and a hash of them without any keys.
    params: str = field(default="{}", repr=False)
    params_hash: str | None = None
    # None for evaltune's own.
    interpreter: Interpreter | None = None
    # Whether it lives in the module of a target whose model calls are recorded.
    hooked: bool = False
    # The names of the inputs that a target is given, if `columns` or `prompt` says them.
    inputs: tuple[str, ...] = ()

    @property
    def needs_files(self) -> bool:  # type: ignore[override]
        return self.function is None

    @property
    def name(self) -> str:
        return self.label

    @property
    def identity(self) -> Any:
        return [self.kind, self.label, self.serial, *filter(None, [self.params_hash])]

    @property
    def user_code(self) -> UserCode:
        return UserCode(self.root, self.function, self.interpreter)

    async def open(self, context: WorkerContext) -> Connection:
        connection = _FunctionConnection(self, context)
        with suppress(ImportNeedsGatewayError):
            await connection.check()
        return connection


def find_function(
    reference: Any, catalog: Catalog, kind: Kind, timeout: float | None = None, processes: int | None = None
) -> PythonFunction:
    """The service for `file.py:function`, `pkg.module:function` or a function object. Runs no user code."""
    file, function = catalog.file, None if isinstance(reference, str) else reference
    named = getattr(function, "func", function)
    label = reference if function is None else getattr(named, "__name__", type(named).__name__)
    if kind == "grader" and ismethod(named):
        label = f"{type(named.__self__).__name__}.{label}"
    module = label.rpartition(":")[0]
    interpreter = _interpreter_of(module, kind, file) if function is None else None
    if function is None and (problem := _missing_module(module, file.root, interpreter)):
        raise InputError(f"{file.source}: {kind} {label}: {problem}")
    same_name = catalog.functions[kind, label]
    if function not in same_name:
        same_name.append(function)
    serial = same_name.index(function)
    exclusive = kind == "target" and not (file.spec.target and file.spec.target.overlap_candidates)
    where, seconds = (str(file.root), file.source), timeout or catalog.timeout
    service = PythonFunction(math.inf, kind, label, *where, seconds, processes, function, serial, id(same_name[serial]))
    service = replace(service, inputs=_input_names(file) if kind == "target" else ())
    return replace(service, exclusive=exclusive, interpreter=interpreter, hooked=_is_hooked(module, file))


def _input_names(file: AgentFile) -> tuple[str, ...]:
    if isinstance(named := (file.spec.columns or {}).get("input"), dict):
        return tuple(named)
    return tuple(dict.fromkeys(name for name in placeholders(file.spec.prompt or "") if name != "input"))


def _interpreter_of(module: str, kind: Kind, file: AgentFile) -> Interpreter | None:
    """A grader or a judge runs in evaltune's Python, unless it shares the module of the target or of its hook."""
    if not (target := file.spec.target):
        return None
    for entry in (target.deploy,) if kind == "deploy" else (target, target.deploy):
        if entry and isinstance(entry.python, str) and _stem(entry.python.rpartition(":")[0]) == _stem(module):
            return Interpreter.of(entry.interpreter or target.interpreter, file.root)
    return None


def _is_hooked(module: str, file: AgentFile) -> bool:
    target = file.spec.target
    if not (target and target.record and isinstance(target.python, str)):
        return False
    return _stem(target.python.rpartition(":")[0]) == _stem(module)


def _stem(module: str) -> Path:
    return Path(module.removesuffix(".py") if module.endswith(".py") else module.replace(".", "/"))


def _missing_module(module: str, root: Path, interpreter: Interpreter | None) -> str | None:
    """Found without importing anything."""
    if module.endswith(".py"):
        found = (root / module).is_file()
        return None if found else f"there is no file {root / module}. Paths start at the agent file's folder."
    first, *rest = parts = module.split(".")
    if not all(part.isidentifier() for part in parts):
        return "write it as `file.py:function` or `package.module:function`."
    if interpreter:
        # What is installed there shows when it starts.
        return None
    PathFinder.invalidate_caches()
    spec = PathFinder.find_spec(first, [str(root)]) or find_spec(first)
    for part in rest:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return None if spec else f"there is no {root.joinpath(*parts)}.py, and no such module is installed."


class _Module(NamedTuple):
    """On one worker, the functions of one module share its process and so its state."""

    pool: ProcessPool
    seen: Seen
    lock: SettingsLock

    @classmethod
    def of(cls, service: PythonFunction, context: WorkerContext) -> "_Module":
        max_isolated, seen = service.processes or _MAX_ISOLATED, Seen()
        if service.function:
            # A loader that was called before the run would hide the files that it reads.
            for cached in Reachable(service.function).cached:
                cached.cache_clear()
            pool = ProcessPool(partial(ThreadHost, service.root, seen), 1 if service.processes else max_isolated)
            # Function objects all run in this process, so they share one lock.
            return cls(pool, seen, context.shared.setdefault(SettingsLock, SettingsLock()))
        module, folder = service.label.rpartition(":")[0], context.folders[service.root]
        python = _python_of(service, folder, context.environment)
        host = partial(ProcessHost, module, folder, context.environment, python, seen, hooked=service.hooked)
        return cls(ProcessPool(host, max_isolated, partial(_advice, service, python)), seen, SettingsLock())


def _python_of(service: PythonFunction, folder: Path, environment: Mapping[str, str]) -> Path | None:
    """`folder` is this worker's copy of the project, which never holds a virtual environment."""
    if not (interpreter := service.interpreter):
        return None
    root = Path(service.root)
    python = interpreter.locate(root, environment) or (interpreter.written and interpreter.locate(folder, environment))
    if python or not (interpreter.written or folder == root):
        return python or None
    where = "" if folder == root else " on a worker of the cluster"
    raise InputError(
        f"{service.source}: {service.kind} {service.label}: there is no Python that can run at "
        f"{interpreter.name}{where}. {interpreter.advice}."
    )


def _advice(service: PythonFunction, python: Path | None, cause: str) -> str:
    missing = cause.startswith(("ModuleNotFoundError", "ImportError"))
    if python and service.interpreter:
        if missing:
            return f". It runs in {python}. Install what is missing there, or name another Python as `interpreter`"
        raised = "Error: " in cause or ", line " in cause
        return f". It runs in {python}" + (
            "" if raised else f". If that Python is at fault: {service.interpreter.advice}"
        )
    if not missing:
        return ""
    if service.interpreter:
        why, fix = f", as this worker has no {service.interpreter.name}", "name a Python of theirs as `interpreter`"
    elif service.kind in ("target", "deploy"):
        why, fix = "", "name your project's Python as `target.interpreter` (for `init`: --interpreter)"
    else:
        why, fix = "", "put the function in the module of a Python target, whose interpreter it then shares"
    return f". It runs in evaltune's Python, {sys.executable}{why}. Install what is missing there, or {fix}"


class _FunctionConnection:
    def __init__(self, service: PythonFunction, context: WorkerContext) -> None:
        self._service, self._context, self._reported, self._checked = service, context, 0, False
        module, _, name = service.label.rpartition(":")
        self._function = service.function or name
        # Each agent file has an environment of its own.
        code = service if service.function else (module, service.interpreter)
        key = (id(context.environment), service.root, code, service.processes)
        if key not in context.shared:
            context.shared[key] = _Module.of(service, context)
            context.resources.push_async_callback(context.shared[key].pool.aclose)
        self._module: _Module = context.shared[key]

    async def check(self, route: Route | None = None, *, may_defer: bool = True) -> None:
        service = self._service
        try:
            result = await self._run(
                {"check": True, "may_defer": may_defer, "inputs": service.inputs}, route, alone=False
            )
        except CallError as error:
            problem = error.message
        else:
            if "missing" in result:
                names = [name for name in result["missing"] if not name.startswith("_")]
                problem = f"there is no such function. {suggest(self._function, names) if names else 'Add it'}"
            else:
                problem = message_of(result["raised"]) if "raised" in result else result["value"]["problem"]
        if problem:
            end = "" if problem.endswith((".", "?")) else "."
            raise InputError(f"{service.source}: {service.kind} {service.label}: {problem}{end}")
        self._checked = True

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        kind, payload = self._service.kind, dict(payload)
        route: Route | None = payload.pop(ROUTE, None)
        if not self._checked:
            await self.check(route, may_defer=False)
        # Its first failure may have been on another worker. A function object cannot be given a process of its own.
        result = await self._run(payload, route, alone=attempt > 0 and not self._service.function)
        if route and (traffic := result.get("traffic")):
            route.unseen, route.made_requests = set(traffic["unseen"]), traffic["requests"]
            if traffic["stray"]:
                raise self._after_stray_call()
        if kind == "target" and (problem := result.get("value", {}).get("problem")):
            raise CallError(Fault.FATAL, problem)
        if "value" in result:
            return dict(result["value"], **({"seconds": result["seconds"]} if kind == "target" else {}))
        raised = result["raised"]
        error = _fault_of(raised)
        transient = error.fault not in (Fault.CRASH, Fault.REJECTED)
        if kind == "tool" and not (transient and attempt < _TOOL_RETRIES):
            return {"result": "", "error": raised["message"]}
        if kind == "grader" and (raised["prompt"] is not None or not transient):
            return {"error": message_of(raised), "bug": raised["bug"], "prompt": raised["prompt"]}
        raise error

    async def aclose(self) -> None:
        """The worker closes the module's processes."""

    def _after_stray_call(self) -> CallError:
        cause = "it calls a model from a thread or task that serves several cases"
        if self._service.function:
            return CallError(Fault.FATAL, f"{cause}. Name it as `file.py:function`, or set `thread_safe: false`.")
        self._module.pool.isolates_all = True
        return CallError(Fault.INTERRUPTED, f"{cause}, so each case gets a process of its own")

    async def _run(self, payload: Mapping[str, Any], route: Route | None, *, alone: bool) -> dict[str, Any]:
        service = self._service
        request = {"function": self._function, "kind": service.kind, "params": service.params, "payload": payload}
        request["gateway"] = route and {"url": route.url, "variables": route.variables}
        # An input that brought a process down for one candidate is likely to do so for the next.
        subject = digest(service.label, payload.get("input") or payload.get("turn_input") or payload)
        seconds = math.inf if "check" in payload else service.seconds
        alone = alone or bool(service.processes)
        try:
            async with self._lock(payload, alone=alone):
                return await self._module.pool.run(
                    request, subject, seconds, route.stopwatch if route else Stopwatch(), alone=alone
                )
        finally:
            self._context.seen.extend(self._module.seen[self._reported :])
            self._reported = len(self._module.seen)

    def _lock(self, payload: Mapping[str, Any], *, alone: bool) -> AbstractAsyncContextManager[None]:
        service = self._service
        if not service.exclusive or (alone and not service.function):
            return nullcontext()
        settings = {key: value for key, value in payload.items() if key not in ("input", "history", "files", "turns")}
        return self._module.lock.hold(digest(service.address, settings))


def _fault_of(raised: Mapping[str, Any]) -> CallError:
    """A crash, unless the exception plainly comes from the network or from a provider."""
    message, http = message_of(raised), raised["http"]
    # A 403 or 404 can be about one record that the case names, and must not stop the run.
    if http and http["status"] not in (403, 404, 405, 409):
        if http["status"] == 401:
            return CallError(Fault.FATAL, f"a key that this code uses was refused: {message}")
        from_model_sdk = "APIStatusError" in raised["classes"]
        return status_error(http["status"], message, http["headers"], metered=from_model_sdk)
    if _NEVER_CONNECTED.intersection(raised["classes"]):
        return CallError(Fault.UNAVAILABLE, message)
    return CallError(Fault.CUT if _BROKE.intersection(raised["classes"]) else Fault.CRASH, message)
