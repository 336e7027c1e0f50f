"""`compare`: a paired verdict on two agents, with no search."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from evaltune.agents.inputs import check_inputs
from evaltune.agents.targets.service import Target
from evaltune.agents.unshared import UnsharedAgent
from evaltune.errors import InputError, counted
from evaltune.gateway.gateway import Scope
from evaltune.metrics.judges.choice import require_independent
from evaltune.metrics.scored import Pair
from evaltune.report.case_costs import compared_cost_lines
from evaltune.report.case_results import PAGE, pair_row, worst_lines, write_case_results
from evaltune.report.escapes import escaped
from evaltune.report.markdown import render_comparison
from evaltune.report.run_folder import address
from evaltune.report.side_effects import fallen_groups, paired_change, paired_per_case
from evaltune.report.verdict import harm_sentences, red_guards
from evaltune.report.wording import cost_sentence, gain_with_interval
from evaltune.run.checks.estimate import require_budget
from evaltune.run.full_pass import FullPassRunner, in_order, spread_first
from evaltune.run.options import Options
from evaltune.run.paid import Paid, paid_by
from evaltune.run.project import Project
from evaltune.run.session import folder_of, one_off
from evaltune.run.tuned_on import TunedOn, tuned_on, tuned_where
from evaltune.search.evidence import Evidence, written_min_delta
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.candidate import ORIGINAL, Candidate
from evaltune.spec.cases import Case
from evaltune.spec.identity import digest

_SECOND = Candidate({"agent": "B"})
# With fewer, agreeing on every case is too easy to mean much.
_FEWEST_TO_AGREE = 20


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
    # The price, tokens, latency and steps of one answer of `a` and of `b`, and `latency_changed`.
    per_case: dict[str, Any]
    # Of one answer: `a`, `b`, and B's minus A's as `change`, `low` and `high`. None stands for unknown.
    cost_usd: dict[str, float | None]
    latency_ms: dict[str, float | None]
    # How many cases were left out because A or B was tuned on them, and in which runs.
    left_out: int
    tuned_in: list[str]
    # Holds report.html, report.md and scores.jsonl.
    folder: Path
    # Those of scores.jsonl, in the order of the cases: B's result, with A's under `a`.
    rows: list[dict[str, Any]] = field(repr=False)

    @property
    def metrics(self) -> dict[str, list[float]]:
        """A's and B's."""
        after = self.b["metrics"]
        return {name: [value, after[name]] for name, value in self.a["metrics"].items() if name in after}

    @property
    def markdown(self) -> str:
        """For a pull request."""
        return render_comparison(self.findings(), self.metrics, self.rows)

    def __str__(self) -> str:
        head, *rest = self.findings()
        metrics = [f"  {name}: {before:.3f} to {after:.3f}" for name, (before, after) in self.metrics.items()]
        lines = [head, *metrics, *worst_lines(self.rows), *rest, f"Every case: {address(self.folder / PAGE)}"]
        return escaped("\n".join(lines))

    def findings(self) -> list[str]:
        gain = gain_with_interval(vars(self))
        lines = [f"Verdict: {self.verdict}. B's gain over A is {gain} on {counted(self.cases, 'case')}."]
        if self.left_out:
            cases = counted(self.left_out, "case was", "cases were")
            lines.append(f"{cases} left out, because A or B was tuned on them ({tuned_where(self.tuned_in)}).")
        if self.verdict == "better" and self.low <= 0:
            lines.append("The test is one-sided. The interval is two-sided and more cautious, so it can include 0.")
        lines += harm_sentences(red_guards(vars(self)), self.fell)
        lines += compared_cost_lines(self.cost_usd, self.latency_ms, self.per_case)
        return [*lines, cost_sentence(vars(self))]


async def compare(a: AgentFile, b: AgentFile, options: Options, *, reuse: bool = False) -> Comparison:
    """A's file gives the metrics, the statistics, the caps and the cases, less those that either was tuned on."""
    first, second = (
        Project(a),
        Project(b.with_settings({("evaluations", "optimizer", "budget"): _budget_for_b(a, b)})),
    )
    require_independent(first.scorecard.metrics, second.file)
    check_inputs(second.file, first.suite.cases)
    agents = {ORIGINAL: first.agent_for(ORIGINAL), _SECOND: UnsharedAgent(second.agent_for(ORIGINAL))}
    # Hosted models drift, so by default both answers of a pair are of the same time.
    salt = "reused" if reuse else digest(first.agent_parts(), second.agent_parts())
    scoring = digest(first.scoring, second.agent_parts(), second.search.budget.model_dump(include={"prices"}))
    seen = tuned_on([first, second], first.suite.cases, options.storage)
    cases, spec = _held_out(first, seen), first.search
    await require_budget(first, cases, 2 * len({case.group for case in cases}), "a pass of both agents")
    async with one_off("compare", [first, second], options) as gateway:
        runner = FullPassRunner(agents.__getitem__, first.scorecard, gateway, spec.acceptance.repeats, scoring)
        pairs = await runner.duel(ORIGINAL, _SECOND, spread_first(cases), Scope("compare", salt=salt))
        folder = folder_of(gateway)
        known = paid_by(gateway, first, second) | {"folder": folder.path, "tuned_in": seen.runs}
        result = _comparison(pairs, first, second, known)
        page = {"title": f"{first.spec.name} against {second.spec.name}", "metrics": result.metrics}
        write_case_results(folder, result.rows, cases, page | {"lines": result.findings()})
        folder.write("report.md", result.markdown.encode())
    return result


def _comparison(pairs: list[Pair], first: Project, second: Project, known: dict[str, Any]) -> Comparison:
    evidence = Evidence(pairs, first.scorecard.loss, first.search)
    shown = evidence.as_json()
    figures = {key: shown[key] for key in ("gain", "low", "high", "guards", "cases")}
    costs = paired_per_case(pairs)
    sides = {"a": _known(costs["original"], first), "b": _known(costs["lead"], second)}
    usd, latency = ({name: side[key] for name, side in sides.items()} for key in ("usd", "latency_ms"))
    dearer = paired_change(pairs, lambda scored: scored.usd)
    return Comparison(
        **known,
        verdict=_verdict(evidence),
        **figures,
        a=shown["original"] | {"usd_per_case": usd["a"]},
        b=shown["lead"] | {"usd_per_case": usd["b"]},
        fell=fallen_groups(pairs, evidence.loss),
        per_case={**sides, "latency_changed": costs["latency_changed"]},
        cost_usd=usd | (dict.fromkeys(dearer) if None in usd.values() else dearer),
        latency_ms=latency | paired_change(pairs, lambda scored: 1000 * scored.seconds),
        left_out=len(first.suite.cases) - len(pairs),
        rows=[pair_row(pair, evidence.loss) for pair in in_order(pairs)],
    )


def _known(costs: dict[str, Any], project: Project) -> dict[str, Any]:
    """With None for a price that a part is missing from. A judge's price is no part of an agent's."""
    spec, unpriced = project.spec, project.catalog.unpriced
    own = {model.name for model in (spec.model, spec.embedding_provider) if model}
    own |= {service.name for service in project.catalog.services if isinstance(service, Target)}
    for step in costs.get("steps", {}).values():
        own.update(step["models"])
        step["usd"] = step["usd"] if unpriced.isdisjoint(step["models"]) else None
    return costs if unpriced.isdisjoint(own) else costs | {"usd": None}


def _held_out(project: Project, seen: TunedOn) -> list[Case]:
    if cases := [case for case in project.suite.cases if case.group not in seen.clusters]:
        return cases
    raise InputError(
        f"{project.file.source}: no case is left to compare on, because A or B was tuned on all of them "
        f"({tuned_where(seen.runs)}). Give A new cases, or tune with cases held out for test, which "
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
