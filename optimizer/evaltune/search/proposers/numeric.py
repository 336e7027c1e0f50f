"""The numeric phase: Optuna's TPE, sampled in one place, with one study for the whole run.

The study holds each trial's loss, for people. The sampler is told the trial's posterior gain, so that short and long
trials compare. What other phases have gained is subtracted from it, so that trials of different cycles compare.
"""

import math
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol

from evaltune.gateway.ledger import Ledger
from evaltune.gateway.pending import Studied
from evaltune.search.proposal import Lead, PhaseProposer, Proposal, Trial
from evaltune.spec.identity import derive_seed, digest
from evaltune.spec.schema.search import NumericAxis, SearchSpec

if TYPE_CHECKING:
    import optuna
    from optuna.trial import FrozenTrial, TrialState

_DRAWS_FOR_A_NEW_POINT = 12
# Floats are rounded to about a thousandth of their range, which no suite could tell apart.
_FLOAT_DIGITS = 3


class Studies(Protocol):
    async def new_study(self, name: str, objective: str) -> int: ...

    async def add_trial(self, study: int, trial: "FrozenTrial") -> int: ...

    async def update(
        self, trial: int, attributes: Mapping[str, Any], *, end: tuple["TrialState", float | None]
    ) -> None: ...


class NumericProposer(PhaseProposer):
    phase = "numeric"

    def __init__(self, spec: SearchSpec, studies: Studies, ledger: Ledger, name: str) -> None:
        self._axes, self._goal, self._seed = spec.axes.numeric, spec.goal, spec.seed
        self._studies, self._ledger, self._name = studies, ledger, name
        self._distributions = {axis.path: _distribution(axis) for axis in self._axes}
        self._study: int | None = None
        # Every agent that was tried, so that none is tried twice.
        self._tried: set[str] = set()
        # What the sampler knows, and the points that are still racing.
        self._history: list[FrozenTrial] = []
        self._racing: list[Mapping[str, Any]] = []
        # What this phase has gained for the lead over all cycles.
        self._gained = 0.0

    async def begin(self, lead: Lead, cycle: int, trials: int) -> None:
        first = self._study is None
        if self._study is None:
            objective = "loss" if self._goal == "quality" else f"{self._goal} as a share of the original's"
            self._study = await self._studies.new_study(self._name, objective)
        self._cycle, self._asked, self._other_gains = cycle, 0, lead.standing - self._gained
        self._warm_up = max(2, min(trials // 3, 2 * len(self._axes) + 2)) if first else 0
        self._tried.add(digest(dict(lead.values)))
        start = {axis.path: lead.values[axis.path] for axis in self._axes}
        if all(_holds(axis, start[axis.path]) for axis in self._axes):
            if all(known.params != start for known in self._history):
                self._history.append(self._frozen(start, -self._gained))
            attributes = {
                "loss": lead.loss,
                "evaltune": {"cycle": cycle, "outcome": "start", "cases": len(lead.scores)},
            }
            await self._studies.add_trial(
                self._study, self._frozen(start, self._value(lead.loss, lead.standing), attributes)
            )

    async def ask(self, lead: Lead, most: int) -> list[Proposal]:
        assert self._study is not None
        proposals, self._racing = [], []
        for _ in range(most):
            self._asked += 1
            point = self._ledger.decide(f"point/{self._cycle}/{self._asked}", lambda: self._new_point(lead))
            if not point:
                break
            self._tried.add(digest({**lead.values, **point}))
            self._racing.append(point)
            studied = Studied(await self._studies.add_trial(self._study, self._frozen(point, None)), self._readable)
            summary = ", ".join(f"{path} = {value}" for path, value in point.items())
            proposals.append(Proposal(point, summary, study_trial=studied))
        return proposals

    async def tell(self, trial: Trial) -> None:
        from optuna.trial import TrialState

        assert trial.proposal.study_trial
        end: tuple[TrialState, float | None] = TrialState.FAIL, None
        if trial.standing is not None and trial.loss is not None:
            gain = trial.standing - self._other_gains
            self._gained = gain if trial.outcome == "lead" else self._gained
            # A whole unit of loss ranks a trial over a ceiling below every trial under it.
            self._history.append(self._frozen(trial.proposal.changes, (trial.outcome == "over_ceiling") - gain))
            state = TrialState.COMPLETE if trial.outcome == "lead" else TrialState.PRUNED
            end = state, self._value(trial.loss, trial.standing)
        found = {"cycle": self._cycle, "trial_id": trial.id, "outcome": trial.outcome, "cases": len(trial.scores)}
        await self._studies.update(trial.proposal.study_trial.id, {"loss": trial.loss, "evaltune": found}, end=end)

    def _value(self, loss: float, standing: float) -> float:
        return loss if self._goal == "quality" else 1 - standing

    def _frozen(self, point: Mapping[str, Any], value: float | None, attributes: Any = None) -> "FrozenTrial":
        """With no value, it is running."""
        from optuna.trial import TrialState, create_trial

        state = TrialState.RUNNING if value is None else TrialState.COMPLETE
        trial = create_trial(
            state=state, value=value, params=dict(point), distributions=self._distributions, user_attrs=attributes
        )
        trial.datetime_start = trial.datetime_start or datetime.now()
        return trial

    def _new_point(self, lead: Lead) -> dict[str, Any]:
        """Draws on a study of its own, so that a draw that repeats a point leaves no trial behind."""
        import optuna

        trials = [*self._history, *(self._frozen(point, None) for point in self._racing)]
        for draw in range(4 * _DRAWS_FOR_A_NEW_POINT):
            seed = derive_seed(self._seed, self._cycle, self._asked, draw)
            if draw == 0 and self._asked <= self._warm_up:
                point = self._spread_point(self._asked)
            else:
                # In a small space TPE keeps repeating its best point, so later draws are random.
                warm_up = 1 if draw < _DRAWS_FOR_A_NEW_POINT // 4 else len(trials) + 1
                copy = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=warm_up, seed=seed))
                copy.add_trials(trials)
                point = copy.ask(self._distributions).params
            point = {axis.path: _rounded(axis, point[axis.path]) for axis in self._axes}
            if digest({**lead.values, **point}) not in self._tried:
                return point
        return {}

    @property
    def _readable(self) -> tuple[str, ...]:
        """The axes that a worker can read from the study. Optuna cannot tell the choice 1 from 1.0 or true."""
        return tuple(axis.path for axis in self._axes if len(set(axis.range)) == len(axis.range))

    def _spread_point(self, number: int) -> dict[str, Any]:
        """The warm-up is a Latin hypercube: a few random points could all miss one end of an axis."""
        import numpy as np

        point = {}
        for axis in self._axes:
            random = np.random.default_rng(derive_seed(self._seed, self._cycle, axis.path))
            slots, jitter = random.permutation(self._warm_up), random.random(self._warm_up)
            point[axis.path] = _at(axis, float(slots[number - 1] + jitter[number - 1]) / self._warm_up)
        return point


def _distribution(axis: NumericAxis) -> "optuna.distributions.BaseDistribution":
    from optuna import distributions

    if axis.type == "categorical":
        return distributions.CategoricalDistribution(axis.range)
    low, high = axis.range[0], _top(axis)
    if axis.type == "int":
        return distributions.IntDistribution(int(low), int(high), axis.log, int(axis.step or 1))
    return distributions.FloatDistribution(low, high, axis.log, axis.step)


def _top(axis: NumericAxis) -> float:
    low, high = axis.range
    return float(round(low + math.floor((high - low) / axis.step + 1e-9) * axis.step, 12) if axis.step else high)


def _at(axis: NumericAxis, share: float) -> Any:
    if axis.type == "categorical":
        return axis.range[int(share * len(axis.range))]
    low, high = axis.range
    return low * (high / low) ** share if axis.log else low + share * (high - low)


def _rounded(axis: NumericAxis, value: Any) -> Any:
    if axis.type == "categorical":
        return value
    low, high = axis.range[0], _top(axis)
    if axis.type == "int" or axis.step:
        step = axis.step or 1
        value = round(low + round((value - low) / step) * step, 12)
    else:
        value = round(value, _FLOAT_DIGITS - math.ceil(math.log10(value if axis.log else high - low)))
    value = min(high, max(low, value))
    return int(value) if axis.type == "int" else float(value)


def _holds(axis: NumericAxis, value: Any) -> bool:
    if axis.type == "categorical":
        return value in axis.range
    if not isinstance(value, int | float) or not axis.range[0] <= value <= axis.range[1]:
        return False
    return bool(_rounded(axis, value) == value) or (axis.type == "float" and not axis.step)
