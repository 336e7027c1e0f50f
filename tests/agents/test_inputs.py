"""What agents, graders and judges are given of named inputs, conversations, images and PDFs."""

import base64
import json
import sys
from pathlib import Path

import pytest
from aiohttp import web
from pydantic import BaseModel

import evaltune
from tests.support import router
from tests.support.command import rows
from tests.support.invoices import images_in, pdf, png
from tests.support.own_code import project
from tests.support.providers import ProviderServer, accounts
from tests.support.server import ModelServer

ROW = {"q": "Say {{country}} ${HOME}", "c": "Peru", "a": "ok"}
COLUMNS = {"input": {"question": "q", "country": "c"}, "ground_truth": "a"}
TALK = [{"role": role, "content": role} for role in ("user", "assistant", "user")]


def built_in(server, cases, metrics=None, **top):
    server.handler = lambda request: {"reason": "fine", "score": 10} if "You grade" in request.system else "ok"
    agent = router.agent(server.url, metrics=metrics, top={"test_cases_file": None, "test_cases": cases} | top)
    agent["model"] = agent["model"] | {"api_key": "made-up"}
    agent["evaluations"]["model"] = agent["model"] | {"name": "claude-sonnet-4-6"}
    return agent


@pytest.mark.parametrize(
    ("instructions", "prompt", "system", "message"),
    [
        ("Be brief.", "{{ question }} in {{country}}", "Be brief.", "Say {{country}} ${HOME} in Peru"),
        ("For {{country}}, {{other}}.", None, "For Peru, {{other}}.", "Say {{country}} ${HOME}"),
        ("Be brief.", None, "Be brief.", "question: Say {{country}} ${HOME}\ncountry: Peru"),
    ],
)
def test_a_value_is_filled_in_once(server, instructions, prompt, system, message):
    agent = built_in(server, [ROW], columns=COLUMNS, prompt=prompt, instructions={"inline": instructions})
    assert evaltune.evaluate(agent, workers=0).loss == 0
    assert [(request.system, request.turns) for request in server.requests] == [(system, [message])]


@pytest.mark.parametrize(
    ("top", "message"),
    [
        ({"columns": COLUMNS, "prompt": "{{questoin}}"}, "is not an input. Did you mean 'question'"),
        ({"columns": {"input": "q", "expected": "a"}, "prompt": "{{q}}"}, r"A plain input is \{\{input\}\}"),
        ({"columns": COLUMNS, "prompt": "Go."}, "none of the inputs"),
        ({"columns": {"input": {"scan": "s"}, "expected": "a"}}, "the model would get as text"),
    ],
)
def test_inputs_that_would_not_arrive_are_refused_before_any_call(server, top, message):
    Path("a.png").write_bytes(png(0))
    with pytest.raises(evaltune.InputError, match=message):
        evaltune.evaluate(built_in(server, [ROW | {"s": "a.png"}], **top), workers=0)
    assert not server.requests


def test_the_prompt_is_tuned_and_demos_go_through_it(server):
    cases = [{"q": case["input"], "c": "Peru", "a": case["ground_truth"]} for case in router.tickets(60)]
    agent = built_in(server, cases, columns=COLUMNS, prompt="In {{country}}: {{question}}")
    agent["evaluations"]["optimizer"] |= {"axes": {"textual": [{"path": "prompt"}]} | router.DEMOS, "max_cycles": 1}
    server.handler = router.router
    result = evaltune.optimize(agent, workers=0)
    asked = [text for request in server.of_role("agent") for text in request.turns[::2]]
    assert all(text.startswith("In Peru: Ticket") for text in asked) and any("Rule for" in text for text in asked)
    assert result.verdict == "improved" and result.patch["demos"][0]["input"]["country"] == "Peru"
    assert result.config.filled({"question": "Q", "country": "X"}).prompt.startswith("In X: Q")


def test_a_conversation_and_its_own_system_message_reach_the_model(server):
    cases = [{"system": f"Customer {n}.", "messages": TALK, "expected": "ok"} for n in range(2)]
    evaltune.evaluate(built_in(server, cases, instructions={"inline": "Be brief."}), workers=0)
    assert sorted((r.system, r.turns) for r in server.requests) == [
        (f"Be brief.\n\nCustomer {n}.", ["user", "assistant", "user"]) for n in range(2)
    ]


def by_mapping(inputs, config):
    return f"{inputs['country']} {config.prompt} {config.instructions}"


def by_name(country, question, config):
    return f"{country} {config.prompt} {config.instructions}"


@pytest.mark.parametrize("function", [by_mapping, by_name])
def test_functions_and_graders_get_a_mapping(function):
    graders = [lambda input, output: input["country"] == "Peru", lambda ctx: ctx.inputs["country"] == "Peru"]
    settings = {"columns": COLUMNS, "prompt": "<{{country}}>", "instructions": "[{{country}}]"}
    result = evaltune.evaluate(function, cases=[ROW], metrics=graders, **settings)
    assert (result.loss, result.rows[0]["answer"]) == (0, "Peru <Peru> [Peru]")


def test_a_function_that_names_only_some_inputs_is_refused():
    with pytest.raises(evaltune.InputError, match="takes the input 'country' by name, but not 'question'"):
        evaltune.evaluate(lambda text, country: "ok", cases=[ROW], columns=COLUMNS, metrics=["equality"])


def test_a_function_gets_the_history_of_a_logged_conversation():
    def answer(input, config):
        return " ".join([*(message.content for message in config.history), input])

    cases = [{"messages": TALK * 2, "expected": "user assistant user\n\nuser assistant user"}]
    assert evaltune.evaluate(answer, cases=cases, metrics=["equality"]).loss == 0


class Verdict(BaseModel):
    safe: bool


def test_a_pydantic_class_is_a_response_format_and_plan_takes_the_same_arguments():
    def answer(input, config):
        return Verdict(safe=config.params["strict"]) if input != "0" else {"safe": "perhaps"}

    cases = [(str(n), Verdict(safe=True)) for n in range(30)]
    settings = {"cases": cases, "metrics": ["json_fields"], "response_format": Verdict, "params": {"strict": True}}
    assert evaltune.evaluate(answer, **settings).failures.keys() == {"unparseable"}
    assert sum(evaltune.plan(answer, axes={"params.strict": [True, False]}, **settings).cases.values()) == 30


def test_the_judge_sees_the_image_and_every_right_answer(server):
    judged = [
        {"type": "geval", "name": "right", "criteria": "Right?", "evaluation_params": ["input", "expected_output"]}
    ]
    cases = [{"input": "What?", "files": png(n), "any_of": ["cat", "kitten"]} for n in range(2)]
    evaltune.evaluate(built_in(server, cases, judged), workers=0)
    judges = [request for request in server.requests if "You grade" in request.system]
    assert sorted(images_in(request) for request in judges) == sorted([png(n)] for n in range(2))
    assert all("- cat\n- kitten" in request.input for request in judges)


@pytest.mark.parametrize("name", ["anthropic", "openai-chat", "openai-responses", "gemini", "bedrock", "openrouter"])
def test_every_provider_is_sent_the_bytes(name, monkeypatch, tmp_path):
    account, files = accounts.ACCOUNTS[name], [png(5), pdf()]
    accounts.isolate(monkeypatch, tmp_path)
    with ProviderServer(lambda _: "ok") as server:
        for variable, value in account.environment(server, tmp_path).items():
            monkeypatch.setenv(variable, value)
        cases = [{"input": "What?", "files": files, "expected": "ok"}]
        agent = router.agent("", top={"model": account.model(server), "test_cases_file": None, "test_cases": cases})
        assert evaltune.evaluate(agent, workers=0).loss == 0
    body = json.dumps(server.answered[0].body).replace("-", "+").replace("_", "/")
    assert all(base64.b64encode(data).decode() in body for data in files)


def test_an_image_is_reserved_by_its_pixels_and_not_by_its_bytes(server):
    cases = [{"input": "What?", "files": png(0, (1000, 1000)) + bytes(3_000_000), "expected": "ok"}]
    assert evaltune.evaluate(built_in(server, cases), workers=0, max_tokens=4000).loss == 0
    with pytest.raises(evaltune.InputError, match=r"needs at least 1[4-9]"):
        evaltune.evaluate(built_in(server, cases), workers=0, max_tokens=1334, fresh=True)


READS_FILES = """
def answer(input, config):
    return str(len(open(config.files[0].path, "rb").read()) + config.params["level"])
"""
COMMAND = "import json, sys; print(len(open(json.load(sys.stdin)['files'][0]['path'], 'rb').read()) + 1)"


@pytest.mark.parametrize("target", [{}, {"command": [sys.executable, "-c", COMMAND]}])
def test_a_program_gets_a_path_that_is_no_part_of_its_identity(target):
    cases = []
    for number in range(6):
        Path(f"{number}.png").write_bytes(png(number, (40 + 50 * number, 30)))
        cases.append({"files": f"{number}.png", "expected": Path(f"{number}.png").stat().st_size + 1})
    path = project(READS_FILES, target=target, cases=cases, search={"candidates": [{"params.level": 2}]})
    first, again = (evaltune.optimize(path, workers=0) for _ in range(2))
    assert first.summary["losses"]["train"]["original"] == 0 and again.stored_at
    Path("0.png").write_bytes(png(99))
    assert not evaltune.optimize(path, workers=0).stored_at


def test_an_endpoint_gets_the_inputs_and_the_bytes():
    async def answer(request):
        return web.json_response({"output": json.dumps(await request.json())})

    with ModelServer(routes=[web.post("/a", answer)]) as server:
        Path("a.png").write_bytes(png(0))
        http = {"url": f"{server.url}/a", "body": ["{{input.country}}", "{{prompt}}", "{{files}}"]}
        http["body"] = dict(enumerate(http["body"]))
        top = {"columns": COLUMNS | {"files": "s"}, "prompt": "<{{country}}>"}
        folder = evaltune.evaluate(
            project(target={"http": http}, cases=[ROW | {"s": "a.png"}], **top), workers=0
        ).folder
    sent = json.loads(rows(folder / "scores.jsonl")[0]["answer"])
    assert list(sent.values()) == ["Peru", "<Peru>", [{"type": "image/png", "data": base64.b64encode(png(0)).decode()}]]


def test_the_steps_that_a_target_returns_reach_the_critic_and_the_rows(server):
    def answer(input, config):
        return {"answer": config.instructions, "steps": [{"name": "find", "query": "ports"}, "gave up"]}

    settings = {"cases": [(str(n), "Bergen") for n in range(30)], "metrics": ["equality"], "instructions": "Oslo"}
    server.handler = lambda _: {"gradient": "", "done": True}
    proposer = {"provider": "anthropic", "name": "claude-haiku-4-5", "endpoint": server.url, "api_key": "made-up"}
    evaltune.optimize(answer, axes=["instructions"], proposer=proposer, **settings)
    assert 'step find: {"query":"ports"}\nstep 2: gave up\nanswer: Oslo' in server.requests[0].input
    assert evaltune.evaluate(answer, **settings).rows[0]["steps"][1] == {"name": "2", "reported": "gave up"}


@pytest.mark.parametrize(
    ("case", "field"), [({"input": "Q", "files": png(0)}, "files"), ({"messages": TALK}, "history")]
)
def test_a_function_that_cannot_see_part_of_a_case_is_not_called(case, field):
    with pytest.raises(evaltune.EvaltuneError, match=rf"cannot see the case's `config\.{field}`"):
        evaltune.evaluate(lambda input: 1 / 0, cases=[case | {"expected": "A"}], metrics=["equality"])
