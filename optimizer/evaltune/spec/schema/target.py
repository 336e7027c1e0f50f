"""The `target` block: the user's own agent."""

import re
import shlex
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from evaltune.spec.schema.base import Block

_KINDS = ("python", "http", "command")
_REFERENCE = re.compile(r".+:[^\W\d][\w.]*")
_SHELL_SYNTAX = frozenset({"|", "||", "&&", ";", "&", ">", ">>", "<", "2>", "2>&1"})


class HttpSpec(Block):
    url: str
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    # The request, for an endpoint with a shape of its own. It names fields as `{{input}}`.
    body: dict[str, Any] | None = None
    # Where the answer stands in the reply.
    response_path: str | None = Field(None, pattern=r"^([^.\[\]]+|\[\d+\])(\.[^.\[\]]+|\[\d+\])*$")

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        if not (url.startswith(("http://", "https://")) and urlsplit(url).hostname):
            raise ValueError("write a whole URL, such as http://localhost:8000/answer.")
        return url


class Entry(Block):
    """A way into the user's code."""

    # "file.py:function" or "package.module:function"; from Python, the function itself.
    python: Any = None
    # The Python that runs it: a program or a virtual environment. By default the project's `.venv`, or evaltune's.
    interpreter: str | None = Field(None, min_length=1)
    http: HttpSpec | None = None
    command: list[str] | None = Field(None, min_length=1)
    timeout: PositiveFloat | None = None

    @field_validator("python")
    @classmethod
    def _check_reference(cls, python: Any) -> Any:
        if not callable(python) and not _REFERENCE.fullmatch(str(python)):
            raise ValueError(f"write it as `file.py:function` or `package.module:function`, not {python!r}.")
        return python

    @field_validator("http", mode="before", json_schema_input_type=HttpSpec | str | None)
    @classmethod
    def _accept_bare_url(cls, http: Any) -> Any:
        return {"url": http} if isinstance(http, str) else http

    @field_validator("command", mode="before", json_schema_input_type=list[str] | str | None)
    @classmethod
    def _split_words(cls, command: Any) -> Any:
        if not isinstance(command, str):
            return command
        words = shlex.split(command)
        if found := _SHELL_SYNTAX.intersection(words):
            raise ValueError(f"no shell runs this, so `{min(found)}` would not work. Put it in a script.")
        return words

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise ValueError("give exactly one of `python`, `http` and `command`.")
        if self.interpreter and not isinstance(self.python, str):
            raise ValueError("`interpreter` goes with `python: file.py:function`. Write it so, or remove it.")
        return self


class TargetSpec(Entry):
    # Installs a configuration on an agent that holds one at a time.
    deploy: Entry | None = None
    # Whether the model calls of a function or a command go through the gateway. `full` keeps their texts uncut.
    record: bool | Literal["full"] = True
    # What a command reads: the input with the candidate's settings, or the input alone.
    stdin: Literal["json", "text"] = "json"
    # The most that one case can cost, where the gateway cannot see that.
    cost_max: NonNegativeFloat | None = None
    tokens_max: PositiveInt | None = None
    thread_safe: bool = True
    # For code that is not thread-safe: how many processes each worker may start.
    processes: int = Field(4, ge=1, le=256)
    # Lets calls of two candidates run at once in one process, for code that keeps no setting in a global.
    overlap_candidates: bool = False
    check_reads: bool = True
    # Any text. Changing it starts a new run, for a change that evaltune cannot see.
    version: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _require_a_kind(cls, target: Any) -> Any:
        if isinstance(target, str | list):
            raise ValueError(
                'say how it is reached, as in `{python: "app.py:answer"}`, `{http: URL}` or `{command: ...}`.'
            )
        return target

    @field_validator("deploy", mode="before", json_schema_input_type=Entry | list[str] | str | None)
    @classmethod
    def _accept_bare_hook(cls, hook: Any) -> Any:
        if isinstance(hook, dict | Entry):
            return hook
        if isinstance(hook, str) and hook.startswith(("http://", "https://")):
            return {"http": hook}
        is_reference = isinstance(hook, str) and " " not in hook and _REFERENCE.fullmatch(hook)
        return {"python" if callable(hook) or is_reference else "command": hook}

    @model_validator(mode="after")
    def _check_processes(self) -> Self:
        if self.stdin != "json" and not self.command:
            raise ValueError("`stdin` goes with `command`. Remove it.")
        if self.python is None and not self.thread_safe:
            raise ValueError(
                "`thread_safe` goes with `python`. For one call at a time, set execution.parallel_test_cases: 1."
            )
        if self.thread_safe and "processes" in self.model_fields_set:
            raise ValueError("`processes` goes with `thread_safe: false`. Set that, or remove it.")
        return self
