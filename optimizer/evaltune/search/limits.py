"""How long phases run. What the user wrote always holds, and the rest follows from the budget."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from evaltune.search.allowance import Allowance
from evaltune.spec.schema.search import PhaseLimits, SearchSpec

_CYCLES_WITHOUT_CAP = 3
_CYCLES_WITHOUT_RECORD = 4
# HoloDeck's defaults, as (max_trials, patience). A full pass is too dear for more.
_RAW = {"numeric": (10, 5), "textual": (5, 3), "demos": (5, 3)}
_UNLIMITED = 10_000
_WAVE = 4
_TEXT_TRIALS = 12
_NUMERIC_BASE, _NUMERIC_PER_AXIS = 4, 4
_DEMO_TRIALS = 4
_ANSWERS_PER_TRIAL = 25
_PHASE_SHARE = 0.25
_MOST_UNSCORED = 6


class Limits(NamedTuple):
    max_trials: int
    patience: int
    # Trials that race side by side. It never depends on the number of workers.
    wave: int
    # A phase that has scored no trial yet ends after so many.
    unscored: int = _UNLIMITED


def cycles(spec: SearchSpec, allowance: Allowance) -> Iterable[int]:
    if spec.max_cycles is None and allowance.capped and spec.acceptance.rule == "proven":
        return itertools.count()
    return range(spec.max_cycles or _CYCLES_WITHOUT_CAP)


def has_stalled(spec: SearchSpec, losses: Sequence[float]) -> bool:
    """From the lead's train loss after each cycle. Luck alone keeps a lenient lead moving, and would
    burn any budget, so a search with no `max_cycles` ends once its record is as old as it was late."""
    record = min(range(len(losses)), key=losses.__getitem__)
    return spec.max_cycles is None and len(losses) - 1 - record >= max(_CYCLES_WITHOUT_RECORD, record + 1)


def phase_limits(spec: SearchSpec, phase: str, room: float, paid_off: bool | None) -> Limits:
    """`paid_off` says whether this phase moved the lead in the last cycle, if there was one."""
    if phase == "candidates":
        return Limits(_UNLIMITED, _UNLIMITED, 1)
    written: PhaseLimits = getattr(spec, f"{phase}_phase", PhaseLimits())
    if spec.acceptance.rule == "raw":
        trials, patience = _RAW.get(phase, _RAW["textual"])
        return Limits(trials if written.max_trials is None else written.max_trials, written.patience or patience, 1)
    trials = _default_trials(spec, phase, room, paid_off) if written.max_trials is None else written.max_trials
    wave = max(1, min(_WAVE, int(room * _PHASE_SHARE / _ANSWERS_PER_TRIAL)))
    return Limits(trials, written.patience or trials, wave, written.patience or _MOST_UNSCORED)


def planned_trials(spec: SearchSpec, room: float) -> int:
    """About how many trials the limits leave room for."""
    limits = [phase_limits(spec, phase, room, None) for phase in _phases(spec)]
    per_cycle = sum(min(limit.max_trials, 2 * limit.patience) for limit in limits)
    return max(1, len(spec.candidates) + per_cycle * (spec.max_cycles or _CYCLES_WITHOUT_RECORD))


def _phases(spec: SearchSpec) -> list[str]:
    return [phase for phase in ("numeric", "textual", "demos") if getattr(spec.axes, phase)]


def _default_trials(spec: SearchSpec, phase: str, room: float, paid_off: bool | None) -> int:
    phases = _phases(spec)
    usual = {"numeric": _NUMERIC_BASE + _NUMERIC_PER_AXIS * len(spec.axes.numeric), "demos": _DEMO_TRIALS}
    trials = usual.get(phase, _TEXT_TRIALS)
    if len(phases) <= 1:
        return max(trials, _TEXT_TRIALS)
    if phase == "numeric" and paid_off is not None:
        # The same knobs have less to give a second time, whereas each rewrite is new.
        trials = _WAVE * max(1, trials // 3 // _WAVE)
    elif paid_off is False or (paid_off and phase == "demos"):
        trials //= 2
    if phase == phases[-1] or (paid_off and phase == "textual"):
        return trials
    # The phases after it get their turn before the money runs out.
    return max(1, min(trials, int(room * _PHASE_SHARE / _ANSWERS_PER_TRIAL)))
