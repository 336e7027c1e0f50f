"""Where things go in the charts of a run and of a sweep. The templates draw them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from evaltune.events import Json
from evaltune.report.knobs import Knob
from evaltune.report.record import Record, Row
from evaltune.report.wording import clipped, shown_value

Tick = tuple[float, str]
# Room around the plot for the labels of its axes.
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 22, 22, 30
_MOST_CHOICES_NAMED = 5
# Models can differ a hundredfold in price.
_SPREAD_FOR_LOG_SCALE = 20
_LOOKS = {"validation": "gate", "test": "test"}


@dataclass(frozen=True)
class Scale:
    """From values to pixels."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def around(cls, values: Iterable[float], start: float, end: float, least: float = 0.05) -> "Scale":
        """With round ends, at least `least` apart."""
        values = list(values)
        low = min(values)
        high = max(*values, low + least)
        step = _round_step(high - low)
        return cls(math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step, start, end)

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self, label: Callable[[float], str], finest: float = 0) -> list[Tick]:
        step = max(finest, _round_step(self.high - self.low))
        steps = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        return [(self(number * step), label(number * step)) for number in steps]


@dataclass(frozen=True)
class Plot:
    width: int
    height: int
    x: Scale
    y: Scale
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    dots: Sequence[tuple[float, float, Row | None]]
    # The lead's loss, or a sweep's frontier, as an SVG path.
    line: str = ""
    unit: str = ""
    # Where the search ends, and the gate and the test begin.
    search_end: float | None = None
    held_out: Sequence[tuple[float, float, str]] = ()
    # Where the calibration of the judges ends.
    search_start: float | None = None


def loss_plot(record: Record) -> Plot | None:
    """Against dollars, or against calls where nothing has a price, or trials where nothing was paid."""
    if not (baseline := record.last("baseline")):
        return None
    unit = next((unit for unit in ("usd", "calls") if record.spending[unit]), "trial_id")

    def spent(event: Row) -> float:
        return float(event.get(unit, 0) if unit == "trial_id" else event["spent"][unit])

    scored = [trial for trial in record.trials if trial["loss"] is not None]
    # A wave's trials end together, and each carries the lead's loss after all of them.
    lead = {spent(baseline): baseline["loss"]} | {spent(trial): trial["best_loss"] for trial in record.trials}
    width, height = 920, 300
    x = Scale(0, max(record.spending.get(unit, 0), *lead) or 1, _LEFT, width - _RIGHT)
    looks = {split: look for split, name in _LOOKS.items() if (look := record.last(name))}
    losses = [*lead.values(), *(t["loss"] for t in scored), *(look["lead"]["loss"] for look in looks.values())]
    y = Scale.around(losses, height - _BOTTOM, _TOP)
    steps = "".join(f"H{x(at)}V{y(loss)}" for at, loss in lead.items())
    cycle = record.last("cycle_completed")
    end = x(max(*lead, spent(cycle) if cycle else 0))
    in_dollars, digits = unit == "usd", max(2, -math.floor(math.log10(_round_step(x.high))))
    return Plot(
        width,
        height,
        x,
        y,
        x.ticks(lambda value: f"${value:,.{digits}f}" if in_dollars else f"{value:,.0f}", finest=not in_dollars),
        y.ticks("{:.2f}".format, finest=0.01),
        [(x(spent(trial)), y(trial["loss"]), trial) for trial in scored],
        f"M{x(spent(baseline))} {y(baseline['loss'])}{steps}H{end}",
        {"usd": "spend", "calls": "calls", "trial_id": "trials"}[unit],
        end if looks and unit != "trial_id" else None,
        [
            (x(spent(look) or x.high), y(look["lead"]["loss"]), f"{split} {look['lead']['loss']:.3f}")
            for split, look in looks.items()
        ],
        x(spent(calibrated)) if (calibrated := record.last("calibrated")) and spent(calibrated) else None,
    )


def knob_plot(knob: Knob) -> Plot:
    assert knob.axis
    width, height, choices = 440, 170, knob.axis["range"]
    y = Scale.around([0, *(gain for _, gain in knob.points)], height - _BOTTOM, _TOP / 2)
    if knob.axis["type"] == "categorical":
        choices = [*choices, *(value for value, _ in knob.points if value not in choices)]
        x = Scale(-0.5, len(choices) - 0.5, _LEFT, width - _RIGHT)
        place: Callable[[float], float] = choices.index
        named = len(choices) <= _MOST_CHOICES_NAMED
        labels = [clipped(shown_value(choice, knob.path), 64 // len(choices)) if named else "" for choice in choices]
        ticks = [(x(index), label or str(index + 1)) for index, label in enumerate(labels)]
    else:
        # The lead's own value can lie outside of the range.
        values = [*choices, *(value for value, _ in knob.points)]
        place = math.log if knob.axis["log"] and min(values) > 0 else float
        x = Scale(place(min(values)), place(max(values)), _LEFT + 8, width - _RIGHT)
        ends = [(x(place(value)), f"{value:g}") for value in choices]
        ticks = x.ticks("{:g}".format, finest=knob.axis["type"] == "int") if place is float else ends
    dots = [(x(place(v)), y(gain), None) for v, gain in knob.points]
    gains = y.ticks(lambda gain: f"{100 * gain:+.0f}".replace("-", "−") if gain else "0", finest=0.01)
    return Plot(width, height, x, y, ticks, gains, dots)


def sweep_plot(summary: Json) -> Plot:
    """Cost against quality, with a line through the runs that no other beats on both."""
    scored = [(number, row) for number, row in enumerate(summary["runs"], 1) if row["final"]]
    priced = not summary["unpriced"] and any(row["final"]["usd_per_case"] for _, row in scored)
    runs = {}
    for number, row in scored:
        final = row["final"]
        quality, low, high = (100 * (1 - final[key]) for key in ("loss", "high", "low"))
        cost = 1000 * final["usd_per_case"] if priced else final["tokens"]
        figures = {"cost": cost, "quality": quality, "low": low, "high": high}
        runs[row["run_id"]] = {"number": number, "label": row["label"], "kind": "beaten", **figures}
    width, height, costs = 590, 410, [run["cost"] for run in runs.values()] or [0]
    log = 0 < min(costs) <= max(costs) / _SPREAD_FOR_LOG_SCALE
    place: Callable[[float], float] = math.log10 if log else float
    ends = (math.floor(place(min(costs))), math.ceil(place(max(costs)))) if log else (0, 1.05 * max(costs) or 1)
    x = Scale(*ends, _LEFT, width - _RIGHT)
    y = Scale.around([run[end] for run in runs.values() for end in ("low", "high")] or [0, 100], height - _BOTTOM, _TOP)
    line = ""
    # Runs of different picks had different cases or metrics, so each pick has a frontier of its own.
    for pick in summary["picks"]:
        frontier: list[Row] = []
        for run in sorted(filter(None, map(runs.get, pick["runs"])), key=lambda run: (run["cost"], -run["quality"])):
            last = frontier[-1] if frontier else run
            if run["quality"] > last["quality"] or (run["cost"], run["quality"]) == (last["cost"], last["quality"]):
                run["kind"] = "frontier"
                line += f"{'L' if frontier else 'M'}{x(place(run['cost']))} {y(run['quality'])}"
                frontier.append(run)
        runs.get(pick["winner"], {})["kind"] = "winner"
    ticks = x.ticks(lambda value: f"{10**value if log else value:,g}", finest=log)
    dots = [(x(place(run["cost"])), y(run["quality"]), run) for run in runs.values()]
    unit = ("Dollars for 1,000 cases" if priced else "Tokens a case") + " (log scale)" * log
    return Plot(width, height, x, y, ticks, y.ticks("{:g}".format), dots, line, unit)


def gain_scale(results: Iterable[Row], width: int) -> Scale:
    """One scale for intervals that stand above each other, which always shows zero."""
    ends = [result[key] for result in results for key in ("gain", "low", "high") if result[key] is not None]
    return Scale(min(-0.01, *ends, 0), max(0.01, *ends, 0), 6, width - 6)


def _round_step(span: float) -> float:
    magnitude = 10.0 ** math.floor(math.log10(span / 5))
    return next(step * magnitude for step in (1, 2, 5, 10) if span / (step * magnitude) <= 6)
