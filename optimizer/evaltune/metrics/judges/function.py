"""A judge that is the user's own function from prompt to text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from evaltune.agents.targets.replies import parse, read_usage
from evaltune.errors import InputError
from evaltune.models.calls import Bill, BilledService, Call, Caller, Usage
from evaltune.models.catalog import Catalog
from evaltune.models.chat import Completion, Prompt
from evaltune.spec.schema.judges import FunctionJudgeSpec
from evaltune.user_code.service import find_function


@dataclass(frozen=True)
class FunctionJudge(BilledService):
    # What a call is taken to cost, unless its verdict has a `usage` that says more.
    usd: float

    @classmethod
    def of(cls, spec: FunctionJudgeSpec, catalog: Catalog) -> "FunctionJudge":
        function = find_function(spec.python, catalog, "judge", spec.timeout)
        if spec.cost_max is None:
            if catalog.file.spec.evaluations.optimizer.budget.max_usd:
                raise InputError(
                    f"{catalog.file.source}: judge {function.name}: there is a dollar cap, and it has "
                    "no price. Give the most that a call can cost, or 0:\n"
                    "  judge: {python: ..., cost_max: 0.01}"
                )
            catalog.unpriced.add(function.name)
        judge = cls(function.timeout, function, spec.cost_max or 0.0)
        catalog.services.add(judge)
        return judge

    def worst_case(self, payload: Mapping[str, Any]) -> Bill:
        return Bill(calls=1, usd=self.usd, list_usd=self.usd)

    def bill(self, value: Mapping[str, Any]) -> Bill:
        verdict = parse(value["text"])
        usage = read_usage({"output": None, "usage": verdict.get("usage") if isinstance(verdict, dict) else None})
        usd = max(self.usd, usage["usd"] or 0.0)
        return Bill(1, Usage(*usage["tokens"] or ()), usd, usd)

    async def complete(self, caller: Caller, prompt: Prompt, tokens: int, growth: int, variant: Any) -> Completion:
        text = "\n\n".join(filter(None, [prompt.system, *(message.text for message in prompt.messages)]))
        reply = await caller.call(Call(self, {"prompt": text}, "judge", variant))
        return Completion(reply.value.get("text", ""), failure=reply.failure, bill=reply.bill)
