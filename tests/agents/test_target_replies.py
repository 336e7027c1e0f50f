"""Only a target's answers are scored, and each is read as the case expects it."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web

import evaltune
from evaltune.errors import RunStoppedError
from tests.support.own_code import EQUALITY, project
from tests.support.server import ModelServer

CONTAINS = {"type": "standard", "metric": "contains"}
MAINTENANCE = "<!DOCTYPE html><html><head><title>Down for maintenance</title></head><body>Sorry.</body></html>"
NON_ANSWERS = {
    "maintenance": MAINTENANCE,
    "login": '<html><body><form><input name="u"><input type="password"></form></body></html>',
    "in German": "<!doctype html><html><body><p>Wartungsarbeiten</p></body></html>",
    "status line": "<h1>503 Service Unavailable</h1>",
    "error": '{"error": "upstream is away"}',
    "nested error": '{"error": {"message": "overloaded"}, "request_id": "r1", "output": null}',
    "failure": '{"success": false, "message": "try later"}',
    "empty": "",
}


def served(reply_to, http=None, **settings):
    """Evaluates an endpoint whose body is `reply_to(input, how often that input has come)`."""
    seen = Counter()

    async def answer(request):
        seen[text := (await request.json())["input"]] += 1
        return web.Response(text=reply_to(text, seen[text]))

    with ModelServer(routes=[web.post("/answer", answer)]) as server:
        target = {"http": {"url": f"{server.url}/answer", **(http or {})}}
        return evaltune.evaluate(project(target=target, **settings), workers=0)


@pytest.mark.parametrize("body", NON_ANSWERS.values(), ids=NON_ANSWERS)
def test_what_comes_in_place_of_an_answer_is_asked_again(body):
    assert served(lambda text, times: body if times == 1 else "yes", cases=3).loss == 0


@pytest.mark.parametrize("kind", ["maintenance", "error"])
@pytest.mark.parametrize("http", [None, {"response_path": "data.text"}], ids=["whole", "response_path"])
def test_if_it_lasts_it_is_an_outage(kind, http):
    with pytest.raises(RunStoppedError, match=r"max_outage.*in place of an answer"):
        served(lambda *_: NON_ANSWERS[kind], http, cases=2, metrics=[CONTAINS], execution={"max_outage": 0.3})


def test_an_error_on_one_case_alone_fails_that_case():
    result = served(lambda text, _: NON_ANSWERS["error"] if text == "3" else "yes")
    assert result.loss == pytest.approx(0.1) and "upstream is away" in result.failures["error_reply"]["example"]


@pytest.mark.parametrize("target", [{}, {"command": [sys.executable, "-S", "app.py"]}], ids=["python", "command"])
def test_an_error_from_a_function_or_command_is_asked_again_and_billed_as_it_says(target):
    code = """
        import json, os
        def answer(input):
            if os.path.exists("failed"):
                return {"output": "yes", "usage": {"usd": 1}}
            open("failed", "w").close()
            return {"error": "RateLimitError", "usage": {"usd": 0.5}}
        if __name__ == "__main__":
            print(json.dumps(answer("")))
    """
    result = evaltune.evaluate(project(code, target=target, cases=1), workers=0)
    assert (result.loss, result.usd) == (0, 1.5)


@pytest.mark.parametrize(
    ("body", "truths", "settings"),
    [
        (MAINTENANCE, [MAINTENANCE], {}),
        ("<html><body><h1>Bergen</h1></body></html>", ["Bergen"], {"metrics": [CONTAINS]}),
        ('{"total":3,"error":null}', ['{"total":3,"error":null}'], {}),
        ('{"error":"no total"}', ['{"error":"no total"}', '{"total":3}'], {}),
        ('{"error":"typo"}', ["typo"], {"metrics": [EQUALITY | {"response_path": "error"}]}),
        (
            '{"error":"typo"}',
            ["typo"],
            {"metrics": [CONTAINS], "response_format": {"type": "object", "properties": {"error": {}}}},
        ),
        ("Service Unavailable", ["Service Unavailable", "Not Found"], {}),
    ],
)
def test_an_honest_answer_that_looks_like_one_is_scored_at_once(body, truths, settings):
    cases = [{"input": str(number), "ground_truth": truth} for number, truth in enumerate(truths)]
    result = served(lambda *_: body, cases=cases, **settings)
    assert (result.calls, result.failed, result.loss) == (len(truths), 0, 1 - 1 / len(truths))


@pytest.mark.parametrize(
    ("reply", "truth"),
    [
        ({"text": "hi"}, {"text": "hi"}),
        ({"output": "hi"}, {"output": "hi"}),
        ({"output": {"output": "hi"}}, {"output": "hi"}),
        ({"answer": "hi", "usage": {"usd": 1}}, {"answer": "hi"}),
        ({"output": {"text": "hi"}}, {"text": "hi"}),
        ({"text": "hi"}, "hi"),
        ({"text": "hi", "error": None}, "hi"),
    ],
    ids=str,
)
def test_a_key_wraps_the_answer_unless_the_ground_truth_has_it(reply, truth):
    cases = [{"input": "a", "ground_truth": truth if isinstance(truth, str) else json.dumps(truth, separators=",:")}]
    assert evaltune.evaluate(lambda input: reply, cases=cases, metrics=[EQUALITY], workers=0).loss == 0


@pytest.mark.parametrize("http", [None, {"response_path": "output"}], ids=["whole", "response_path"])
def test_300_nested_lists_fail_their_case_at_once(http):
    deep = "[" * 300 + "]" * 300
    result = served(lambda text, _: '{"output": %s}' % (deep if text == "1" else '"yes"'), http, cases=4)
    assert (result.calls, result.loss, list(result.failures)) == (4, 0.25, ["unparseable"])


@pytest.mark.parametrize("place", ["url", "body", "params"])
def test_a_new_key_asks_for_no_answer_again(place):
    asked = []

    async def answer(request):
        asked.append(body := await request.json())
        return web.Response(text="yes" if int(body["input"]) % 10 < body["level"] else "no")

    with ModelServer(routes=[web.post("/answer", answer)]) as server:
        for key in ("sk-first-0123456789abcdef", "sk-second-0123456789abcdef"):
            body = {"input": "{{input}}", "level": "{{params.level}}"} | (
                {"access_token": key} if place == "body" else {}
            )
            http = {"url": f"{server.url}/answer" + f"?key={key}" * (place == "url"), "body": body}
            params = {"level": 1} | ({"openai_api_key": key} if place == "params" else {})
            path = project(target={"http": http}, params=params, cases=30, search={"candidates": [{"params.level": 9}]})
            asked.clear()
            (evaltune.optimize(path, workers=0).folder / "summary.json").unlink()
    assert not asked


def test_a_secret_in_an_error_reply_is_not_shown(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "hu7e2")
    result = served(lambda text, _: '{"error": "bad password hu7e2"}' if text == "3" else "yes")
    assert result.failures["error_reply"]["example"].endswith('bad password [secret]"}')


def test_a_deploy_hook_that_answers_200_with_an_error_has_not_deployed():
    replies = [NON_ANSWERS["error"], MAINTENANCE, "", ""]

    async def deploy(request):
        return web.Response(text=replies.pop(0))

    async def answer(request):
        return web.Response(text="yes" if len(replies) <= 1 else "no")

    with ModelServer(routes=[web.post("/answer", answer), web.post("/deploy", deploy)]) as server:
        target = {"http": f"{server.url}/answer", "deploy": f"{server.url}/deploy"}
        assert evaltune.evaluate(project(target=target, cases=2), workers=0).loss == 0


def test_300_nested_lists_as_text_break_a_response_format():
    cases = [{"input": str(number), "ground_truth": "[]"} for number in range(10)]
    deep = "[" * 300 + "]" * 300
    result = served(lambda text, _: deep if text == "1" else "[]", cases=cases, response_format={"type": "array"})
    assert list(result.failures) == ["unparseable"]


def test_a_disabled_metric_asks_for_no_answer_again():
    code = "def answer(input, config):\n    open('calls.log', 'a').write('x')\n    return str(config.params.level)"
    settings = {"cases": 30, "search": {"candidates": [{"params.level": 2}]}}
    evaltune.optimize(project(code, **settings), workers=0)
    calls, disabled = Path("calls.log").read_text(), CONTAINS | {"enabled": False, "response_path": "text"}
    evaltune.optimize(project(code, metrics=[EQUALITY, disabled], **settings), workers=0)
    assert Path("calls.log").read_text() == calls
