"""The final: what each run ships answers the same validation cases, and a winner is picked."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from evaltune.gateway.budget import NOTHING, CapReachedError, Spend
from evaltune.gateway.gateway import Gateway, Scope
from evaltune.metrics.scored import Pair, Scored, total
from evaltune.rollouts.runner import Runner
from evaltune.run.optimize import Run
from evaltune.search.evidence import describe
from evaltune.search.expense import expense
from evaltune.search.gate import HELD_OUT
from evaltune.spec.candidate import ORIGINAL, Candidate
from evaltune.spec.cases import Case
from evaltune.spec.identity import digest
from evaltune.spec.splits import distinct, suite_hash
from evaltune.tasks import together
from evaltune.workflows.sweep.grant import with_margin

# The first cases show what one costs, and the sample then grows while the money lasts.
_FIRST_CASES, _GROWTH, _MOST_CASES = 2, 4, 1000
_CHALLENGER = Candidate({"side": "challenger"})


@dataclass
class Finalist:
    run_id: str
    run: Run
    summary: Mapping[str, Any]
    # What its own agent file's caps leave.
    own_budget_left: Spend
    scores: list[Scored] = field(default_factory=list)
    # Under a judge: what the group's first run scored on the same cases, graded together with these answers.
    reference: list[Scored] = field(default_factory=list)

    @property
    def best(self) -> Candidate:
        return Candidate(self.summary["patch"])

    @property
    def own_figures(self) -> Mapping[str, Any]:
        """What the run itself measured of its best. With no gate that is the original, to which nothing was fitted."""
        if look := self.summary["validation"]:
            return dict(look["lead" if self.summary["patch"] else "original"])
        return {"loss": self.summary["losses"]["train"]["original"]}

    @property
    def spent(self) -> Spend:
        return Spend.of(total(scored.bill for scored in self.scores))

    @property
    def price(self) -> Spend:
        return with_margin(self.spent.times(1 / len(self.scores)))

    def as_json(self) -> dict[str, Any]:
        loss, count = self.run.project.scorecard.loss, len(self.scores)
        scores = [replace(s, metrics={key: min(1.0, max(0.0, v)) for key, v in s.metrics.items()}) for s in self.scores]
        low, high = loss.estimate(scores).interval(0.0, 1.0)
        tokens = sum(scored.agent_bill.tokens for scored in scores) / count
        return describe(scores, loss) | {"low": low, "high": high, "cases": count, "tokens": tokens}


def comparable_groups(finalists: Sequence[Finalist]) -> list[list[Finalist]]:
    """Only runs with the same validation cases, loss and goal can be compared."""
    groups: dict[str, list[Finalist]] = defaultdict(list)
    for finalist in finalists:
        run = finalist.run
        if run.splits.validation:
            search, weights = run.project.search, dict(run.project.scorecard.loss.weights)
            cases = suite_hash(run.splits.validation)
            groups[digest(cases, run.identity.parts["metrics"], weights, search.goal)].append(finalist)
    return list(groups.values())


async def score_finalists(group: Sequence[Finalist], gateway: Gateway, money: Spend) -> None:
    """The sample's size follows from `money` and prices, never from a score."""
    ledger, name = gateway.ledger, f"final/{digest([finalist.run_id for finalist in group])}"
    pool = distinct(group[0].run.splits.validation)[:_MOST_CASES]
    # A run's own caps are laid on the one budget while it is scored, so then each needs it alone.
    turns = [[finalist] for finalist in group] if any(min(f.own_budget_left) < math.inf for f in group) else [group]
    done, size = 0, min(_FIRST_CASES, len(pool))
    while size > done and ledger.recall(f"{name}/cut") != size:
        cases = pool[done:size]
        ledger.remember(HELD_OUT, (ledger.recall(HELD_OUT) or {}) | {case.id: name for case in cases})
        try:
            for turn in turns:
                await together([_score(finalist, group[0], cases, gateway) for finalist in turn])
        except CapReachedError:
            ledger.remember(f"{name}/cut", size)
            break
        done = size
        affordable = min(
            money.holds(reduce(Spend.plus, (finalist.price for finalist in group), NOTHING)),
            *(finalist.own_budget_left.holds(finalist.price) for finalist in group),
        )
        size = int(min(len(pool), _GROWTH * done, affordable + 1e-9))
    for finalist in group:
        del finalist.scores[done:]
        if finalist.reference:
            finalist.scores = list(map(_without_drift, finalist.scores, finalist.reference, group[0].scores))


def _without_drift(own: Scored, reference: Scored, first: Scored) -> Scored:
    """The first run's score plus the paired difference from it, which can leave the range from 0 to 1."""
    keys = own.metrics.keys() & reference.metrics.keys() & first.metrics.keys()
    return replace(own, metrics={k: own.metrics[k] + (first.metrics[k] - reference.metrics[k]) for k in sorted(keys)})


async def _score(finalist: Finalist, first: Finalist, cases: Sequence[Case], gateway: Gateway) -> None:
    project, budget = finalist.run.project, gateway.budget
    agents = {ORIGINAL: first.run.project.agent_for(first.best), _CHALLENGER: project.agent_for(finalist.best)}
    scoring = digest(first.run_id, finalist.run_id)
    runner = Runner(agents.__getitem__, project.scorecard, gateway, project.search.acceptance.repeats, scoring)
    caps, used = budget.caps, budget.paid.plus(gateway.ledger.spent()[1])
    budget.caps = Spend(*map(min, caps, used.plus(finalist.own_budget_left).plus(finalist.spent, -1)))
    # The gates' answers are not used again: a lead that passed was lucky with them.
    scope = Scope("final", salt="final")
    try:
        if finalist is first or not project.scorecard.judged:
            finalist.scores += await runner.score(_CHALLENGER, cases, scope)
        else:
            pairs = await runner.duel(ORIGINAL, _CHALLENGER, cases, scope)
            finalist.reference += [pair.before for pair in pairs]
            finalist.scores += [pair.after for pair in pairs]
    finally:
        budget.caps = caps


def pick(group: Sequence[Finalist]) -> Mapping[str, Any] | None:
    """The winner, and the runs that could be the best all the same. None if nothing at all was scored."""
    if not (found := _by_the_final(group) if group[0].scores else _by_own_figures(group)):
        return None
    winner, unbeaten = found
    return {
        "winner": winner.run_id,
        "tied": [finalist.run_id for finalist in unbeaten if finalist is not winner],
        "runs": [finalist.run_id for finalist in group],
        "cases": len(winner.scores),
        "goal": winner.run.project.search.goal,
    }


def _by_own_figures(group: Sequence[Finalist]) -> tuple[Finalist, Sequence[Finalist]] | None:
    """For a final that a cap left no case. These figures are not paired, so they rule out no run."""
    if not (measured := [finalist for finalist in group if finalist.own_figures["loss"] is not None]):
        return None
    measured.sort(key=lambda finalist: finalist.own_figures["loss"])
    search = measured[0].run.project.search
    if not search.tolerance:
        return measured[0], group
    worst = measured[0].own_figures["loss"] + search.tolerance
    cost = "latency_ms" if search.goal == "latency" else "usd_per_case"
    within = (finalist for finalist in measured if finalist.own_figures["loss"] <= worst)
    return min(within, key=lambda finalist: finalist.own_figures.get(cost, math.inf)), group


def _by_the_final(group: Sequence[Finalist]) -> tuple[Finalist, Sequence[Finalist]]:
    """Each run is tested against the top score at alpha divided by the number of its rivals, so the truly
    best one is among those left with a chance of at least 1 - alpha.
    """
    project = group[0].run.project
    loss, search = project.scorecard.loss, project.search

    def cost(finalist: Finalist) -> float:
        return sum(expense(scored, search) for scored in finalist.scores)

    top = min(group, key=lambda finalist: (round(loss.of(finalist.scores), 9), cost(finalist)))
    alpha = search.acceptance.alpha / max(1, len(group) - 1)
    unbeaten = [
        finalist for finalist in group if loss.contrast(list(map(Pair, finalist.scores, top.scores))).p_better > alpha
    ]
    winner = top
    if search.tolerance:
        worst = loss.of(top.scores) + search.tolerance
        unbeaten = [finalist for finalist in group if loss.of(finalist.scores) <= worst]
        winner = min(unbeaten, key=cost)
    return winner, unbeaten
