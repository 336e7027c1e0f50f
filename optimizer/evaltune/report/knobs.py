"""Which axes mattered, as far as the trials can tell. They are train results, and prove nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from evaltune.report.record import Record, Row

_FEWEST_TRIALS, _SHUFFLES, _LEVEL = 6, 999, 0.05


@dataclass(frozen=True)
class Knob:
    path: str
    trials: int
    moves: int
    # The train gain of the trials that moved the lead along this axis, alone or with others.
    gain: float
    # For a setting: its entry under `axes.numeric`, and each trial's value and gain over its cycle's mean.
    axis: Row | None
    points: Sequence[tuple[Any, float]]
    # The share of the differences between trials that the setting explains, and whether chance could too.
    explained: float | None
    clear: bool


def knobs(record: Record) -> list[Knob]:
    settings = {axis["path"]: axis for axis in record.start.get("axes", {}).get("numeric", [])}
    found = []
    for path in dict.fromkeys(path for trial in record.trials for path in trial["params"]):
        tried = [trial for trial in record.trials if path in trial["params"] and trial["gain"] is not None]
        moves = [t for t in tried if t["accepted"] and any(change.path == path for change in t["changes"])]
        axis = settings.get(path)
        varied = [t for t in tried if axis and t["phase"] == "numeric" and t["standing"] is not None]
        # A rewrite between two cycles shifts all later trials, so each is held against its own cycle's.
        usual = {t["cycle"]: fmean(u["standing"] for u in varied if u["cycle"] == t["cycle"]) for t in varied}
        points = [(trial["params"][path], trial["standing"] - usual[trial["cycle"]]) for trial in varied]
        effect = _effect(points, [t["cycle"] for t in varied], axis["type"]) if axis else (None, False)
        found.append(Knob(path, len(tried), len(moves), sum(t["gain"] for t in moves), axis, points, *effect))
    return sorted(found, key=lambda knob: (-knob.gain, -(knob.explained or 0)))


def _effect(points: Sequence[tuple[Any, float]], cycles: Sequence[int], kind: str) -> tuple[float | None, bool]:
    """An analysis of variance over the choices, or the thirds of the values tried, tested by shuffling."""
    if len(points) < _FEWEST_TRIALS:
        return None, False
    values, gains, cycle = ([value for value, _ in points], np.array([gain for _, gain in points]), np.array(cycles))
    keys = (
        list(map(repr, values))
        if kind == "categorical"
        else np.searchsorted(np.quantile(values, [1 / 3, 2 / 3]), values)
    )
    groups = np.unique(keys, return_inverse=True)[1]
    shuffled, random = np.empty((_SHUFFLES, len(gains))), np.random.default_rng(0)
    for number in set(cycles):
        own = cycle == number
        shuffled[:, own] = random.permuted(np.tile(gains[own], (_SHUFFLES, 1)), axis=1)
    if (total := (gains**2).sum()) < 1e-18:
        return 0.0, False
    members = np.eye(groups.max() + 1)[groups]
    shares = ((np.vstack([gains, shuffled]) @ members) ** 2 / members.sum(0)).sum(1) / total
    # Any grouping explains something by chance, and that much is taken off.
    chance = shares[1:].mean()
    explained = max(0.0, (shares[0] - chance) / max(1e-9, 1 - chance))
    return float(explained), bool((shares >= shares[0] - 1e-12).mean() <= _LEVEL)
