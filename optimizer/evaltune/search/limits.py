"""How long phases and races run. What the user wrote always holds, and the rest follows from the budget."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from evaltune.metrics.scored import Scored
from evaltune.search.context import Context
from evaltune.search.planner import FIRST_BATCH, BudgetPlanner, Pace
from evaltune.spec.schema.search import PhaseLimits, SearchSpec

_CYCLES_WITHOUT_CAP = 3
_CYCLES_WITHOUT_RECORD = 4
# HoloDeck's defaults, as (max_trials, patience). A full pass costs too much for more.
_RAW = {"numeric": (10, 5), "textual": (5, 3), "demos": (5, 3)}
_UNLIMITED = 10_000
_WAVE, _WIDEST = 4, 8
# For each trial of a wider wave: the answers that the search must be able to pay for.
_ANSWERS_PER_WIDE_TRIAL, _ANSWERS_PER_REWRITE, _ANSWERS_PER_LISTED = 1000, 280, 8
# For each rewrite of a step: the cases that train must hold.
_CASES_PER_REWRITE = 30
# The calls in flight that a lone rewrite can use, and that each further one adds on average.
_CALLS_OF_ONE_REWRITE, _CALLS_PER_REWRITE = 16, 5
# Of a textual phase, at least.
_STEPS = 4
_TEXT_TRIALS = 12
_NUMERIC_BASE, _NUMERIC_PER_AXIS = 4, 4
_DEMO_TRIALS = 4
_ANSWERS_PER_TRIAL = 25
_PHASE_SHARE = 0.25
_MOST_UNSCORED = 6
# The minimum sample is sized so that the budget lasts for about this many trials.
_PACED_TRIALS = 50
_SMALLEST_SAMPLE, _LARGEST_SAMPLE = 32, 512
# A close race may run this many times the minimum sample.
LONGEST_RACE = 4
# The minimum sample grows until it should hold this many of the lead's failures.
_FEWEST_FAILURES = 5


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


def min_sample(context: Context, lead: Sequence[Scored]) -> int:
    """The cases that a trial must run before it can take the lead. More money resolves smaller gains."""
    spec, budget = context.spec, context.planner.answer_budget
    paced = min(_LARGEST_SAMPLE, max(_SMALLEST_SAMPLE, budget / _PACED_TRIALS))
    # A small budget must still last for about six trials of each text.
    cases = usual = int(min(paced, max(FIRST_BATCH, budget / 6 / max(1, len(spec.axes.textual)))))
    # Only failures can show a gain or teach the Critic, so a lead that seldom fails needs more cases.
    failures = sum((context.loss.quality(scored) or 0) < 1 for scored in lead)
    most = min(LONGEST_RACE * usual, budget / 6) if spec.goal == "quality" else usual
    while cases * (failures + 1) < _FEWEST_FAILURES * len(lead) and cases + usual <= most:
        cases += usual
    return cases


def phase_limits(spec: SearchSpec, phase: str, pace: Pace, moved_lead: bool | None) -> TrialLimits:
    """`moved_lead` is of this phase in the last cycle, if there was one."""
    if phase == "candidates":
        wave = 1 if spec.acceptance.rule == "raw" else max(1, int(pace.answers / _ANSWERS_PER_LISTED))
        return TrialLimits(_UNLIMITED, _UNLIMITED, wave)
    written: PhaseLimits = getattr(spec, f"{phase}_phase", PhaseLimits())
    if spec.acceptance.rule == "raw":
        trials, patience = _RAW.get(phase, _RAW["textual"])
        return TrialLimits(
            trials if written.max_trials is None else written.max_trials, written.patience or patience, 1
        )
    wave = written.width or (_rewrites_at_once(spec, pace) if phase == "textual" else _wave(phase, pace))
    usual = _default_trials(spec, phase, pace.answers, wave, moved_lead)
    trials = usual if written.max_trials is None else written.max_trials
    is_written = written.max_trials is not None or written.patience is not None
    return TrialLimits(trials, written.patience or trials, wave, written.patience or _MOST_UNSCORED, is_written)


def planned_trials(spec: SearchSpec, pace: Pace) -> int:
    """About how many trials the limits allow."""
    limits = [phase_limits(spec, phase, pace, None) for phase in phases(spec)]
    per_cycle = sum(min(limit.max_trials, 2 * limit.patience) for limit in limits)
    return max(1, len(spec.candidates) + per_cycle * (spec.max_cycles or _CYCLES_WITHOUT_RECORD))


def phases(spec: SearchSpec) -> list[str]:
    return [phase for phase in ("numeric", "textual", "demos") if getattr(spec.axes, phase)]


def _wave(phase: str, pace: Pace) -> int:
    usual = max(1, min(_WAVE, int(pace.answers * _PHASE_SHARE / _ANSWERS_PER_TRIAL)))
    return max(usual, min(_WIDEST, int(pace.answers / _ANSWERS_PER_WIDE_TRIAL))) if phase == "numeric" else usual


def _rewrites_at_once(spec: SearchSpec, pace: Pace) -> int:
    """Rewrites of one text overlap, so a wide step gains less for its calls. It is used where it saves much time."""
    written = spec.textual_phase
    if not pace.capped or spec.goal != "quality" or written.chain == "momentum":
        return 1
    filling = 1 + (pace.in_flight - _CALLS_OF_ONE_REWRITE) / _CALLS_PER_REWRITE
    widths = [_WIDEST, pace.answers / _ANSWERS_PER_REWRITE, filling]
    # Rewrites differ by the failures that they are shown, and a small suite has few.
    widths.append(pace.train_cases / _CASES_PER_REWRITE)
    # Written limits must still leave a chain of steps.
    if written.patience:
        widths.append(written.patience / _STEPS)
    if written.max_trials or spec.max_cycles:
        widths.append((written.max_trials or _TEXT_TRIALS) * (spec.max_cycles or 1) / _TEXT_TRIALS)
    return max(1, int(min(widths)))


def _default_trials(spec: SearchSpec, phase: str, answers: float, wave: int, moved_lead: bool | None) -> int:
    trials = {
        "numeric": max(2 * wave, _NUMERIC_BASE + _NUMERIC_PER_AXIS * len(spec.axes.numeric)),
        # Each step may add a trial that combines its rewrites.
        "textual": max(_TEXT_TRIALS, _STEPS * (wave + 1)),
        "demos": _DEMO_TRIALS,
    }.get(phase, _TEXT_TRIALS)
    if len(phases(spec)) <= 1:
        return max(trials, _TEXT_TRIALS)
    if phase == "numeric" and moved_lead is not None:
        # The numeric axes have been searched once already, whereas each rewrite is new.
        trials = _WAVE * max(1, trials // 3 // _WAVE)
    elif moved_lead is False or (moved_lead and phase == "demos"):
        trials //= 2
    if phase == phases(spec)[-1] or (moved_lead and phase == "textual"):
        return trials
    # The phases after it get their turn before the money runs out.
    return max(1, min(trials, int(answers * _PHASE_SHARE / _ANSWERS_PER_TRIAL)))
