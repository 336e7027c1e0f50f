import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
from opentelemetry import metrics, trace
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE
from opentelemetry.sdk.trace import TracerProvider

import evaltune
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.schema.observability import ObservabilitySpec
from evaltune.telemetry import spans as tracing
from evaltune.telemetry import telemetry
from evaltune.telemetry.exporters import SENT_SPANS
from evaltune.telemetry.settings import ignored_keys, read_settings
from tests.support import desk, router
from tests.support.collector import Collector, plain
from tests.support.command import cli, rows, run_folders, start, wait_until
from tests.support.server import Say

SMALL = {"numeric_phase": {"max_trials": 4}, "textual_phase": {"max_trials": 2}, "max_cycles": 1}
PARENTS = {
    "baseline": {"run"},
    "cycle": {"run"},
    "phase": {"cycle"},
    "propose": {"phase"},
    "trial": {"phase"},
    "gate": {"run"},
    "test": {"run"},
    # Those that take back parts of the lead stand under the run.
    "rollout": {"baseline", "phase", "trial", "run", "gate", "test"},
    "chat claude-haiku-4-5": {"rollout", "propose"},
}


@pytest.fixture
def collector(monkeypatch):
    with Collector() as running:
        for name, value in running.variables.items():
            monkeypatch.setenv(name, value)
        yield running


@pytest.fixture
def project(server, tmp_path):
    server.handler = desk.desk
    return lambda top=None, **search: router.write_project(
        tmp_path, desk.agent(server.url, top, **SMALL | search), desk.tickets(54)
    )


def assert_one_tree(spans):
    by_id = {span.id: span for span in spans}
    assert len(by_id) == len(spans)
    assert len({span.trace for span in spans}) == 1
    assert [span.name for span in spans if not span.parent] == ["evaltune.run"]
    assert all(span.parent in by_id for span in spans if span.parent)
    return by_id


def assert_agrees_with_files(collector, folder):
    summary, trials = summary_of(folder), rows(folder / "trials.jsonl")
    spans = [span.attributes for span in collector.spans("evaltune.trial")]
    assert sorted((s["evaltune.trial_id"], s["evaltune.outcome"], s.get("evaltune.loss")) for s in spans) == [
        (trial["trial_id"], trial["outcome"], trial["loss"]) for trial in trials
    ]
    assert collector.total("evaltune.calls") == summary["calls"]
    assert collector.total("evaltune.spend") == pytest.approx(summary["usd"])
    assert collector.total("evaltune.trials") == summary["trials"] > 0
    assert collector.total("evaltune.best_loss") == summary["losses"]["train"]["lead"]
    assert collector.total("evaltune.improvement", split="test") == summary["test"]["gain"]
    assert collector.total("evaltune.active") == 0
    for bucket, tokens in summary["tokens"].items():
        assert collector.total("evaltune.tokens", bucket=bucket) == tokens


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def stop_in_a_trial(server, agent, stop, settled, *flags):
    """Sends `stop` once, while the first rewrite is being raced and no span is on its way."""
    held, stopped = [], False

    async def handler(request):
        if request.role == "agent" and server.of_role("applier"):
            held.append(request)
            while not stopped:
                await asyncio.sleep(0.01)
        return desk.desk(request)

    server.handler = handler
    with start("run", agent, *flags) as running:
        wait_until(lambda: running.poll() is not None or (held and settled()))
        os.killpg(running.pid, stop)
        stopped = True
        running.communicate()
    assert running.returncode != 0
    assert rows(run_folders()[0] / "trials.jsonl")


def test_a_run_on_two_actors_sends_the_whole_tree(server, project):
    with Collector("grpc") as collector:
        done = cli("run", project(), "--workers", 2, env=os.environ | collector.variables)
    assert done.returncode == 0, done.stderr
    assert "Telemetry" not in done.stderr
    spans = collector.spans()
    by_id, parents = assert_one_tree(spans), {}
    for span in filter(lambda span: span.parent, spans):
        names = [each.name.removeprefix("evaltune.") for each in (span, by_id[span.parent])]
        parents.setdefault(names[0], set()).add(names[1])
    assert parents == PARENTS
    assert_agrees_with_files(collector, run_folders()[0])

    calls = collector.spans("chat claude-haiku-4-5")
    drivers, actors = (
        {span.resource["service.instance.id"] for span in group} for group in (collector.spans("evaltune.trial"), calls)
    )
    assert (len(drivers), len(actors), drivers & actors) == (1, 2, set())
    assert len(calls) == len(server.answered)
    counted = Counter()
    for span in spans:
        counted.update({key: n for key, n in span.attributes.items() if key.startswith("gen_ai.usage.")})
    fresh, _, read, output = map(sum, zip(*(request.usage for request in server.answered), strict=True))
    assert counted["gen_ai.usage.input_tokens"] == fresh + read
    assert counted["gen_ai.usage.cache_read.input_tokens"] == read
    assert counted["gen_ai.usage.output_tokens"] == output


@pytest.mark.parametrize(("stop", "workers"), [(signal.SIGKILL, 2), (signal.SIGINT, 0)])
def test_a_resume_completes_the_tree_and_repeats_no_trial(server, project, collector, stop, workers):
    agent = project()

    def rewrite_has_arrived():
        return any(span.attributes["evaltune.phase"] == "textual" for span in collector.spans("evaltune.propose"))

    stop_in_a_trial(server, agent, stop, rewrite_has_arrived, "--workers", workers)
    before = len(collector.spans("evaltune.trial"))
    ended = [span.attributes.get("error.type") for span in collector.spans("evaltune.run")]
    assert ended == ([] if stop == signal.SIGKILL else ["interrupted"])
    result = evaltune.optimize(agent, workers=0)
    assert 0 < before < result.summary["trials"]
    assert_one_tree(collector.spans())
    assert_agrees_with_files(collector, result.folder)

    sent = len(collector.headers)
    evaltune.optimize(agent, workers=0)
    assert len(collector.headers) == sent


def test_trial_spans_that_the_collector_missed_come_with_the_resume(server, project, collector):
    agent, collector.mode = project(), "refuse"

    def refusals_are_noted():
        receipts = run_folders()[0] / SENT_SPANS
        return receipts.read_text().split()[-1].startswith("-") and time.time() - receipts.stat().st_mtime > 0.5

    stop_in_a_trial(server, agent, signal.SIGKILL, refusals_are_noted, "--workers", 0)
    collector.mode = "ok"
    result = evaltune.optimize(agent, workers=0)
    assert_one_tree(collector.spans())
    assert_agrees_with_files(collector, result.folder)


def test_nothing_that_is_sent_holds_text_or_keys(server, project, tmp_path):
    def quoting(request):
        reply = desk.desk(request)
        return reply | {"summary": "PRIVATE quote"} if request.role == "applier" else reply

    tone = {"path": "params.tone", "type": "categorical", "range": ["PRIVATE one", "PRIVATE two"]}
    with Collector() as collector:
        otlp = {"endpoint": collector.url, "protocol": "http", "compression": "gzip"}
        otlp["headers"] = {"Authorization": "Bearer ${ROUTER_KEY}"}
        block = {"enabled": True, "service_name": "desk", "exporters": {"otlp": otlp}}
        axes = router.TEXT | {"numeric": [tone, *router.HEAT["numeric"]]}
        agent = project({"observability": block, "params": {"tone": "PRIVATE one"}}, axes=axes)
        server.handler = quoting
        result = evaltune.optimize(agent, workers=0)
    sent = b"".join(collector.bodies["traces"] + collector.bodies["metrics"]).decode("latin-1")
    assert "PRIVATE quote" in (result.folder / "trials.jsonl").read_text()
    for text in ("PRIVATE", "Rule for", "Ticket", "support desk", "shipping", router.KEY):
        assert text not in sent
    assert {headers["authorization"] for headers in collector.headers} == {f"Bearer {router.KEY}"}
    assert not any(router.KEY.encode() in path.read_bytes() for path in result.folder.iterdir())
    trials = collector.spans("evaltune.trial")
    first, last = trials[0].attributes, trials[-1].attributes
    assert trials[0].resource["service.name"] == "desk"
    assert first["evaltune.param.params.tone"] in ("choice 1", "choice 2")
    assert (
        first["evaltune.param.model.temperature"]
        == rows(result.folder / "trials.jsonl")[0]["params"]["model.temperature"]
    )
    assert last["evaltune.change"].startswith("instructions.inline: +3 -0 words, ")
    labels = {key for _, _, point in collector.points() for key in plain(point.attributes)}
    assert labels <= {"run_id", "agent", "role", "model", "phase", "bucket", "result", "outcome", "slot", "split"}


def test_a_large_run_samples_and_links_its_rollouts_and_keeps_its_trials(project, collector, monkeypatch):
    for name, value in {"MOST_DETAIL_IN_TRACE": 50, "BURST": 150, "SPANS_A_SECOND": 0}.items():
        monkeypatch.setattr(tracing, name, value)
    result = evaltune.optimize(project(), workers=0)
    spans, own = collector.spans(), collector.spans("evaltune.run")[0].trace
    main = assert_one_tree([span for span in spans if span.trace == own])
    linked = [span for span in spans if span.trace != own and not span.parent]
    assert linked and all(span.raw.links[0].span_id in main for span in linked)
    assert sum(s.name.startswith(("chat", "evaltune.rollout")) for s in main.values()) <= 50
    assert len(spans) < result.summary["calls"]
    assert_agrees_with_files(collector, result.folder)


def test_a_pass_too_large_for_the_burst_does_not_spend_it(server, tmp_path, collector, monkeypatch):
    for name, value in {"BURST": 100, "SPANS_A_SECOND": 0}.items():
        monkeypatch.setattr(tracing, name, value)
    agent = router.agent(server.url, top={"execution": {"parallel_test_cases": 2}})
    evaltune.evaluate(router.write_project(tmp_path, agent, 60), workers=0)
    assert 0 < len(collector.spans("evaltune.rollout")) < 10
    assert collector.total("evaltune.calls") == 60


def test_off_imports_nothing_and_results_are_the_same(project, tmp_path, collector):
    agent = project()
    script = (
        "import evaltune, sys; evaltune.optimize('agent.yaml', workers=0, output_dir='off');"
        "print([m for m in sys.modules if m.startswith(('opentelemetry.sdk', 'opentelemetry.exp', 'grpc'))])"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    off = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (off.stdout, collector.headers) == ("[]\n", []), off.stderr
    on = evaltune.optimize(agent, workers=0).folder
    assert collector.headers
    for name in ("trials.jsonl", "pairs.jsonl", "best.yaml"):
        assert (on / name).read_bytes() == (tmp_path / "off" / on.name / name).read_bytes()


@pytest.mark.parametrize(
    ("protocol", "mode", "cause"),
    [("grpc", "hang", "no answer"), ("http", "hang", "no answer"), ("http", "refuse", "401")],
)
def test_a_collector_in_trouble_costs_one_warning(project, protocol, mode, cause):
    with Collector(protocol, mode) as collector:
        variables = collector.variables | {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}
        done = cli("eval", project(), "--workers", 0, env=os.environ | variables)
    assert done.returncode == 0
    [warning] = [line for line in done.stderr.splitlines() if not line.startswith(" ")]
    assert warning.startswith("Warning: Telemetry did not reach") and f"({cause})" in warning


def test_spans_that_find_no_room_are_dropped_in_silence(server, tmp_path, collector, monkeypatch, caplog):
    collector.mode = "hang"
    monkeypatch.setattr(telemetry, "_FLUSH_SECONDS", 0.2)
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "2")
    evaltune.evaluate(router.write_project(tmp_path, router.agent(server.url), 12), workers=0)
    assert [record.name for record in caplog.records] == ["evaltune"]


def test_the_users_own_tracing_and_preferences_stay_apart(server, tmp_path, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "delta")
    before = trace.get_tracer_provider(), metrics.get_meter_provider()
    with TracerProvider(shutdown_on_exit=False).get_tracer("mine").start_as_current_span("mine"):
        evaltune.evaluate(router.write_project(tmp_path, router.agent(server.url), 4), workers=0)
    assert (trace.get_tracer_provider(), metrics.get_meter_provider()) == before
    assert [span.name for span in collector.spans() if not span.parent] == ["evaltune.eval"]
    *_, (metric, point) = ((m, p) for _, m, p in collector.points() if m.name == "evaltune.call.duration")
    assert metric.histogram.aggregation_temporality == AGGREGATION_TEMPORALITY_CUMULATIVE
    assert (metric.unit, point.count, point.explicit_bounds[0], point.explicit_bounds[-1]) == ("s", 4, 0.01, 3600)
    assert not point.exemplars


def test_eval_and_compare_get_a_trace_and_totals(server, project, collector):
    agent = project()
    server.handler = lambda _: Say("billing")
    paid = evaltune.evaluate(agent, workers=0).calls + evaltune.compare(agent, agent, workers=0).calls
    roots = {span.id: span.name for span in collector.spans() if not span.parent}
    rollouts = Counter(roots[span.parent] for span in collector.spans("evaltune.rollout"))
    assert rollouts == {"evaltune.eval": 54, "evaltune.compare": 54}
    assert collector.total("evaltune.calls") == paid


@pytest.mark.parametrize(
    ("block", "named"),
    [
        ({"enabled": True, "logs": {"level": "INFO"}, "exporters": {"console": {}}}, ["logs", "exporters.console"]),
        ({"exporters": {"prometheus": {"enabled": True}, "azure_monitor": {}}}, ["exporters.prometheus"]),
        ({"enabled": True, "logs": {"enabled": False}, "exporters": {"console": {"enabled": False}}}, []),
        ({"enabled": False, "logs": {"enabled": True}}, []),
    ],
)
def test_a_holodeck_key_that_is_on_and_does_nothing_is_named(block, named):
    warnings = ignored_keys(ObservabilitySpec.model_validate(block))
    assert [warning.split()[0] for warning in warnings] == [f"observability.{key}" for key in named]


def settings_of(monkeypatch, block, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    agent = {"name": "a", "model": {"provider": "openai", "name": "m"}, "instructions": {"inline": "x"}}
    return read_settings(AgentFile.of(agent | {"observability": block}))


def otlp(**keys):
    return {"enabled": True, "exporters": {"otlp": keys}}


@pytest.mark.parametrize(
    ("block", "variables", "expected"),
    [
        ({}, {}, None),
        ({}, {"EXPORTER_OTLP_ENDPOINT": "", "SERVICE_NAME": "x"}, None),
        ({"enabled": False}, {"EXPORTER_OTLP_ENDPOINT": "http://c:4318"}, None),
        ({"enabled": True}, {"SDK_DISABLED": "True"}, None),
        ({"enabled": True}, {}, (True, "http://localhost:4317")),
        ({}, {"EXPORTER_OTLP_ENDPOINT": "http://c:4317"}, (True, "http://c:4317")),
        ({}, {"EXPORTER_OTLP_ENDPOINT": "https://c/otlp/"}, (False, "https://c/otlp/v1/traces")),
        ({}, {"EXPORTER_OTLP_TRACES_ENDPOINT": "https://c/t"}, (False, "https://c/t")),
        (otlp(endpoint="c:4318"), {}, (False, "http://c:4318/v1/traces")),
        (otlp(endpoint="c:443", insecure=False), {}, (True, "https://c:443")),
        (otlp(endpoint="https://c/v1/traces", protocol="http"), {}, (False, "https://c/v1/traces")),
        (otlp(endpoint="http://a"), {"EXPORTER_OTLP_ENDPOINT": "http://b"}, (True, "http://a")),
    ],
)
def test_the_block_and_the_variables_choose_the_destination(monkeypatch, block, variables, expected):
    settings = settings_of(monkeypatch, block, **variables)
    assert (settings and (settings.traces.grpc, settings.traces.endpoint)) == expected


@pytest.mark.parametrize(
    ("block", "variables", "message"),
    [
        (otlp(endpoint="http://c:port"), {}, "otlp.endpoint is not a collector's address"),
        (otlp(headers={"key": "${UNSET_NAME}"}), {}, r"headers.key: \${UNSET_NAME} is not set"),
        (otlp(headers={"key": "hunter2\nx"}), {}, "a header holds characters"),
        (otlp(headers="Bearer hunter2"), {}, "headers: this must be a block"),
        (otlp(), {"EXPORTER_OTLP_HEADERS": "Bearer hunter2"}, "HEADERS must be name=value pairs"),
        (otlp(), {"METRIC_EXPORT_INTERVAL": "5s"}, "Set it to a number above 0"),
    ],
)
def test_bad_settings_are_named_and_no_secret_is(monkeypatch, block, variables, message):
    with pytest.raises(evaltune.InputError, match=message) as raised:
        settings_of(monkeypatch, block, **variables)
    assert "hunter2" not in str(raised.value)
