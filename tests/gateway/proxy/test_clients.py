"""Real SDKs and HTTP clients reach the gateway as they are, and each call lands in its own case."""

import json
import sys
import textwrap
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from aiohttp import web

import evaltune
from evaltune.errors import RunStoppedError
from tests.support.own_code import lines, numbers
from tests.support.pipeline import AS_COMMAND, ASK, program, steps_by_answer
from tests.support.providers import KEY, Say

STEP = {"match": "Old text for {{user}}.", "instructions": "New text, {{user}}."}
# Each defines `calls`, functions from a system prompt and a question to the model's text.
CLIENTS = {
    "openai": """
        import asyncio, openai
        client = openai.OpenAI(base_url=URL + "/v1", api_key=KEY)
        def turns(system, text):
            messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
            return {"model": "gpt-4o-mini", "messages": messages}
        def streamed_chat(*turn):
            chunks = client.chat.completions.create(**turns(*turn), stream=True)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        async def over_aiohttp(system, text):
            async with openai.AsyncOpenAI(http_client=openai.DefaultAioHttpClient()) as own:
                return (await own.responses.create(model="gpt-4o-mini", instructions=system, input=text)).output_text
        def streamed_response(system, text):
            client.embeddings.create(model="text-embedding-3-small", input=[text])
            with client.responses.stream(model="gpt-4o-mini", input=turns(system, text)["messages"]) as stream:
                return stream.get_final_response().output_text
        azure = openai.AzureOpenAI(base_url=URL + "/openai", api_key=KEY, api_version="2024-10-21")
        calls = [
            lambda *a: client.chat.completions.create(**turns(*a)).choices[0].message.content,
            streamed_chat,
            lambda *a: asyncio.run(over_aiohttp(*a)),
            lambda *a: azure.chat.completions.create(**turns(*a)).choices[0].message.content,
            streamed_response,
        ]
    """,
    "anthropic": """
        import anthropic, asyncio
        def turns(system, text):
            blocks, messages = [{"type": "text", "text": system}], [{"role": "user", "content": text}]
            return {"model": "claude-haiku-4-5", "max_tokens": 50, "system": blocks, "messages": messages}
        async def streamed(system, text):
            async with anthropic.AsyncAnthropic() as client, client.messages.stream(**turns(system, text)) as stream:
                return await stream.get_final_text()
        client = anthropic.Anthropic()
        calls = [lambda *a: client.messages.create(**turns(*a)).content[0].text, lambda *a: asyncio.run(streamed(*a))]
    """,
    "gemini": """
        from google import genai
        client = genai.Client(api_key=KEY, http_options={"base_url": URL})
        def turns(system, text):
            return {"model": "gemini-2.5-flash", "contents": text, "config": {"system_instruction": system}}
        calls = [
            lambda *a: client.models.generate_content(**turns(*a)).text,
            lambda *a: "".join(chunk.text or "" for chunk in client.models.generate_content_stream(**turns(*a))),
        ]
    """,
    "requests": """
        import requests
        def post(system, text):
            body = {"system_instruction": {"parts": [{"text": system}]}, "contents": [{"parts": [{"text": text}]}]}
            url = URL + "/v1beta/models/gemini-2.5-flash:generateContent"
            reply = requests.post(url, params={"key": KEY}, json=body)
            return reply.json()["candidates"][0]["content"]["parts"][0]["text"]
        calls = [post]
    """,
}
ECHOED = [case | {"ground_truth": case["input"]} for case in numbers(12)]


def evaluate(path, **keywords):
    return evaltune.evaluate(path, workers=0, **keywords)


@pytest.mark.parametrize("client", CLIENTS)
def test_each_sdk_is_metered_and_gets_the_candidates_settings(server, client):
    server.handler = lambda request: Say("yes", cached=0.5)
    code = f"URL, KEY = {server.url!r}, {KEY!r}\n{textwrap.dedent(CLIENTS[client])}"
    code += "\ndef answer(q):\n    (said,) = {call('Old text for {' + q + '}.', q) for call in calls}\n    return said"
    # The API version of today's Anthropic SDK has no temperature.
    temperature = None if client == "anthropic" else 0.5
    result = evaluate(
        program(code, cases=2, steps={"only": STEP | {"temperature": temperature}}, budget={"max_usd": 1})
    )
    assert result.loss == 0 and not server.refused and result.usd == pytest.approx(server.usd)
    asked = {(request.system, request.temperature) for request in server.answered if request.api != "embeddings"}
    assert asked == {("New text, {0}.", temperature), ("New text, {1}.", temperature)}
    assert not any(KEY.encode() in path.read_bytes() for path in Path("results").rglob("*") if path.is_file())


def test_an_sdk_that_gives_up_and_retries_finds_the_same_answer(server):
    server.handler = lambda _: Say("yes", delay=1)
    code = """
        import openai
        client = openai.OpenAI(timeout=0.3, max_retries=8)
        reply = client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hi"}])
        print(reply.choices[0].message.content)
    """
    result = evaluate(program(code, cases=1, target={"command": [sys.executable, "app.py"]}))
    assert (result.loss, len(server.requests), result.usd) == (0, 1, pytest.approx(server.usd))


WAYS = {
    "a pool for all cases": "POOL = ThreadPoolExecutor(3)\nrun = lambda work: POOL.submit(work).result()",
    "a thread for each call": """
def run(work):
    (thread := threading.Thread(target=lambda: found.append(work()))), (found := [])
    thread.start(), thread.join()
    return found[0]""",
    "a loop for all cases": """
LOOP = asyncio.new_event_loop()
threading.Thread(target=LOOP.run_forever, daemon=True).start()
run = lambda work: asyncio.run_coroutine_threadsafe(asyncio.to_thread(work), LOOP).result()""",
    "a queue served from the first case on": """
JOBS = queue.Queue()
def serve():
    while True:
        work, future = JOBS.get()
        try:
            future.set_result(work())
        except OSError:
            future.set_result("sorry")
start = functools.cache(lambda: threading.Thread(target=serve, daemon=True).start())
def run(work):
    start()
    JOBS.put((work, future := Future()))
    return future.result()""",
    "another program": """
PROGRAM = [sys.executable, "-S", __file__]
run = lambda work: subprocess.run(args=[*PROGRAM, work.args[1]], stdout=-1, text=True).stdout.strip()
if __name__ == "__main__":
    print(ask("Echo.", sys.argv[1]))""",
    "a spawned process": """
def run(work):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(work)""",
}
IMPORTS = "import asyncio, functools, multiprocessing, queue, subprocess, sys, threading\n"
IMPORTS += "from concurrent.futures import *\n"


@pytest.mark.parametrize("way", WAYS)
def test_no_call_lands_in_another_case(server, way):
    server.handler = lambda request: Say(request.input, delay=0.02)
    code = f"{ASK}{IMPORTS}{WAYS[way]}\nanswer = lambda q: run(functools.partial(ask, 'Echo.', q))"
    # Starting a process takes long.
    cases = ECHOED[:4] if "spawned" in way else ECHOED
    path = program(code, cases=cases, execution={"parallel_test_cases": 3})
    result = evaluate(path)
    assert result.loss == 0 and result.usd == pytest.approx(server.usd)
    assert steps_by_answer() == {case["input"]: [case["input"]] for case in cases}


def test_a_function_object_is_recorded_and_works_as_before_afterwards(server):
    space = {}
    exec(ASK, space)
    server.handler = lambda _: "yes"

    def answer(question):
        return space["ask"]("Say it.", question)

    metrics = [{"type": "standard", "metric": "equality"}]
    agent = {"name": "own", "target": {"python": answer}, "test_cases": numbers(3), "evaluations": {"metrics": metrics}}
    assert evaluate(agent, max_usd=1).usd == pytest.approx(server.usd)
    assert answer("0") == "yes" and len(server.answered) == 4


def test_a_graders_own_model_calls_are_not_the_targets(server):
    server.handler = lambda _: "yes"
    code = f"{ASK}\nanswer = lambda q: ask('Say it.', q)\ndef grade(ctx):\n    return ask('Grade.', 'it') == 'yes'"
    result = evaluate(program(code, cases=6, metrics=[{"type": "code", "grader": "app:grade"}]))
    assert result.loss == 0
    assert result.usd == pytest.approx(sum(request.usd for request in server.answered if request.system == "Say it."))


def test_only_a_running_cases_token_is_served_and_only_where_the_program_was_going(server):
    code = f"""{ASK}
def status(url, **headers):
    try:
        return urllib.request.urlopen(urllib.request.Request(url, b"{{}}", headers)).status
    except urllib.error.HTTPError as error:
        return error.code

def answer(question):
    _, _, host, token, variable = (base := os.environ["OPENAI_BASE_URL"]).split("/")
    elsewhere = {{"x-evaltune-url": {server.url!r} + "/token"}}
    found = [
        status(f"http://{{host}}/chat/completions"),
        status(f"http://{{host}}/{{token[::-1]}}/{{variable}}/chat/completions"),
        status(f"http://{{host}}/{{token}}", **elsewhere),
        status(f"http://{{host}}/{{token}}/GOOGLE_GEMINI_BASE_URL/v1beta/models/m:generateContent"),
        *(status(ended + "/chat/completions") for ended in open("bases").read().split()),
    ]
    print(base, file=open("bases", "a"))
    print(json.dumps(found), file=open("found", "a"))
    return ask("Say it.", question)
{AS_COMMAND}"""
    Path("bases").touch()
    target = {"command": [sys.executable, "-S", "app.py"]}
    evaluate(program(code, cases=2, target=target, execution={"parallel_test_cases": 1}))
    assert list(map(json.loads, lines("found"))) == [[403] * 4, [403] * 5] and len(server.requests) == 2
    assert all(base.startswith("http://127.0.0.1:") for base in lines("bases"))
    with pytest.raises(urllib.error.URLError):
        urllib.request.urlopen(lines("bases")[0])


def test_a_redirect_is_not_followed(server):
    server.handler = lambda _: web.Response(status=307, headers={"Location": f"{server.url}/token"})
    with pytest.raises(RunStoppedError, match="HTTP 307"):
        evaluate(program(ASK + "\nanswer = lambda q: ask('Say it.', q)"))


def test_a_command_can_read_the_input_alone(server):
    target = {"command": [sys.executable, "-S", "-c", "print(input())"], "stdin": "text"}
    assert evaluate(program("", cases=ECHOED[:2], target=target)).loss == 0
