"""`panel`: one answer before the panel, with no agent file and nothing written to disk."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from evaltune.agents.answer import Answer
from evaltune.errors import EvaltuneError, InputError
from evaltune.events import Events
from evaltune.gateway.budget import Budget, CapReachedError
from evaltune.gateway.fleet import Fleet
from evaltune.gateway.gateway import Gateway, GatewayCaller, Scope
from evaltune.gateway.ledger import Ledger
from evaltune.metrics.metric import Attempt
from evaltune.metrics.registry import build_metric
from evaltune.models.catalog import Catalog
from evaltune.rollouts.worker import Worker
from evaltune.run.blocking import finish
from evaltune.run.from_python import judge_block
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.case_files.rows import parse_cases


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
        gateway = Gateway(fleet, ledger, Budget(evaluations.optimizer.budget.caps), events)
        stack.push_async_callback(gateway.aclose)
        try:
            grade = await metric.grade(attempt, GatewayCaller(gateway, Scope("panel")))
        except CapReachedError as reached:
            raise EvaltuneError(f"panel: {reached.cap} was reached before a verdict. Raise it.") from None
        bill = ledger.total("paid", "open")
    if grade.score is None:
        raise EvaltuneError(f"panel: {grade.reason}. Use a stronger judge.")
    return PanelVerdict(grade.score, dict(grade.parts), grade.tripped, grade.reason, bill.calls, bill.usd)
