"""Writes the dashboards and alert rules in this folder.

python -m deploy.grafana.generate
"""

import json
from pathlib import Path
from typing import Any

import yaml
from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.grafana import alerts
from deploy.grafana.panels import as_dots, bars, board, choice, figure, graph, linked_to_run, names, source, spans

HERE = Path(__file__).parent
USD = "currencyUSD"
# A sweep reports its cap under the names of a run's metrics. Only its own series have this label.
RUNS_ONLY = 'sweep_id=""'


class Queries:
    """PromQL over the runs that `selector` picks."""

    def __init__(self, selector: str) -> None:
        self._selector = selector

    def series(self, name: str, more: str = "") -> str:
        return f"evaltune_{name}{{{', '.join(filter(None, [self._selector, more]))}}}"

    def total(self, name: str, by: str = "", more: str = "") -> str:
        """Whole runs' totals. `increase` would miss each series' first step, and guess at its ends."""
        return f"sum by ({by}) (max_over_time({self.series(f'{name}_total', more)}[$__range]))"

    def rate(self, name: str, by: str = "", more: str = "") -> str:
        return f"sum by ({by}) (rate({self.series(name, more)}[$__rate_interval]))"

    def last(self, name: str, by: str = "", more: str = "") -> str:
        """Holds after a run has ended, unlike a bare series."""
        return f"max by ({by}) (last_over_time({self.series(name, more)}[$__range]))"

    def now(self, name: str, by: str = "", more: str = "") -> str:
        return f"max by ({by}) ({self.series(name, more)})"

    def quantile(self, share: float, name: str, by: str) -> str:
        return f"histogram_quantile({share}, {self.rate(f'{name}_seconds_bucket', f'le, {by}')})"

    def budget(self, by: str) -> str:
        return f"{self.last('budget_used', by)} / {self.last('budget_limit', by)}"

    def live(self) -> str:
        return f"sum({self.series('active', RUNS_ONLY)}) or vector(0)"


def traffic(q: Queries, run: str = "run_id") -> list[Any]:
    failures = 'result!~"ok|throttled"'
    throttled = q.rate("attempts_total", "model", 'result="throttled"')
    times = {f"p{100 * share:.0f} {{{{model}}}}": q.quantile(share, "call_duration", "model") for share in (0.5, 0.95)}
    return [
        graph("Calls a second", {"{{role}}": q.rate("calls_total", "role")}, span=8),
        graph("Throttled a second", {"{{model}}": throttled}, span=8),
        graph("Failures a second", {"{{result}}": q.rate("attempts_total", "result", failures)}, span=8),
        graph("Time of a call", times, "s", span=8),
        # The runs of a sweep share their workers.
        graph("Live workers", {f"{{{{{run}}}}}": q.now("workers", "run_id, variant")}, span=8),
        graph("Judge drift", {"{{metric}}": q.now("judge_drift", "run_id, metric")}, "none", span=8),
    ]


def run() -> Dashboard:
    q = Queries('run_id="$run"')
    trial_loss = f"max by (phase, slot) (last_over_time({q.series('trial_loss')}[$__interval]))"
    losses = {"trial, {{phase}}": trial_loss, "lead": q.now("best_loss"), "original": q.now("baseline_loss")}
    spend = {"spent": f"sum({q.series('spend_total')})", "cap": q.now("budget_limit", more='cap="max_usd"')}
    seconds, trials = (
        f"sum by (phase) (max_over_time({q.series(f'trial_duration_seconds_{part}')}[$__range]))"
        for part in ("sum", "count")
    )
    shown = ", ".join(f"span.evaltune.{key}" for key in ("trial_id", "outcome", "loss", "gain", "change"))
    panels = [
        figure("Lead's loss", q.last("best_loss"), "none", 3),
        figure("Rough gain on train", q.last("improvement", more='split="train"'), "percentunit", 1),
        figure("Gain on test", q.last("improvement", more='split="test"'), "percentunit", 1),
        figure("Trials", q.total("trials")),
        figure("Calls", q.total("calls")),
        figure("Spend", q.total("spend"), USD, 2),
        as_dots(graph("Loss of each trial, and the lead's", losses, "none", span=16), "A"),
        bars("Trials by outcome", "{{outcome}}", q.total("trials", "outcome")),
        graph("Spend against the cap", spend, USD, span=16),
        bars("Share of each cap used", "{{cap}}", q.budget("cap"), "percentunit").max(1),
        bars("Spend by phase", "{{phase}}", q.total("spend", "phase"), USD),
        bars("Tokens by bucket", "{{bucket}}", q.total("tokens", "bucket")),
        bars("Mean time of a trial", "{{phase}}", f"{seconds} / {trials}", "s"),
        *traffic(q),
        spans("Trial spans", f'{{name = "evaltune.trial" && span.evaltune.run_id = "$run"}} | select({shown})'),
    ]
    return _with(board("run", "one run", source("traces", "tempo"), choice("run", "run_id", RUNS_ONLY)), panels)


def fleet() -> Dashboard:
    q = Queries('agent=~"$agent", run_id=~"$run"')
    cached = q.total("tokens", more='bucket="cache_read"')
    read = q.total("tokens", more='bucket!="output"')
    panels = [
        figure("Runs at work", q.live()),
        figure("Spend", q.total("spend"), USD, 2),
        figure("Calls", q.total("calls")),
        figure("Tokens", q.total("tokens")),
        figure("Input read from the cache", f"{cached} / {read}", "percentunit"),
        figure("Trials", q.total("trials")),
        graph("Dollars an hour", {"{{model}}": f"3600 * {q.rate('spend_total', 'model')}"}, USD),
        graph("Tokens a second", {"{{bucket}}": q.rate("tokens_total", "bucket")}),
        linked_to_run(
            bars(
                "Dearest runs",
                "{{agent}} {{variant}} {{run_id}}",
                f"topk(10, {q.total('spend', 'agent, variant, run_id')})",
                USD,
            )
        ),
        bars("Spend by model and role", "{{model}} {{role}}", q.total("spend", "model, role"), USD),
        bars("Nearest to a cap", "{{run_id}} {{cap}}", f"topk(10, {q.budget('run_id, cap')})", "percentunit").max(1),
        *traffic(q),
    ]
    variables = choice("agent", "agent", many=True), choice("run", "run_id", 'agent=~"$agent"', many=True)
    return _with(board("fleet", "fleet and spend", *variables), panels)


def sweep() -> Dashboard:
    q, own = Queries('sweep="$sweep", run_id=~"$run"'), Queries('sweep="$sweep", sweep_id!=""')
    by_run, name = "run_id, variant", "{{variant}}"
    # A raised cap, or an edit, starts another sweep of the same name.
    newest = f"topk(1, {own.last('last_progress_seconds', 'sweep_id')})"

    def latest(query: str, by: str) -> str:
        return f"max by ({by}) (({query}) and on (sweep_id) {newest})"

    def result(metric: str, by: str = by_run) -> str:
        return latest(own.last(f"sweep_{metric}", f"sweep_id, {by}"), by)

    def against(cap: str) -> dict[str, str]:
        return {key: own.now(f"budget_{key}", "sweep_id", f'cap="{cap}"') for key in ("used", "limit")}

    test_gain = q.last("improvement", by_run, 'split="test"')
    panels = [
        figure("Runs", f"count({q.last('best_loss', 'run_id')})"),
        figure("Runs at work", q.live()),
        figure("Lowest loss on train", f"min({q.last('best_loss', 'run_id')})", "none", 3),
        figure("Trials", q.total("trials")),
        figure("Calls", q.total("calls")),
        figure("Spend", q.total("spend"), USD, 2),
        bars("Share of each cap used", "{{cap}}", latest(own.budget("sweep_id, cap"), "cap"), "percentunit").max(1),
        linked_to_run(names("Winner", name, f"{result('winner')} == 1")),
        linked_to_run(names("Verdicts", name + ": {{verdict}}", f"{result('verdict', by_run + ', verdict')} == 1")),
        graph("Spend against the cap", against("max_usd"), USD, span=8),
        graph("Lead's loss by run", {name: q.now("best_loss", by_run)}, "none", span=8),
        graph("Spend by run", {name: f"sum by ({by_run}) ({q.series('spend_total')})"}, USD, span=8),
        linked_to_run(bars("Loss in the final", name, f"sort({result('validation_loss')})", "none", span=12)),
        linked_to_run(bars("Gain on test", name, f"sort_desc({test_gain})", "percentunit", span=12)),
        linked_to_run(bars("Loss on train", name, f"sort({q.last('best_loss', by_run)})", "none", span=12)),
        linked_to_run(bars("Trials by run", name, q.total("trials", by_run), span=12)),
        *traffic(q, "variant"),
    ]
    variables = choice("sweep", "sweep"), choice("run", "run_id", f'sweep="$sweep", {RUNS_ONLY}', many=True)
    return _with(board("sweep", "a sweep", *variables), panels)


def files() -> dict[str, str]:
    """Each generated file's content, by its path in this folder."""
    encoder, note = JSONEncoder(sort_keys=True), "# Written by `python -m deploy.grafana.generate`.\n"
    found = {}
    for make in (run, fleet, sweep):
        content = json.loads(encoder.encode(make().build()))
        for number, panel in enumerate(content["panels"], 1):
            panel["id"] = number
        found[f"dashboards/{make.__name__}.json"] = json.dumps(content, indent=1) + "\n"
    for name, rules in (("prometheus", alerts.for_prometheus()), ("grafana", alerts.for_grafana())):
        found[f"{name}-alerts.yaml"] = note + yaml.safe_dump(rules, sort_keys=False, width=1000)
    return found


def _with(dashboard: Dashboard, panels: list[Any]) -> Dashboard:
    for panel in panels:
        dashboard.with_panel(panel)
    return dashboard


if __name__ == "__main__":
    for path, text in files().items():
        (HERE / path).write_text(text)
