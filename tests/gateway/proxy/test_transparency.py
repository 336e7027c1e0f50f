"""A program behaves under evaltune as it does alone."""

import sys
from pathlib import Path

import pytest
from aiohttp import web

import evaltune
from evaltune.errors import InputError, RunStoppedError
from tests.support.pipeline import AS_COMMAND, ASK, program
from tests.support.providers import KEY, Fail, ProviderServer, Say

CAPPED = {"max_usd": 1}
STREAMED = """
import os, requests
def answer(question):
    body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": question}], "stream": True}
    url, key = os.environ["OPENAI_BASE_URL"] + "/chat/completions", os.environ["OPENAI_API_KEY"]
    reply = requests.post(url, json=body, headers={"api-key": key})
    return "yes" if reply.text.endswith("data: [DONE]\\n\\n") and "usage" not in reply.text else reply.text
"""


def evaluate(path, **keywords):
    return evaltune.evaluate(path, workers=0, **keywords)


def refusing(key):
    unknown = Fail(400, f"Unrecognized request argument supplied: {key}")
    return lambda request: unknown if key in request.body else "yes"


def test_a_server_that_takes_no_stream_options_is_asked_without_them(server):
    server.handler = refusing("stream_options")
    result = evaluate(program(STREAMED, cases=3, budget=CAPPED))
    assert (result.loss, len(server.requests)) == (0, 1 + 3) and result.usd > server.usd


def test_a_program_that_sends_the_wrong_key_for_its_limit_hears_of_it_near_a_cap_too(server):
    server.handler = lambda _: "yes"
    code = f"""{ASK}
def answer(question):
    try:
        return ask("Say it.", question, "gpt-5-mini", max_tokens=9000)
    except urllib.error.HTTPError:
        return ask("Say it.", question, "gpt-5-mini", max_completion_tokens=9000)
"""
    result = evaluate(program(code, cases=1, budget={"max_usd": 0.01}, execution={"max_outage": 2}))
    assert (result.loss, len(server.requests)) == (0, 2)


def test_an_answer_that_the_server_itself_cuts_off_is_not_asked_for_again_and_again(server):
    server.handler = lambda _: Say("yes", stop="length", usage=(10, 0, 0, 1000))
    result = evaluate(program(ASK + "\nanswer = lambda q: ask('Say it.', q)", cases=1, budget=CAPPED))
    assert (result.loss, len(server.requests)) == (0, 1)


def test_a_service_whose_path_looks_like_a_models_gets_its_method_and_gives_its_headers():
    async def survey(request):
        reply = web.json_response({"method": request.method}, status=201, headers={"Location": "/responses/7"})
        reply.set_cookie("a", "1"), reply.set_cookie("b", "2"), reply.enable_compression()
        return reply

    with ProviderServer(routes=[web.route("*", "/survey/responses", survey)]) as server:
        code = f"""
import json, requests, urllib.request
def answer(question):
    reply = requests.post(url := {server.url!r} + "/survey/responses", json={{"stars": 5}})
    assert (reply.status_code, reply.json(), reply.headers["location"]) == (201, {{"method": "POST"}}, "/responses/7")
    assert dict(reply.cookies) == {{"a": "1", "b": "2"}}
    assert json.load(urllib.request.urlopen(urllib.request.Request(url, b"{{}}", method="PUT"))) == {{"method": "PUT"}}
    return "yes"
"""
        assert evaluate(program(code, cases=1)).loss == 0


def test_a_password_in_the_address_is_sent_as_the_client_sends_it(server):
    server.handler = lambda _: "yes"
    url = server.endpoint("compatible").replace("//", "//me:made-up-password@")
    code = STREAMED.replace('os.environ["OPENAI_BASE_URL"]', repr(url))
    assert evaluate(program(code, cases=1, execution={"max_outage": 2})).loss == 0
    assert server.requests[0].headers["authorization"] == "Basic bWU6bWFkZS11cC1wYXNzd29yZA=="


def test_a_companys_http_proxy_gets_the_call_to_the_provider_and_not_the_one_to_the_gateway(server, monkeypatch):
    """The server stands in for the proxy too. The port in the program's address is one that it has no use for."""
    server.handler = lambda _: "yes"
    for name in ("NO_PROXY", "no_proxy", "HTTP_PROXY", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    Path(".env").write_text(f"HTTP_PROXY={server.url}")
    with ProviderServer() as direct:
        code = f"""
import aiohttp
async def answer(question):
    body = {{"model": "gpt-4o-mini", "messages": [{{"role": "user", "content": question}}]}}
    async with aiohttp.ClientSession(trust_env=True, headers={{"api-key": {KEY!r}}}) as session:
        reply = await session.post({direct.url!r} + "/v1/chat/completions", json=body)
        return (await reply.json())["choices"][0]["message"]["content"]
"""
        result = evaluate(program(code, cases=1, budget=CAPPED))
    assert (result.loss, result.usd, direct.requests) == (0, pytest.approx(server.usd), [])


def test_a_program_that_gives_up_while_evaltune_holds_its_call_is_not_scored_for_it(server):
    failures = iter([Fail(429, retry_after=3)])
    server.handler = lambda _: next(failures, "yes")
    code = f"""{ASK.replace("urlopen(request)", "urlopen(request, timeout=2)")}
def answer(question):
    try:
        return ask("Say it.", question)
    except OSError:
        return "sorry"
{AS_COMMAND}"""
    target = {"command": [sys.executable, "-S", "app.py"]}
    assert evaluate(program(code, cases=1, target=target)).loss == 0 and len(server.answered) == 1
    # Without evaltune it would have given up on this one too.
    server.handler = lambda _: Say("yes", delay=3)
    with pytest.raises(InputError, match=r"scored nothing.*did not wait"):
        evaluate(program(code, cases=1, target=target), fresh=True)


FORKING = f"""{ASK}
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
FORK = multiprocessing.get_context("fork")
def work(question):
    try:
        return ask("Say it.", question)
    except OSError:
        return "sorry"
"""


def test_a_process_that_serves_several_cases_stops_the_run_and_is_not_scored(server):
    server.handler = lambda _: "yes"
    code = FORKING + "POOL = ProcessPoolExecutor(1, FORK)\nanswer = lambda q: POOL.submit(work, q).result()"
    with pytest.raises(RunStoppedError, match=r"from a process that an earlier case started.*`record: false`"):
        evaluate(program(code, cases=3))


def test_a_pool_of_processes_from_the_import_works_and_is_not_reported_as_free(server):
    server.handler = lambda _: "yes"
    code = FORKING + "POOL = FORK.Pool(1)\nanswer = lambda q: POOL.apply_async(work, [q]).get(2)"
    result = evaluate(program(code, cases=2))
    assert (result.loss, result.unpriced) == (0, ["app.py:answer"])


def test_anthropics_tool_runner_stays_in_its_step_and_recovers_when_a_shared_thread_was_continued():
    """The SDK leaves the conversation with the provider, who lets each reply be continued once."""

    async def respond(request):
        bodies.append(body := await request.json())
        if len(bodies) == 2:
            error = {"type": "invalid_request_error", "details": {"error_code": "thread_already_continued"}}
            return web.json_response({"type": "error", "error": error}, status=409)
        tool = {"type": "tool_use", "id": f"toolu_{len(bodies)}", "name": "look", "input": {}}
        content, stop = (tool, "tool_use") if len(bodies) < 4 else ({"type": "text", "text": "yes"}, "end_turn")
        message = {"id": f"msg_{len(bodies)}", "type": "message", "role": "assistant", "model": body["model"]}
        usage = {"input_tokens": 1500 * len(bodies), "output_tokens": 1}
        return web.json_response(message | {"content": [content], "stop_reason": stop, "usage": usage})

    bodies, events = [], []
    with ProviderServer(routes=[web.post("/held/v1/messages", respond)]) as server:
        code = f"""
import anthropic
client = anthropic.Anthropic(base_url={server.url!r} + "/held", api_key={KEY!r})
@anthropic.beta_tool
def look() -> str:
    "Looks it up."
    return "word " * 700
def answer(question):
    turn = {{"system": "Old.", "messages": [{{"role": "user", "content": question + " word" * 300}}], "tools": [look]}}
    return client.beta.messages.tool_runner(model="claude-sonnet-5", max_tokens=50, **turn).until_done().content[0].text
"""
        steps = {"only": {"match": "Old.", "instructions": "New.", "model": "claude-haiku-4-5"}}
        path = program(code, cases=1, steps=steps, budget=CAPPED, execution={"max_outage": 2})
        result = evaluate(path, on_event=events.append)
    overruns = [event for event in events if "the request's worst case" in getattr(event, "message", "")]
    assert result.loss == 0 and events and not overruns
    assert [body["thread"]["type"] for body in bodies] == ["create", "continue"] * 2
    assert {(body["model"], body.get("system", "New.")) for body in bodies} == {("claude-haiku-4-5", "New.")}
