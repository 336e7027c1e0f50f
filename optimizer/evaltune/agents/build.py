"""The agent that a spec describes."""

from evaltune.agents.answer import Agent
from evaltune.agents.builtin import BuiltInAgent
from evaltune.agents.targets.agent import TargetAgent
from evaltune.models.catalog import Catalog
from evaltune.spec.schema.agent import AgentSpec


def build_agent(spec: AgentSpec, catalog: Catalog) -> Agent:
    """Makes no call and runs no user code. Raises `InputError` for an agent that cannot work."""
    return TargetAgent(spec, catalog) if spec.target else BuiltInAgent(spec, catalog)
