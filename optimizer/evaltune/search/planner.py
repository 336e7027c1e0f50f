"""Divides the budget between the search, the gate and the test."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from evaltune.gateway.budget import NOTHING, Budget, CapReachedError, Spend
from evaltune.gateway.ledger import Ledger
from evaltune.metrics.scored import Scored
from evaltune.spec.schema.search import SearchSpec
from evaltune.spec.splits import Splits, distinct
from evaltune.stats.power import clusters_to_prove, fewest_clusters

FIRST_BATCH = 16
# In the ledger, before a lineage: how its runs were paced, so that one under a higher cap can replay them.
PACES = "paces/"
# A run with no cap is planned as if it could pay for this many answers.
UNCAPPED_ANSWERS = 4000
_HELD_OUT_SHARE, _GATE_SHARE = 1 / 3, 0.6
# Until the gate has this many cases, its size limits what ships more than the search does, so it gets more.
_AMPLE_GATE_CASES, _SCARCE_HELD_OUT_SHARE, _SCARCE_GATE_SHARE = 150, 0.4, 0.75
# More cases would narrow the intervals by less than a point.
_MOST_GATE_CASES, _MOST_TEST_CASES = 2000, 1000
# For a lead with a large gain, the gate may shrink to this share of its cases. Its guards still need this many.
_LEAST_GATE_SHARE, _GUARD_CASES = 2 / 3, 400
# A lead's gain on train holds luck, so the gate must be able to prove this share of it.
_TRUSTED_GAIN = 1 / 3
_FEWEST_TEST_CASES = 4
_LOOKS_PLANNED_FOR = 3
# Tokens, dollars and time vary from case to case, and the number of calls mostly does not.
_MARGIN = Spend(calls=1.0, tokens=1.1, usd=1.1, minutes=1.5)


class Samples(NamedTuple):
    gate: int
    test: int


class Pace(NamedTuple):
    """What the limits of a phase follow from."""

    # That the whole search can pay for.
    answers: float
    capped: bool
    train_cases: int
    # The calls that may be in flight, when the run began.
    in_flight: float
    gate_cases: int


def held_out_samples(answers: float, splits: Splits, spec: SearchSpec) -> Samples:
    """From the number of answers that the whole budget buys, never from a score."""
    validation, test = len(distinct(splits.validation)), len(distinct(splits.test))
    looks = _LOOKS_PLANNED_FOR if spec.looks_after_phases else 1
    half = (answers if math.isfinite(answers) else UNCAPPED_ANSWERS) / 2
    # The larger share must leave a baseline, a trial and its proposer's calls.
    larger = min(_SCARCE_HELD_OUT_SHARE * half, _AMPLE_GATE_CASES / _SCARCE_GATE_SHARE, half - FIRST_BATCH - 3)
    pairs = max(_HELD_OUT_SHARE * half, larger)
    scarce = min(_SCARCE_GATE_SHARE * pairs, _AMPLE_GATE_CASES)
    wanted = min(_MOST_GATE_CASES, max(_GATE_SHARE * pairs, scarce, pairs - test) / looks)
    if spec.tolerance:
        # Showing that little was lost takes a known number of cases, and nothing can ship without them.
        needed = 2 * clusters_to_prove(spec.tolerance, spec.acceptance.alpha)
        wanted = max(wanted, min(needed, _HELD_OUT_SHARE * answers / 2 / looks * 0.9))
    gate = min(validation, max(fewest_clusters(spec.acceptance.alpha) + 1, int(wanted)))
    rest = pairs - gate * looks if math.isfinite(answers) else (1 - _GATE_SHARE) * pairs
    return Samples(gate, min(test, _MOST_TEST_CASES, max(_FEWEST_TEST_CASES, int(rest))))


def least_answers(splits: Splits, spec: SearchSpec) -> int:
    """A baseline, one trial, and the smallest gate and test."""
    if spec.acceptance.rule == "raw":
        return 2 * len(distinct(splits.train))
    return 2 * min(FIRST_BATCH, len(distinct(splits.train))) + 2 * sum(held_out_samples(0, splits, spec))


class BudgetPlanner:
    """Every step of the search is admitted here and recorded, so a resume stops at the same step as the cap did."""

    def __init__(
        self,
        budget: Budget,
        ledger: Ledger,
        splits: Splits,
        spec: SearchSpec,
        in_flight: int,
        lineage: str = "",
        sharing: int = 1,
    ) -> None:
        """Runs of one `lineage` differ only in their caps. `sharing` runs share the calls `in_flight`."""
        self._budget, self._ledger, self._splits, self._spec = budget, ledger, splits, spec
        self._in_flight, self._runs_key = in_flight, PACES + lineage
        self._own_in_flight = in_flight / sharing
        self._steps = self._answers_admitted = self._held_back = self._planned_gate = 0
        self._original = self._lead = Spend(calls=1)
        self._minutes_per_answer = self._shared = 0.0
        self.samples, self._most_gate = Samples(0, 0), sys.maxsize
        self._answers: float = UNCAPPED_ANSWERS
        # For each earlier run under a lower cap: its last step, `answer_budget`, calls in flight and gate cases.
        self._earlier_runs: list[list[float]] = []

    @property
    def answer_budget(self) -> float:
        """How many answers the whole search can pay for. Sample sizes and trial limits follow from it.

        After a cap is raised, the old number holds until the old run's last step, so that all its answers are reused.
        """
        return self.pace.answers

    @property
    def capped(self) -> bool:
        return self._budget.capped

    @property
    def pace(self) -> Pace:
        run = next((run[1:] for run in self._earlier_runs if self._steps < run[0]), self._own_pace)
        # A run of version 0.1.0 stored only its answers.
        answers, in_flight, gate = run + [0, 1, self.samples.gate][len(run) :]
        return Pace(answers, self.capped, len(self._splits.train), in_flight, int(gate))

    @property
    def _own_pace(self) -> list[float]:
        return [self._answers, self._own_in_flight, self.samples.gate]

    @property
    def answers_left(self) -> float:
        """Of `answer_budget`, by count and not by the bill, so that a replay finds the same number."""
        return self.answer_budget - self._answers_admitted

    def plan(self, baseline: Sequence[Scored]) -> None:
        """Divides the budget, once the baseline has shown what an answer costs."""
        self._original = self._lead = self._price(baseline)

        def choose() -> list[float]:
            answers = self._budget.whole.holds(self._original)
            samples = held_out_samples(answers, self._splits, self._spec)
            return [
                *samples,
                max(1, answers - 2 * sum(samples)) if math.isfinite(answers) else UNCAPPED_ANSWERS,
            ]

        gate, test, self._answers = self._ledger.decide("samples", choose)
        # A resume must replay the same search, even with another `parallel_test_cases`.
        self._own_in_flight = self._ledger.decide("allowed_in_flight", lambda: self._own_in_flight)
        self._earlier_runs = self._ledger.decide("paces", self._recall_runs)
        self.samples = Samples(int(gate), int(test))
        # A cap that the user or a sweep has raised since also buys a larger gate and test, unless they have run.
        if not self._spec.looks_after_phases:
            self.samples = Samples(*map(max, self.samples, map(int, choose()[:2])))
        self._planned_gate = self.samples.gate
        self._set_aside()

    def reprice(self, lead: Sequence[Scored], shared: float = 0.0) -> None:
        """`shared` is the share of the lead's price that goes to calls which the original makes too."""
        self._lead, self._shared = self._price(lead), shared
        self._set_aside()

    def fit_gate(self, train_gain: float) -> None:
        """Hands the search the cases that a gain this large does not need. No held-out score has a say in that."""
        if self._spec.goal == "quality" and not self._spec.looks_after_phases and train_gain > 0:
            needed = clusters_to_prove(_TRUSTED_GAIN * train_gain, self._spec.acceptance.alpha)
            least = max(needed, _GUARD_CASES, int(_LEAST_GATE_SHARE * self._planned_gate))
            self._most_gate = min(self._most_gate, least)
            self._set_aside()

    def hold_back(self, answers: int) -> None:
        """Keeps this many of the lead's answers from the search, for trimming the lead once it is over."""
        self._held_back = answers
        self._set_aside()

    @contextmanager
    def step(self, answers: int, extra: Spend = NOTHING) -> Iterator[None]:
        """Raises `CapReachedError` before a step that cannot be afforded, or from one that reaches a cap."""
        self._steps += 1
        name, started = f"step/{self._steps}", self._budget.clock.minutes()
        try:
            if cap := self._ledger.recall(name):
                raise CapReachedError(cap)
            if cap is None:
                self._budget.require(extra.plus(self._timed(self._lead), answers))
                self._ledger.remember(name, "")
            self._answers_admitted += answers
            yield
        except CapReachedError as reached:
            self._ledger.remember(name, reached.cap)
            raise
        # The first step also waits for the workers to start.
        if answers >= FIRST_BATCH and self._steps > 1:
            pace = (self._budget.clock.minutes() - started) / answers
            self._minutes_per_answer = max(pace, 0.8 * self._minutes_per_answer)
            self._set_aside()

    def end_search(self) -> None:
        self._ledger.remember(self._runs_key, [*self._earlier_runs, [self._steps, *self._own_pace]])
        # This also frees what a sweep has kept from the search.
        self._budget.set_aside = NOTHING
        self.hold_back(0)

    def release(self, sample: str) -> int:
        """Frees the money for the "gate" or the "test", and says how many cases it still pays for."""
        gate, test = self.samples
        self._budget.set_aside = NOTHING
        affordable = self._budget.left.holds(self._pair)
        if sample == "test":
            return self._ledger.decide("test/cases", lambda: int(min(test, affordable + 1e-6)))
        share = min(1.0, (affordable + 1e-6) / (gate + test))
        self._budget.set_aside = self._pair.times(int(test * share) / 2)
        return self._ledger.decide("gate/cases", lambda: int(min(affordable + 1e-6, math.ceil(gate * share))))

    @property
    def _pair(self) -> Spend:
        # A shared step is paid for once. Each side is still one call of the target, and waits as long.
        shared = Spend(tokens=self._lead.tokens, usd=self._lead.usd).times(self._shared)
        return self._timed(self._original).plus(self._timed(self._lead)).plus(shared, -1)

    def _recall_runs(self) -> list[list[float]]:
        runs = [] if self._ledger.fresh else self._ledger.recall_earlier(self._runs_key)
        return [run for run in next(iter(runs), []) if run[1] < self._answers or not self.capped]

    def _set_aside(self) -> None:
        self.samples = self.samples._replace(gate=min(self.samples.gate, self._most_gate))
        needed = Spend(*(amount * margin for amount, margin in zip(self._pair, _MARGIN, strict=True)))
        held_out = Spend(*map(min, needed.times(sum(self.samples)), self._budget.whole.times(0.5)))
        self._budget.set_aside = held_out.plus(self._timed(self._lead), self._held_back)

    def _timed(self, price: Spend) -> Spend:
        return price._replace(minutes=max(price.minutes, self._minutes_per_answer))

    def _price(self, scores: Sequence[Scored]) -> Spend:
        """The mean price of one case, with its repeats and judges."""
        whole = NOTHING
        for scored in scores:
            minutes = scored.seconds * self._spec.acceptance.repeats / 60 / self._in_flight
            whole = whole.plus(Spend(scored.bill.calls, scored.bill.tokens, scored.bill.usd, minutes))
        return whole.times(1 / len(scores)).at_least(Spend(calls=1))
