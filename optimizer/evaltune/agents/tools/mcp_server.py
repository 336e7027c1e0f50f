"""An MCP server's tools, as the driver sees them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

from evaltune.agents.tools.tool import Action, Output, ask
from evaltune.errors import InputError
from evaltune.extras import install_advice
from evaltune.models.calls import Call, Caller, Connection, Service, UserCode, WorkerContext
from evaltune.models.catalog import Catalog
from evaltune.models.chat import ToolOffer
from evaltune.spec.identity import digest
from evaltune.spec.schema.tools import McpSpec
from evaltune.user_code.folder_watch import FolderWatch, Watched

_ADDRESS = {"transport", "command", "args", "env_file", "encoding", "config", "url", "terminate_on_close", "env"}


@dataclass(frozen=True)
class McpServer(Service):
    # The block as JSON, without what only the model sees. `env` and `headers` are as written.
    settings: str = field(repr=False)
    label: str
    address: str
    root: str
    source: str
    local: bool

    @property
    def needs_files(self) -> bool:  # type: ignore[override]
        return self.local

    @property
    def name(self) -> str:
        return self.label

    @property
    def identity(self) -> Any:
        return ["mcp", self.label, self.address]

    @property
    def user_code(self) -> UserCode | None:
        return UserCode(self.root) if self.local else None

    async def open(self, context: WorkerContext) -> Connection:
        where = f"{self.source}: tools[name={self.label}]"
        _check_installed(where)
        from evaltune.agents.tools.mcp_session import McpConnection

        spec = McpSpec.model_validate_json(self.settings)
        if not self.local:
            return await McpConnection.open(spec, context.environment, None, where)
        folder = context.folders[self.root]
        watch = FolderWatch(folder, [spec.command or "", *spec.args], context)
        # A server reads its code as it starts.
        watch.start()
        try:
            return Watched(await McpConnection.open(spec, context.environment, folder, where), watch)
        except BaseException:
            watch.close()
            raise


class McpTool:
    def __init__(self, spec: McpSpec, catalog: Catalog) -> None:
        self._spec, file = spec, catalog.file
        settings = spec.model_copy(update={"description": "", "is_retrieval": False}).model_dump_json()
        address = digest(file.without_secrets(spec.model_dump(include=_ADDRESS)))
        local = spec.transport == "stdio"
        # The connection times each request itself, so that a server's start is no part of it.
        self._server = McpServer(math.inf, settings, spec.name, address, str(file.root), file.source, local)
        if spec.load_tools:
            _check_installed(f"{file.source}: tools[name={spec.name}]")
            catalog.services.add(self._server)

    async def actions(self, caller: Caller) -> list[Action]:
        if not self._spec.load_tools:
            return []
        listing = await ask(caller, Call(self._server, {"list": True}, "tool", shared=True))
        return [self._action(**tool) for tool in listing.value["tools"]]

    def _action(self, name: str, description: str, parameters: Mapping[str, Any]) -> Action:
        # The server's own words are fixed, so the block's description is what a search can tune.
        offer = ToolOffer(name, f"{description}\n\n{self._spec.description}".strip(), parameters)
        return Action(offer, partial(self._run, name), self._spec.name, from_server=True)

    async def _run(self, name: str, arguments: Mapping[str, Any], caller: Caller, place: str) -> Output:
        reply = await ask(caller, Call(self._server, {"tool": name, "arguments": arguments}, "tool", place))
        text, is_error = reply.value["text"], reply.value["is_error"]
        retrieved = (text,) if self._spec.is_retrieval and text and not is_error else ()
        return Output(text, is_error, retrieved, reply.seconds)


def _check_installed(where: str) -> None:
    if not find_spec("mcp"):
        raise InputError(f"{where}: MCP servers need the 'mcp' extra. {install_advice('mcp')}")
