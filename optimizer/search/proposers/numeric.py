"""The numeric phase: Optuna's TPE, sampled in one place and told shrunken paired gains."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from optimizer.rollouts.ledger import Ledger
from optimizer.search.proposal import Lead, Proposal, Trial
from optimizer.spec.identity import derive_seed, digest
from optimizer.spec.schema.search import NumericAxis

if TYPE_CHECKING:
    import optuna

_DRAWS_FOR_A_NEW_POINT = 12
# Floats are rounded to about a thousandth of their range, which no suite could tell apart.
_FLOAT_DIGITS = 3


class Studies(Protocol):
    def new_study(self, name: str) -> "optuna.Study": ...

    def trial_id(self, trial: "optuna.Trial") -> int: ...


class NumericProposer:
    phase = "numeric"

    def __init__(self, axes: Sequence[NumericAxis], studies: Studies, ledger: Ledger, name: str, seed: int) -> None:
        self._axes, self._studies, self._ledger, self._name, self._seed = axes, studies, ledger, name, seed
        # Every agent that was tried, so that none is tried twice.
        self._tried: set[str] = set()
        self._open: dict[int, optuna.Trial] = {}

    def begin(self, lead: Lead, cycle: int, trials: int) -> None:
        import optuna

        self._distributions = {axis.path: _distribution(axis) for axis in self._axes}
        # A rewrite changes the objective, so each phase has a study of its own.
        self._study = self._studies.new_study(f"{self._name}/cycle-{cycle}")
        self._cycle, self._asked = cycle, 0
        self._warm_up = max(2, min(trials // 3, 2 * len(self._axes) + 2))
        self._tried.add(digest(dict(lead.values)))
        self._start = {axis.path: lead.values[axis.path] for axis in self._axes}
        if all(_holds(axis, self._start[axis.path]) for axis in self._axes):
            known = optuna.trial.create_trial(
                params=self._start, distributions=self._distributions, value=-lead.standing
            )
            self._study.add_trial(known)

    async def ask(self, lead: Lead, most: int) -> list[Proposal]:
        proposals = []
        for _ in range(most):
            self._asked += 1
            point = self._ledger.decide(f"point/{self._cycle}/{self._asked}", lambda: self._new_point(lead))
            if not point:
                break
            self._tried.add(digest({**lead.values, **point}))
            self._study.enqueue_trial(point)
            trial = self._study.ask(self._distributions)
            study_trial = self._studies.trial_id(trial)
            self._open[study_trial] = trial
            summary = ", ".join(f"{path} = {value}" for path, value in point.items())
            proposals.append(Proposal(point, summary, study_trial=study_trial))
        return proposals

    def tell(self, trial: Trial) -> None:
        import optuna

        assert trial.proposal.study_trial is not None
        studied = self._open.pop(trial.proposal.study_trial)
        studied.set_user_attr("evaltune", {"trial_id": trial.id, "outcome": trial.outcome, "cases": len(trial.scores)})
        if trial.standing is None:
            self._study.tell(studied, state=optuna.trial.TrialState.FAIL)
        else:
            # A whole unit of loss ranks a trial over a ceiling below every trial under it.
            self._study.tell(studied, -trial.standing + (trial.outcome == "over_ceiling"))

    def _new_point(self, lead: Lead) -> dict[str, Any]:
        """Draws on a copy of the study, so that a draw that repeats a point leaves no trial behind."""
        import optuna

        trials = self._study.get_trials(deepcopy=False)
        for draw in range(4 * _DRAWS_FOR_A_NEW_POINT):
            seed = derive_seed(self._seed, self._cycle, self._asked, draw)
            if draw == 0 and self._asked <= self._warm_up:
                point = self._spread_point(self._asked)
            else:
                # TPE keeps returning to its favourite in a small space. Chance then finds what is left.
                warm_up = 1 if draw < _DRAWS_FOR_A_NEW_POINT // 4 else len(trials) + 1
                copy = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=warm_up, seed=seed))
                copy.add_trials(trials)
                point = copy.ask(self._distributions).params
            point = {axis.path: _rounded(axis, point[axis.path]) for axis in self._axes}
            if digest({**lead.values, **point}) not in self._tried:
                return point
        return {}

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
