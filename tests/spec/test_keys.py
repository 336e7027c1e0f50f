"""No secret reaches a prompt or a file, cases are data, and hiding a secret changes no score."""

import base64
import html
import json
import re
import string
import tempfile
import time
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import evaltune
from evaltune.errors import InputError
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.credentials import is_credential, without_credentials
from evaltune.spec.redactor import Redactor
from tests.support.command import cli
from tests.support.evals import evaluate, optimize, project
from tests.support.router import DEMOS, FIRST_DRAFT, TEXT, agent, router, tickets, write_project
from tests.support.server import ModelServer

SHORT = {"max_cycles": 1, "textual_phase": {"max_trials": 1}}
LIVE = "q7Lm2Xv9Rt4Zp8Kw"

ENCODINGS = {
    "plain": str,
    "url": lambda text: quote(text, safe=""),
    "form": quote_plus,
    "json": lambda text: json.dumps(text)[1:-1],
    "json in json": lambda text: json.dumps(json.dumps(text)[1:-1])[1:-1],
    "repr": lambda text: repr(text)[1:-1],
    "bytes": lambda text: repr(text.encode())[2:-1],
    "html": html.escape,
    "hex": lambda text: text.encode().hex(),
    **{f"base64 {n}": lambda text, n=n: base64.b64encode(f"{'u' * n}:{text}".encode()).decode() for n in range(3)},
    "base64url": lambda text: base64.urlsafe_b64encode(f"{text}!".encode()).decode(),
}
NAMES = ("SHOP_API_KEY", "GITHUB_PAT", "DB_PASSWORD", "SMTP_PASS", "DB_PWD", "SHOP_CREDENTIALS", "PGPASSWORD")
NAMES += ("PROXY_AUTH", "SHOP_TOKEN", "AWS_SECRET_ACCESS_KEY", "clientSecret")
_ends = st.text(string.ascii_letters + string.digits + string.punctuation + "éß", min_size=2, max_size=20)
SECRETS = st.builds("k{}7Qz9{}".format, _ends, _ends)


def holding(secret, text):
    """The encodings in which the text has the secret, or its middle."""
    forms = {name: encode(secret) for name, encode in ENCODINGS.items()}
    return [name for name, form in forms.items() if (form if len(form) < 16 else form[4:-4]) in text]


def outputs(folder="results"):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path): path.read_bytes().decode(errors="replace") for path in files}


def leaks(secret, server, folder="results"):
    places = outputs(folder) | {f"request {n}": request.text for n, request in enumerate(server.requests)}
    return {place: found for place, text in places.items() if (found := holding(secret, text))}


def own_agent(url, code, *, folder=Path(), cases=24, top=None, **search):
    (folder / "app.py").write_text(code)
    file = agent(url, top={"target": {"python": "app.py:answer"}} | (top or {}), **SHORT | search)
    return write_project(folder, file, cases)


@given(st.sampled_from(NAMES), SECRETS, st.sampled_from(sorted(ENCODINGS)), st.text(max_size=20), st.booleans())
@settings(max_examples=200)
def test_no_encoding_of_a_secret_survives(name, secret, encoding, around, in_url):
    environment = {"DATABASE_URL": f"postgres://app:{quote(secret, safe='')}@db/shop"} if in_url else {name: secret}
    text, redact = around + ENCODINGS[encoding](secret) + around, Redactor(environment)
    assert not holding(secret, redact(text))
    assert not holding(secret, redact.reply({"tools": [{"result": text}]})["tools"][0]["result"])


@given(st.sampled_from(sorted(ENCODINGS)), st.integers(12, 40), st.booleans())
def test_what_is_left_of_a_shortened_secret_is_removed(encoding, length, keep_start):
    secret = "Zx81/kq+Lm20-vB7w&Yt55-Hn3pQ9sDf04JcRe6U"
    form = ENCODINGS[encoding](secret)
    piece = form[:length] if keep_start else form[-length:]
    assert piece[4:-4] not in Redactor({"SHOP_API_KEY": secret})(f"refused: ...{piece}...")


@given(st.sampled_from(NAMES), SECRETS, st.permutations(sorted(ENCODINGS)))
@settings(max_examples=2)
def test_no_secret_reaches_a_prompt_or_a_file_of_a_run(name, secret, order):
    code = (
        "import json, os\n"
        "def answer(text, config):\n"
        "    number, forms = int(text.split('<')[1].split('>')[0]), json.loads(bytes.fromhex(os.environ['X'][::-1]))\n"
        "    form = forms[number % len(forms)]\n"
        "    if number % 3 == 0:\n"
        "        raise ValueError(f'cannot log in with {form}')\n"
        "    return {'output': f'{config.instructions[:5]} {form}', 'tool_calls': [{'name': 'f', 'result': form}]}\n"
    )
    forms = json.dumps([ENCODINGS[encoding](secret) for encoding in order]).encode().hex()[::-1]
    with ModelServer(router) as server, pytest.MonkeyPatch.context() as patch:
        patch.chdir(tempfile.mkdtemp(dir="."))
        patch.setenv(name, secret)
        patch.setenv("X", forms)
        evaltune.optimize(own_agent(server.url, code, cases=39), workers=0)
        assert any("[secret]" in request.input for request in server.of_role("critic"))
        assert not leaks(secret, server)


def test_an_exception_that_quotes_passwords_and_tokens_shows_none(server, monkeypatch):
    secrets = {"GITHUB_PAT": f"ghp_{LIVE}x", "DB_PASSWORD": "tr0ub4dor&3", "SMTP_PASS": "swordfish"}
    urls = {"DATABASE_URL": "postgresql://app:v3ry-priv4te@db/shop", "ODBC": "Server=db;Uid=app;Pwd=0dbc-priv4te"}
    for name, value in (secrets | urls).items():
        monkeypatch.setenv(name, value)
    Path(".env.local").write_text("SHOP_API_KEY=l0cal-priv4te-k3y\n")
    code = (
        "import os\n"
        "def answer(text, config):\n"
        "    if 'billing' in text: return config.instructions\n"
        f"    known = [os.environ[name] for name in {[*secrets, *urls]}]\n"
        "    raise ValueError(known, open('.env.local').read().split('=')[1], 'redis://:' + 'unkn0wn-pw@cache')\n"
    )
    evaltune.optimize(own_agent(server.url, code), workers=0)
    assert any("postgresql://app:[secret]@db/shop" in request.input for request in server.of_role("critic"))
    for secret in (*secrets.values(), "priv4te", "unkn0wn-pw"):
        assert not leaks(secret, server)


@pytest.mark.parametrize("ending", ["raise RuntimeError(text)", "return {'score': 0, 'reason': text}"])
def test_a_grader_that_quotes_variables_shows_no_secret(server, monkeypatch, ending):
    secrets = {"STRIPE_SK": LIVE, "ADMIN_PASSWORD": "/Xy7pQ2mZ9", "DB_PASSWORD": "Sunflower"}
    token = "Ab9xT7qLm2Zp0VwR4yKc8NfH3sJd"
    for name, value in (variables := secrets | {"HOOK": f"https://chat.test/api/webhooks/123/{token}"}).items():
        monkeypatch.setenv(name, value)
    Path("grader.py").write_text(
        "import os\n"
        "def grade(ctx):\n"
        "    if ctx.agent_response == ctx.ground_truth: return 1\n"
        f"    text = ' '.join(os.environ[name] for name in {[*variables]})\n"
        f"    {ending}\n"
    )
    optimize(server.url, 30, metrics=[{"type": "code", "grader": "grader.py:grade"}], **SHORT)
    assert any("https://chat.test/api/webhooks/123/[secret]" in r.input for r in server.of_role("critic"))
    for secret in (*secrets.values(), token):
        assert not leaks(secret, server)


@pytest.mark.parametrize("value", [LIVE, f"/{LIVE}", "9f8e7d6c5b4a3928", "3f2b8c1e-77aa-4d09-b1c4-0e5d9a6f2c13"])
def test_a_random_value_is_removed_from_messages_but_not_from_answers(value):
    reply = Redactor({"SHOP": value}).reply({"text": value, "invalid": f"got {value}"})
    assert reply == {"text": value, "invalid": "got [secret]"}


def test_names_versions_and_paths_stay_readable_in_messages():
    values = ["claude-sonnet-4-5-20250929", "mistralai/Mixtral8x7BInstruct", "gpt4o20240806prod", "2024-08-01-preview"]
    values += [f"/tmp/{LIVE}/bin:/usr/bin", "https://shop.test/openai/deployments/myGpt4oDeployment2/chat"]
    environment = {f"SETTING_{n}": value for n, value in enumerate(values)} | {"CHAT_DEPLOYMENT": "gpt35turbo16k0613"}
    assert Redactor(environment)(text := " ".join(environment.values())) == text


@pytest.mark.parametrize("inline", [True, False])
def test_nothing_in_a_case_is_replaced(server, monkeypatch, inline):
    monkeypatch.setenv("SHOP_API_KEY", LIVE)
    cases = [{"input": "It sends Bearer ${SHOP_API_KEY}, ${unset} and $${x}", "ground_truth": "${SHOP_API_KEY}"}]
    Path("cases.yaml").write_text(yaml.safe_dump(cases))
    server.handler = lambda request: "${SHOP_API_KEY}"
    source = {"test_cases": cases, "test_cases_file": None} if inline else {"test_cases_file": "cases.yaml"}
    assert evaluate(server.url, top=source).loss == 0
    assert [request.input for request in server.requests] == [cases[0]["input"]]


def test_an_escaped_variable_survives_the_search_apply_and_load(server):
    top = {"instructions": {"inline": "Sum: $${total}. " + FIRST_DRAFT}, "params": {"row": ["$${a}"]}}
    path = project(server.url, top=top, model={"temperature": 0}, **SHORT)
    result = evaltune.optimize(path, workers=0)
    assert result.patch and all(r.system.startswith("Sum: ${total}. ") for r in server.of_role("agent"))
    assert cli("apply", result.folder, "--yes").returncode == 0
    for config in (result.config, evaltune.load(path)):
        assert config.instructions.startswith("Sum: ${total}. ") and list(config.params["row"]) == ["${a}"]


def test_demos_and_listed_candidates_can_hold_what_looks_like_a_variable(server):
    cases = [case | {"input": case["input"] + " ${HOME} $${b}"} for case in tickets(60)]
    candidates = [{"patch": {"instructions": "$${c} " + FIRST_DRAFT + " Rule for sales."}}]
    path = project(server.url, cases, axes=DEMOS, candidates=candidates, model={"temperature": 0}, max_cycles=1)
    config = evaltune.optimize(path, workers=0).config
    assert config.instructions.startswith("${c} ")
    assert config.demos and {demo["input"] for demo in config.demos} <= {case["input"] for case in cases}


def test_written_out_keys_become_variables_and_reach_no_file(server):
    keys = [f"{LIVE}{number}" for number in range(7)]
    params = {"openai_api_key": keys[0], "db": f"postgres://app:{keys[1]}@db/x", "route_key": "tier2_support"}
    params |= {"hook": f"https://hooks.test/a?key={keys[2]}&v=2", "args": ["--token", keys[3]]}
    axes = TEXT | {"numeric": [{"path": "params.hook", "type": "categorical", "range": [f"http://b?key={keys[4]}"]}]}
    candidates = [{"patch": {"params.openai_api_key": keys[5]}}]
    code = "def answer(text, config):\n    return f'{config.instructions} {dict(config.params)}'\n"
    path = own_agent(server.url, code, top={"params": params}, axes=axes, candidates=candidates)
    path.write_text(path.read_text() + f"# api_key: {keys[6]}\n")
    result = evaltune.optimize(path, workers=0)
    assert not leaks(LIVE, server)
    assert "?key=${PARAMS_HOOK_KEY}&v=2" in result.best.read_text() and "tier2_support" in result.best.read_text()
    assert json.loads(json.dumps(result.config.params)) == params == dict(evaltune.load(result.best).params)


def test_keys_in_a_url_and_a_body_are_sent_but_not_copied(server, monkeypatch):
    monkeypatch.setenv("SHOP_LOGIN", "pa55-of-the-shop")
    body = {"model": "m", "messages": [{"role": "user", "content": "{{input}}"}], "system": "{{instructions}}"}
    body |= {"access_token": f"{LIVE}a", "password": "${SHOP_LOGIN}"}
    http = {"url": f"{server.url}/v1/messages?key={LIVE}b", "body": body, "response_path": "content[0].text"}
    result = evaltune.optimize(project(server.url, 24, top={"target": {"http": http}}, **SHORT), workers=0)
    sent = server.of_role("agent")[0]
    assert (sent.body["access_token"], sent.body["password"]) == (f"{LIVE}a", "pa55-of-the-shop")
    assert not leaks(LIVE, server) and not leaks("pa55-of-the-shop", server)
    assert evaltune.evaluate(result.best, workers=0).loss < 1


def test_an_agent_from_python_gets_its_key_back(server):
    def answer(text, config):
        return "billing" if config.params["n"] else "other"

    params = {"n": 0, "api_key": LIVE}
    result = evaltune.optimize(
        answer, cases=tickets(24), metrics="equality", params=params, axes={"params.n": [0, 1]}, workers=0
    )
    assert result.config.params["api_key"] == LIVE and not leaks(LIVE, server)


@pytest.mark.parametrize(
    ("name", "value", "in_suite"),
    [
        ("DEFAULT_ROUTING_KEY", "technical_support", True),
        ("DEFAULT_ROUTING_KEY", "technical_support", False),
        ("DB_PASSWORD", "administrator", False),
        ("DEMO_API_KEY", "demo-4471-9920-abcd", True),
    ],
)
def test_hiding_secrets_changes_no_score(server, monkeypatch, name, value, in_suite):
    monkeypatch.setenv(name, value)
    server.handler = lambda request: value
    metric = {"metric": "equality"} if in_suite else {"metric": "regex", "pattern": r"^\w+$"}
    cases = [{"input": "Which?", "ground_truth": value if in_suite else "any"}]
    assert evaluate(server.url, cases, metrics=[{"type": "standard"} | metric]).loss == 0


@pytest.mark.parametrize(
    "line",
    [
        "DEFAULT_ROUTING_KEY=technical_support",
        "STOP_TOKEN=<|endoftext|>",
        "MAX_TOKENS=100000000",
        "PWD=/home/ann/shop2",
        "GOOGLE_APPLICATION_CREDENTIALS=/etc/gcp/key.json",
        "PASSWORD_FILE=/run/secrets/db",
        "FIRST_PASS=draft",
        "FIRST_PASS=prompts/draft.txt",
        "AUTH_URL=https://id.test/v2",
        "TOKENIZER=cl100k_base",
    ],
)
def test_a_setting_is_no_credential(line):
    assert not is_credential(*line.split("="))


def test_a_change_of_key_changes_no_hash(server, monkeypatch):
    def masked(key, top_k):
        monkeypatch.setenv("HOOK_TOKEN", key)
        params = {"a": "https://h.test/${HOOK_TOKEN}/x", "access_token": f"{key}1", "top_k_key": top_k}
        target = {"command": f"python app.py --api-key {key}2", "deploy": f"https://ann:{key}3@h.test/?key={key}4"}
        file = AgentFile.read(project(server.url, top={"params": params, "target": target}))
        return file.without_secrets(file.spec.model_dump(mode="json"))

    assert masked(LIVE, "few_docs") == masked(LIVE[::-1], "few_docs") != masked(LIVE, "many_docs")


def test_code_loses_only_its_keys_and_in_linear_time():
    code = 'f(api_key=args.key2, url=f"http://{host}:{port}/@me?key={key}", voice="sk-SK-ViktoriaNeural")'
    assert without_credentials(code) == code
    assert without_credentials(f"'sk-{LIVE}', 'mysql://a:b@c'") == "'', 'mysql://a:@c'"
    started = time.process_time()
    for unit in ("sk-", "://a:", "?key=", "eyJ", "a:", "PRIVATE KEY-----"):
        without_credentials(unit * 20_000 + "@")
    assert time.process_time() - started < 2


def test_files_that_are_moved_during_a_run_change_nothing(server):
    Path("prompt.md").write_text("${total} " + FIRST_DRAFT)
    Path("schema.json").write_text('{"type": "string"}')

    def moving(request):
        for name in ("prompt.md", "schema.json"):
            Path(name).unlink(missing_ok=True)
        return json.dumps(router(request)) if request.role == "agent" else router(request)

    server.handler = moving
    top = {"instructions": {"file": "prompt.md"}, "response_format": "schema.json"}
    result = evaltune.optimize(project(server.url, 24, top=top, **SHORT), workers=0)
    assert server.of_role("applier") and (result.folder / "prompt.md").read_text().startswith("${total} ")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("many.csv", "input\n{}"),
        ("many.jsonl", '{{"input": "a"}}\n'),
        ("many.json", '{{"input": "a"}},'),
        ("many.yaml", "- input: a\n"),
    ],
)
def test_too_many_cases_are_refused_quickly(server, name, text):
    many = text.format("a\n" * 1_000_001) if name == "many.csv" else text.format() * 1_000_001
    Path(name).write_text(f"[{many[:-1]}]" if name == "many.json" else many)
    path = project(server.url, top={"test_cases_file": name})
    started = time.process_time()
    with pytest.raises(InputError, match="more cases than the limit"):
        evaltune.evaluate(path, workers=0)
    assert time.process_time() - started < 5


@pytest.mark.parametrize(
    ("config", "blamed"),
    [
        ({"execution": {"llm_timout": 3}}, "execution.llm_timout"),
        ({"execution": {"llm_timeout": "soon"}}, "execution.llm_timeout"),
        ({"providers": {"main": {"provider": "anthropic", "top_q": 1}}}, "providers.main.top_q"),
        ({"providers": {"anthropic": {"api_version": "${UNSET}"}}}, "providers.anthropic.api_version"),
        ({"mcp_servers": [{"name": "a", "description": "b", "comand": "c"}]}, "mcp_servers[0].comand"),
    ],
)
def test_a_mistake_in_config_yaml_is_blamed_on_it(server, config, blamed):
    Path("config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(InputError, match=re.escape(f"config.yaml: {blamed}: ")):
        evaluate(server.url)


def test_a_mistake_in_the_agent_file_is_not_blamed_on_config_yaml(server):
    Path("config.yaml").write_text("execution: {llm_timeout: 3}")
    with pytest.raises(InputError, match=r"^agent\.yaml: execution\.llm_timeout"):
        evaluate(server.url, execution={"llm_timeout": "soon"})
