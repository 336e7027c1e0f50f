"""`panel`: one answer before the panel, with no agent file and nothing written to disk."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from optimizer.agents.answer import Answer
from optimizer.commands.blocking import finish
from optimizer.commands.from_python import judge_block
from optimizer.errors import EvaltuneError, InputError
from optimizer.events import Events
from optimizer.metrics.metric import Attempt
from optimizer.metrics.registry import build_metric
from optimizer.models.catalog import Catalog
from optimizer.rollouts.budget import Budget, CapReachedError
from optimizer.rollouts.dispatcher import Dispatcher, Scope, Tab
from optimizer.rollouts.fleet import Fleet
from optimizer.rollouts.ledger import Ledger
from optimizer.rollouts.worker import Worker
from optimizer.spec.agent_file import AgentFile
from optimizer.spec.cases import parse_cases


@dataclass(frozen=True)
class PanelVerdict:
    """Scores run from 0 to 1."""

    score: float
    dimensions: dict[str, float]
    # Whether the grounding gate capped the score. `reason` then quotes the claim.
    tripped: bool
    reason: str
    calls: int
    usd: float

    @property
    def weakest(self) -> str:
        return min(self.dimensions, key=self.dimensions.__getitem__)


def panel(
    input: str,
    answer: str,
    *,
    judge: Callable[[str], Any] | Mapping[str, Any] | str,
    context: Sequence[str] | str = (),
    expected: str | None = None,
    reference: str | None = None,
    budget: Mapping[str, Any] | None = None,
    **settings: Any,
) -> PanelVerdict:
    """Grades one answer.

    `judge` is a function from prompt to text, or a `model` block. `context` holds the retrieved passages,
    and `reference` a rival's answer. `settings` are a panel metric's keys, such as `rubric` and `rounds`.
    """
    if not isinstance(answer, str):
        raise InputError(f"panel: the answer must be text, not {type(answer).__name__}.")
    metric = {"type": "panel", **judge_block(judge), **settings}
    evaluations = {"metrics": [metric], "optimizer": {"budget": budget}}
    # The answer is given, so the target only stands for whoever wrote it.
    file = AgentFile.of({"name": "panel", "target": {"python": str}, "evaluations": evaluations})
    row = {"input": input, "ground_truth": expected, "retrieval_context": context, "reference": reference}
    (case,) = parse_cases([row], "panel", base=file.root)
    return finish(_convene(file, Attempt(case, 0, Answer(answer))))


async def _convene(file: AgentFile, attempt: Attempt) -> PanelVerdict:
    catalog, evaluations = Catalog(file), file.spec.evaluations
    metric, events = build_metric(evaluations.metrics[0], catalog), Events()
    async with AsyncExitStack() as stack:
        fleet, ledger = Fleet([catalog], Worker, workers=0, address=None, notify=events.notice), Ledger(None)
        stack.push_async_callback(fleet.aclose)
        stack.callback(ledger.close)
        dispatcher = Dispatcher(fleet, ledger, Budget(evaluations.optimizer.budget.caps), events)
        stack.push_async_callback(dispatcher.aclose)
        try:
            grade = await metric.grade(attempt, Tab(dispatcher, Scope("panel")))
        except CapReachedError as reached:
            raise EvaltuneError(f"panel: {reached.cap} was reached before a verdict. Raise it.") from None
        bill = ledger.total("paid", "open")
    if grade.score is None:
        raise EvaltuneError(f"panel: {grade.reason}. Use a stronger judge.")
    return PanelVerdict(grade.score, dict(grade.parts), grade.tripped, grade.reason, bill.calls, bill.usd)
