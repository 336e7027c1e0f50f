"""A six-run sweep on a real Prometheus: the dashboard's own queries, and the budget alert."""

import itertools
import json
import re
import sqlite3
import time
from contextlib import closing

import pytest
import yaml

import evaltune
from deploy.grafana import generate
from tests.support.collector import Collector, plain
from tests.support.programs import program, prometheus
from tests.support.router import HEAT, TEXT, agent, router, write_project

PANELS = {
    panel["title"]: panel for panel in json.loads((generate.HERE / "dashboards/sweep.json").read_text())["panels"]
}
NAME, CAP = 'night "shift" {{ .x }} \\ <b>', 600
PRIVATE = "Ask for the customer's password."


def used_of_cap(points):
    own = (point for _, metric, point in points if metric.name == "evaltune.budget.used")
    return max((point.as_double for point in own if plain(point.attributes)["cap"] == "max_calls"), default=0)


def billed(folder):
    calls = 0
    for path in folder.rglob("ledger.sqlite"):
        with closing(sqlite3.connect(path)) as ledger:
            calls += ledger.execute("SELECT TOTAL(calls) FROM charges WHERE state IN ('paid', 'open')").fetchone()[0]
    return calls


def test_the_dashboard_shows_the_sweeps_own_cap_and_results_and_the_alert_fires(server, tmp_path):
    program("prometheus")
    server.handler, at_work, calls = router, [], itertools.count(1)
    with Collector() as collector:

        def near_the_end(event):
            """Keeps what the collector has at a moment when the sweep is still at work."""
            if event.name == "call" and next(calls) == 0.9 * CAP:
                while used_of_cap(collector.points()) < 0.9 * CAP:
                    time.sleep(0.1)
                at_work.extend(collector.points())

        otlp = {"endpoint": collector.url, "protocol": "http"}
        block = {"traces": {"enabled": False}, "metrics": {"export_interval_ms": 500}, "exporters": {"otlp": otlp}}
        file = agent(server.url, axes=TEXT | HEAT, top={"observability": {"enabled": True, **block}})
        matrix = {"model.max_tokens": [61, 62, 63], "instructions.inline": ["Route.", PRIVATE]}
        sweep = {"name": NAME, "agents": [str(write_project(tmp_path, file))], "matrix": matrix}
        result = evaltune.sweep(sweep, max_calls=CAP, workers=0, on_event=near_the_end)
        points = collector.points()
    assert not any("password" in str(plain(point.attributes)) for _, _, point in points)

    rules = yaml.safe_load((generate.HERE / "prometheus-alerts.yaml").read_text())
    rules["groups"][0]["interval"] = "100ms"
    (path := tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    (tmp_path / "at work").mkdir()
    with prometheus(at_work, tmp_path / "at work", path) as ask:
        while not all(rule["health"] == "ok" for rule in ask("rules")["groups"][0]["rules"]):
            time.sleep(0.1)
        (alert,) = ask("alerts")["alerts"]
    assert (alert["labels"]["alertname"], alert["state"]) == ("EvaltuneBudgetNearlySpent", "firing")
    assert alert["annotations"]["summary"] == f"Sweep {result.folder.name} of {NAME} has used 90% of max_calls."

    with prometheus(points, tmp_path, path) as ask:

        def shown(title):
            """Each series' legend and value."""
            target, values = (
                PANELS[title]["targets"][0],
                {"sweep": json.dumps(NAME)[1:-1], "run": ".+", "__range": "1h"},
            )
            found = ask("query", query=re.sub(r"\$(\w+)", lambda name: values[name[1]], target["expr"]))["result"]
            legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
            return {legend.format(**series["metric"]): float(series["value"][1]) for series in found}

        runs, (pick,) = result.summary["runs"], result.summary["picks"]
        names = [f"max_tokens={tokens} inline=choice {n}" for tokens in (61, 62, 63) for n in (1, 2)]
        by_name = dict(zip(names, runs, strict=True))
        assert shown("Share of each cap used") == {"max_calls": pytest.approx(billed(result.folder) / CAP)}
        assert set(shown("Verdicts")) == {f"{name}: {run['verdict']}" for name, run in by_name.items()}
        assert [by_name[name]["run_id"] for name in shown("Winner")] == [pick["winner"]]
        assert shown("Loss in the final") == pytest.approx(
            {name: run["final"]["loss"] for name, run in by_name.items()}
        )
        assert set(shown("Trials by run")) == set(names)
        assert shown("Runs at work") == {"": 0}
        assert not ask("query", query=rules["groups"][0]["rules"][-1]["expr"])["result"]
