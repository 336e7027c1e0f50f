"""`evaluate`: one pass over all cases, with no search."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evaltune.errors import counted
from evaltune.gateway.gateway import Scope
from evaltune.metrics.loss import Loss
from evaltune.metrics.scored import Scored
from evaltune.report.case_results import PAGE, score_row, worst_lines, write_case_results
from evaltune.report.escapes import escaped
from evaltune.report.run_folder import address
from evaltune.report.side_effects import per_case
from evaltune.report.wording import (
    case_cost_sentences,
    clipped,
    cost_sentence,
)
from evaltune.run.checks.estimate import require_budget
from evaltune.run.full_pass import checked_runner, in_order, spread_first
from evaltune.run.options import Options
from evaltune.run.paid import Paid, paid_by
from evaltune.run.project import Project
from evaltune.run.session import folder_of, one_off
from evaltune.run.tuned_on import TunedOn, tuned_on, tuned_where
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.candidate import ORIGINAL

_SHOWN_CHARS = 200


@dataclass(frozen=True)
class Evaluation(Paid):
    cases: int
    loss: float
    low: float
    high: float
    metrics: dict[str, float]
    failed: int
    # By kind: how many cases, and one of the messages.
    failures: dict[str, dict[str, Any]]
    # Cases on which a judge gave no usable verdict.
    ungraded: int
    # If every case scored 0, one answer and its ground truth: the answers' form is the likely cause.
    miss: dict[str, Any] | None
    # The price, tokens and latency of one answer.
    per_case: dict[str, Any]
    # How many of the cases the agent was tuned on, in which runs, and its loss on the others.
    tuned_on: int
    tuned_in: list[str]
    held_out_loss: float | None
    # Holds report.html and scores.jsonl.
    folder: Path
    # Those of scores.jsonl, in the order of the cases.
    rows: list[dict[str, Any]] = field(repr=False)

    def __str__(self) -> str:
        head, *rest = self.findings()
        metrics = [f"  {name}: {value:.3f}" for name, value in self.metrics.items()]
        lines = [head, *metrics, *worst_lines(self.rows), *rest, f"Every case: {address(self.folder / PAGE)}"]
        return escaped("\n".join(lines))

    def findings(self) -> list[str]:
        lines = [
            f"Loss {self.loss:.3f} (95% interval {self.low:.3f} to {self.high:.3f}) on {counted(self.cases, 'case')}."
        ]
        if self.tuned_on:
            rest = "" if self.held_out_loss is None else f" On the rest, its loss is {self.held_out_loss:.3f}."
            lines.append(
                f"The agent was tuned on {self.tuned_on:,} of these cases ({tuned_where(self.tuned_in)}), "
                f"so this loss flatters it.{rest}"
            )
        lines += [f"{of['cases']:,} failed ({kind}): {of['example']!r}" for kind, of in self.failures.items()]
        lines += [f"The judge failed on {self.ungraded:,}, which its metric leaves out."] * bool(self.ungraded)
        if self.miss:
            answer, expected = self.miss["answer"], self.miss["expected"]
            lines.append(
                f"Every case scored 0. One answer is {answer!r}"
                + f", where {expected!r} was expected" * bool(expected)
                + "."
            )
        lines += case_cost_sentences({"original": self.per_case, "lead": None}, self.unpriced)
        return [*lines, cost_sentence(vars(self))]


async def evaluate(file: AgentFile, options: Options) -> Evaluation:
    project = Project(file)
    cases, loss = project.suite.cases, project.scorecard.loss
    await require_budget(project, cases, len({case.group for case in cases}), "one pass over the cases")
    seen = tuned_on([project], cases, options.storage)
    async with one_off("eval", [project], options) as gateway:
        runner = checked_runner(project, gateway)
        scores = in_order(await runner.score(ORIGINAL, spread_first(cases), Scope("eval")))
        folder = folder_of(gateway)
        result = _evaluation(scores, loss, seen, paid_by(gateway, project) | {"folder": folder.path})
        page = {"title": project.spec.name, "lines": result.findings()}
        write_case_results(folder, result.rows, cases, page | {"metrics": {k: [v] for k, v in result.metrics.items()}})
    return result


def _evaluation(scores: list[Scored], loss: Loss, seen: TunedOn, known: dict[str, Any]) -> Evaluation:
    failures = [scored.failure for scored in scores if scored.failure]
    examples = dict(reversed(failures))
    misses = (
        {
            "answer": clipped(scored.answers[-1].text, _SHOWN_CHARS),
            "expected": clipped(scored.case.label or "", _SHOWN_CHARS),
        }
        for scored in scores
        if not scored.failure
    )
    held_out = [scored for scored in scores if scored.case.group not in seen.clusters]
    low, high = loss.estimate(scores).interval(0.0, 1.0)
    return Evaluation(
        **known,
        rows=[score_row(scored, loss) for scored in scores],
        cases=len(scores),
        loss=loss.of(scores),
        low=low,
        high=high,
        metrics=loss.metrics(scores),
        failed=len(failures),
        failures={
            kind: {"cases": n, "example": examples[kind]} for kind, n in Counter(f.kind for f in failures).items()
        },
        ungraded=sum(bool(scored.ungraded) for scored in scores),
        miss=next(misses, None) if loss.of(scores) == 1 else None,
        per_case=per_case(scores),
        tuned_on=len(scores) - len(held_out),
        tuned_in=seen.runs,
        held_out_loss=loss.of(held_out) if held_out else None,
    )
