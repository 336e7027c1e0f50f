"""A Python function as a tool."""

from collections.abc import Mapping
from typing import Any

from evaltune.agents.response_format import check_schema
from evaltune.agents.tools.tool import Action, Output, ask
from evaltune.models.calls import Call, Caller
from evaltune.models.catalog import Catalog
from evaltune.models.chat import ToolOffer
from evaltune.models.schemas import record
from evaltune.spec.schema.tools import FunctionSpec
from evaltune.user_code.service import find_function


class FunctionTool:
    def __init__(self, spec: FunctionSpec, catalog: Catalog) -> None:
        self._spec = spec
        self._service = find_function(f"{spec.file}:{spec.function}", catalog, "tool")
        catalog.services.add(self._service)
        for name, schema in (spec.parameters or {}).items():
            check_schema(schema, f"{catalog.file.source}: tools[name={spec.name}].parameters.{name}")

    async def actions(self, caller: Caller) -> list[Action]:
        spec = self._spec
        if spec.parameters is None:
            described = await ask(caller, Call(self._service, {"describe": True}, "tool", shared=True))
            parameters = described.value["parameters"]
        else:
            parameters = record(**spec.parameters)
        return [Action(ToolOffer(spec.name, spec.description, parameters), self._run, spec.name)]

    async def _run(self, arguments: Mapping[str, Any], caller: Caller, place: str) -> Output:
        reply = await ask(caller, Call(self._service, {"arguments": arguments}, "tool", place))
        error = reply.value["error"]
        return Output(error or reply.value["result"], bool(error), seconds=reply.seconds)
