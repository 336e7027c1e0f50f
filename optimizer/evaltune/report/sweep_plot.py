"""Cost against quality for a sweep's runs, as an SVG file that needs nothing else."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

_LEFT, _TOP, _WIDTH, _HEIGHT, _BOTTOM = 70, 64, 520, 360, 60
_LEGEND_LINE, _LEGEND_CHAR, _RADIUS = 20, 7, 9
_INK, _FAINT, _GRID, _FRONTIER, _WINNER = "#1f2933", "#7b8794", "#e4e7eb", "#2563eb", "#c2410c"
# Models can differ a hundredfold in price.
_SPREAD_FOR_LOG_SCALE = 20
_TICKS = 6


class _Point(NamedTuple):
    number: int
    label: str
    cost: float
    quality: float
    low: float
    high: float
    winner: bool
    # Runs in different groups had different cases or metrics.
    group: int


@dataclass(frozen=True)
class _Axis:
    ticks: list[float]
    log: bool = False

    @classmethod
    def linear(cls, low: float, high: float) -> "_Axis":
        rough = (high - low or 1) / _TICKS
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls([number * step for number in range(first, max(last, first + 1) + 1)])

    @classmethod
    def for_costs(cls, costs: Sequence[float]) -> "_Axis":
        low, high = min(costs, default=0), max(costs, default=0)
        if not low or high / low < _SPREAD_FOR_LOG_SCALE:
            return cls.linear(0, 1.05 * high)
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        return cls([10.0**power for power in powers], log=True)

    def share(self, value: float) -> float:
        first, last = self.ticks[0], self.ticks[-1]
        return math.log(value / first, last / first) if self.log else (value - first) / (last - first)


def plot(summary: Mapping[str, Any]) -> bytes:
    scored = [(number, row) for number, row in enumerate(summary["runs"], 1) if row["final"]]
    priced = not summary["unpriced"] and any(row["final"]["usd_per_case"] for _, row in scored)
    points = [_point(number, row, summary["picks"], priced=priced) for number, row in scored]
    across = _Axis.for_costs([point.cost for point in points])
    up = _Axis.linear(min((p.low for p in points), default=0), max((p.high for p in points), default=100))
    width = _LEFT + _WIDTH + 70 + _LEGEND_CHAR * max([24, *(len(point.label) for point in points)])
    height = _TOP + max(_HEIGHT + _BOTTOM, _LEGEND_LINE * (len(points) + 1))
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}", role="img")
    svg.attrib |= {"width": str(width), "font-family": "system-ui, sans-serif", "font-size": "12"}
    title = f"{summary['sweep']}: cost against quality"
    _add(svg, "title", title)
    _add(svg, "rect", width=width, height=height, fill="white")
    _add(svg, "text", title, x=_LEFT, y=26, font_size=16, font_weight="bold", fill=_INK)
    key = "Orange: the winner. Blue: no other run is both cheaper and better. Bars: 95% intervals."
    _add(svg, "text", key if points else "No run was scored on validation.", x=_LEFT, y=44, fill=_FAINT)
    _draw_axes(svg, across, up, "Dollars for 1,000 cases" if priced else "Tokens a case")
    _draw_points(svg, points, across, up)
    return bytes(tostring(svg, encoding="utf-8"))


def _point(number: int, row: Mapping[str, Any], picks: Sequence[Mapping[str, Any]], *, priced: bool) -> _Point:
    final = row["final"]
    group = next(index for index, pick in enumerate(picks) if row["run_id"] in pick["runs"])
    quality, low, high = (100 * (1 - final[key]) for key in ("loss", "high", "low"))
    cost = 1000 * final["usd_per_case"] if priced else final["tokens"]
    return _Point(number, row["label"], cost, quality, low, high, picks[group]["winner"] == row["run_id"], group)


def _draw_axes(svg: Element, across: _Axis, up: _Axis, unit: str) -> None:
    base = _TOP + _HEIGHT
    for tick in across.ticks:
        x = _x(across, tick)
        _add(svg, "line", x1=x, x2=x, y1=_TOP, y2=base, stroke=_GRID)
        _add(svg, "text", f"{tick:,g}", x=x, y=base + 22, text_anchor="middle", fill=_FAINT)
    for tick in up.ticks:
        y = _y(up, tick)
        _add(svg, "line", x1=_LEFT, x2=_LEFT + _WIDTH, y1=y, y2=y, stroke=_GRID)
        _add(svg, "text", f"{tick:g}", x=_LEFT - 12, y=y + 4, text_anchor="end", fill=_FAINT)
    unit += " (log scale)" * across.log
    _add(svg, "text", unit, x=_LEFT + _WIDTH / 2, y=base + 44, text_anchor="middle", fill=_INK)
    turned = f"translate(22 {_TOP + _HEIGHT / 2}) rotate(-90)"
    _add(svg, "text", "Quality on validation (points)", transform=turned, text_anchor="middle", fill=_INK)


def _draw_points(svg: Element, points: Sequence[_Point], across: _Axis, up: _Axis) -> None:
    frontier = sorted((p for p in points if not any(_beats(o, p) for o in points)), key=lambda p: p.cost)
    for group in {point.group for point in frontier}:
        line = " ".join(f"{_x(across, p.cost)},{_y(up, p.quality)}" for p in frontier if p.group == group)
        _add(svg, "polyline", points=line, fill="none", stroke=_FRONTIER, stroke_dasharray="4 3")
    colours = {p: _WINNER if p.winner else _FRONTIER if p in frontier else _FAINT for p in points}
    for point, colour in colours.items():
        x = _x(across, point.cost)
        _add(svg, "line", x1=x, x2=x, y1=_y(up, point.low), y2=_y(up, point.high), stroke=colour, opacity=0.4)
    # Runs often tie, and the winner must not be covered.
    places: dict[tuple[float, float], list[_Point]] = {}
    for point in sorted(points, key=lambda point: (point.winner, point in frontier)):
        place = _x(across, point.cost), _y(up, point.quality)
        places.setdefault(place, []).append(point)
        _draw_mark(svg, point, *place, colours[point])
    for (x, y), (*covered, _) in places.items():
        if covered:
            _add(svg, "text", f"and {', '.join(str(p.number) for p in covered)}", x=x + 12, y=y - 8, fill=_FAINT)
    for row, point in enumerate(points):
        x, y = _LEFT + _WIDTH + 36, _TOP + _RADIUS + row * _LEGEND_LINE
        _draw_mark(svg, point, x, y, colours[point])
        _add(svg, "text", point.label, x=x + 16, y=y + 4, fill=_INK)


def _draw_mark(svg: Element, point: _Point, x: float, y: float, colour: str) -> None:
    mark = _add(svg, "g")
    _add(mark, "title", f"{point.label}: quality {point.quality:.1f}, cost {point.cost:.3g}")
    _add(mark, "circle", cx=x, cy=y, r=_RADIUS, fill=colour, stroke="white")
    _add(mark, "text", str(point.number), x=x, y=y + 3.5, text_anchor="middle", font_size=10, fill="white")


def _beats(one: _Point, other: _Point) -> bool:
    as_good = one.group == other.group and one.cost <= other.cost and one.quality >= other.quality
    return as_good and (one.cost, one.quality) != (other.cost, other.quality)


def _x(axis: _Axis, value: float) -> float:
    return round(_LEFT + _WIDTH * axis.share(value), 1)


def _y(axis: _Axis, value: float) -> float:
    return round(_TOP + _HEIGHT * (1 - axis.share(value)), 1)


def _add(parent: Element, tag: str, text: str | None = None, **attributes: Any) -> Element:
    element = SubElement(parent, tag, {key.replace("_", "-"): str(v) for key, v in attributes.items()})
    element.text = text
    return element
