"""The gate: the only way from lead to best, and the only reader of validation and test cases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

from evaltune.events import GateCompleted, GateStarted, TestCompleted, TestStarted
from evaltune.gateway.gateway import Scope
from evaltune.metrics.scored import Pair, Scored
from evaltune.rollouts.runner import CutShortError
from evaltune.search.collapse import CollapseCheck, common_pairs
from evaltune.search.context import Context
from evaltune.search.evidence import Evidence
from evaltune.search.guards import Guard
from evaltune.search.proposal import Lead
from evaltune.spec.candidate import ORIGINAL, Candidate
from evaltune.spec.cases import Case
from evaltune.spec.splits import distinct
from evaltune.stats.power import fewest_clusters

# In the ledger: {case id: the candidate that it was last held out for}.
HELD_OUT = "held_out"


@dataclass(frozen=True)
class Look:
    """One significance test of a lead on validation. With stop rules, a run takes several."""

    number: int
    lead: Lead
    evidence: Evidence
    alpha: float
    passed: bool
    train_gain: float
    # Unproven, and significantly below its train gain: it was fitted to the train cases.
    quarantined: bool

    @property
    def loss(self) -> float:
        return self.evidence.loss.of([pair.after for pair in self.evidence.pairs])

    def as_json(self) -> dict[str, Any]:
        return {
            "look": self.number,
            "patch": dict(self.lead.candidate.patch),
            "alpha": self.alpha,
            "p_value": self.evidence.p_value,
            "passed": self.passed,
            "quarantined": self.quarantined,
            "train_gain": self.train_gain,
            "saving": self.evidence.saving if self.evidence.spec.tolerance else None,
            **self.evidence.as_json(),
        }


class Gate:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.looks: list[Look] = []
        self._phases_without_progress = 0

    @property
    def best(self) -> Look | None:
        """Of the leads that passed, the best on validation. An equal score displaces nothing."""
        return max((look for look in self.looks if look.passed), key=self._merit, default=None)

    async def after_phase(self, lead: Lead, original: Sequence[Scored]) -> str | None:
        """The stop rule that now ends the search, if any."""
        spec = self._context.spec
        record = max(map(self._merit, self.looks), default=None)
        progress = False
        if lead.candidate.patch and all(look.lead.candidate != lead.candidate for look in self.looks):
            number, size = len(self.looks) + 1, self._context.planner.samples.gate
            with self._context.planner.step(2 * size):
                evidence = await self._compare(lead.candidate, "validation", size, whole=True)
            assert evidence
            # These shares add up to half of alpha however many looks there are. The last look has the rest.
            look = await self._judge(lead, evidence, spec.acceptance.alpha / 2 / (number * (number + 1)), original)
            progress = evidence.gain > 0 if record is None else self._merit(look) > record
            if spec.target_loss is not None and look.loss <= spec.target_loss:
                return "target_loss"
        self._phases_without_progress = 0 if progress else self._phases_without_progress + 1
        return "plateau" if self._phases_without_progress >= (spec.plateau or math.inf) else None

    async def last_look(self, lead: Lead, original: Sequence[Scored], collapsed: Sequence[Guard] = ()) -> None:
        """`collapsed` holds the collapses that the race has already found in this lead."""
        if not lead.candidate.patch:
            return
        spec = self._context.spec
        evidence = next((look.evidence for look in self.looks if look.lead.candidate == lead.candidate), None)
        size = self._context.planner.release("gate")
        if evidence := evidence or await self._compare(lead.candidate, "validation", size):
            alpha = spec.acceptance.alpha / (2 if spec.looks_after_phases else 1)
            await self._judge(lead, replace(evidence, collapsed=collapsed or evidence.collapsed), alpha, original)

    async def test(self, candidate: Candidate) -> Evidence | None:
        """Scored once, after every choice has been made."""
        evidence = await self._compare(candidate, "test", self._context.planner.release("test"))
        if evidence:
            self._context.events.emit(TestCompleted(**evidence.as_json()))
        return evidence

    def _merit(self, look: Look) -> float:
        if self._context.spec.goal != "quality":
            return look.evidence.saving
        return look.evidence.gain if self._context.loss.judged else -look.loss

    async def _judge(self, lead: Lead, evidence: Evidence, alpha: float, original: Sequence[Scored]) -> Look:
        context = self._context
        proven = evidence.proves(alpha, context.min_delta)
        if proven and not evidence.has_red_guard and (collapsed := await self._collapses(lead, evidence, original)):
            evidence = replace(evidence, collapsed=collapsed)
        before, after = context.loss.estimate(original), context.loss.estimate(lead.scores)
        paired = context.loss.judged and context.spec.goal == "quality"
        train_gain = lead.standing if paired else before.mean - after.mean
        total_error = math.hypot(before.error, after.error, evidence.contrast.estimate.error)
        level = context.spec.acceptance.alpha
        overfitted = evidence.contrast.clusters >= fewest_clusters(level) and (
            (train_gain - evidence.gain) / total_error > NormalDist().inv_cdf(1 - level)
        )
        passed = proven and not evidence.has_red_guard
        look = Look(len(self.looks) + 1, lead, evidence, alpha, passed, train_gain, overfitted and not proven)
        self.looks.append(look)
        if context.events.listeners:
            context.events.emit(GateCompleted(**look.as_json()))
        return look

    async def _collapses(self, lead: Lead, evidence: Evidence, original: Sequence[Scored]) -> list[Guard]:
        """Collapses that the gate's sample is too small to show. More cases can only block a lead, so alpha holds."""
        context = self._context
        unused = self._draw("validation", lead.candidate)[len(evidence.pairs) :]
        held_out = {case.id for case in unused}

        async def duel(cases: Sequence[Case]) -> list[Pair]:
            self._mark_spent([case for case in cases if case.id in held_out], lead.candidate)
            return await context.rollouts.duel(ORIGINAL, lead.candidate, cases, Scope("gate"))

        check = CollapseCheck(context, [*unused, *context.splits.train])
        return await check.run([*evidence.pairs, *common_pairs(original, lead.scores)], duel)

    def _mark_spent(self, cases: Sequence[Case], lead: Candidate) -> None:
        ledger = self._context.ledger
        ledger.remember(HELD_OUT, (ledger.recall(HELD_OUT) or {}) | {case.id: lead.id for case in cases})

    async def _compare(self, lead: Candidate, split: str, size: int, *, whole: bool = False) -> Evidence | None:
        context, ledger = self._context, self._context.ledger
        name, phase = f"{split}/{lead.id}", "test" if split == "test" else "gate"
        cases = self._draw(split, lead)[:size][: ledger.recall(name)]
        if not cases:
            return None
        self._mark_spent(cases, lead)
        started = TestStarted if split == "test" else GateStarted
        context.events.emit(started(look=len(self.looks) + 1, cases=len(cases)))
        # Hosted models drift, so both answers of a pair must be of the same time. The salt ties them to this lead.
        scope = Scope(phase, salt=lead.id)
        try:
            pairs = await context.rollouts.duel(ORIGINAL, lead, cases, scope)
        except CutShortError as cut:
            if whole:
                raise
            pairs = cut.finished
            ledger.remember(name, len(pairs))
        return Evidence(pairs, context.loss, context.spec) if pairs else None

    def _draw(self, split: str, lead: Candidate) -> list[Case]:
        """Cases that earlier runs have spent on other candidates come last."""
        ledger = self._context.ledger
        pool = distinct(getattr(self._context.splits, split))

        def spent() -> list[str]:
            earlier = {key: owner for run in ledger.recall_earlier(HELD_OUT) for key, owner in run.items()}
            return [case.id for case in pool if earlier.get(case.id, lead.id) != lead.id]

        used = set(ledger.decide(f"{split}/spent", spent))
        return sorted(pool, key=lambda case: case.id in used)
