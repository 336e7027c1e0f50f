"""A mistake is named with its file, its key and its fix, before anything is spent."""

import pytest

import evaltune
from evaltune.spec.paths import with_value
from tests.support.command import cli
from tests.support.router import HEAT, agent, tickets, write_project

SEARCH = ("evaluations", "optimizer")


def numeric(path, **axis):
    return {(*SEARCH, "axes"): {"numeric": [{"path": path, "type": "float", "range": [0, 1]} | axis]}}


MISTAKES = [
    ({("modle",): {}}, ["modle", "'model'"]),
    ({("model", "temprature"): 1}, ["model", "'temperature'"]),
    ({("model", "provider"): "antropic"}, ["model.provider", "'anthropic'"]),
    ({("model", "temperature"): "hot"}, ["model.temperature", "number", "'hot'"]),
    ({("model", "endpoint"): "http://me:word@127.0.0.1:9"}, ["`endpoint` cannot hold", "api_key"]),
    ({("params",): {"account": 10**25}}, ["cannot be stored", "quotes"]),
    ({("params",): {"limit": float("inf")}}, ["params: infinity"]),
    ({("model",): "claude"}, ["model", "block"]),
    ({("instructions",): None}, ["instructions", "inline"]),
    ({("instructions",): {"file": "gone.md"}}, ["instructions.file", "gone.md"]),
    ({("instructions", "inline"): "Route to ${NOT_SET}."}, ["instructions.inline", "NOT_SET", ".env"]),
    ({("test_cases_file",): "gone.csv"}, ["test_cases_file", "gone.csv"]),
    ({("test_cases",): tickets(3)}, ["test_cases and test_cases_file"]),
    ({("response_format",): {"type": "strnig"}}, ["response_format"]),
    ({("evaluations", "metrics"): []}, ["evaluations.metrics", "equality"]),
    ({("evaluations", "metrics"): [{"metric": "equality"}]}, ["evaluations.metrics[0]", "`type`"]),
    ({("evaluations", "metrics"): [{"type": "standard", "metric": "equals"}]}, ["metrics[0].metric", "'equality'"]),
    ({("evaluations", "metrics"): [{"type": "standard", "metric": "numeric"}]}, ["'t0'", "not a number"]),
    ({("evaluations", "metrics"): [{"type": "standard", "metric": "regex", "pattern": "("}]}, ["pattern"]),
    ({("evaluations", "metrics"): [{"type": "standard", "metric": "equality"}] * 2}, ["two metrics", "`name`"]),
    ({(*SEARCH, "loss"): {"equalty": 1}}, ["loss", "Did you mean 'equality'"]),
    ({(*SEARCH, "loss"): {"equality": -1}}, ["loss.equality", "greater than 0"]),
    ({(*SEARCH, "axes"): {}}, ["nothing to tune"]),
    (numeric("model.temprature"), ["model.temprature", "Did you mean 'model.temperature'"]),
    (numeric("tools[name=kb].top_k"), ["no entry of tools", "'kb'"]),
    (numeric("model..top_p"), ["not a path"]),
    (numeric("model.temperature", range=[1, 0]), ["axes.numeric[0]", "low below high"]),
    (numeric("model.temperature", range=[0, 3]), ["axes: model.temperature: Input", "less than or equal to 2"]),
    (numeric("model.max_tokens", range=[8, 64]), ["model.max_tokens", "type: int"]),
    (numeric("evaluations.optimizer.min_delta"), ["only the agent's own settings"]),
    ({(*SEARCH, "axes"): HEAT, ("model", "name"): "claude-sonnet-5-6"}, ["takes no temperature", "model.effort"]),
    ({(*SEARCH, "axes"): {"textual": [{"path": "model.api_key"}]}}, ["can hold a secret"]),
    ({(*SEARCH, "axes"): {"textual": [{"path": "model.endpoint"}]}}, ["no text for a model to rewrite"]),
    ({(*SEARCH, "axes"): {"textual": [{"path": "model.max_tokens"}]}}, ["needs text"]),
    ({(*SEARCH, "split"): {"train": 0.8}}, ["split", "add up to 1"]),
    ({(*SEARCH, "min_delta"): "tiny"}, ["min_delta", "'auto'"]),
    ({(*SEARCH, "goal"): "cost"}, ["tolerance"]),
    ({(*SEARCH, "budget"): {"max_calls": 8}}, ["max_calls", "at least"]),
]


@pytest.mark.parametrize(("changes", "expected"), MISTAKES, ids=[expected[0] for _, expected in MISTAKES])
def test_a_mistake_is_named(tmp_path, server, changes, expected):
    described = agent(server.url)
    for location, value in changes.items():
        described = with_value(described, location, value)

    with pytest.raises(evaltune.InputError) as raised:
        evaltune.optimize(write_project(tmp_path, described), workers=0)

    for words in ["agent.yaml", *expected]:
        assert words in str(raised.value)
    assert not server.requests and not list(tmp_path.glob("results/optimizer/*"))


@pytest.mark.parametrize("content", ["", "- a list", "name: [unclosed", "name: a\nname: b", None])
def test_a_file_that_is_no_agent_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "agent.yaml").write_text(content)
    with pytest.raises(evaltune.InputError, match=r"agent\.yaml"):
        evaltune.optimize("agent.yaml")


def test_the_command_exits_2_without_a_traceback(tmp_path):
    (tmp_path / "agent.yaml").write_text("name: [unclosed")

    finished = cli("run", "agent.yaml")

    assert (finished.returncode, finished.stdout) == (2, "")
    assert "agent.yaml" in finished.stderr and "Traceback" not in finished.stderr


def test_a_study_database_that_cannot_be_used_is_found_before_any_spending(tmp_path, server):
    execution = {"storage": "postgresql://127.0.0.1:9/studies", "max_outage": 1}
    described = agent(server.url, axes=HEAT, top={"execution": execution})
    with pytest.raises(evaltune.RunStoppedError, match=r"127\.0\.0\.1:9"):
        evaltune.optimize(write_project(tmp_path, described), workers=0)
    assert not server.requests


def test_a_dotenv_is_read_as_powershell_saves_it_or_is_named(tmp_path, server):
    path = write_project(tmp_path, agent(server.url), 2)
    (tmp_path / ".env").write_bytes("ROUTER_KEY=from-windows\r\n".encode("utf-16"))
    evaltune.evaluate(path, workers=0)
    assert "from-windows'" in str(server.requests[0].headers)
    (tmp_path / ".env").write_bytes("ROUTER_KEY=é".encode("cp1252"))
    with pytest.raises(evaltune.InputError, match=r"\.env, line 1: the text is not UTF-8"):
        evaltune.evaluate(path, workers=0)


def test_text_that_the_terminal_cannot_show_is_escaped(tmp_path, server, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert cli("plan", write_project(tmp_path, agent(server.url, top={"name": "日"}), 12)).stdout.startswith("\\u65e5")


def test_a_case_without_ground_truth_is_named(tmp_path, server):
    path = write_project(tmp_path, agent(server.url), [*tickets(20), {"name": "blank", "input": "about sales"}])
    with pytest.raises(evaltune.InputError, match="'blank' has no ground_truth"):
        evaltune.evaluate(path, workers=0)


def test_a_variable_stays_one_value_whatever_it_holds(tmp_path, server, monkeypatch):
    monkeypatch.setenv("NOTE", "a: b # c\nmodel: {name: other}")
    path = write_project(tmp_path, agent(server.url, top={"instructions": {"inline": "${NOTE}"}}), 2)

    evaltune.evaluate(path, workers=0)

    assert {(r.system, r.model) for r in server.requests} == {("a: b # c\nmodel: {name: other}", "claude-haiku-4-5")}
