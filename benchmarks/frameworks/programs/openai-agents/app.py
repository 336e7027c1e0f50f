"""A support desk in the OpenAI Agents SDK."""

import asyncio
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from agents import Agent, RunContextWrapper, Runner, function_tool
from pydantic import BaseModel

ORDERS = json.loads(Path(__file__).with_name("orders.json").read_text())


class Triage(BaseModel):
    topic: str


@dataclass
class Ticket:
    topic: str


@function_tool
def get_order(order_id: str) -> str:
    """Look up an order by its number."""
    return json.dumps(ORDERS[order_id])


def decision_instructions(context: RunContextWrapper[Ticket], agent: Agent[Ticket]) -> str:
    return f"""You decide what a shop offers its customers.
The problem in this ticket is: {context.context.topic}.
Look up the order first. Answer with one of: replacement, refund, store credit."""


triage_agent = Agent(
    name="Triage",
    model="gpt-5-mini",
    instructions="You sort support tickets. The topic is damaged, late or unwanted.",
    output_type=Triage,
)
decision_agent = Agent[Ticket](
    name="Decider", model="gpt-5-mini", instructions=decision_instructions, tools=[get_order]
)
reply_agent = Agent(
    name="Writer",
    model="gpt-4.1-mini",
    instructions="You write to the customer. State the decision in one sentence.",
)


async def answer(ticket: str) -> str:
    triage = await Runner.run(triage_agent, ticket)
    decision = await Runner.run(decision_agent, ticket, context=Ticket(triage.final_output.topic))
    reply = await Runner.run(reply_agent, f"Decision: {decision.final_output}")
    return reply.final_output


if __name__ == "__main__":
    print(asyncio.run(answer(sys.argv[1])))
