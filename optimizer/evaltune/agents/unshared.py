"""Keeps a second agent's calls to the user's code from being answered with the first one's replies.

Two projects can hold the same code and still differ, in a file that it reads or an object that it holds.
"""

from dataclasses import dataclass, replace

from evaltune.agents.answer import Agent, Answer
from evaltune.models.calls import Call, Caller, Reply
from evaltune.spec.cases import Case


@dataclass(frozen=True)
class UnsharedAgent:
    agent: Agent

    async def answer(self, case: Case, caller: Caller) -> tuple[Answer, ...]:
        return await self.agent.answer(case, _MarkingCaller(caller))


@dataclass(frozen=True)
class _MarkingCaller:
    caller: Caller

    async def call(self, call: Call) -> Reply:
        marked = call if call.service.portable else replace(call, variant=("second", call.variant))
        return await self.caller.call(marked)
