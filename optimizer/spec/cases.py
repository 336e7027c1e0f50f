"""A case: one input, or one conversation, with what is expected."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class ExpectedTool:
    name: str
    args: dict[str, Any] | None = None
    count: int = 1


@dataclass(frozen=True, slots=True)
class Turn:
    input: str
    ground_truth: str | None = None
    expected_tools: tuple[ExpectedTool, ...] | None = None
    retrieval_context: tuple[str, ...] = ()
    # Metric blocks as written. They replace the agent's metrics for this turn.
    evaluations: tuple[dict[str, Any], ...] | None = None
    turn_config: dict[str, Any] | None = None
    # A fixed rival's answer, which judges compare with.
    reference: str | None = None


@dataclass(frozen=True, slots=True)
class Case:
    # The hash of the turns: neither name nor position is part of it.
    id: str
    name: str
    turns: tuple[Turn, ...]
    group: str | None = None
    tags: tuple[str, ...] = ()

    @property
    def input(self) -> str:
        return self.turns[0].input

    @property
    def label(self) -> str | None:
        return self.turns[-1].ground_truth
