"""How long phases run. What the user wrote always holds, and the rest follows from the budget."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from evaltune.search.planner import BudgetPlanner
from evaltune.spec.schema.search import PhaseLimits, SearchSpec

_CYCLES_WITHOUT_CAP = 3
_CYCLES_WITHOUT_RECORD = 4
# HoloDeck's defaults, as (max_trials, patience). A full pass costs too much for more.
_RAW = {"numeric": (10, 5), "textual": (5, 3), "demos": (5, 3)}
_UNLIMITED = 10_000
_WAVE = 4
_TEXT_TRIALS = 12
_NUMERIC_BASE, _NUMERIC_PER_AXIS = 4, 4
_DEMO_TRIALS = 4
_ANSWERS_PER_TRIAL = 25
_PHASE_SHARE = 0.25
_MOST_UNSCORED = 6


class TrialLimits(NamedTuple):
    max_trials: int
    patience: int
    # Trials that race side by side. It never depends on the number of workers.
    wave: int
    # A phase that has scored no trial yet ends after this many.
    unscored: int = _UNLIMITED
    # Whether the user has set `max_trials` or `patience`.
    is_written: bool = False


def cycles(spec: SearchSpec, planner: BudgetPlanner) -> Iterable[int]:
    if spec.max_cycles is None and planner.capped and spec.acceptance.rule == "proven":
        return itertools.count()
    return range(spec.max_cycles or _CYCLES_WITHOUT_CAP)


def has_stalled(spec: SearchSpec, losses: Sequence[float]) -> bool:
    """`losses` holds the lead's train loss after each cycle. Noise alone keeps the lead changing, so with no
    `max_cycles` a search ends once the cycles since its best loss are as many as the cycles it took to reach it."""
    record = min(range(len(losses)), key=losses.__getitem__)
    return spec.max_cycles is None and len(losses) - 1 - record >= max(_CYCLES_WITHOUT_RECORD, record + 1)


def phase_limits(spec: SearchSpec, phase: str, answers: float, moved_lead: bool | None) -> TrialLimits:
    """`answers` is what the search can pay for. `moved_lead` is of this phase in the last cycle, if there was one."""
    if phase == "candidates":
        return TrialLimits(_UNLIMITED, _UNLIMITED, 1)
    written: PhaseLimits = getattr(spec, f"{phase}_phase", PhaseLimits())
    if spec.acceptance.rule == "raw":
        trials, patience = _RAW.get(phase, _RAW["textual"])
        return TrialLimits(
            trials if written.max_trials is None else written.max_trials, written.patience or patience, 1
        )
    trials = _default_trials(spec, phase, answers, moved_lead) if written.max_trials is None else written.max_trials
    wave = 1 if phase == "textual" else max(1, min(_WAVE, int(answers * _PHASE_SHARE / _ANSWERS_PER_TRIAL)))
    is_written = written.max_trials is not None or written.patience is not None
    return TrialLimits(trials, written.patience or trials, wave, written.patience or _MOST_UNSCORED, is_written)


def planned_trials(spec: SearchSpec, answers: float) -> int:
    """About how many trials the limits allow."""
    limits = [phase_limits(spec, phase, answers, None) for phase in _phases(spec)]
    per_cycle = sum(min(limit.max_trials, 2 * limit.patience) for limit in limits)
    return max(1, len(spec.candidates) + per_cycle * (spec.max_cycles or _CYCLES_WITHOUT_RECORD))


def _phases(spec: SearchSpec) -> list[str]:
    return [phase for phase in ("numeric", "textual", "demos") if getattr(spec.axes, phase)]


def _default_trials(spec: SearchSpec, phase: str, answers: float, moved_lead: bool | None) -> int:
    phases = _phases(spec)
    usual = {"numeric": _NUMERIC_BASE + _NUMERIC_PER_AXIS * len(spec.axes.numeric), "demos": _DEMO_TRIALS}
    trials = usual.get(phase, _TEXT_TRIALS)
    if len(phases) <= 1:
        return max(trials, _TEXT_TRIALS)
    if phase == "numeric" and moved_lead is not None:
        # The numeric axes have been searched once already, whereas each rewrite is new.
        trials = _WAVE * max(1, trials // 3 // _WAVE)
    elif moved_lead is False or (moved_lead and phase == "demos"):
        trials //= 2
    if phase == phases[-1] or (moved_lead and phase == "textual"):
        return trials
    # The phases after it get their turn before the money runs out.
    return max(1, min(trials, int(answers * _PHASE_SHARE / _ANSWERS_PER_TRIAL)))
