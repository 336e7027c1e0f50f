"""An agent's tools together: what the model is offered, and what becomes of its requests."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from evaltune.agents.answer import ToolUse
from evaltune.agents.response_format import first_problem
from evaltune.agents.tools.function import FunctionTool
from evaltune.agents.tools.mcp_server import McpTool
from evaltune.agents.tools.retrieval import RetrievalTool
from evaltune.agents.tools.tool import Action, Output, Tool, ToolFailedError
from evaltune.errors import suggest
from evaltune.models.calls import Caller
from evaltune.models.catalog import Catalog
from evaltune.models.chat import ToolOffer, ToolRequest
from evaltune.spec.identity import digest
from evaltune.spec.schema.agent import AgentSpec
from evaltune.spec.schema.backends import Backend
from evaltune.spec.schema.tools import FunctionSpec, McpSpec, ToolSpec

_LONGEST_NAME = 64


class Toolbox:
    def __init__(self, spec: AgentSpec, backend: Backend, catalog: Catalog) -> None:
        self._tools = [_build(tool, spec, catalog) for tool in spec.tools]
        self._backend = backend
        self._actions: dict[str, Action] = {}
        self._ready = False
        self.offers: Sequence[ToolOffer] = ()

    async def prepare(self, caller: Caller) -> None:
        """Lists servers' tools and builds indexes, before the first model call is paid for."""
        if self._ready:
            return
        actions: list[Action] = []
        complete = True
        for tool in self._tools:
            try:
                actions += filter(self._is_permitted, await tool.actions(caller))
            except ToolFailedError as error:
                # A dry run goes on, to see the model's call.
                if not error.dry_run:
                    raise
                complete = False
        self._actions, self._ready = _by_name(actions), complete
        self.offers = [action.offer for action in self._actions.values()]

    async def run(self, request: ToolRequest, caller: Caller, place: str) -> tuple[ToolUse | None, Output]:
        """A request that reaches no tool is no use of one, and only the model hears of it."""
        action, arguments = self._actions.get(request.name), request.arguments
        if action is None:
            hint = suggest(request.name, self._actions) if self._actions else "Answer without it."
            return None, Output(f"There is no tool '{request.name}'. {hint}", is_error=True)
        if arguments is None:
            return None, Output("The arguments must be one JSON object.", is_error=True)
        if not action.from_server and (problem := first_problem(action.offer.parameters, arguments)):
            return None, Output(f"The arguments are wrong: {problem}", is_error=True)
        output = await action.run(arguments, caller, place)
        return _use(action, arguments, output), output

    def _is_permitted(self, action: Action) -> bool:
        name, block = action.offer.name, action.block
        # Claude Code's spellings, in which HoloDeck's own tools come from a server too.
        server = f"mcp__{block if action.from_server else 'holodeck_tools'}"
        names = {name, block, server, f"{server}__*", f"{server}__{name}"}
        allowed = self._backend.allowed
        return names.isdisjoint(self._backend.denied) and (allowed is None or not names.isdisjoint(allowed))


def _build(tool: ToolSpec, spec: AgentSpec, catalog: Catalog) -> Tool:
    if isinstance(tool, FunctionSpec):
        return FunctionTool(tool, catalog)
    if isinstance(tool, McpSpec):
        return McpTool(tool, catalog)
    return RetrievalTool(tool, spec, catalog)


def _use(action: Action, arguments: Mapping[str, Any], output: Output) -> ToolUse:
    result, error = ("", output.text) if output.is_error else (output.text, None)
    server = action.block if action.from_server else None
    return ToolUse(action.offer.name, arguments, result, output.seconds, error, server)


def _by_name(actions: Sequence[Action]) -> dict[str, Action]:
    """Each under a name that providers accept. Tools of the same name get their block's name in front."""
    uses = Counter(action.offer.name for action in actions)
    named: dict[str, Action] = {}
    for action in actions:
        own = action.offer.name
        name = re.sub(r"[^0-9A-Za-z_-]", "_", f"{action.block}_{own}" if uses[own] > 1 else own)
        if name in named or len(name) > _LONGEST_NAME:
            name = f"{name[: _LONGEST_NAME - 9]}_{digest(action.block, own)[:8]}"
        named[name] = replace(action, offer=action.offer._replace(name=name))
    return named
