"""What a paired sample proves. The gate, the test and `compare` all reason from here."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from evaltune.metrics.loss import Contrast, Loss, p_increase
from evaltune.metrics.scored import Pair, Scored
from evaltune.search.ceilings import mean_latency_ms, mean_usd
from evaltune.search.collapse import collapses
from evaltune.search.expense import SMALLEST_SAVING, expense, saving
from evaltune.search.guards import Guard, check_guards
from evaltune.spec.schema.search import SearchSpec

_DEFAULT_MIN_DELTA = 0.01


def written_min_delta(spec: SearchSpec) -> float:
    return spec.min_delta if isinstance(spec.min_delta, float) else _DEFAULT_MIN_DELTA


@dataclass(frozen=True)
class Evidence:
    pairs: Sequence[Pair]
    loss: Loss
    spec: SearchSpec
    # Collapses that were found on other cases than these.
    collapsed: Sequence[Guard] = ()

    @cached_property
    def contrast(self) -> Contrast:
        return self.loss.contrast(self.pairs)

    @cached_property
    def guards(self) -> list[Guard]:
        collapsed = [*self.collapsed, *collapses(self.pairs, self.loss, self.spec.acceptance.alpha)]
        return [*check_guards(self.pairs, self.spec, self.loss), *{guard.name: guard for guard in collapsed}.values()]

    @property
    def has_red_guard(self) -> bool:
        return any(guard.red for guard in self.guards)

    @property
    def gain(self) -> float:
        return self.contrast.gain

    @property
    def saving(self) -> float:
        return saving(self.pairs, self.spec)

    @cached_property
    def p_value(self) -> float:
        """Of "`after` is better", or under a goal of cost or latency, "cheaper and within the tolerance"."""
        if self.spec.tolerance is None:
            return self.contrast.p_better
        cheaper = p_increase(self.pairs, lambda scored: -expense(scored, self.spec))
        return max(cheaper, self.contrast.estimate.p_above(-self.spec.tolerance))

    def proves(self, alpha: float, min_delta: float) -> bool:
        large = self.gain > min_delta if self.spec.tolerance is None else self.saving >= SMALLEST_SAVING
        return large and self.p_value <= alpha

    def as_json(self) -> dict[str, Any]:
        low, high = self.contrast.interval
        return {
            "cases": len(self.pairs),
            "clusters": self.contrast.clusters,
            "gain": self.gain,
            "low": low,
            "high": high,
            "original": describe([pair.before for pair in self.pairs], self.loss),
            "lead": describe([pair.after for pair in self.pairs], self.loss),
            "guards": [vars(guard) for guard in self.guards],
        }


def describe(scores: Sequence[Scored], loss: Loss) -> dict[str, Any]:
    return {
        "loss": loss.of(scores),
        "metrics": loss.metrics(scores),
        "failed": sum(scored.failed > 0 for scored in scores),
        "ungraded": sum(bool(scored.ungraded) for scored in scores),
        "usd_per_case": mean_usd(scores),
        "latency_ms": mean_latency_ms(scores),
    }
