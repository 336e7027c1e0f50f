"""Answer a case: the built-in agent with its tools, or the user's own."""

from optimizer.agents.answer import Agent
from optimizer.agents.builtin import BuiltInAgent
from optimizer.models.catalog import Catalog
from optimizer.spec.schema.agent import AgentSpec


def build_agent(spec: AgentSpec, catalog: Catalog) -> Agent:
    """Makes no call and runs no user code. Raises `InputError` for an agent that cannot work."""
    return BuiltInAgent(spec, catalog)
