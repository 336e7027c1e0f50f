"""`evaluate` and `compare`: one pass over all cases, with no search."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from optimizer.agents.apart import KeptApart
from optimizer.commands.estimate import require_budget
from optimizer.commands.full_pass import FullPassRunner, spread_first
from optimizer.commands.options import Options
from optimizer.commands.project import Project
from optimizer.commands.session import one_off
from optimizer.commands.tuned_on import TunedOn, tuned_on
from optimizer.errors import InputError, counted
from optimizer.metrics.judges.choice import require_independent
from optimizer.report.escapes import escaped
from optimizer.report.side_effects import fallen_groups, paired_per_case, per_case
from optimizer.report.spending import amounts
from optimizer.report.wording import (
    case_cost_sentences,
    clipped,
    cost_sentence,
    gain_with_interval,
    harm_sentences,
    red_guards,
)
from optimizer.rollouts.accounts import billing_warnings
from optimizer.rollouts.dispatcher import Dispatcher, Scope
from optimizer.search.evidence import Evidence, written_min_delta
from optimizer.spec.agent_file import AgentFile
from optimizer.spec.candidate import ORIGINAL, Candidate
from optimizer.spec.cases import Case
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
    # Such as that a ceiling was false, or that a cap was passed.
    billing_warnings: list[str]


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
    per_case: dict[str, float]
    # How many of the cases the agent was tuned on, in which runs, and its loss on the others.
    tuned_on: int
    tuned_in: list[str]
    held_out_loss: float | None

    def __str__(self) -> str:
        lines = [
            f"Loss {self.loss:.3f} (95% interval {self.low:.3f} to {self.high:.3f}) on {counted(self.cases, 'case')}."
        ]
        lines += [f"  {name}: {value:.3f}" for name, value in self.metrics.items()]
        if self.tuned_on:
            rest = "" if self.held_out_loss is None else f" On the rest, its loss is {self.held_out_loss:.3f}."
            lines.append(
                f"The agent was tuned on {self.tuned_on:,} of these cases ({_where(self.tuned_in)}), "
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
        lines += case_cost_sentences({"original": self.per_case, "lead": None})
        return escaped("\n".join([*lines, cost_sentence(vars(self))]))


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
    # The labels and tags on which B clearly scores lower.
    fell: list[dict[str, Any]]
    # The price, tokens and latency of one answer of `a` and of `b`, and `latency_changed`.
    per_case: dict[str, Any]
    # How many cases were left out because A or B was tuned on them, and in which runs.
    left_out: int
    tuned_in: list[str]

    def __str__(self) -> str:
        gain = gain_with_interval(vars(self))
        lines = [f"Verdict: {self.verdict}. B's gain over A is {gain} on {counted(self.cases, 'case')}."]
        if self.left_out:
            cases = counted(self.left_out, "case was", "cases were")
            lines.append(f"{cases} left out, because A or B was tuned on them ({_where(self.tuned_in)}).")
        if self.verdict == "better" and self.low <= 0:
            lines.append("The test is one-sided. The interval is two-sided and more cautious, so it can include 0.")
        lines += [
            f"  {name}: {value:.3f} to {self.b['metrics'][name]:.3f}"
            for name, value in self.a["metrics"].items()
            if name in self.b["metrics"]
        ]
        lines += harm_sentences(red_guards(vars(self)), self.fell)
        sides = {"original": self.per_case["a"], "lead": self.per_case["b"]}
        lines += case_cost_sentences(self.per_case | sides, "B", "A")
        return escaped("\n".join([*lines, cost_sentence(vars(self))]))


def _where(runs: Sequence[str]) -> str:
    return f"in {', '.join(runs[:3])}{', …' * (len(runs) > 3)}" if runs else "they stand in its demos or instructions"


async def evaluate(file: AgentFile, options: Options) -> Evaluation:
    project = Project(file)
    cases, loss = project.suite.cases, project.scorecard.loss
    await require_budget(project, cases, len({case.group for case in cases}), "one pass over the cases")
    seen = tuned_on([project], cases, options.output)
    async with one_off("eval", [project], options) as dispatcher:
        runner = FullPassRunner(
            project.agent_for, project.scorecard, dispatcher, project.search.acceptance.repeats, project.scoring
        )
        scores = await runner.score(ORIGINAL, spread_first(cases), Scope("eval"))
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
    held_out = [scored for scored in scores if scored.case.group not in seen.clusters]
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
        per_case=per_case(scores),
        tuned_on=len(scores) - len(held_out),
        tuned_in=seen.runs,
        held_out_loss=loss.of(held_out) if held_out else None,
    )


async def compare(a: AgentFile, b: AgentFile, options: Options) -> Comparison:
    """A's file gives the metrics, the statistics, the caps and the cases, less those that either was tuned on."""
    first, second = (
        Project(a),
        Project(b.with_settings({("evaluations", "optimizer", "budget"): _budget_for_b(a, b)})),
    )
    require_independent(first.scorecard.metrics, second.file)
    agents = {ORIGINAL: first.agent_for(ORIGINAL), _SECOND: KeptApart(second.agent_for(ORIGINAL))}
    salt = digest(first.agent_parts(), second.agent_parts())
    scoring = digest(first.scoring, second.agent_parts(), second.search.budget.model_dump(include={"prices"}))
    seen = tuned_on([first, second], first.suite.cases, options.output)
    cases, spec = _held_out(first, seen), first.search
    await require_budget(first, cases, 2 * len({case.group for case in cases}), "a pass of both agents")
    async with one_off("compare", [first, second], options) as dispatcher:
        runner = FullPassRunner(agents.__getitem__, first.scorecard, dispatcher, spec.acceptance.repeats, scoring)
        pairs = await runner.duel(ORIGINAL, _SECOND, spread_first(cases), Scope("compare", salt=salt))
        paid = paid_by(dispatcher, first, second)
    evidence = Evidence(pairs, first.scorecard.loss, spec)
    shown = evidence.as_json()
    figures = {key: shown[key] for key in ("gain", "low", "high", "guards", "cases")}
    costs = paired_per_case(pairs)
    return Comparison(
        **paid,
        verdict=_verdict(evidence),
        **figures,
        a=shown["original"],
        b=shown["lead"],
        fell=fallen_groups(pairs, evidence.loss),
        per_case={"a": costs["original"], "b": costs["lead"], "latency_changed": costs["latency_changed"]},
        left_out=len(first.suite.cases) - len(cases),
        tuned_in=seen.runs,
    )


def _held_out(project: Project, seen: TunedOn) -> list[Case]:
    if cases := [case for case in project.suite.cases if case.group not in seen.clusters]:
        return cases
    raise InputError(
        f"{project.file.source}: no case is left to compare on, because A or B was tuned on all of them "
        f"({_where(seen.runs)}). Give A new cases, or tune with cases held out for test, which "
        "`acceptance.rule: raw` does not do."
    )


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
        "billing_warnings": billing_warnings(dispatcher.ledger),
    }
