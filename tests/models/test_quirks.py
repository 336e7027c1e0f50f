"""Where one provider or model differs from the others."""

import json
from pathlib import Path

import pytest
from aiohttp import web

import evaltune
from evaltune.errors import EvaltuneError, InputError, RunStoppedError
from evaltune.models import providers
from evaltune.models.catalog import Catalog
from evaltune.models.chat import Prompt
from evaltune.models.clients.openai_sdk import OWN_URLS
from evaltune.spec.agent_file import AgentFile
from tests.support.providers import KEY, Fail, Say
from tests.support.providers.harbour import (
    PIERS,
    TEXT,
    WITH_TOOLS,
    record,
    right,
    use_tools,
)
from tests.support.providers.models import Model

HEAT = {"axes": {"numeric": [{"path": "model.temperature", "type": "float", "range": [0, 1]}]}}
MANY = [{"input": f"Ferry {number} to Oslo", "ground_truth": "Pier 7"} for number in range(60)]


@pytest.fixture
def openai(at, monkeypatch):
    """OpenAI itself, as a block without an `endpoint` finds it."""
    harbour = at("openai-chat")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setitem(OWN_URLS, "openai", harbour.server.endpoint("openai"))
    harbour.defaults = {"endpoint": None}
    return harbour


def apis(harbour):
    return {request.api for request in harbour.server.answered}


def test_openai_is_spoken_to_with_responses_and_stores_nothing(openai):
    assert openai.evaluate(use_tools, tools=WITH_TOOLS, model={"name": "gpt-5.6-terra"}).loss == 0
    assert (apis(openai), openai.server.refused) == ({"responses"}, [])
    assert {request.body["store"] for request in openai.server.requests} == {False}


@pytest.mark.parametrize("setting", [{"max_tokens": 5}, {"extra_body": {"seed": 7}}], ids=str)
def test_what_only_chat_completions_takes_goes_there(openai, setting):
    assert openai.evaluate(lambda request: right(request).text, model={"name": "gpt-4o-mini"} | setting).loss == 0
    assert apis(openai) == {"chat"}


@pytest.mark.parametrize("account", ["openai-chat", "azure_openai"])
def test_a_model_that_wants_responses_for_tools_gets_them_whatever_its_name(at, account):
    harbour = at(account)
    harbour.server.models["helpdesk"] = "gpt-5.6-terra"
    assert harbour.evaluate(use_tools, tools=WITH_TOOLS, model={"name": "helpdesk"}).loss == 0
    assert apis(harbour) == {"responses"}


def test_a_written_api_is_kept_and_its_refusal_names_the_fix(at):
    harbour = at("openai-chat")
    with pytest.raises(EvaltuneError, match="api: responses"):
        harbour.evaluate(use_tools, tools=WITH_TOOLS, model={"name": "gpt-5.6-terra", "api": "chat"})
    assert harbour.server.usd == 0


@pytest.mark.parametrize(
    ("account", "runs"),
    [("azure_openai", "gpt-5-mini"), ("anthropic", "claude-sonnet-5"), ("bedrock", "claude-sonnet-5")],
)
def test_a_refused_default_is_dropped_once_and_in_silence(at, account, runs):
    harbour = at(account)
    harbour.server.models["helpdesk"] = runs
    result = harbour.evaluate(right, model={"name": "helpdesk"}, cases=MANY)
    assert (result.loss, result.calls, result.billing_warnings) == (0, 60, [])
    assert 0 < len(harbour.server.refused) <= 16


def test_a_written_temperature_that_is_refused_stops_with_the_fix(at):
    harbour = at("azure_openai")
    with pytest.raises(EvaltuneError, match=r"refuses this temperature.*model\.effort"):
        harbour.evaluate(right, model={"temperature": 0.5})
    assert harbour.server.usd == 0


def test_a_temperature_that_was_carried_over_to_a_reasoning_model_is_dropped_with_a_warning(openai):
    result = openai.evaluate(right, model={"name": "gpt-5.6-terra", "temperature": 0.5})
    assert (result.loss, ["refuses temperature" in warning for warning in result.billing_warnings]) == (0, [True])


@pytest.mark.parametrize("name", ["gpt-5-chat-latest", "gpt-5.1", "o1-like"])
def test_a_name_that_only_looks_like_a_reasoning_model_can_have_its_temperature_tuned(openai, name):
    openai.server.models[name], openai.server.handler = "gpt-4o", lambda request: "Pier 7"
    path = openai.write(
        model={"name": name}, cases=MANY, search=HEAT | {"max_cycles": 1, "numeric_phase": {"max_trials": 2}}
    )
    evaltune.optimize(path, workers=0)
    temperatures = {request.temperature for request in openai.server.answered}
    assert len(temperatures) > 1 and None not in temperatures


def test_a_tuned_temperature_is_never_dropped(openai):
    openai.server.handler = right
    with pytest.raises(EvaltuneError, match="refuses this temperature"):
        evaltune.optimize(openai.write(model={"name": "gpt-5.6-terra"}, cases=MANY, search=HEAT), workers=0)
    assert openai.server.usd == 0


def test_a_default_limit_above_the_models_own_is_lowered(at):
    harbour = at("openai-chat")
    harbour.server.models["small"] = Model(1, 1, max_output=512)
    assert harbour.evaluate(right, model={"name": "small"}).loss == 0
    assert all(256 <= request.limit <= 512 for request in harbour.server.answered)


def test_a_model_without_a_system_role_gets_its_instructions_in_the_message(at):
    harbour = at("self-hosted")
    refusal = Fail(400, "System role not supported")
    assert harbour.evaluate(lambda request: refusal if request.system else right(request)).loss == 0
    assert all(request.input.startswith("Name the pier.\n\nTo ") for request in harbour.server.answered)


@pytest.mark.parametrize(
    ("account", "where"),
    [
        ("anthropic", lambda body: body["output_config"]["effort"]),
        ("openai-chat", lambda body: body["reasoning_effort"]),
        ("openai-responses", lambda body: body["reasoning"]["effort"]),
        ("openrouter", lambda body: body["reasoning"]["effort"]),
        ("vertex", lambda body: [*body["generationConfig"]["thinkingConfig"].values()][-1].lower()),
    ],
)
def test_effort_goes_where_each_provider_reads_it(at, account, where):
    harbour = at(account)
    harbour.evaluate(right, model={"effort": "low"})
    assert {where(request.body) for request in harbour.server.answered} == {"low"}


@pytest.mark.parametrize("account", ["gemini", "gemini-as-openai"])
def test_geminis_passing_429_speaks_of_a_quota_and_is_waited_for(at, account):
    harbour = at(account)
    busy = [Fail(429, retry_after=0.01)] * 3
    assert harbour.evaluate(lambda request: busy.pop() if busy else right(request)).loss == 0


def test_a_key_without_a_workspace_is_the_accounts_fault_and_a_header_from_dotenv_mends_it(at):
    def behaviour(request):
        refusal = Fail(400, "This key needs the anthropic-workspace-id header.")
        return right(request) if request.headers.get("anthropic-workspace-id") == "wrkspc_1" else refusal

    harbour = at("anthropic")
    with pytest.raises(RunStoppedError, match="anthropic-workspace-id under `headers`"):
        harbour.evaluate(behaviour)
    Path(".env").write_text("WORKSPACE=wrkspc_1")
    harbour.server.handler = behaviour
    path = harbour.write(model={"headers": {"anthropic-workspace-id": "${WORKSPACE}"}})
    assert evaltune.evaluate(path, workers=0).loss == 0


def test_a_failure_that_openrouter_reports_with_200_is_asked_again(at):
    harbour, failures = at("openrouter"), [Fail(200)]
    result = harbour.evaluate(lambda request: failures.pop() if failures else right(request))
    assert (result.loss, result.failures, len(harbour.server.requests)) == (0, {}, 4)


def test_such_a_failure_is_paid_for_if_it_reports_tokens(at):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "cost": 0.25, "is_byok": False}
    choice = {"message": {"content": "Pier"}, "finish_reason": "error"}
    harbour, failures = at("openrouter"), [web.json_response({"choices": [choice], "usage": usage})]
    harbour.server.handler = lambda request: failures.pop() if failures else right(request)
    result = evaltune.evaluate(harbour.write(), workers=0)
    assert (result.loss, result.usd) == (0, pytest.approx(harbour.server.usd + 0.25))


@pytest.mark.parametrize(
    ("written", "answer"),
    [
        ("<think>Oslo? No.</think>Bergen", "Bergen"),
        ("\n<thinking>Oslo?</thinking>\n<think>No.</think>\n\nBergen", "Bergen"),
        ("Oslo? No.</think>\nBergen", "Bergen"),
        ("Put it between <think> and </think>.", "Put it between <think> and </think>."),
    ],
)
def test_thinking_in_the_text_is_not_the_answer(at, written, answer):
    result = at("self-hosted").evaluate(lambda request: written, truth=lambda pier: answer)
    assert result.loss == 0


def test_enum_values_get_the_schemas_capitals_at_any_depth(at):
    schema = record(stops={"type": "array", "items": record(pier=TEXT | {"enum": list(PIERS.values())})})

    def stops(pier):
        return json.dumps({"stops": [{"pier": pier}]})

    result = at("anthropic").evaluate(lambda r: stops(right(r).text.lower()), response_format=schema, truth=stops)
    assert (result.loss, result.failures) == (0, {})


@pytest.mark.parametrize("name", ["gemini-2.5-flash", "anthropic/claude-haiku-4.5"])
def test_a_model_behind_openais_api_has_its_makers_price(at, name):
    harbour = at("self-hosted")
    assert harbour.evaluate(right, model={"name": name}, budget={"prices": {}}).usd > 0


def test_the_cap_holds_when_the_cache_is_written_for_an_hour(at):
    def reserved(ttl):
        extra = {"extra_body": {"cache_control": {"type": "ephemeral", "ttl": ttl}}, "max_tokens": 1}
        file = AgentFile.read(Path(harbour.write(model=extra)))
        model = Catalog(file).model(file.spec.model)
        worst = model.api.worst_case(model.api.encode(model.spec, Prompt("Name the pier. " * 9000, [])))
        return worst.usd / worst.usage.input * 1e6

    harbour = at("anthropic")
    # A fresh token costs 2.
    assert [reserved("5m"), reserved("1h")] == pytest.approx([2.5, 4], rel=1e-3)


@pytest.mark.parametrize(("account", "extra"), [("gemini", "google"), ("vertex", "google"), ("bedrock", "bedrock")])
def test_a_missing_extra_is_named_before_anything_is_sent(at, monkeypatch, account, extra):
    harbour = at(account)
    monkeypatch.setattr(providers, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=f"needs the '{extra}' extra.*--extra {extra}"):
        harbour.evaluate(right)
    assert not harbour.server.requests


@pytest.mark.parametrize(
    ("account", "advice"),
    [("gemini", "GEMINI_API_KEY"), ("azure_openai", "AZURE_OPENAI_API_KEY"), ("bedrock", "No AWS credentials")],
)
def test_missing_credentials_are_named(at, monkeypatch, tmp_path, account, advice):
    harbour = at(account)
    for variable in harbour.account.environment(harbour.server, tmp_path):
        monkeypatch.delenv(variable)
    with pytest.raises(InputError, match=advice):
        harbour.evaluate(right)
    assert not harbour.server.requests


@pytest.mark.parametrize("account", ["bedrock", "vertex", "vertex-claude", "gemini"])
def test_credentials_can_stand_in_dotenv(at, monkeypatch, tmp_path, account):
    harbour = at(account)
    variables = harbour.account.environment(harbour.server, tmp_path)
    for variable in variables:
        monkeypatch.delenv(variable)
    Path(".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    assert harbour.evaluate(right).loss == 0


@pytest.mark.parametrize("account", ["bedrock", "vertex", "vertex-claude"])
def test_a_cloud_also_takes_a_key(at, monkeypatch, account):
    harbour = at(account)
    for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "GOOGLE_APPLICATION_CREDENTIALS"):
        monkeypatch.delenv(variable, raising=False)
    assert harbour.evaluate(right, model={"api_key": KEY}).loss == 0


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"extra_body": {"max_completion_tokens": 9}}, "Use `max_tokens`"),
        ({"extra_body": {"generationConfig": {"candidateCount": 4}}}, "billed beyond"),
        ({"extra_body": {"models": ["other"]}}, "price was not reserved"),
        ({"extra_body": {"speed": "fast"}}, r"no price is known for .* with extra_body\.speed"),
        ({"headers": {"x-team: harbour": ""}}, "`Name: value`"),
        ({"headers": {"x-team": "a\nb"}}, "line end"),
        ({"api": "responses"}, "has no `api: responses`"),
    ],
)
def test_a_block_that_could_pass_the_cap_or_cannot_be_sent_is_refused(at, model, cause):
    harbour = at("anthropic")
    with pytest.raises(InputError, match=cause):
        harbour.evaluate(right, model=model)
    assert not harbour.server.requests


@pytest.mark.parametrize("account", ["openrouter", "gemini"])
def test_embeddings_come_from_the_agents_provider(at, account):
    def behaviour(request):
        (search,) = request.tools
        return request.results[0] if request.results else Say(tools=[(search, {"query": "Where do ferries leave?"})])

    harbour = at(account)
    harbour.server.models["gemini-embedding-001"] = Model(0.15, 0)
    Path("timetable.md").write_text("All ferries leave from the quay.")
    tool = {"type": "vectorstore", "name": "timetable", "description": "The timetable.", "source": "timetable.md"}
    contains = [{"type": "standard", "metric": "contains"}]
    assert harbour.evaluate(behaviour, tools=[tool], metrics=contains, truth=lambda pier: "quay").loss == 0
    assert "embeddings" in apis(harbour)
