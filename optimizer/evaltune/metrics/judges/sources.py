"""Which text counts as retrieved."""

from dataclasses import dataclass

from evaltune.metrics.metric import Attempt
from evaltune.spec.cases import Turn
from evaltune.spec.schema.agent import AgentSpec

_RETRIEVAL_TOOLS = ("vectorstore", "hierarchical_document")


@dataclass(frozen=True)
class Sources:
    """An agent that retrieves is never given a case's passages, or retrieving nothing could win."""

    can_retrieve: bool
    # Whether a case's `retrieval_context` stands in when a rollout has retrieved nothing.
    falls_back: bool

    @classmethod
    def of(cls, agent: AgentSpec, *, grades_retrieval: bool = False) -> "Sources":
        if agent.target:
            # A target need not report its passages, unless they are the very thing that is graded.
            return cls(can_retrieve=True, falls_back=not grades_retrieval)
        tools = any(t.type in _RETRIEVAL_TOOLS or getattr(t, "is_retrieval", False) for t in agent.tools)
        return cls(can_retrieve=tools, falls_back=not tools)

    def passages(self, attempt: Attempt) -> tuple[str, ...]:
        found = attempt.answer.retrieved or (attempt.turn.retrieval_context if self.falls_back else ())
        return tuple(passage for passage in found if passage.strip())

    def check(self, turn: Turn) -> str | None:
        if self.can_retrieve or turn.retrieval_context:
            return None
        return (
            "has no `retrieval_context`, and the agent has no tool that retrieves. "
            "Add the passages to the case, give the agent a retrieval tool, or remove the metric"
        )
