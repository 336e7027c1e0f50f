"""The user's Python function as a service."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

from optimizer.agents.user_code.hosts import Child, Threads
from optimizer.agents.user_code.object_hash import names_in, object_hash
from optimizer.agents.user_code.quarters import Quarters, message_of
from optimizer.agents.user_code.source_hash import source_hash, sources
from optimizer.errors import InputError, suggest
from optimizer.models.calls import CallError, Connection, Fault, Service, Site
from optimizer.models.catalog import Catalog
from optimizer.models.http_faults import status_error
from optimizer.spec.identity import digest

Kind = Literal["tool", "grader", "target", "deploy", "judge"]

_SUSPECTS_AT_ONCE = 8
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
    # The hash of its code.
    code: str
    root: str
    source: str
    # Counted from the start of the function. `timeout` is endless, as it would count the wait for a process.
    seconds: float
    # If set, it runs one call to a process, in up to this many.
    processes: int | None = None
    function: Any = field(default=None, compare=False, repr=False)
    # These tell apart function objects whose difference no hash can see: in the ledger, and in a fleet.
    serial: int = 0
    address: int = field(default=0, repr=False)

    @property
    def needs_files(self) -> bool:  # type: ignore[override]
        return self.function is None

    @property
    def name(self) -> str:
        return self.label

    @property
    def identity(self) -> Any:
        return [self.kind, self.label, self.code, self.serial]

    def words(self) -> set[str]:
        """The names that occur in its code."""
        if self.function:
            return names_in(self.function)
        code = b" ".join(sources(self.label.rpartition(":")[0], Path(self.root)))
        return set(re.findall(r"\w+", code.decode(errors="replace")))

    async def open(self, site: Site) -> Connection:
        connection = _Calls(self, site)
        try:
            await connection.check()
        except BaseException:
            await connection.aclose()
            raise
        return connection


# Agents are built again for each candidate. Code is hashed once, so that an edit cannot split a run in two.
_HASHED: WeakKeyDictionary[Catalog, list[PythonFunction]] = WeakKeyDictionary()


def python_function(reference: Any, catalog: Catalog, *, kind: Kind, timeout: float | None = None) -> PythonFunction:
    """The service for `file.py:function`, `pkg.module:function` or a function object. Runs no user code.

    A tool's `{"arguments": {...}}` gives `{"result": str, "error": str | None}`, and `{"describe": True}`
    gives `{"parameters": schema}`.
    """
    service = find_function(reference, catalog, kind, timeout)
    catalog.services.add(service)
    return service


def find_function(
    reference: Any, catalog: Catalog, kind: Kind, timeout: float | None, processes: int | None = None
) -> PythonFunction:
    file, function = catalog.file, None if isinstance(reference, str) else reference
    named = getattr(function, "func", function)
    label = reference if function is None else getattr(named, "__name__", type(named).__name__)
    known, seconds = _HASHED.setdefault(catalog, []), timeout or catalog.timeout
    namesakes = [service for service in known if (service.kind, service.label) == (kind, label)]
    if same := next((service for service in namesakes if service.function == function), None):
        return replace(same, seconds=seconds, processes=processes)
    try:
        code = object_hash(function) if function else source_hash(label.rpartition(":")[0], file.root)
    except InputError as error:
        raise InputError(f"{file.source}: {kind} {label}: {error}") from None
    where = str(file.root), file.source
    serial, address = len(namesakes), id(function)
    known.append(PythonFunction(math.inf, kind, label, code, *where, seconds, processes, function, serial, address))
    return known[-1]


class _Calls:
    # On one worker, the functions of one module share its process and so its state.
    _quarters: dict[Any, Quarters] = {}  # noqa: RUF012
    _users: Counter[Any] = Counter()  # noqa: RUF012

    def __init__(self, service: PythonFunction, site: Site) -> None:
        self._service = service
        module, _, name = service.label.rpartition(":")
        self._function = service.function or name
        owner = service if service.function else module
        self._key = (id(site.environment), service.root, owner, service.processes)
        if not self._users[self._key]:
            rooms = service.processes or _SUSPECTS_AT_ONCE
            self._quarters[self._key] = (
                Quarters(Threads, 1 if service.processes else rooms)
                if service.function
                else Quarters(partial(Child, module, site.folders[service.root], site.environment), rooms)
            )
        self._users[self._key] += 1

    async def check(self) -> None:
        service = self._service
        try:
            result = await self._run({"check": True}, alone=False)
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

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        kind = self._service.kind
        # Its first failure may have been on another worker. Threads of one process cannot be kept apart.
        result = await self._run(payload, alone=attempt > 0 and not self._service.function)
        if "value" in result:
            return dict(result["value"], **({"seconds": result["seconds"]} if kind == "target" else {}))
        raised = result["raised"]
        error = _fault_of(raised)
        passing = error.fault not in (Fault.CRASH, Fault.REJECTED)
        if kind == "tool" and not (passing and attempt < _TOOL_RETRIES):
            return {"result": "", "error": raised["message"]}
        if kind == "grader" and not passing:
            return {"error": message_of(raised), "bug": raised["bug"]}
        raise error

    async def aclose(self) -> None:
        self._users[self._key] -= 1
        if not self._users[self._key]:
            del self._users[self._key]
            await self._quarters.pop(self._key).aclose()

    async def _run(self, payload: Mapping[str, Any], *, alone: bool) -> dict[str, Any]:
        service = self._service
        request = {"function": self._function, "kind": service.kind, "payload": payload}
        # An input that brought a process down for one candidate is likely to do so for the next.
        subject = digest(service.label, payload.get("input") or payload.get("turn_input") or payload)
        seconds = math.inf if "check" in payload else service.seconds
        alone = alone or bool(service.processes)
        return await self._quarters[self._key].run(request, subject, seconds, alone=alone)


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
