"""What the probes say of a judge, and whether it may decide anything."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from evaltune.metrics.judges.probes import Probe, present
from evaltune.spec.schema.judges import CalibrationSpec
from evaltune.stats.reliability import concordance, retest_noise

_MAX_NOISE = 0.15
# One flipped verdict in twelve is already a noise of 0.2.
_MAX_PASS_OR_FAIL_NOISE = 0.3
# A judge that would pass limits this much wider may only have been unlucky.
_NEAR_FACTOR, _NEAR_SHARE = 1.5, 0.25
# Standard errors by which the agent's mean score, or any one answer's, must stand above the broken answers'.
_MEAN_ERRORS, _SINGLE_ERRORS = 2, 3
# So wide a gap counts however noisy the judge is, which `max_noise` answers for.
_CLEAR_GAP = 0.5
_FLAT = (
    "it scores broken answers, the agent's and those meant to be good all alike. "
    "If none of them was good, give it a good and a bad one as `labels`."
)


@dataclass(frozen=True)
class Findings:
    probes: Sequence[Probe]
    # The user's score and the judge's, for each labelled answer.
    labelled: Sequence[tuple[float, float]]
    limits: CalibrationSpec

    @property
    def noise(self) -> float | None:
        return retest_noise([probe.retest for probe in self.probes if probe.retest])

    @property
    def position_bias(self) -> float | None:
        return _mean([probe.position_bias for probe in self.probes])

    @property
    def caught(self) -> float | None:
        return _mean([probe.caught for probe in self.probes])

    @property
    def verdicts(self) -> float:
        return fmean(grade.score is not None for probe in self.probes for grade in probe.grades)

    @property
    def agreement(self) -> float | None:
        return concordance(self.labelled)

    @property
    def max_noise(self) -> float:
        default = _MAX_PASS_OR_FAIL_NOISE if self.probes[0].metric.pass_or_fail else _MAX_NOISE
        return default if self.limits.max_noise is None else self.limits.max_noise

    @property
    def problems(self) -> list[str]:
        return self.faults or [_FLAT] * self.flat

    @property
    def faults(self) -> list[str]:
        """The problems that no better answer could explain away."""
        return list(self._faults())

    @property
    def flat(self) -> bool:
        """Whether no answer scored above the broken ones by more than noise. Low scores then catch nothing."""
        broken = present([probe.broken_score for probe in self.probes])
        own = [fmean(probe.retest) for probe in self.probes if probe.retest]
        if not (self.limits.min_caught and broken and own) or (self.agreement or 0) > 0.5:
            return False
        floor, noise = fmean(broken) + 1e-9, self.noise or 0
        error = noise * math.sqrt(0.5 / len(own) + 1 / len(broken))
        best = max(probe.best_score for probe in self.probes)
        return fmean(own) - floor < _MEAN_ERRORS * error and best - floor < min(_CLEAR_GAP, _SINGLE_ERRORS * noise)

    @property
    def near_miss(self) -> bool:
        """Whether it failed by so little that more probes could clear it."""
        limits = self.limits
        wider = {
            "max_noise": _NEAR_FACTOR * self.max_noise,
            "max_position_bias": _NEAR_FACTOR * limits.max_position_bias,
            "min_caught": limits.min_caught - _NEAR_SHARE,
            "min_verdicts": limits.min_verdicts - _NEAR_SHARE,
        }
        lenient = replace(self, limits=limits.model_copy(update=wider))
        return bool(self.faults) and not lenient.faults

    @property
    def warnings(self) -> list[str]:
        found = []
        if any(probe.used_written_answer for probe in self.probes):
            found.append("its criteria let nonsense pass. Weigh it beside a metric that asks for a right answer.")
        if not any(probe.separated for probe in self.probes):
            found.append("it scored no answer clearly above a broken one, so it is not known to reward a good one.")
        return [] if self.problems else found

    def as_json(self) -> dict[str, Any]:
        figures = ("noise", "position_bias", "caught", "verdicts", "agreement", "problems", "warnings")
        return {
            "judge": self.probes[0].metric.judge.name,
            "cases": len(self.probes),
            "labels": len(self.labelled),
            "passed": not self.problems,
            **{name: getattr(self, name) for name in figures},
        }

    def _faults(self) -> Iterator[str]:
        limits, bias = self.limits, self.position_bias
        failures = [grade.reason for probe in self.probes for grade in probe.grades if grade.score is None]
        if failures and self.verdicts < limits.min_verdicts:
            yield (
                f"it gave a usable verdict {self.verdicts:.0%} of the time, and min_verdicts is "
                f"{limits.min_verdicts:g}: {failures[0]}."
            )
        elif failures and limits.min_verdicts and None in (self.noise, bias, self.caught):
            yield f"one kind of question never got a usable verdict: {failures[0]}."
        if self.noise is not None and self.noise > self.max_noise + 1e-9:
            yield f"it is too noisy: its noise is {self.noise:.2f}, and max_noise is {self.max_noise:g}."
        if bias is not None and abs(bias) > limits.max_position_bias + 1e-9:
            yield f"its position bias is {bias:+.2f}, and max_position_bias is {limits.max_position_bias:g}."
        if self.caught is not None and self.caught < limits.min_caught:
            yield f"it caught {self.caught:.0%} of broken answers, and min_caught is {limits.min_caught:g}."
        if self.agreement is not None and self.agreement < limits.min_agreement:
            yield (
                f"its agreement with your labels is {self.agreement:.2f}, "
                f"and min_agreement is {limits.min_agreement:g}."
            )


def _mean(values: Sequence[float | None]) -> float | None:
    return fmean(known) if (known := present(values)) else None
