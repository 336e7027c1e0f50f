"""What a case costs and takes with each agent of a comparison, in sentences."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from evaltune.errors import counted
from evaltune.report.wording import OTHER_STEPS, dollars, duration, ratio_words

Figures = Mapping[str, Any]


def compared_cost_lines(usd: Figures, latency: Figures, per_case: Figures) -> Iterator[str]:
    a, b = per_case["a"], per_case["b"]
    if usd["change"] is None:
        yield f"The cost of a case is {_price(usd['a'])} with A, and {_price(usd['b'])} with B."
        if a["tokens"] and b["tokens"]:
            ratio = ratio_words(a["tokens"], b["tokens"], "many")
            yield f"With B, a case uses {counted(round(b['tokens']), 'token')}, {ratio} A's {a['tokens']:,.0f}."
    else:
        ratio = ratio_words(usd["a"], usd["b"]) if usd["a"] and usd["b"] else "against"
        yield f"With B, a case costs {dollars(usd['b'])}, {ratio} A's {dollars(usd['a'])}: {_change(usd, dollars)}."
    steps = a.get("steps", {}), b.get("steps", {})
    names = steps[0] | steps[1]
    # A program with no named step would only repeat its total.
    for name in names if names.keys() != {OTHER_STEPS} else ():
        before, after = (_price(side[name]["usd"]) if name in side else "not called" for side in steps)
        yield f"  {name}: {before} to {after}"
    # A ratio to next to nothing, or of a change within the noise, is the clock's.
    clear = per_case["latency_changed"] and latency["a"] >= 1
    ratio = ratio_words(latency["a"], latency["b"], "long", "longer") if clear else "against"
    then, now = duration(latency["a"]), duration(latency["b"])
    yield f"With B, a case takes {now}, {ratio} A's {then}: {_change(latency, duration)}."


def _price(usd: float | None) -> str:
    return "unknown" if usd is None else dollars(usd)


def _change(figures: Figures, show: Callable[[float], str]) -> str:
    def signed(key: str) -> str:
        # Sums of prices that cancel leave a rounding error.
        amount = round(figures[key], 12)
        return ("" if show(abs(amount)) == show(0) else "+" if amount > 0 else "-") + show(abs(amount))

    interval = "" if figures["low"] is None else f" (95% interval {signed('low')} to {signed('high')})"
    return f"a change of {signed('change')}{interval}"
