"""`plan`: what a run would cost and could prove, before it is started."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, pvariance
from typing import Any, NamedTuple, Unpack

from evaltune.errors import counted
from evaltune.gateway.budget import Budget, Spend
from evaltune.gateway.gateway import Scope
from evaltune.metrics.scored import Scored
from evaltune.report.wording import dollars
from evaltune.rollouts.failures import may_be_mended, require_scores, total_failure
from evaltune.run.api import AgentOptions, AnyAgent, prepare_run
from evaltune.run.blocking import finish
from evaltune.run.checks.estimate import CHARS_PER_TOKEN, CasePrice
from evaltune.run.checks.preflight import require_run_budget, run_warnings
from evaltune.run.optimize import Run
from evaltune.run.proposers import study_database
from evaltune.run.session import one_off
from evaltune.search.planner import FIRST_BATCH
from evaltune.search.proposers.custom import AnyProposer
from evaltune.spec.candidate import ORIGINAL
from evaltune.spec.splits import count_clusters, distinct
from evaltune.stats.power import TYPICAL_VARIANCE, smallest_provable_gain
from evaltune.workflows.simulation import Outlook, Simulated, simulate

_PILOT_CASES, _PILOT_REPEATS = 2 * FIRST_BATCH, FIRST_BATCH
# The most of each cap that a pilot may take.
_PILOT_SHARE = 0.25
_FEWEST_SIMULATIONS, _MOST_SIMULATIONS, _MOST_SIMULATED_ANSWERS = 3, 15, 60_000
_GUESSED_QUALITY, _GUESSED_NOISE = 0.7, 0.1
# What a change adds to the noise: this share of the variance between cases, and no less than the floor.
_CHANGE_VARIANCE_SHARE, _LEAST_VARIANCE = 0.5, 0.02
_CAP_MARGIN = 1.2


class _Pilot(NamedTuple):
    outlook: Outlook
    # Of one case's difference between the original and a changed agent.
    variance: float
    report: dict[str, Any]


@dataclass(frozen=True)
class Plan:
    agent: str
    goal: str
    cases: dict[str, int]
    # Each of these has `calls`, `tokens`, `usd` and `minutes`. Estimates: the median and the range.
    typical: dict[str, float]
    low: dict[str, float]
    high: dict[str, float]
    # What the run cannot exceed. None where no cap holds it.
    at_most: dict[str, float | None]
    suggested_cap: dict[str, float] | None
    trials: int
    gate_cases: int
    # The true gain, or under a goal of cost or latency the tolerance, that is proven in four runs of five.
    smallest_provable: float | None
    rule: str
    pilot: dict[str, Any] | None
    unpriced: list[str]
    # Whether the tokens and dollars lack the model calls of the user's program, which only a pilot shows.
    unmeasured: bool
    warnings: list[str]

    def __str__(self) -> str:
        splits = ", ".join(f"{count:,} {name}" for name, count in self.cases.items() if count)
        lines = [f"{self.agent} is ready to run, with {counted(sum(self.cases.values()), 'case')}: {splits}."]
        if pilot := self.pilot:
            lines.append(
                f"Pilot on {counted(pilot['cases'], 'train case')}: loss {pilot['loss']:.2f} ({pilot['low']:.2f} to "
                f"{pilot['high']:.2f}). No search can gain more than that."
            )
            if pilot["noise"] is not None:
                lines.append(f"  Asked again, a case's score moves by {pilot['noise']:.2f} (standard deviation).")
            lines.append(
                f"  It took {counted(pilot['calls'], 'call')} and {dollars(pilot['usd'])}. "
                "The run reuses its first answers."
            )
        lines += ["", *self._table(), "", f"That is about {counted(self.trials, 'trial')}. {self._provable()}"]
        if not self.pilot:
            lines.append(
                "Answer lengths, speed and the room to gain are guesses. --pilot measures them on a few cases."
            )
        if self.unmeasured:
            lines.append("The tokens and dollars leave out your program's model calls. --pilot measures them too.")
        elif self.unpriced:
            lines.append(f"The dollars leave out {', '.join(self.unpriced)}, for which no price is known.")
        for key, cap in (self.suggested_cap or {}).items():
            lines.append(f"Only a cap bounds the bill. This one would do: --{key.replace('_', '-')} {cap:.12g}")
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])

    def _table(self) -> Iterator[str]:
        yield f"{'':<9}{'typical':>12}{'likely range':>28}{'at most':>14}"
        for unit in Spend._fields:
            typical, low, high, bound = (
                _amount(unit, of[unit]) for of in (self.typical, self.low, self.high, self.at_most)
            )
            likely = f"{low} to {high}"
            if not self.high[unit] and (self.unmeasured or (unit == "usd" and self.unpriced)):
                typical = likely = "unknown"
            yield f"{unit.replace('usd', 'dollars'):<9}{typical:>12}{likely:>28}{bound:>14}"

    def _provable(self) -> str:
        what = "gain" if self.goal == "quality" else "tolerance"
        if self.rule == "raw":
            return "The raw rule proves nothing."
        if self.smallest_provable is None:
            return f"{counted(self.gate_cases, 'validation case')} can prove no {what}."
        size = f"{100 * self.smallest_provable:.1f} points" if what == "gain" else f"{self.smallest_provable:.3f}"
        return f"The smallest {what} that {counted(self.gate_cases, 'validation case')} can prove is about {size}."


def plan(
    agent: AnyAgent,
    *,
    pilot: bool = False,
    proposer: Mapping[str, Any] | AnyProposer | None = None,
    **keywords: Unpack[AgentOptions],
) -> Plan:
    """Checks the agent as `optimize` would, from the same arguments. Without `pilot`, it spends and writes nothing."""
    return finish(_plan(prepare_run(agent, proposer, keywords).allotted(), pilot=pilot))


async def _plan(run: Run, *, pilot: bool) -> Plan:
    project, spec = run.project, run.project.search
    await require_run_budget(project, run.splits)
    if spec.axes.numeric:
        study_database(project)
    price = await CasePrice.guess(project, run.splits.train)
    answer = "x" * int(CHARS_PER_TOKEN * price.output_tokens / price.agent.calls + 1)
    outlook, variance, report = (Outlook(price, _GUESSED_QUALITY, _GUESSED_NOISE, answer), TYPICAL_VARIANCE, None)
    if pilot:
        outlook, variance, report = await _fly_pilot(run, outlook)
    simulations: list[Simulated] = []
    while len(simulations) < _FEWEST_SIMULATIONS or (
        len(simulations) < _MOST_SIMULATIONS and sum(r.answers for r in simulations) < _MOST_SIMULATED_ANSWERS
    ):
        simulations.append(await simulate(run, outlook, len(simulations)))
    typical, low, high = (_over(simulations, choose) for choose in (median, min, max))
    gate = int(median(simulated.gate_cases for simulated in simulations))
    clusters = count_clusters(distinct(run.splits.validation)[:gate])
    smallest = smallest_provable_gain(clusters, spec.acceptance.alpha, variance)
    warnings = [*run.allotment.notes(), *run_warnings(project, run.splits, gate, variance)]
    if project.spec.execution.batch:
        warnings.append("The minutes leave out the wait for batches, which can take up to a day each.")
    if report and smallest and spec.goal == "quality" and report["loss"] < smallest:
        warnings.append("The pilot leaves less to gain than can be proved. Add harder cases, or try `goal: cost`.")
    if report and report["failure"]:
        warnings.append(f"The agent failed on every case of the pilot: {report['failure']}")
    if not (trials := int(median(simulated.trials for simulated in simulations))) and spec.budget.caps:
        warnings.append("A cap is likely to end the run before any trial is scored, and then it has no verdict.")
    # Without a pilot, a program that has a `cost_max` is planned at that.
    programs = {service.name for service in project.catalog.services if service.has_nested_calls}
    return Plan(
        agent=project.spec.name,
        goal=spec.goal,
        cases={name: len(cases) for name, cases in vars(run.splits).items()},
        typical=typical,
        low=low,
        high=high,
        at_most={unit: spec.budget.caps.get(f"max_{unit}") for unit in Spend._fields},
        suggested_cap=_suggested_cap(run, high),
        trials=trials,
        gate_cases=gate,
        smallest_provable=smallest,
        rule=spec.acceptance.rule,
        pilot=report,
        unpriced=sorted(project.catalog.unpriced),
        unmeasured=not pilot and bool(programs & project.catalog.unpriced),
        warnings=warnings,
    )


async def _fly_pilot(run: Run, guessed: Outlook) -> _Pilot:
    """The run's own first cases, asked as its baseline asks them, and some of them a second time."""
    project, loss, repeats = run.project, run.project.scorecard.loss, run.project.search.acceptance.repeats
    money = Budget(project.search.budget.caps).caps.times(_PILOT_SHARE)
    affordable = money.holds(guessed.price.agent.plus(guessed.price.judges).times(repeats))
    share = min(1.0, affordable / (_PILOT_CASES + _PILOT_REPEATS))
    cases = distinct(run.splits.train)[: max(1, int(share * _PILOT_CASES))]
    async with one_off("pilot", [project], run.options) as gateway:
        # A pilot measures the usual price and speed, and nobody should wait hours for it.
        gateway.fleet.execution = project.spec.execution.model_copy(update={"batch": False})
        runner = project.runner(gateway)
        first = await runner.score(ORIGINAL, cases, Scope("baseline"))
        if (failure := total_failure(first)) and not may_be_mended(failure):
            require_scores(first, gateway.ledger)
        again = await runner.score(ORIGINAL, cases[: int(share * _PILOT_REPEATS)], Scope("pilot", salt="again"))
        paid = gateway.ledger.total("paid", "open")
    qualities = [[loss.quality(scored) for scored in side] for side in (first, again)]
    moves = [(a - b) ** 2 for a, b in zip(*qualities, strict=False) if a is not None and b is not None]
    noise = fmean(moves) if moves else guessed.noise
    spread = pvariance([quality for quality in qualities[0] if quality is not None] or [0.0])
    estimate = loss.estimate(first)
    low, high = estimate.interval(0.0, 1.0)
    report: dict[str, Any] = {"cases": len(first), "loss": loss.of(first), "low": low, "high": high}
    report["failure"] = failure and failure.message
    report |= {"noise": math.sqrt(noise / 2) if moves else None, "calls": paid.calls, "usd": paid.usd}
    price = guessed.price.measured([*first, *again], repeats)
    outlook = replace(guessed, price=price, quality=1 - estimate.mean, noise=noise, answer=_typical_answer(first))
    return _Pilot(outlook, max(_LEAST_VARIANCE, noise + _CHANGE_VARIANCE_SHARE * spread), report)


def _typical_answer(scores: Sequence[Scored]) -> str:
    return "x" * int(1 + fmean(len(answer.text) for scored in scores for answer in scored.answers))


def _over(simulations: Sequence[Simulated], choose: Any) -> dict[str, float]:
    spent = Spend(*map(choose, zip(*(simulated.spent for simulated in simulations), strict=True)))
    return spent._replace(calls=round(spent.calls), tokens=round(spent.tokens))._asdict()


def _suggested_cap(run: Run, high: dict[str, float]) -> dict[str, float] | None:
    unit = "usd" if high["usd"] and not run.project.catalog.unpriced else "calls"
    if {f"max_{unit}", "max_usd"} & run.project.search.budget.caps.keys():
        return None
    amount = _CAP_MARGIN * high[unit]
    step = 10.0 ** (math.floor(math.log10(amount)) - 1)
    rounded = float(f"{math.ceil(amount / step) * step:.2g}")
    return {f"max_{unit}": math.ceil(rounded) if unit == "calls" else rounded}


def _amount(unit: str, value: float | None) -> str:
    if value is None:
        return "no cap"
    return dollars(value) if unit == "usd" else f"{value:,.1f}" if unit == "minutes" else f"{value:,.0f}"
