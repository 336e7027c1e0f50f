"""A target or deploy hook that is a program: JSON on its stdin, and the answer on its stdout."""

import asyncio
import math
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import orjson

from evaltune.agents.targets.replies import parse, read_limited
from evaltune.errors import InputError
from evaltune.gateway.proxy.route import ROUTE, Route
from evaltune.gateway.stopwatch import Stopwatch
from evaltune.models.calls import CallError, Connection, Fault, Service, UserCode, WorkerContext
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.identity import digest
from evaltune.user_code.folder_watch import SCRIPTS, FolderWatch, Watched
from evaltune.user_code.hosts import how_it_ended, kill_group
from evaltune.user_code.standalone.templates import filled_settings, user_message

_STDERR_BYTES_KEPT = 600
# An argument that stands for the case's input, and the longest one that Linux takes.
_INPUT, _LONGEST_ARGUMENT = "{{input}}", 2**17 - 1
# What follows one of these is run as code.
_CODE_OPTION = re.compile(r"-[a-z]*[ce]|--eval")
_WATCHDOG = (sys.executable, "-I", "-S", Path(__file__).with_name("watchdog.py"))


@dataclass(frozen=True)
class Command(Service):
    argv: tuple[str, ...] = field(repr=False)
    # A hash of `argv` without its keys.
    masked: str
    root: str
    where: str
    # `timeout` is endless, as it would count the time that its model calls wait for a turn.
    seconds: float
    stdin: str

    needs_files = True

    @classmethod
    def of(cls, argv: Sequence[str], timeout: float, file: AgentFile, where: str, stdin: str) -> "Command":
        root = file.root
        for script in argv[1:2]:
            if Path(script).suffix in SCRIPTS and script[0] != "-" and not os.path.exists(root / script):
                raise InputError(f"{where}: there is no file {root / script}. Paths start at the agent's folder.")
        is_code = [_CODE_OPTION.fullmatch(before) for before, word in pairwise(argv) if word == _INPUT]
        if argv[0] == _INPUT or any(is_code) or any(_INPUT in word and word != _INPUT for word in argv):
            raise InputError(
                f"{where}: {_INPUT} must be a whole argument, and not the program or code for it to run. "
                f'For a shell, write [sh, -c, \'./agent "$1"\', sh, "{_INPUT}"].'
            )
        return cls(math.inf, tuple(argv), digest(file.without_secrets(list(argv))), str(root), where, timeout, stdin)

    @property
    def name(self) -> str:
        # Other arguments can hold a key.
        scripts = [word for word in self.argv[1:] if Path(word).suffix in SCRIPTS]
        return " ".join([Path(self.argv[0]).name, *scripts[:1]])

    @property
    def identity(self) -> Any:
        return self.masked if self.stdin == "json" else [self.masked, self.stdin]

    @property
    def user_code(self) -> UserCode:
        return UserCode(self.root)

    async def open(self, context: WorkerContext) -> Connection:
        folder, program = context.folders[self.root], self.argv[0]
        if not shutil.which(folder / program if os.sep in program else program, path=context.environment.get("PATH")):
            raise InputError(
                f"{self.where}: '{program}' is not a program that can be run. One in the project needs "
                "`./` before its name, and permission to execute."
            )
        watchdog = await asyncio.create_subprocess_exec(
            *_WATCHDOG, stdin=asyncio.subprocess.PIPE, start_new_session=True
        )
        launcher = _Launcher(self, folder, {"PYTHONDONTWRITEBYTECODE": "1", **context.environment}, watchdog)
        return Watched(launcher, FolderWatch(folder, self.argv, context))


@dataclass(frozen=True)
class _Launcher:
    command: Command
    folder: Path
    environment: Mapping[str, str]
    watchdog: asyncio.subprocess.Process

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        settings = dict(payload)
        route: Route | None = settings.pop(ROUTE, None)
        stopwatch, seconds = route.stopwatch if route else Stopwatch(), self.command.seconds
        variables = {name: new for name, (_, new) in route.variables.items()} if route else {}
        try:
            async with stopwatch.limited(seconds):
                reply = await self._run(settings, {**self.environment, **variables})
        except TimeoutError:
            raise CallError(Fault.TIMEOUT, f"no answer within {seconds:g} s") from None
        return {"reply": reply, "seconds": stopwatch.seconds}

    async def _run(self, payload: Mapping[str, Any], environment: Mapping[str, str]) -> Any:
        pipe, argv = asyncio.subprocess.PIPE, self.command.argv
        text = user_message(payload.get("prompt"), payload.get("input", ""))
        payload = filled_settings(payload, payload["input"]) if "input" in payload else payload
        # Without the space it would be read as an option.
        argument = f" {text}" if text.startswith("-") and "--" not in argv else text
        if _INPUT in argv and ("\0" in text or len(text.encode()) > _LONGEST_ARGUMENT):
            raise CallError(Fault.REJECTED, "this input cannot be an argument: it has a NUL, or is over 128 kB.")
        try:
            process = await asyncio.create_subprocess_exec(
                *(argument if word == _INPUT else word for word in argv),
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                cwd=self.folder,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            raise CallError(Fault.FATAL, f"it cannot be started: {error.strerror}.") from None
        assert process.stdin and process.stdout and process.stderr and self.watchdog.stdin
        # Before it gets its input, so that a process that the watchdog does not know has nothing to work on.
        self.watchdog.stdin.write(b"%d\n" % process.pid)
        stderr = asyncio.create_task(_tail(process.stderr))
        try:
            if _INPUT not in argv:
                process.stdin.write((text.encode() if self.command.stdin == "text" else orjson.dumps(payload)) + b"\n")
            process.stdin.close()
            output = await read_limited(process.stdout)
            status = await process.wait()
        except BaseException:
            kill_group(process)
            stderr.cancel()
            raise
        finally:
            self.watchdog.stdin.write(b"%d\n" % -process.pid)
        if status:
            fault = Fault.UNAVAILABLE if status == os.EX_TEMPFAIL else Fault.CRASH
            raise CallError(fault, f"it {how_it_ended(status)}: {await stderr}".removesuffix(": "))
        return parse(output.decode("utf-8-sig", errors="replace").rstrip("\r\n"))

    async def aclose(self) -> None:
        assert self.watchdog.stdin
        self.watchdog.stdin.close()
        await self.watchdog.wait()


async def _tail(stream: asyncio.StreamReader) -> str:
    kept = b""
    while chunk := await stream.read(2**16):
        kept = (kept + chunk)[-_STDERR_BYTES_KEPT:]
    # The first word may be half of a key, which would not be recognized and removed.
    words = kept.decode(errors="replace").split()
    return " ".join(words[len(kept) == _STDERR_BYTES_KEPT :])
