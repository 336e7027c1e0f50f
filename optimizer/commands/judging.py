"""A run's watch over its judges."""

from typing import Any

from optimizer.commands.project import Project
from optimizer.rollouts.dispatcher import Dispatcher
from optimizer.search.evidence import written_min_delta
from optimizer.spec.splits import Splits


def calibration_calls(project: Project, splits: Splits) -> int:
    """What `Judging.start` will spend."""
    return 0


class Judging:
    def __init__(self, project: Project, splits: Splits, dispatcher: Dispatcher) -> None:
        self._project = project

    async def start(self) -> float:
        """Before the search spends anything. Gives the `min_delta` that the gate must use."""
        return written_min_delta(self._project.search)

    async def after_cycle(self, cycle: int) -> None:
        """May raise `CapReachedError`."""

    def as_json(self) -> dict[str, Any] | None:
        return None
