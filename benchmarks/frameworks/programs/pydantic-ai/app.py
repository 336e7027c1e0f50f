"""A support desk of three pydantic-ai agents, on two providers."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel
from pydantic_ai import Agent, RunContext

ORDERS = json.loads(Path(__file__).with_name("orders.json").read_text())


class Triage(BaseModel):
    topic: Literal["damaged", "late", "unwanted"]


@dataclass
class Deps:
    topic: str
    orders: dict


triage_agent = Agent(
    "openai:gpt-5-mini",
    output_type=Triage,
    instructions="You sort support tickets by their topic.",
)
decision_agent = Agent(
    "anthropic:claude-haiku-4-5",
    deps_type=Deps,
    instructions=(
        "You decide what a shop offers its customers. Look up the order first. "
        "Answer with one of: replacement, refund, store credit."
    ),
)
reply_agent = Agent("openai:gpt-5-mini", system_prompt="You write to the customer. State the decision in one sentence.")


@decision_agent.instructions
def add_topic(ctx: RunContext[Deps]) -> str:
    return f"The problem in this ticket is: {ctx.deps.topic}."


@decision_agent.tool
def get_order(ctx: RunContext[Deps], order_id: str) -> dict:
    """Look up an order by its number."""
    return ctx.deps.orders[order_id]


def answer(ticket: str) -> str:
    topic = triage_agent.run_sync(ticket).output.topic
    decision = decision_agent.run_sync(ticket, deps=Deps(topic, ORDERS)).output
    return reply_agent.run_sync(f"Decision: {decision}").output


if __name__ == "__main__":
    print(answer(sys.argv[1]))
