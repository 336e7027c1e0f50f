"""`evaluate` and `compare`: one pass over all cases, with no search."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from optimizer.agents.apart import KeptApart
from optimizer.commands.estimate import require_budget
from optimizer.commands.options import Options
from optimizer.commands.project import Project
from optimizer.commands.session import one_off
from optimizer.errors import counted
from optimizer.metrics.judges.choice import require_independent
from optimizer.report.spending import amounts
from optimizer.report.wording import clipped, cost_sentence, gain_with_interval
from optimizer.rollouts.dispatcher import Dispatcher, Scope
from optimizer.rollouts.runner import Runner
from optimizer.search.evidence import Evidence, written_min_delta
from optimizer.spec.agent_file import AgentFile
from optimizer.spec.candidate import ORIGINAL, Candidate
from optimizer.spec.identity import digest

_SECOND = Candidate({"agent": "B"})
# With fewer, agreeing on every case is too easy to mean much.
_FEWEST_TO_AGREE = 20
_SHOWN_CHARS = 200


@dataclass(frozen=True)
class Paid:
    calls: int
    usd: float
    reused: dict[str, Any]
    # Models and targets whose calls are missing from `usd`.
    unpriced: list[str]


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

    def __str__(self) -> str:
        lines = [
            f"Loss {self.loss:.3f} (95% interval {self.low:.3f} to {self.high:.3f}) on {counted(self.cases, 'case')}."
        ]
        lines += [f"  {name}: {value:.3f}" for name, value in self.metrics.items()]
        lines += [f"{of['cases']:,} failed ({kind}): {of['example']!r}" for kind, of in self.failures.items()]
        lines += [f"The judge failed on {self.ungraded:,}, which its metric leaves out."] * bool(self.ungraded)
        if self.miss:
            answer, expected = self.miss["answer"], self.miss["expected"]
            lines.append(
                f"Every case scored 0. One answer is {answer!r}"
                + f", where {expected!r} was expected" * bool(expected)
                + "."
            )
        return "\n".join([*lines, cost_sentence(vars(self))])


@dataclass(frozen=True)
class Comparison(Paid):
    verdict: Literal["better", "worse", "same", "unproven"]
    # A's loss minus B's.
    gain: float
    low: float
    high: float
    guards: list[dict[str, Any]]
    cases: int
    a: dict[str, Any]
    b: dict[str, Any]

    def __str__(self) -> str:
        gain = gain_with_interval(vars(self))
        lines = [f"Verdict: {self.verdict}. B's gain over A is {gain} on {counted(self.cases, 'case')}."]
        if self.verdict == "better" and self.low <= 0:
            lines.append("The test is one-sided. The interval is two-sided and more cautious, so it can include 0.")
        lines += [
            f"  {name}: {value:.3f} to {self.b['metrics'][name]:.3f}"
            for name, value in self.a["metrics"].items()
            if name in self.b["metrics"]
        ]
        lines += [f"Red guard {g['name']}: {g['before']:.4g} to {g['after']:.4g}" for g in self.guards if g["red"]]
        return "\n".join([*lines, cost_sentence(vars(self))])


async def evaluate(file: AgentFile, options: Options) -> Evaluation:
    project = Project(file)
    cases, loss = project.suite.cases, project.scorecard.loss
    await require_budget(project, cases, len({case.group for case in cases}), "one pass over the cases")
    async with one_off("eval", [project], options) as dispatcher:
        runner = Runner(project.agent_for, project.scorecard, dispatcher, project.search.acceptance.repeats)
        scores = await runner.score(ORIGINAL, cases, Scope("eval"))
        paid = paid_by(dispatcher, project)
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
    low, high = loss.estimate(scores).interval(0.0, 1.0)
    return Evaluation(
        **paid,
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
    )


async def compare(a: AgentFile, b: AgentFile, options: Options) -> Comparison:
    """A's file gives the cases, the metrics, the statistics and the caps."""
    first, second = (
        Project(a),
        Project(b.with_settings({("evaluations", "optimizer", "budget"): _budget_for_b(a, b)})),
    )
    require_independent(first.scorecard.metrics, second.file)
    agents = {ORIGINAL: first.agent_for(ORIGINAL), _SECOND: KeptApart(second.agent_for(ORIGINAL))}
    salt = digest(first.agent_parts(), second.agent_parts())
    cases, spec = first.suite.cases, first.search
    await require_budget(first, cases, 2 * len({case.group for case in cases}), "a pass of both agents")
    async with one_off("compare", [first, second], options) as dispatcher:
        runner = Runner(agents.__getitem__, first.scorecard, dispatcher, spec.acceptance.repeats)
        pairs = await runner.duel(ORIGINAL, _SECOND, cases, Scope("compare", salt=salt))
        paid = paid_by(dispatcher, first, second)
    evidence = Evidence(pairs, first.scorecard.loss, spec)
    shown = evidence.as_json()
    figures = {key: shown[key] for key in ("gain", "low", "high", "guards", "cases")}
    return Comparison(**paid, verdict=_verdict(evidence), **figures, a=shown["original"], b=shown["lead"])


def _budget_for_b(a: AgentFile, b: AgentFile) -> dict[str, Any]:
    """A's caps, so that B too must have a price under a dollar cap, and the prices of both."""
    first, second = (file.spec.evaluations.optimizer.budget.model_dump() for file in (a, b))
    return first | {"prices": first["prices"] | second["prices"]}


def _verdict(evidence: Evidence) -> Literal["better", "worse", "same", "unproven"]:
    spec, contrast = evidence.spec, evidence.contrast
    margin = spec.tolerance or written_min_delta(spec)
    lost = contrast.gain < -margin and contrast.reversed.p_better <= spec.acceptance.alpha
    if lost or any(guard.red for guard in evidence.guards):
        return "worse"
    if evidence.proves(spec.acceptance.alpha, margin):
        return "better"
    agree = contrast.clusters >= _FEWEST_TO_AGREE and not contrast.differences.any()
    return "same" if agree or max(map(abs, contrast.interval)) <= margin else "unproven"


def paid_by(dispatcher: Dispatcher, *projects: Project) -> dict[str, Any]:
    bill = dispatcher.ledger.total("paid", "open")
    unpriced = sorted({name for project in projects for name in project.catalog.unpriced})
    return {
        "calls": bill.calls,
        "usd": bill.usd,
        "reused": amounts(dispatcher.ledger.total("reused")),
        "unpriced": unpriced,
    }
