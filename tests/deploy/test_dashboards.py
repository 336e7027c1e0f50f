"""Every query of the dashboards and alerts, on a real Prometheus that holds what real runs sent."""

import asyncio
import itertools
import json
import math
import re
import time
from types import SimpleNamespace

import pytest
import yaml

import evaltune
from deploy.grafana import generate
from tests.support import desk, router
from tests.support.collector import Collector, plain
from tests.support.command import cli, rows, start
from tests.support.programs import program, prometheus
from tests.support.server import HANG, Fail, ModelServer, Say

BOARDS = {path.stem: json.loads(path.read_text()) for path in (generate.HERE / "dashboards").glob("*.json")}
RULES = generate.HERE / "prometheus-alerts.yaml"
SMALL = {"numeric_phase": {"max_trials": 4}, "textual_phase": {"max_trials": 2}, "max_cycles": 1}


def healthy_run(folder, server, top):
    answer, numbers = desk.judged_desk(), itertools.count()
    server.handler = lambda request: Fail(429) if next(numbers) == 100 else answer(request)
    agent = desk.judged_agent(server.url, top, budget={"max_usd": 50}, **SMALL)
    done = cli("run", router.write_project(folder, agent, desk.tickets(90)), "--workers=2", "--json", cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def killed_in_trouble(folder, server, collector, top):
    """An eval that gets 37 of its 40 calls, of which 20 are rejected. The rest hang."""
    numbers = itertools.count()

    async def failing(_):
        number = next(numbers)
        # `increase` counts from a first sample.
        while not used_of_cap(collector, "troubled"):
            await asyncio.sleep(0.3)
        return Say("billing", delay=0.2) if number < 17 else HANG if number >= 37 else Fail(400)

    server.handler = failing
    top = top | {"name": "troubled", "execution": {"parallel_test_cases": 4}}
    agent = desk.agent(server.url, top, budget={"max_calls": 40})
    running = start("eval", router.write_project(folder, agent, 40), "--workers=0", cwd=folder)
    try:
        while running.poll() is None and 37 not in used_of_cap(collector, "troubled"):
            time.sleep(0.3)
    finally:
        running.kill()
    assert running.wait() == -9, running.communicate()


def used_of_cap(collector, agent):
    used = (point for _, metric, point in collector.points() if metric.name == "evaltune.budget.used")
    return [point.as_double for point in used if plain(point.attributes)["agent"] == agent]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    program("prometheus")
    folder = tmp_path_factory.mktemp("dashboards")
    with Collector() as collector, ModelServer() as server:
        otlp = {"endpoint": collector.url, "protocol": "http"}
        block = {"enabled": True, "metrics": {"export_interval_ms": 200}, "exporters": {"otlp": otlp}}
        top, began = {"observability": block}, time.time()
        summary = healthy_run(folder / "one", server, top)
        server.handler = desk.desk
        agent = router.write_project(folder / "many", desk.agent(server.url, top, **SMALL), 90)
        matrix = {"agents": [str(agent)], "matrix": {"seed": [1, 2]}, "budget": {"max_calls": 2000, "max_usd": 50}}
        sweep = evaltune.sweep(matrix, workers=0, output_dir=folder / "sweeps").summary
        killed_in_trouble(folder / "bad", server, collector, top)
        points = collector.points()
    [name] = {plain(point.attributes).get("sweep") for _, _, point in points} - {None}
    with prometheus(points, folder, RULES) as ask:
        yield SimpleNamespace(
            ask=ask,
            summary=summary,
            trials=rows(folder / "one/results/optimizer" / summary["run_id"] / "trials.jsonl"),
            sweep=sweep,
            sweep_name=name,
            began=began,
            ended=time.time(),
            span_keys={key for span in collector.spans("evaltune.trial") for key in span.attributes},
        )


def filled(world, board, text):
    """With Grafana's variables replaced."""
    run = world.summary["run_id"] if board == "run" else ".+"
    values = {"run": run, "agent": ".+", "sweep": world.sweep_name}
    values |= {"__range": "1h", "__rate_interval": "20s", "__interval": "1s"}
    return re.sub(r"\$(\w+)", lambda match: values[match[1]], text)


def results(world, board, target):
    """Each series' labels and values. Figures are asked for 20 minutes after the end, and must still hold."""
    query = filled(world, board, target["expr"])
    if target["instant"]:
        found = world.ask("query", query=query, time=world.ended + 1200)["result"]
        return [(series["metric"], [float(series["value"][1])]) for series in found]
    found = world.ask("query_range", query=query, start=world.began, end=world.ended + 1, step=1)["result"]
    return [(series["metric"], [float(value) for _, value in series["values"]]) for series in found]


def shown(world, board, title):
    [panel] = [panel for panel in BOARDS[board]["panels"] if panel["title"] == title]
    return results(world, board, panel["targets"][0])


def figure(world, board, title):
    [(_, [value])] = shown(world, board, title)
    return value


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_files_are_what_the_generator_writes():
    assert {name: (generate.HERE / name).read_text() for name in generate.files()} == generate.files()


@pytest.mark.parametrize("board", sorted(BOARDS))
def test_every_query_and_variable_finds_data(world, board):
    variables = BOARDS[board]["templating"]["list"]
    sources = {f"${{{v['name']}}}" for v in variables if v["type"] == "datasource"}
    for variable in (v for v in variables if v["type"] == "query"):
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert world.ask(f"label/{label}/values", **{"match[]": filled(world, board, selector)})
    empty = []
    for panel in BOARDS[board]["panels"]:
        assert panel["datasource"]["uid"] in sources
        for target in panel["targets"]:
            if panel["datasource"]["type"] == "tempo":
                assert set(re.findall(r"span\.([\w.]+)", target["query"])) <= world.span_keys
            elif not any(math.isfinite(v) for _, values in results(world, board, target) for v in values):
                empty.append(panel["title"])
    # The sweep's agents have no judge.
    assert empty == (["Judge drift"] if board == "sweep" else [])


def test_the_totals_equal_the_summary(world):
    summary = world.summary
    expected = {
        "Calls": summary["calls"],
        "Spend": summary["usd"],
        "Trials": summary["trials"],
        "Lead's loss": summary["losses"]["train"]["lead"],
        "Gain on test": summary["test"]["gain"],
        "Share of each cap used": summary["usd"] / 50,
    }
    assert {title: figure(world, "run", title) for title in expected} == pytest.approx(expected)
    assert {at["bucket"]: n for at, [n] in shown(world, "run", "Tokens by bucket")} == summary["tokens"]
    by_phase = {phase: bill["usd"] for phase, bill in summary["cost_by"]["phase"].items()}
    assert {at["phase"]: usd for at, [usd] in shown(world, "run", "Spend by phase")} == pytest.approx(by_phase)
    dots = {int(at["slot"]): values[0] for at, values in shown(world, "run", "Loss of each trial, and the lead's")}
    assert dots == {trial["trial_id"]: trial["loss"] for trial in world.trials if trial["loss"] is not None}
    assert max(shown(world, "run", "Live workers")[0][1]) == 2
    assert max(max(values) for _, values in shown(world, "run", "Throttled a second")) > 0
    assert figure(world, "sweep", "Runs") == 2
    assert figure(world, "sweep", "Calls") == world.sweep["calls"]
    assert figure(world, "sweep", "Spend") == pytest.approx(world.sweep["usd"])


def test_each_alert_fires_for_the_run_in_trouble_and_no_other(world):
    [group] = world.ask("rules")["groups"]
    [provisioned] = yaml.safe_load((generate.HERE / "grafana-alerts.yaml").read_text())["groups"]
    queries = {rule["title"]: rule["data"][0]["model"]["expr"] for rule in provisioned["rules"]}
    assert [rule["name"] for rule in group["rules"]] == list(queries)

    def firing(seconds_later):
        found = {
            name: world.ask("query", query=query, time=world.ended + seconds_later)["result"]
            for name, query in queries.items()
        }
        return {(name, series["metric"]["agent"]) for name, hits in found.items() for series in hits}

    assert firing(60) == {("EvaltuneFailureSpike", "troubled"), ("EvaltuneBudgetNearlySpent", "troubled")}
    assert firing(660) == {("EvaltuneRunStalled", "troubled")}
