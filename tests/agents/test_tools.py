"""The built-in agent's tool loop, with function tools and real MCP servers."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import psutil
import pytest
from aiohttp import web
from jsonschema import Draft202012Validator

import evaltune
from evaltune.errors import InputError, RunStoppedError
from tests.support.server import Fail, ModelServer, Say
from tests.support.timing import listening_port
from tests.support.tools import calling, offered, results, write_agent

SHOP = Path(__file__).parents[1] / "support" / "mcp_shop.py"
PROVIDERS = ["anthropic", "openai"]
FUNCTIONS = """
import itertools, os

tickets = itertools.count(1)

def add(a: int, b: int):
    with open(os.path.join(os.path.dirname(__file__), "calls.log"), "a") as log:
        print(a, b, file=log)
    return a + b

def subtract(a: int, b: int):
    return a - b

def divide(a: int, b: int):
    return a / b

async def ticket():
    return next(tickets)
"""


def function(name, **more):
    return {"type": "function", "name": name, "description": "Maths.", "file": "fns.py", "function": name} | more


def shop(**more):
    block = {"type": "mcp", "name": "shop", "description": "The shop."}
    return block | ({} if "url" in more else {"command": sys.executable, "args": ["shop.py"]}) | more


def expecting(truth, **more):
    return [{"input": "go", "ground_truth": truth} | more]


def evaluate(path, **options):
    return evaltune.evaluate(path, workers=0, **options)


@pytest.fixture(autouse=True)
def _project_files(tmp_path):
    (tmp_path / "fns.py").write_text(FUNCTIONS)
    shutil.copy(SHOP, tmp_path / "shop.py")


def test_a_function_gets_the_types_that_it_asks_for(tmp_path, server):
    (tmp_path / "fns.py").write_text("""
import dataclasses, datetime, enum, pydantic

class Seat(enum.Enum):
    AISLE = "aisle"

@dataclasses.dataclass
class City:
    name: str

class Leg(pydantic.BaseModel):
    to: City

class Unknown: ...

def book(legs: list[Leg], seat: Seat, day: datetime.date | None = None, other: Unknown = None):
    return f"{legs[0].to.name} {seat.name} {day.year} {other}"
""")
    arguments = {"legs": [{"to": {"name": "Oslo"}}], "seat": "aisle", "day": "2024-01-02", "other": 1}
    server.handler = calling(("book", arguments))
    assert evaluate(write_agent(tmp_path, server.url, [function("book")], expecting("Oslo AISLE 2024 1"))).loss == 0
    schema = Draft202012Validator(offered(server.requests[0])["book"]["parameters"])
    assert schema.is_valid(arguments) and not schema.is_valid(arguments | {"legs": [{"to": {}}]})


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_model_gets_results_and_a_history_that_only_grows(tmp_path, server, provider):
    server.handler = calling(("add", {"a": 1, "b": 2}), ("ticket", {}), ("ticket", {}))
    tools = [function("add"), function("ticket")]
    result = evaluate(write_agent(tmp_path, server.url, tools, expecting("3|1|2"), provider=provider))
    assert (result.loss, result.calls) == (0, 4)
    assert offered(server.requests[0])["add"]["parameters"]["required"] == ["a", "b"]
    histories = [request.body["messages"] for request in server.requests]
    assert all(history == histories[-1][: len(history)] for history in histories)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_mistakes_go_back_to_the_model(tmp_path, server, provider):
    mistakes = (("ad", {}), ("add", {"a": "one", "b": 2}), ("divide", {"a": 1, "b": 0}), ("add", {"a": 1, "b": 1}))
    server.handler = lambda request: "done" if results(request) else Say(tools=mistakes)
    tools = [function("add"), function("divide")]
    assert evaluate(write_agent(tmp_path, server.url, tools, expecting("done"), provider=provider)).loss == 0
    unknown, wrong, raised, fine = results(server.requests[-1])
    assert "Did you mean 'add'?" in unknown
    assert "a: 'one' is not of type 'integer'" in wrong
    assert "ZeroDivisionError" in raised
    assert (fine, (tmp_path / "calls.log").read_text()) == ("2", "1 1\n")


def test_cases_do_not_share_a_tools_result(tmp_path, server):
    server.handler = calling(("ticket", {}))
    cases = [{"input": f"case {number}", "ground_truth": "1"} for number in range(3)]
    evaluate(write_agent(tmp_path, server.url, [function("ticket")], cases))
    assert sorted(result for request in server.requests for result in results(request)) == ["1", "2", "3"]


@pytest.mark.parametrize(("provider", "block"), [("anthropic", "claude"), ("openai", "openai")])
def test_running_out_of_turns_fails_the_case(tmp_path, server, provider, block):
    server.handler = lambda _: Say(tools=(("add", {"a": 1, "b": 1}),))
    top = {block: {"max_turns": 3}}
    result = evaluate(write_agent(tmp_path, server.url, [function("add")], expecting("2"), provider=provider, **top))
    assert (result.loss, result.calls, list(result.failures)) == (1, 3, ["max_turns"])
    # The model would never see the last result, so that tool is not run.
    assert len((tmp_path / "calls.log").read_text().splitlines()) == 2


def test_a_tool_keeps_its_state_through_a_conversation_on_two_workers(tmp_path, server):
    code = "baskets = {}\ndef put(basket: str):\n    baskets[basket] = baskets.get(basket, 0) + 1\n"
    (tmp_path / "fns.py").write_text(code + "    return f'{baskets[basket]} in {__import__(\"os\").getpid()}'\n")
    server.handler = lambda request: calling(*[("put", {"basket": request.turns[0]})] * 3)(request)
    cases = [{"input": f"basket {number}"} for number in range(24)]
    metrics = [{"type": "standard", "metric": "regex", "pattern": r"1 in \d+\|2 in \d+\|3 in"}]
    path = write_agent(tmp_path, server.url, [function("put")], cases, metrics=metrics)
    assert evaltune.evaluate(path, workers=2).loss == 0
    assert len({result.split()[-1] for request in server.requests for result in results(request)}) == 2


def test_a_resume_runs_no_tool(tmp_path, server):
    working = calling(("add", {"a": 1, "b": 2}))
    server.handler = lambda request: Fail(401) if results(request) else working(request)
    path = write_agent(tmp_path, server.url, [function("add")], expecting("3"))
    with pytest.raises(RunStoppedError):
        evaluate(path)
    server.handler = working
    assert evaluate(path).loss == 0
    assert (tmp_path / "calls.log").read_text() == "1 2\n"


def test_a_candidate_swaps_the_function(tmp_path, server):
    server.handler = lambda request: calling(("maths", {"a": int(request.turns[0]), "b": 1}))(request)
    tool = function("subtract") | {"name": "maths"}
    cases = [{"input": str(number), "ground_truth": str(number + 1)} for number in range(40)]
    search = {"candidates": [{"patch": {"tools[name=maths].function": "add"}}]}
    run = evaltune.optimize(write_agent(tmp_path, server.url, [tool], cases, search=search), workers=0)
    assert run.verdict == "improved"
    assert "function: add" in run.best.read_text()


def test_a_description_is_a_textual_axis(tmp_path, server):
    def handler(request):
        if request.role == "critic":
            return {"gradient": "Say what it does.", "done": False}
        if request.role == "applier":
            return {"new_text": "Adds two numbers.", "summary": "Said so."}
        knows = "Adds" in offered(request)["add"]["description"]
        return calling(("add", {"a": int(request.turns[0]), "b": 1}))(request) if knows else "no idea"

    server.handler = handler
    cases = [{"input": str(number), "ground_truth": str(number + 1)} for number in range(40)]
    search = {"axes": {"textual": [{"path": "tools[name=add].description"}]}, "max_cycles": 1}
    run = evaltune.optimize(write_agent(tmp_path, server.url, [function("add")], cases, search=search), workers=0)
    assert run.verdict == "improved"
    assert "Adds two numbers." in run.best.read_text()


def test_turns_share_a_conversation_and_each_has_its_own_tools_and_metrics(tmp_path, server):
    def handler(request):
        if request.input == "add":
            return Say(tools=(("add", {"a": 1, "b": 2}),))
        return f"it was {results(request)[0]}" if request.input == "again?" else request.input

    server.handler = handler
    used = {"type": "standard", "metric": "expected_tools"}
    own = [{"type": "standard", "metric": "contains"}, used]
    turns = [
        {"input": "add", "ground_truth": "3", "expected_tools": ["add"]},
        {"input": "again?", "ground_truth": "3", "expected_tools": ["add"], "evaluations": own},
    ]
    metrics = [{"type": "standard", "metric": "equality"}, used]
    result = evaluate(write_agent(tmp_path, server.url, [function("add")], [{"turns": turns}], metrics=metrics))
    assert (result.cases, result.metrics) == (1, {"equality": 1, "contains": 1, "expected_tools": 0.5})


def test_expected_tools_follow_holodecks_rules(tmp_path, server):
    arguments = {"city": "New  York", "amount": "1,250.0", "rate": 0.05, "n": 1.0, "flag": True, "id": "A-17"}
    rules = {
        "substring": ("look", 1),
        "letter_case": ("Look", 0),
        "twice": ({"name": "lookup", "count": 2}, 1),
        "thrice": ({"name": "lookup", "count": 3}, 0),
        "whole_float": ({"name": "lookup", "args": {"n": 1}}, 1),
        "true_is_not_one": ({"name": "lookup", "args": {"flag": 1}}, 0),
        "missing": ({"name": "lookup", "args": {"other": None}}, 0),
        "fuzzy_text": ({"name": "lookup", "args": {"city": {"fuzzy": "new york"}}}, 1),
        "fuzzy_number": ({"name": "lookup", "args": {"amount": {"fuzzy": "1250"}}}, 1),
        "fuzzy_percent": ({"name": "lookup", "args": {"rate": {"fuzzy": "5%"}}}, 1),
        "regex": ({"name": "lookup", "args": {"id": {"regex": r"A-\d+"}}}, 1),
        "regex_part": ({"name": "lookup", "args": {"id": {"regex": r"\d+"}}}, 0),
    }
    (tmp_path / "fns.py").write_text("def lookup(**arguments):\n    return 'ok'\n")
    server.handler = calling(("lookup", arguments), ("lookup", arguments))
    cases = [
        {
            "input": name,
            "expected_tools": [rule],
            "evaluations": [{"type": "standard", "metric": "expected_tools", "name": name}],
        }
        for name, (rule, _) in rules.items()
    ]
    tool = function("lookup", parameters={name: {} for name in arguments})
    result = evaluate(write_agent(tmp_path, server.url, [tool], cases))
    assert result.metrics == {name: score for name, (_, score) in rules.items()}


@pytest.mark.parametrize("provider", PROVIDERS)
def test_response_path_reads_one_field_of_a_checked_answer(tmp_path, server, provider):
    schema = {"type": "object", "properties": {"items": {"type": "array"}}, "required": ["items"]}
    replies = {"right": {"items": [{"label": "a"}]}, "no field": {"items": []}, "broken": {"item": 1}}
    server.handler = lambda request: replies[request.input]
    cases = [{"input": text, "ground_truth": "a"} for text in replies]
    metrics = [{"type": "standard", "metric": "equality", "response_path": "items[0].label"}]
    path = write_agent(tmp_path, server.url, [], cases, provider=provider, metrics=metrics, response_format=schema)
    result = evaluate(path)
    assert (result.metrics["equality"], result.failures["unparseable"]["cases"]) == (pytest.approx(1 / 3), 2)
    assert server.requests[0].schema["required"] == ["items"]


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    ("schema", "output", "value"),
    [({"enum": ["yes", "no"]}, "yes", "yes"), ({"type": "integer"}, "42", 42), ({"type": "string"}, "42", "42")],
)
def test_demos_obey_the_schema_that_the_model_is_held_to(tmp_path, server, provider, schema, output, value):
    server.handler = lambda request: request.turns[1]
    top = {"response_format": schema, "demos": [{"input": "example", "output": output}]}
    assert evaluate(write_agent(tmp_path, server.url, [], expecting(output), provider=provider, **top)).loss == 0
    assert json.loads(server.requests[0].turns[1]) == {"answer": value}
    assert server.requests[0].schema["required"] == ["answer"]


def test_a_ground_truth_that_breaks_the_schema_never_becomes_a_demo(tmp_path, server):
    schema = {"type": "object", "required": ["team", "reason"]}
    server.handler = lambda _: {"team": "billing", "reason": "money"}
    cases = [{"input": f"ticket {n}", "ground_truth": "billing" if n % 2 else "sales"} for n in range(40)]
    keys = {"metrics": [{"type": "standard", "metric": "contains"}], "response_format": schema}
    search = {"axes": {"demos": {"max": 2}}, "max_cycles": 1}
    evaltune.optimize(write_agent(tmp_path, server.url, [], cases, search=search, **keys), workers=0)
    demos = {text for request in server.requests for text in request.turns[1:-1:2]}
    assert demos == {'{"team":"billing","reason":"money"}'}


@pytest.mark.parametrize(
    ("tools", "top", "message"),
    [
        ([function("add", file="gone.py")], {}, "no file .*gone.py"),
        ([function("absent")], {}, "absent"),
        ([function("add", parameters={"a": {"type": "int"}})], {}, r"parameters.a is not a JSON Schema"),
        ([], {"response_format": {"$ref": "#/$defs/gone"}}, r"\$ref"),
        ([shop(command="no-such-program")], {}, r"tools\[name=shop\].*no-such-program"),
        ([shop(args=["-c", "raise SystemExit('needs a licence')"])], {}, "needs a licence"),
        ([shop(env={"A": "${NOT_SET}"})], {}, r"\$\{NOT_SET\} is not set"),
    ],
)
def test_a_tool_that_cannot_work_is_refused_before_any_spending(tmp_path, server, tools, top, message):
    with pytest.raises(InputError, match=message):
        evaluate(write_agent(tmp_path, server.url, tools, expecting("3"), **top))
    assert not server.requests


def test_an_mcp_server_over_stdio(tmp_path, server, monkeypatch):
    (tmp_path / ".env").write_text("SHOP_TOKEN=from the dotenv\n")
    monkeypatch.setenv("OTHER_TOKEN", "none of its business")
    steps = [("price", {"item": "tea"}), ("price", {"item": "unicorn"})]
    server.handler = calling(*steps, *(("setting", {"name": name}) for name in ("TOKEN", "OTHER_TOKEN")))
    cases = [{"input": f"case {n}", "expected_tools": ["price", "shop", "mcp__shop__setting"]} for n in range(5)]
    metrics = [{"type": "standard", "metric": "expected_tools"}]
    tool = shop(env={"TOKEN": "${SHOP_TOKEN}"})
    top = {"openai": {"disallowed_tools": ["freeze"]}}
    assert evaluate(write_agent(tmp_path, server.url, [tool], cases, metrics=metrics, **top)).loss == 0
    price, refusal, own, other = results(server.requests[-1])
    assert (price, own[::-1], other) == ("tea costs 3", "from the dotenv", "unset")
    assert "not in stock" in refusal
    tools = offered(server.requests[0])
    assert list(tools) == ["price", "setting"]
    assert tools["price"]["description"] == "Gives an item's price.\n\nThe shop."
    (started,) = (tmp_path / "starts.log").read_text().split()
    assert not psutil.pid_exists(int(started))


def test_a_call_that_kills_the_server_fails_only_its_case(tmp_path, server):
    server.handler = lambda request: calling(("price", {"item": request.turns[0]}))(request)
    cases = [{"input": item, "ground_truth": f"{item} costs {len(item)}"} for item in ("poison", "tea", "milk")]
    result = evaluate(write_agent(tmp_path, server.url, [shop()], cases))
    assert (result.failed, list(result.failures), result.loss) == (1, ["crash"], pytest.approx(1 / 3))


def test_a_call_that_blocks_the_server_fails_only_its_case(tmp_path, server):
    steps = {"freeze": ("freeze", {}), "tea": ("price", {"item": "tea"})}
    server.handler = lambda request: calling(steps[request.turns[0]])(request)
    cases = [{"input": name, "ground_truth": "tea costs 3"} for name in steps]
    result = evaluate(write_agent(tmp_path, server.url, [shop(request_timeout=1)], cases))
    assert (result.loss, list(result.failures)) == (0.5, ["timeout"])
    assert not any(psutil.pid_exists(int(pid)) for pid in (tmp_path / "starts.log").read_text().split())


def test_namesakes_get_their_blocks_name(tmp_path, server):
    server.handler = calling(("shop_price", {"item": "tea"}), ("price_price", {"a": 1, "b": 1}))
    tools = [shop(), function("add") | {"name": "price"}]
    assert evaluate(write_agent(tmp_path, server.url, tools, expecting("tea costs 3|2"))).loss == 0


@contextmanager
def listening_shop(transport):
    command = [sys.executable, "shop.py", transport, "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield f"http://127.0.0.1:{listening_port(process)}"
        finally:
            process.kill()


def test_an_mcp_server_over_http_gets_its_headers_and_its_outages_are_never_scored(tmp_path, monkeypatch):
    outages = [503, 429]

    async def gateway(http):
        body = await http.read()
        if http.headers.get("Authorization") != "Bearer right":
            return web.Response(status=401)
        if b"tools/call" in body and outages:
            return web.Response(status=outages.pop())
        headers = {name: value for name, value in http.headers.items() if name != "Host"}
        async with aiohttp.request("POST", f"{upstream}/mcp", data=body, headers=headers) as reply:
            kept = {name: value for name, value in reply.headers.items() if name.lower().startswith("mcp-")}
            return web.Response(
                body=await reply.read(), status=reply.status, content_type=reply.content_type, headers=kept
            )

    model = ModelServer(calling(("price", {"item": "tea"})), routes=[web.post("/mcp", gateway)])
    with listening_shop("http") as upstream, model as server:
        tool = shop(transport="http", url=f"{server.url}/mcp", headers={"Authorization": "Bearer ${SHOP_TOKEN}"})
        path = write_agent(tmp_path, server.url, [tool], expecting("tea costs 3"))
        monkeypatch.setenv("SHOP_TOKEN", "wrong")
        with pytest.raises(InputError, match="HTTP 401"):
            evaluate(path)
        monkeypatch.setenv("SHOP_TOKEN", "right")
        assert (evaluate(path).loss, outages) == (0, [])


def test_an_mcp_server_over_sse(tmp_path, server):
    server.handler = calling(("price", {"item": "tea"}))
    with listening_shop("sse") as url:
        tool = shop(transport="sse", url=f"{url}/sse")
        assert evaluate(write_agent(tmp_path, server.url, [tool], expecting("tea costs 3"))).loss == 0
