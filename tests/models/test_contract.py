"""What must hold on every provider, against servers that refuse what the real ones refuse."""

import json

import pytest
from jsonschema import Draft202012Validator

import evaltune
from evaltune.errors import EvaltuneError, RunStoppedError
from evaltune.gateway.accounts import Accounts
from tests.support.providers import Fail, Say
from tests.support.providers.accounts import ACCOUNTS
from tests.support.providers.harbour import (
    PIERS,
    TEXT,
    THINKING,
    WITH_TOOLS,
    except_in_oslo,
    leaks,
    record,
    right,
    town_of,
    use_tools,
)
from tests.support.server import CUT


@pytest.fixture
def reservations(monkeypatch):
    """The gateway makes one for each attempt of its own, so a request beyond them is an SDK's."""

    async def reserve(*arguments, **options):
        made.append(await original(*arguments, **options))
        return made[-1]

    made, original = [], Accounts.reserve
    monkeypatch.setattr(Accounts, "reserve", reserve)
    return made


@pytest.fixture(params=ACCOUNTS)
def harbour(request, at):
    return at(request.param)


def test_a_tool_loop_sends_the_thinking_back_and_scores_only_the_answer(harbour):
    result = harbour.evaluate(use_tools, tools=WITH_TOOLS)
    assert (result.loss, result.failures, len(harbour.server.answered)) == (0, {}, 9), harbour.server.refused
    assert not result.billing_warnings
    for request in harbour.server.answered:
        assert request.system == "Name the pier."
        assert request.tools["find_pier"]["required"] == ["town"]


# A schema, and an answer that keeps to it for each pier.
FORMATS = {
    "bounds and an optional key": (
        record(pier=TEXT | {"minLength": 2}, gates={"type": "array", "items": TEXT, "uniqueItems": True, "minItems": 2})
        | {"required": ["pier"]},
        lambda pier: {"pier": pier, "gates": ["A", "B"]},
    ),
    "a map": (record(piers={"type": "object", "additionalProperties": TEXT}), lambda pier: {"piers": {pier: "open"}}),
    "a list with $defs": (
        {"type": "array", "items": {"$ref": "#/$defs/stop"}, "$defs": {"stop": record(pier=TEXT)}},
        lambda pier: [{"pier": pier}],
    ),
    "oneOf beside type": (
        record(to={"type": "object", "oneOf": [record(pier=TEXT), record(dock=TEXT)]}),
        lambda pier: {"to": {"pier": pier}},
    ),
}


def constrained(request, value):
    """As a provider would: an answer that the schema on the wire forbids cannot be given."""
    value = value if isinstance(value, dict) else {"answer": value}
    if request.schema is None:
        return json.dumps(value) if '"properties"' in request.text else "I was shown no schema."
    return json.dumps(value) if Draft202012Validator(request.schema).is_valid(value) else "{}"


@pytest.mark.parametrize(("schema", "answer"), FORMATS.values(), ids=FORMATS)
def test_structured_output(harbour, schema, answer):
    def behaviour(request):
        return Say(constrained(request, answer(PIERS[town_of(request)])), 'Perhaps {"pier": "Pier 9"}?')

    result = harbour.evaluate(behaviour, response_format=schema, truth=lambda pier: json.dumps(answer(pier)))
    assert (result.loss, result.failures) == (0, {}), harbour.server.refused
    enforced = all(request.schema for request in harbour.server.answered)
    assert ["cannot enforce" in warning for warning in result.billing_warnings] == ([] if enforced else [True])


def test_a_label_is_enforced_and_comes_back_in_the_schemas_spelling(harbour):
    labels = {"type": "string", "enum": list(PIERS.values())}
    result = harbour.evaluate(
        lambda r: constrained(r, PIERS[town_of(r)]).replace("Pier", "PIER"), response_format=labels
    )
    assert (result.loss, result.failures) == (0, {}), harbour.server.refused
    # DeepSeek alone takes no schema.
    assert all(request.schema for request in harbour.server.answered) == (harbour.account.served_by != "deepseek")


def test_tools_and_structured_output_together(harbour):
    def behaviour(request):
        return use_tools(request, lambda pier: constrained(request, {"pier": pier}))

    settings = {"response_format": record(pier=TEXT), "truth": lambda pier: json.dumps({"pier": pier})}
    result = harbour.evaluate(behaviour, tools=WITH_TOOLS, **settings)
    assert (result.loss, result.failures) == (0, {}), harbour.server.refused


def test_thinking_that_is_cut_off_is_paid_for_and_is_no_answer(harbour):
    result = harbour.evaluate(except_in_oslo(Say("Pier 7", "Pier 7, surely. " * 500)), model={"max_tokens": 50})
    assert (result.loss, list(result.failures)) == (pytest.approx(1 / 3), ["empty"])
    assert "max_tokens" in result.failures["empty"]["example"]
    assert [request.limit for request in harbour.server.answered] == [50] * 3


def test_a_refusal_is_paid_for_once_and_scores_zero(harbour):
    result = harbour.evaluate(except_in_oslo(Say("Pier 7", stop="refusal")))
    assert (result.loss, list(result.failures)) == (pytest.approx(1 / 3), ["refusal"])
    assert len(harbour.server.answered) == 3


def test_the_bill_has_cache_writes_cache_reads_and_thinking(harbour):
    long = {"inline": "Name the pier. " * 400}
    result = harbour.evaluate(lambda r: Say(right(r).text, THINKING * 40, written=0.3, cached=0.5), instructions=long)
    assert (result.loss, result.usd > 0, harbour.server.usage[2] > 2000) == (0, True, True)


def test_the_cap_holds_when_every_call_costs_all_that_it_can(harbour):
    harbour.server.handler = lambda request: Say("Pier 3" + " " * 9000, "Hm. " * 150, written=1)
    cap = 12 * harbour.traits.usd((0, 100, 0, 200))
    cases = [{"input": f"To berth {number}", "ground_truth": "Pier 3"} for number in range(60)]
    with pytest.raises(EvaltuneError, match="max_usd"):
        evaltune.evaluate(harbour.write(cases=cases, model={"max_tokens": 200}, budget={"max_usd": cap}), workers=0)
    assert 0 < harbour.server.usd <= cap


@pytest.mark.parametrize("failure", [Fail(429, retry_after=0.01), Fail(500), Fail(503)], ids=lambda fail: fail.status)
def test_a_passing_failure_is_retried_by_the_gateway_and_never_by_the_sdk(harbour, reservations, failure):
    server = harbour.server

    def behaviour(request):
        failed = [each for each in server.requests if each.status == failure.status]
        return failure if town_of(request) == "Oslo" and len(failed) < 2 else right(request)

    result = harbour.evaluate(behaviour)
    assert (result.loss, result.failures, len(server.answered)) == (0, {}, 3)
    assert len(reservations) == len(server.requests) - len(server.refused) == 5


def test_a_connection_that_broke_is_counted_as_paid(harbour, reservations):
    server, cut = harbour.server, []

    def behaviour(request):
        if town_of(request) == "Oslo" and not cut:
            cut.append(request)
            return CUT
        return right(request)

    server.handler = behaviour
    result = evaltune.evaluate(harbour.write(), workers=0)
    assert (result.loss, result.usd > server.usd) == (0, True)
    assert len(reservations) == len(server.requests) - len(server.refused) == 4


@pytest.mark.parametrize(
    ("failure", "advice"),
    [(Fail(429, lasting=True), "limit was reached|quota"), (Fail(401), "key|credentials"), (Fail(404), "Check `name`")],
    ids=["lasting 429", "wrong key", "wrong model"],
)
def test_what_no_wait_will_lift_stops_at_once_and_scores_nothing(harbour, failure, advice):
    server = harbour.server
    server.handler = lambda request: failure
    with pytest.raises(RunStoppedError, match=advice):
        evaltune.evaluate(harbour.write(), workers=0)
    assert len(server.requests) - len(server.refused) <= 3
    assert harbour.evaluate(right).loss == 0


def test_headers_and_extra_body_reach_the_provider_and_their_keys_reach_no_output(harbour, monkeypatch, capfd):
    secrets = ["gw-7Qx2Lp9Zr4Tk8Vb1", "tk-3Hn6Jd5Wc0Ys7Ma2", "ex-9Bf4Gu1Ke6Rz3Xo8"]
    monkeypatch.setenv("GATE_PASS", secrets[0])
    block = harbour.account.block
    at_google = block["provider"] in ("gemini", "vertex") and "gemini" in block["name"]
    field = "requestMetadata" if block["provider"] == "bedrock" else "labels" if at_google else "metadata"
    headers = {"x-team": "harbour", "x-gate": "${GATE_PASS}", "x-gate-token": secrets[1]}
    model, events = {"headers": headers, "extra_body": {field: {"access_token": secrets[2]}}}, []

    harbour.server.handler = except_in_oslo(Fail(400, f"Not for {' or '.join(secrets)}."))
    result = evaltune.evaluate(harbour.write(model=model), workers=0, on_event=events.append)

    assert (result.loss, list(result.failures)) == (pytest.approx(1 / 3), ["rejected"]), harbour.server.refused
    for request in harbour.server.requests:
        sent = [*(request.headers[name] for name in headers), request.body[field]["access_token"]]
        assert sent == ["harbour", *secrets]
    assert not leaks(secrets, result, events, capfd.readouterr())


def test_a_long_answer_is_waited_for_in_one_request(harbour, reservations):
    """Anthropic's SDK refuses such a limit without a stream, unless it is given a time-out."""
    harbour.evaluate(right, model={"max_tokens": 60_000}, budget={"max_usd": 50})
    assert [(request.limit, request.stream) for request in harbour.server.answered] == [(60_000, False)] * 3
    assert len(reservations) == 3
