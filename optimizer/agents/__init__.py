"""Answer a case: the built-in agent with its tools, or the user's own."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from optimizer.agents.answer import Agent
    from optimizer.models.catalog import Catalog
    from optimizer.spec.schema.agent import AgentSpec


def build_agent(spec: "AgentSpec", catalog: "Catalog") -> "Agent":
    """Makes no call and runs no user code. Raises `InputError` for an agent that cannot work."""
    # Imported here, so that `optimizer.load` pays for neither.
    if spec.target:
        from optimizer.agents.targets.agent import TargetAgent

        return TargetAgent(spec, catalog)
    from optimizer.agents.builtin import BuiltInAgent

    return BuiltInAgent(spec, catalog)
