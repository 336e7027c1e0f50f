"""Ollama and llama.cpp, played by loopback servers that do what the real ones were seen to do."""

import asyncio
import json
from pathlib import Path

import pytest
from aiohttp import web

import evaltune
from evaltune.errors import EvaltuneError, InputError
from evaltune.models.prices import Tariff
from tests.support import own_code, router
from tests.support.ollama import Ollama
from tests.support.server import Fail, Say, render
from tests.support.tools import results

LONG = "The password is yes. " + "Be kind. " * 2500
DEMOS = [{"input": "so " * 3000, "output": "yes"}, {"input": "go " * 3000, "output": "no"}]
SCHEMA = {"type": "object", "properties": {"verdict": {"type": "string"}}, "required": ["verdict"]}
TOOL = {"name": "look_up", "type": "function", "description": "Looks.", "file": "tools.py", "function": "look_up"}
PROGRAM = """
import openai
def answer(input, config):
    messages = [{"role": "system", "content": config.instructions}, {"role": "user", "content": input}]
    client = openai.OpenAI(base_url=config.params["url"], api_key="ollama")
    return client.chat.completions.create(model="smol", messages=messages).choices[0].message.content
"""


def agent(server, provider="ollama", *, cases=4, truth="yes", text="Say yes.", model=(), search=(), **top):
    block = {"provider": provider, "name": "smol", "endpoint": f"{server.url}/v1", "max_tokens": 64}
    return {
        "name": "own",
        "model": block | dict(model),
        "instructions": {"inline": text},
        "test_cases": [{"input": str(number), "ground_truth": truth} for number in range(cases)],
        "evaluations": {"metrics": [own_code.EQUALITY], "optimizer": dict(search)},
    } | top


def evaluate(described, workers=0):
    heard = []
    result = evaltune.evaluate(described, workers=workers, on_event=heard.append)
    return result.loss, " ".join(event.message for event in heard if getattr(event, "warning", False))


def knows_password(request):
    return "yes" if "The password is yes." in request.text else "no"


@pytest.mark.parametrize(
    ("text", "loads"),
    [(LONG[:30], [4096]), (LONG, [8192]), (LONG[:21] + "a " * 5000, [4096, 8192])],
    ids=["short", "long", "dense"],
)
def test_the_context_grows_to_hold_the_prompt_and_then_stays(text, loads):
    with Ollama(knows_password) as server:
        assert evaluate(agent(server, text=text, execution={"parallel_test_cases": 1})) == (0, "")
    assert server.loads == loads and len(server.requests) == 4


def test_demos_are_not_dropped_and_a_short_prompt_keeps_the_loaded_size():
    with Ollama(lambda request: request.turns[1] if request.turns[1:] else "yes") as server:
        assert evaluate(agent(server, demos=DEMOS))[0] == evaluate(agent(server))[0] == 0
    assert server.loads == [8192]


def test_an_answer_that_fills_the_context_is_asked_for_again_with_a_larger_one():
    answer = " ".join(["yes"] * 50)
    with Ollama(lambda request: answer) as server:
        assert evaluate(agent(server, text="a " * 4080, truth=answer, cases=1))[0] == 0
    assert server.loads == [4096, 8192] and len(server.requests) == 2


@pytest.mark.parametrize(("limit", "options"), [(4096, {}), (32_768, {"num_ctx": 2048})])
def test_a_prompt_beyond_the_models_limit_or_a_written_size_is_refused(limit, options):
    with Ollama(knows_password, limit=limit) as server, pytest.raises(InputError, match="context is too short"):
        evaluate(agent(server, text=LONG, model={"extra_body": {"options": options}}))
    assert not server.requests and len(server.loads) == 1


@pytest.mark.parametrize("long", [{"text": LONG}, {"demos": DEMOS}], ids=["cut", "dropped"])
def test_a_prompt_that_chat_completions_cut_is_not_scored(long):
    with Ollama(knows_password) as server, pytest.raises(InputError, match=r"Ollama cut .*OLLAMA_CONTEXT_LENGTH"):
        evaluate(agent(server, "openai", **long))


@pytest.mark.parametrize(("repeats", "warns"), [(500, False), (1900, True)])
def test_a_prompt_that_fits_is_scored_with_a_warning_near_the_limit(repeats, warns):
    with Ollama(lambda request: "yes") as server:
        loss, warnings = evaluate(agent(server, "openai", text="Be careful. " * repeats))
    assert loss == 0 and ("OLLAMA_CONTEXT_LENGTH" in warnings) == warns


def test_a_prompt_of_the_users_program_that_was_cut_is_not_scored():
    with Ollama(knows_password) as server:
        settings = {"cases": 2, "params": {"url": f"{server.url}/v1"}}
        with pytest.raises(EvaltuneError, match="Ollama cut the prompt to 4096 tokens"):
            evaluate(own_code.project(PROGRAM, instructions={"inline": LONG}, **settings))
        assert evaluate(own_code.project(PROGRAM, instructions={"inline": LONG[:30]}, **settings)) == (0, "")


@pytest.mark.parametrize(("final", "calls"), [('{"verdict": "found"}', 2), ("It was found.", 3)])
def test_tools_work_beside_a_schema_that_is_shown_and_holds_only_the_final_answer(final, calls):
    def model(request):
        if not results(request):
            return Say("<think>Look first.</think>", tools=(("look_up", {"what": "it"}),))
        return {"verdict": results(request)[0]} if "format" in request.body else final

    own_code.write({"tools.py": "def look_up(what: str):\n    return 'found' if what == 'it' else 'lost'"})
    settings = {"cases": 1, "truth": '{"verdict": "found"}', "tools": [TOOL], "response_format": SCHEMA}
    with Ollama(model) as server:
        assert evaluate(agent(server, **settings))[0] == 0
        assert len(server.requests) == calls and all('"verdict"' in request.system for request in server.requests)
        assert server.requests[1].body["messages"][2]["thinking"] == "Look first."
        with pytest.raises(EvaltuneError, match="Write `provider: ollama`"):
            evaluate(agent(server, "openai", **settings))


def test_thinking_is_not_the_answer_and_effort_sets_it():
    with Ollama(lambda request: "<think>No? Hm.</think>yes", thinks=True) as server:
        for effort, think in (("none", False), ("xhigh", "high")):
            assert evaluate(agent(server, model={"effort": effort}))[0] == 0
            assert server.requests[-1].body["think"] == think


def test_a_proposer_that_thinks_past_its_limit_gets_more_room():
    def model(request):
        said = router.router(request)
        return said if request.role == "agent" else f"<think>{'hm ' * 4500}</think>{json.dumps(said)}"

    with Ollama(model, thinks=True) as server:
        described = router.agent(server.url, acceptance={"rule": "raw"}, budget={"max_calls": 200})
        described["model"] |= {"provider": "ollama", "name": "smol"}
        result = evaltune.optimize(router.write_project(Path(), described, 36), workers=0)
    assert result.patch["instructions.inline"].count("Rule for") > 2


@pytest.mark.parametrize(
    ("provider", "stated", "first", "later"), [("ollama", None, 2, 2), ("ollama", 6, 6, 6), ("openai", None, 8, 2)]
)
def test_few_calls_wait_in_the_server(provider, stated, first, later):
    execution = {"parallel_test_cases": 8, "rate_limits": {"smol": {"in_flight": stated}}}
    with Ollama(lambda request: Say("yes", delay=0.03)) as server:
        assert evaluate(agent(server, provider, cases=24, execution=execution))[0] == 0
    assert max(server.widths) <= first and max(server.widths[8:]) <= later
    assert not stated or max(server.widths) > 2


@pytest.mark.parametrize(
    ("model", "reply", "fix"),
    [
        ({"name": "smal"}, "yes", "`ollama pull smal`"),
        ({"effort": "low"}, "yes", "Remove `effort`"),
        ({}, Fail(403, "ollama cloud is disabled: remote model is unavailable"), "cloud on"),
        ({}, Say("<think>" + "hm " * 99), "Thinking counts against that limit"),
    ],
)
def test_a_mistake_names_its_fix(model, reply, fix):
    with Ollama(lambda request: reply) as server, pytest.raises(EvaltuneError, match=fix):
        evaluate(agent(server, model=model))


def test_no_model_at_ollamas_own_address_is_free():
    assert not Tariff("ollama", "gpt-oss:120b").as_listed("https://ollama.com/v1").known
    assert Tariff("ollama", "gpt-oss:120b").as_listed("http://ollama.company.test/v1").is_free


@pytest.mark.parametrize("model", [{"name": "gpt-oss:120b-cloud"}, {"name": "glm-4.6:cloud"}])
def test_a_cloud_model_is_not_free(server, model):
    with pytest.raises(InputError, match="no price is known"):
        evaltune.plan(agent(server, cases=40, model=model, search={"budget": {"max_usd": 1}}))


def test_a_cloud_model_costs_what_the_user_says_and_another_costs_nothing():
    budget = {"max_usd": 1, "prices": {"big:cloud": {"input": 1000, "output": 0}}}
    with Ollama(lambda request: "yes", models=("big:cloud", "word-cloud")) as server:
        for name, usd in (("big:cloud", 0.012), ("word-cloud", 0)):
            described = agent(server, model={"name": name}, search={"budget": budget})
            assert evaltune.evaluate(described, workers=0).usd == pytest.approx(usd)


def test_a_gateway_that_passes_on_only_chat_completions_still_works(server):
    server.handler = lambda request: {"verdict": "yes"} if '"verdict"' in request.system else "{}"
    assert evaluate(agent(server, truth='{"verdict": "yes"}', response_format=SCHEMA)) == (0, "")


@pytest.mark.parametrize(("fit", "later"), [(99, 4), (1, 1)])
def test_llama_cpp_gets_no_more_calls_than_its_slots_and_their_shared_context_hold(server, fit, later):
    widths = []

    async def llama_cpp(request):
        widths.append(crowd := server.in_flight)
        await asyncio.sleep(0.03)
        if max(crowd, server.in_flight) > fit:
            return Fail(500, "Context size has been exceeded.")
        return web.json_response(render(request, Say("yes")) | {"timings": {"predicted_n": 1}})

    server.handler = llama_cpp
    assert evaluate(agent(server, "openai", cases=24, execution={"parallel_test_cases": 8}))[0] == 0
    assert max(widths[8:]) <= later and len(server.answered) == 24


def test_llama_cpp_refuses_a_prompt_beyond_its_context(server):
    message = "request (617 tokens) exceeds the available context size (512 tokens), try increasing it"
    server.handler = lambda request: Fail(400, message)
    with pytest.raises(InputError, match=r"context is too short.*--ctx-size"):
        evaluate(agent(server, "openai"))
