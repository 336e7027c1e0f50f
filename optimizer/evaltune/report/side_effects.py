"""What a better loss can hide: the price and latency of a case, and the labels and tags that fell."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from evaltune.metrics.loss import Loss, cluster_numbers, p_increase
from evaltune.metrics.scored import Pair, Scored
from evaltune.report.steps import per_step
from evaltune.search.ceilings import mean_latency_ms, mean_usd
from evaltune.stats.intervals import estimate_mean

_LEVEL = 0.05
# A smaller group cannot fall significantly, and must not count against the others.
_SMALLEST_GROUP = 5
_LARGE_LATENCY_RATIO = 1.5
# Less than this is the machine's doing. Passes at different times differ more, such as by opening connections.
_CLOCK_NOISE_MS, _CLOCK_NOISE_APART_MS = 25, 250


def per_case(scores: Sequence[Scored]) -> dict[str, Any]:
    """What one answer takes in production."""
    tokens = fmean(scored.agent_bill.tokens for scored in scores)
    whole = {"usd": mean_usd(scores), "tokens": tokens, "latency_ms": mean_latency_ms(scores)}
    return {**whole, "steps": steps} if (steps := per_step(scores)) else whole


def paired_change(pairs: Sequence[Pair], measure: Callable[[Scored], float]) -> dict[str, float | None]:
    """The mean rise of `measure`, with a 95% interval unless all cases are in one cluster."""
    clusters = cluster_numbers([pair.after for pair in pairs])
    rises = [measure(pair.after) - measure(pair.before) for pair in pairs]
    found = estimate_mean(np.bincount(clusters, rises).astype(float), np.bincount(clusters).astype(float))
    low, high = found.interval(-math.inf, math.inf) if found.freedom else (None, None)
    return {"change": found.mean, "low": low, "high": high}


def paired_per_case(pairs: Sequence[Pair], *, side_by_side: bool = True) -> dict[str, Any]:
    before, after = (per_case([pair[side] for pair in pairs]) for side in (0, 1))
    fast, slow = sorted((before["latency_ms"], after["latency_ms"]))
    sign = 1 if after["latency_ms"] == slow else -1
    changed = (
        slow >= _LARGE_LATENCY_RATIO * fast
        and slow - fast >= (_CLOCK_NOISE_MS if side_by_side else _CLOCK_NOISE_APART_MS)
        and p_increase(pairs, lambda scored: sign * scored.seconds) <= _LEVEL / 2
    )
    return {"original": before, "lead": after, "latency_changed": changed}


def fallen_groups(pairs: Sequence[Pair], loss: Loss) -> list[dict[str, Any]]:
    """The expected labels and the tags whose cases score significantly lower, allowing for their number."""
    members: dict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        if all(loss.quality(side) is not None for side in pair):
            case = pair.after.case
            for name in {f"tag:{tag}" for tag in case.tags} | ({f"label:{case.label}"} if case.label else set()):
                members[name].append(pair)
    # One that holds every case says no more than the loss does.
    groups = {name: group for name, group in members.items() if _SMALLEST_GROUP <= len(group) < len(pairs)}

    def quality(scored: Scored) -> float:
        return loss.quality(scored) or 0.0

    found = []
    for name, group in groups.items():
        before, after = (fmean(quality(pair[side]) for pair in group) for side in (0, 1))
        if after < before and p_increase(group, lambda scored: -quality(scored)) <= _LEVEL / len(groups):
            found.append((after - before, name, {"name": name, "cases": len(group), "before": before, "after": after}))
    return [row for *_, row in sorted(found)]
