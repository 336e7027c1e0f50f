"""From a provider's reply to its bill. The dollars here are worked out from the listed rates."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evaltune.models.prices import Tariff
from evaltune.models.usage import metering
from tests.support.providers import Request, Say, chat, converse, gemini, messages, responses
from tests.support.providers.models import MODELS

SONNET, GPT = Tariff("anthropic", "claude-sonnet-5"), Tariff("openai", "gpt-5.6-terra")
FLASH, ROUTED = Tariff("google", "gemini-3-flash-preview"), Tariff("openrouter", "anthropic/claude-haiku-4.5")
TIERED = Tariff("google", "gemini-4-hydrogen")
APIS = [
    ("anthropic", messages, "anthropic", SONNET),
    ("chat", chat, "openai", GPT),
    ("chat", chat, "gemini", FLASH),
    ("responses", responses, "openai", GPT),
    ("gemini", gemini, "gemini", FLASH),
    ("bedrock", converse, "bedrock", Tariff("bedrock", "global.anthropic.claude-haiku-4-5-20251001-v1:0")),
]


def anthropic(fresh, output, **more):
    return {"input_tokens": fresh, "output_tokens": output, **more}


def openai(prompt, output, **more):
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": output, **more}}


def google(model="gemini-3-flash-preview", queries=(), **more):
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100, **more}
    candidates = [{"groundingMetadata": {"webSearchQueries": list(queries)}}]
    return {"usageMetadata": usage, "modelVersion": model, "candidates": candidates}


def searched(*actions):
    output = [{"type": "web_search_call", "action": {"type": action}} for action in actions]
    return {"usage": {"input_tokens": 1000, "output_tokens": 100}, "output": output}


def iterated(*others):
    return {"usage": anthropic(1000, 100, iterations=[anthropic(1000, 100, type="message"), *others])}


AUDIO = [{"modality": "AUDIO", "tokenCount": 400}]
AN_HOUR = {"cache_creation_input_tokens": 1000, "cache_creation": {"ephemeral_1h_input_tokens": 1000}}
ADVICE = anthropic(2000, 20, type="advisor_message", model="claude-opus-4-8")
FALLBACK = anthropic(1000, 100, type="fallback_message", model="claude-opus-4-8")
OWN_KEY = {"is_byok": True, "cost_details": {"upstream_inference_cost": 0.004}}
# The tariff, the flavor, the reply, its buckets, and its price in millionths of a dollar.
BILLS = {
    "an advisor": (SONNET, "anthropic", iterated(ADVICE), (3000, 0, 0, 120), 3000 + 10_500),
    "a compaction": (SONNET, "anthropic", iterated(anthropic(5000, 50, type="compaction")), (6000, 0, 0, 150), 13_500),
    "a fallback": (SONNET, "anthropic", iterated(FALLBACK), (2000, 0, 0, 200), 3000 + 7500),
    "an hour's cache": (SONNET, "anthropic", {"usage": anthropic(0, 100, **AN_HOUR)}, (0, 1000, 0, 100), 5000),
    "Anthropic's searches": (
        SONNET,
        "anthropic",
        {"usage": anthropic(1000, 100, server_tool_use={"web_search_requests": 2})},
        (1000, 0, 0, 100),
        23_000,
    ),
    "OpenAI's searches": (GPT, "responses", searched("search", "open_page", "search"), (1000, 0, 0, 100), 23_200),
    "the flex tier": (GPT, "responses", searched() | {"service_tier": "flex"}, (1000, 0, 0, 100), 1600),
    "thinking only in the total": (FLASH, "chat", openai(1000, 100, total_tokens=1600), (1000, 0, 0, 600), 2300),
    "a proxy's cache write": (SONNET, "chat", openai(1000, 0, cache_creation_input_tokens=800), (200, 800, 0, 0), 2400),
    "a prompt counted without its cache": (
        SONNET,
        "chat",
        openai(10, 5, total_tokens=1015, prompt_tokens_details={"cached_tokens": 1000}),
        (10, 0, 1000, 5),
        270,
    ),
    "null details": (
        GPT,
        "chat",
        openai(1000.0, 100, total_tokens=None, prompt_tokens_details=None),
        (1000, 0, 0, 100),
        3200,
    ),
    "OpenRouter's cost": (ROUTED, "chat", openai(1000, 100, cost=0.0215, is_byok=False), (1000, 0, 0, 100), 21_500),
    "a free route": (ROUTED, "chat", openai(1000, 100, cost=0, is_byok=False), (1000, 0, 0, 100), 0),
    "the user's own key": (ROUTED, "chat", openai(1000, 100, cost=0.0002, **OWN_KEY), (1000, 0, 0, 100), 4200),
    "only the fee is stated": (ROUTED, "chat", openai(1000, 100, cost=0, is_byok=True), (1000, 0, 0, 100), 1500),
    "a cost in unknown units": (ROUTED, "chat", openai(1000, 100, cost=12), (1000, 0, 0, 100), 1500),
    "Gemini's audio": (FLASH, "gemini", google(promptTokensDetails=AUDIO), (1000, 0, 0, 100), 1000),
    "Gemini's flex tier": (TIERED, "gemini", google(serviceTier="flex"), (1000, 0, 0, 100), 1125),
    "Vertex's priority tier": (TIERED, "gemini", google(trafficType="ON_DEMAND_PRIORITY"), (1000, 0, 0, 100), 4050),
    "Gemini 3 bills each query": (FLASH, "gemini", google(queries=["a", "b", "a", ""]), (1000, 0, 0, 100), 28_800),
    "Gemini 2 bills the prompt": (
        Tariff("google", "gemini-2.5-flash"),
        "gemini",
        google("gemini-2.5-flash", ["a", "b"]),
        (1000, 0, 0, 100),
        35_550,
    ),
    "audio that may have been cached": (
        FLASH,
        "gemini",
        google(promptTokensDetails=AUDIO, cachedContentTokenCount=500),
        (500, 0, 500, 100),
        1000,
    ),
}


@pytest.mark.parametrize(("tariff", "flavor", "reply", "buckets", "millionths"), BILLS.values(), ids=BILLS)
def test_a_reply_is_billed_as_its_provider_bills_it(tariff, flavor, reply, buckets, millionths):
    bill = tariff.bill_for(json.loads(json.dumps(metering(reply, flavor))))
    assert (bill.calls, bill.usage, bill.usd * 1e6) == (1, buckets, pytest.approx(millionths))


@pytest.mark.parametrize("reply", [{}, {"usage": None}, {"usage": []}, openai(0, 0), openai(5, None), openai(-1, 3)])
def test_a_reply_without_a_count_is_unmetered(reply):
    assert metering(reply, "chat") == {}


def rendered(api, provider, usage, thinking=0):
    return api.reply(Request(provider, "", "", {}, {}), Say("Pier 3", "x" * 4 * thinking, usage=usage))


COUNT = st.integers(0, 40_000)


@given(st.sampled_from(APIS), st.tuples(COUNT, COUNT, COUNT, st.integers(1, 40_000)), COUNT)
def test_each_token_lands_in_one_bucket_at_its_price(served, usage, thinking):
    flavor, api, provider, tariff = served
    prices = next(model for name, model in MODELS.items() if name in tariff.model)
    usage = usage if prices.cache_write else (usage[0], 0, *usage[2:])
    bill = tariff.bill_for(metering(rendered(api, provider, usage, thinking), flavor))
    assert (bill.usage, bill.usd) == (usage, pytest.approx(prices.usd(usage)))


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


SAMPLES = [row[:3] for row in BILLS.values()]
SAMPLES += [(tariff, flavor, rendered(api, provider, (9, 8, 7, 6))) for flavor, api, provider, tariff in APIS]
ODD = st.sampled_from([None, True, "", "7", [], [None], [[]], {}, {"type": []}, 10**400]) | st.integers() | st.floats()


@given(st.data())
def test_no_odd_field_loses_a_reply_that_was_paid_for(data):
    for tariff, flavor, sample in SAMPLES:
        reply = json.loads(json.dumps(sample))
        holder, key = data.draw(st.sampled_from(list(places(reply))))
        holder[key] = data.draw(ODD)
        if found := metering(reply, flavor):
            bill = tariff.bill_for(json.loads(json.dumps(found, allow_nan=False)))
            assert all(type(count) is int and count >= 0 for count in bill.usage)
            assert bill.tokens > 0
            assert 0 <= bill.usd < math.inf and 0 <= bill.list_usd < math.inf
