"""Projects that were written for HoloDeck."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import evaltune
from evaltune.errors import InputError
from evaltune.spec.agent_file import AgentFile
from tests.support.command import cli, rows, run_folders
from tests.support.judges import blocks, verdicts
from tests.support.router import text_of
from tests.support.server import ModelServer, Say
from tests.support.tools import Embeddings, calling, offered, results, write_agent

CASES = [{"input": f"question {number}", "ground_truth": "yes"} for number in range(40)]
SHOP = {"name": "shop", "description": "The shop.", "command": sys.executable, "args": ["shop.py"]}
DOCUMENT = {"type": "hierarchical_document", "name": "law", "description": "Law.", "source": "law.md"}

COMMON_SHAPE = """\
name: support
model:
  provider: openai
  name: gpt-4o-mini
  temperature: 0.7  # a guess
instructions:
  inline: Answer the customer.
tools:
  - name: kb
    type: vectorstore
    description: Search the price list
    source: data
    database: chromadb
    top_k: 1
test_cases_file: cases.yaml
evaluations:
  model: {provider: openai, name: gpt-4o, temperature: 0}
  metrics:
    - {type: standard, metric: groundedness}
    - {type: geval, name: Politeness, criteria: The answer thanks the customer., threshold: 0.7}
  optimizer:
    loss: {groundedness: 2, Politeness: 1}
    axes:
      numeric:
        - {path: model.temperature, type: float, range: [0.0, 1.0]}
        - {path: "tools[name=kb].top_k", type: int, range: [1, 6]}
      textual:
        - {path: instructions.inline, max_chars: 2000}
    max_cycles: 2
    numeric_phase: {max_trials: 6, patience: 4}
    textual_phase: {max_trials: 2, patience: 2}
    min_delta: 0.01
    seed: 42
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home" / ".holodeck").mkdir(parents=True)
    return tmp_path / "home" / ".holodeck"


def write(path, **keys):
    path.write_text(yaml.safe_dump(keys))


def support_desk(request):
    """Makes a price up unless it has found one, and thanks only when told to."""

    def grade(shown, _):
        answer, sources = shown["answer"], shown.get("context") or shown.get("retrieved")
        good = answer.split()[0] in sources if sources else "Thanks" in answer
        return {"reason": "Fine." if good else "Not fine.", "score": 10 if good else 1}

    if request.model == "gpt-4o":
        return verdicts(request.input, grade)
    if request.role == "critic":
        return {"gradient": "Thank the customer.", "done": "Thank" in text_of(request)}
    if request.role == "applier":
        return {"new_text": "Answer the customer. Thank them.", "summary": "Added thanks."}
    if not results(request):
        return Say(tools=(("kb_search", {"query": request.input}),))
    price = request.turns[0].split()[0].replace("item", "price")
    return (price if price in results(request)[0] else "free") + " Thanks!" * ("Thank" in request.system)


def test_the_common_shape_runs_end_to_end_with_only_holodecks_keys(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    for n in range(25):
        (tmp_path / "data" / f"{n}.md").write_text(f"item{n}x part{n} kind{n} costs price{n}x")
        (tmp_path / "data" / f"{n}.txt").write_text(f"item{n}x part{n} kind{n}")
    cases = [{"input": f"item{n}x part{n} kind{n}?", "ground_truth": f"price{n}x Thanks!"} for n in range(25)]
    write(tmp_path / "cases.yaml", test_cases=cases)
    (tmp_path / "agent.yaml").write_text(COMMON_SHAPE)
    stores = {"chromadb": {"provider": "chromadb", "connection_string": "${CHROMA_URL}"}}
    write(tmp_path / "config.yaml", providers={"openai": {"api_key": "${DESK_KEY}"}}, vectorstores=stores)
    (tmp_path / ".env").write_text("DESK_KEY=test\n")
    embeddings = Embeddings()
    with ModelServer(support_desk, routes=[embeddings.route]) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        done = cli("run", "agent.yaml", "--workers", "0")
    assert done.returncode == 0, done.stderr
    (folder,) = run_folders()
    assert json.loads((folder / "summary.json").read_text())["verdict"] == "improved"
    assert {trial["phase"] for trial in rows(folder / "trials.jsonl")} >= {"numeric", "textual"}
    best = yaml.safe_load((folder / "best.yaml").read_text())
    assert best["tools"][0]["top_k"] > 1
    assert "Thank them." in best["instructions"]["inline"]
    # Nothing from config.yaml is copied in.
    assert (best["tools"][0]["database"], "api_key" in best["model"]) == ("chromadb", False)
    assert len(embeddings.texts) == len(set(embeddings.texts))
    judged = [blocks(request.input) for request in server.requests if request.model == "gpt-4o"]
    assert any("costs price" in text for shown in judged for text in shown.values())


def test_config_files_fill_only_the_gaps(tmp_path, server, home):
    server.handler = lambda _: "yes"
    mine = {"provider": "openai", "name": "gpt-4o", "max_tokens": 11, "top_p": 0.5, "api_key": "${HOME_KEY}"}
    write(home / "config.yaml", providers={"main": mine}, execution={"llm_timeout": 7, "parallel_test_cases": 3})
    (home / ".env").write_text("HOME_KEY=from-home\n")
    providers = {"main": {"endpoint": server.url, "max_tokens": 22}, "anthropic": {"api_key": "${NEVER_SET}"}}
    write(tmp_path / "config.yml", providers=providers, execution={"llm_timeout": 8}, deployment={"a": "${NO}"})
    own = {"model": {"provider": "openai", "name": "gpt-4o-mini"}, "execution": {"parallel_test_cases": 4}}
    path = write_agent(tmp_path, server.url, [], CASES[:1], **own)
    assert evaltune.evaluate(path, workers=0).loss == 0
    (request,) = server.requests
    assert (request.model, request.body["max_tokens"], request.body["top_p"]) == ("gpt-4o-mini", 22, 0.5)
    assert request.headers["Authorization"] == "Bearer from-home"
    execution = AgentFile.read(path).spec.execution
    assert (execution.llm_timeout, execution.parallel_test_cases) == (8, 4)


def test_the_configs_mcp_servers_join_the_tools(tmp_path, server):
    shutil.copy(Path(__file__).parents[1] / "support" / "mcp_shop.py", tmp_path / "shop.py")
    write(tmp_path / "config.yaml", mcp_servers=[SHOP, SHOP | {"name": "own", "args": ["${NEVER_SET}"]}])
    server.handler = calling(("price", {"item": "tea"}))
    own = [SHOP | {"type": "mcp", "name": "own", "load_tools": False}]
    search = {"axes": {"textual": [{"path": "tools[name=shop].description"}]}}
    path = write_agent(tmp_path, server.url, own, [{"input": "go", "ground_truth": "tea costs 3"}], search=search)
    assert evaltune.evaluate(path, workers=0).loss == 0
    with pytest.raises(InputError, match=r"comes from config\.yaml"):
        evaltune.optimize(path, workers=0)


def test_another_programs_config_is_left_alone_and_a_broken_one_is_named(tmp_path, server):
    path = write_agent(tmp_path, server.url, [], CASES[:1])
    write(tmp_path / "config.yaml", port=80, execution={"threads": 4})
    assert AgentFile.read(path).spec.execution.parallel_test_cases == 16
    write(tmp_path / "config.yaml", providers={"openai": "gpt-4o"})
    with pytest.raises(InputError, match=r"config\.yaml: providers: each entry must be a block"):
        AgentFile.read(path)


@pytest.mark.parametrize(("provider", "block"), [("anthropic", "claude"), ("openai", "openai")])
def test_effort_and_max_turns_are_axes(tmp_path, server, provider, block):
    def handler(request):
        effort = request.body.get("reasoning_effort") or request.body["output_config"]["effort"]
        return Say(tools=(("think", {}),)) if not results(request) else "yes" if effort == "high" else "no"

    server.handler = handler
    axes = [
        {"path": f"{block}.effort", "type": "categorical", "range": ["low", "high"]},
        {"path": f"{block}.max_turns", "type": "int", "range": [1, 2]},
    ]
    top = {block: {"effort": "low", "max_turns": 1, "max_concurrent_sessions": 4}}
    path = write_agent(tmp_path, server.url, [], CASES, provider=provider, search={"axes": {"numeric": axes}}, **top)
    best = yaml.safe_load(evaltune.optimize(path, workers=0).best.read_text())
    assert best[block] == {"effort": "high", "max_turns": 2, "max_concurrent_sessions": 4}


def test_keys_that_change_no_score_change_no_request(tmp_path, server):
    server.handler = lambda _: "yes"
    serving = {"permission_mode": "acceptAll", "web_search": False, "bash": {"enabled": False}, "agents": {}}
    serving |= {"fallback_model": "haiku", "file_system": {"read": False}, "setting_sources": []}
    for top in ({}, {"claude": serving, "deployment": {"registry": "${NEVER_SET}"}}):
        path = write_agent(tmp_path, server.url, [], CASES[:1], provider="anthropic", **top)
        evaltune.evaluate(path, workers=0, fresh=True)
    assert server.requests[0].body == server.requests[1].body


def test_allowed_tools_limit_what_is_offered(tmp_path, server):
    (tmp_path / "law.md").write_text("The law.")
    server.handler = lambda _: "yes"
    keywords = DOCUMENT | {"search_mode": "keyword", "contextual_embeddings": False}
    claude = {"allowed_tools": ["mcp__holodeck_tools__a_search", "b"], "disallowed_tools": ["b_search"]}
    tools = [keywords | {"name": name} for name in "abc"]
    evaltune.evaluate(
        write_agent(tmp_path, server.url, tools, CASES[:1], provider="anthropic", claude=claude), workers=0
    )
    assert list(offered(server.requests[0])) == ["a_search"]


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"claude": {"web_search": True}}, "claude.web_search"),
        ({"claude": {"bash": {"enabled": True}}}, "claude.bash"),
        ({"claude": {"file_system": {"read": True}}}, "claude.file_system"),
        ({"claude": {"agents": {"a": {"description": "A."}}}}, "claude.agents"),
        ({"claude": {"extended_thinking": {"enabled": True}}}, "claude.extended_thinking"),
        ({"claude": {"setting_sources": ["project"]}}, "claude.setting_sources"),
        ({"claude": {"allowed_tools": ["Read"]}}, "claude.allowed_tools"),
        ({"openai": {"max_budget_usd": 1}}, "openai.max_budget_usd"),
        ({"tools": [{"type": "prompt", "name": "p", "description": "P."}]}, "type: prompt"),
        ({"tools": [SHOP | {"type": "mcp", "transport": "websocket"}]}, "websocket"),
        ({"tools": [DOCUMENT | {"document_domain": "us_legislative"}]}, "document_domain"),
        ({"tools": [DOCUMENT | {"max_subsection_depth": 0}]}, "max_subsection_depth"),
        ({"tools": [DOCUMENT | {"enable_reranking": True}]}, "enable_reranking"),
        ({"tools": [DOCUMENT | {"keyword_index": {"provider": "opensearch"}}]}, "keyword_index"),
        ({"tools": [DOCUMENT | {"database": "main"}]}, "qdrant"),
    ],
)
def test_what_would_change_the_score_is_refused_by_a_name_that_the_docs_list(tmp_path, server, keys, named):
    write(tmp_path / "config.yaml", vectorstores={"main": {"provider": "qdrant"}})
    with pytest.raises(InputError, match=f"{named}.* not supported"):
        evaltune.evaluate(write_agent(tmp_path, server.url, **{"tools": [], "cases": CASES} | keys), workers=0)
    assert named.split(".")[-1] in (Path(__file__).parents[2] / "docs" / "holodeck.md").read_text()


@pytest.mark.parametrize(
    ("path", "values", "message"),
    [
        ("claude.max_turns", [1, 2], "`claude` has no effect on provider openai"),
        ("model.effort", ["low", "high"], "both model.effort and openai.effort"),
        ("tools[name=law].exact_weight", [0, 0.2], "names nothing"),
    ],
)
def test_an_axis_that_would_tune_nothing_is_refused(tmp_path, server, path, values, message):
    (tmp_path / "law.md").write_text("The law.")
    search = {"axes": {"numeric": [{"path": path, "type": "categorical", "range": values}]}}
    agent = write_agent(tmp_path, server.url, [DOCUMENT], CASES, search=search, openai={"effort": "low"})
    with pytest.raises(InputError, match=message):
        evaltune.optimize(agent, workers=0)
