"""How often `goal: cost` keeps a 28% cut, by what it truly loses: python -m benchmarks.savings

The race, the budget and the gate are the product's. The agent is simulated: it is right on 80% of the cases,
and the cut changes its luck on a share of them.
"""

import argparse
import asyncio
import random
from contextlib import closing

from scipy.stats import binomtest

from evaltune.events import Events
from evaltune.gateway.budget import Budget
from evaltune.gateway.ledger import Ledger
from evaltune.metrics.loss import Loss
from evaltune.metrics.scored import Pair, Scored
from evaltune.models.calls import Bill
from evaltune.search.context import Context
from evaltune.search.loop import Search
from evaltune.search.planner import BudgetPlanner
from evaltune.search.proposers.listed import ListedProposer
from evaltune.spec.cases import Case, Turn
from evaltune.spec.schema.search import SearchSpec
from evaltune.spec.splits import Splits

SKILL, CUT, TOLERANCE = 0.8, 0.28, 0.05
CASES = tuple(Case(str(n), str(n), (Turn(f"<{n}>"),), str(n)) for n in range(2233))
SPLITS = Splits(CASES[:1333], CASES[1333:2133], CASES[2133:])
SPEC = SearchSpec(goal="cost", tolerance=TOLERANCE, candidates=[{"cut": True}])


class Desk:
    def __init__(self, loss, churn, seed):
        self._loss, self._churn, self._chance = loss, churn, random.Random(seed)
        self._luck, self._scores = {}, {}

    async def score(self, candidate, cases, scope):
        return [self._scored(bool(candidate.patch), case) for case in cases]

    async def duel(self, before, after, cases, scope):
        return list(map(Pair, await self.score(before, cases, scope), await self.score(after, cases, scope)))

    def _scored(self, cut, case):
        if (cut, case.id) not in self._scores:
            luck = self._luck.setdefault(case.id, self._chance.random())
            if cut and self._chance.random() < self._churn:
                luck = self._chance.random()
            usd = (1 - CUT * cut) * self._chance.uniform(0.9, 1.1)
            right = float(luck < SKILL - self._loss * cut)
            self._scores[cut, case.id] = Scored(case, (), {"right": right}, usd=usd, bill=Bill(1))
        return self._scores[cut, case.id]


async def is_kept(desk):
    async def nothing(*_):
        pass

    with closing(Ledger(None)) as ledger:
        context = Context(
            spec=SPEC,
            splits=SPLITS,
            original={"cut": False},
            loss=Loss({"right": 1}),
            min_delta=0.01,
            rollouts=desk,
            planner=BudgetPlanner(Budget({}), ledger, SPLITS, SPEC, 16),
            ledger=ledger,
            events=Events(),
            report_batch=nothing,
            after_cycle=nothing,
        )
        return bool((await Search(context, [ListedProposer(SPEC.candidates)]).run()).best.patch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    runs = parser.parse_args().runs
    for churn in (0.3, 0.6):
        for loss in (0.0, 0.051, 0.08):
            kept = sum(asyncio.run(is_kept(Desk(loss, churn, f"{churn} {loss} {n}"))) for n in range(runs))
            low, high = binomtest(kept, runs).proportion_ci()
            print(
                f"{churn * 2 * SKILL * (1 - SKILL):.0%} of cases flip by chance, true loss {loss}: "
                f"kept in {kept} of {runs} ({low:.1%} to {high:.1%})",
                flush=True,
            )


if __name__ == "__main__":
    main()
