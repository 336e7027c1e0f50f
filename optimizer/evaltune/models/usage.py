"""What a provider's reply says that it used, read with the extractors of genai-prices."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal

from evaltune.models.calls import Usage

Flavor = Literal["anthropic", "chat", "responses", "embeddings", "gemini", "bedrock"]

_EXTRACTORS: dict[Flavor, tuple[str, str]] = {
    "anthropic": ("anthropic", "default"),
    "chat": ("openai", "chat"),
    "responses": ("openai", "responses"),
    "embeddings": ("openai", "embeddings"),
    "gemini": ("google", "default"),
    "bedrock": ("aws", "default"),
}
# Counts beside the four buckets that have a price of their own.
_PRICED_APART = ("1h", "audio", "image", "video", "searches")
_PRICE_CONTEXT = {
    "service_tier": "service_tier",
    "serviceTier": "service_tier",
    "trafficType": "service_tier",
    "speed": "speed",
}
_STANDARD = ("", "default", "standard", "auto", "on_demand", "unspecified")
# Where LiteLLM's proxy, DeepSeek and Moonshot report their caches.
_CACHE_ALIASES = {
    "cache_write_tokens": ("cache_creation_input_tokens",),
    "cache_read_tokens": ("cache_read_input_tokens", "prompt_cache_hit_tokens", "cached_tokens"),
}
_BILLED_BY_PROMPT = re.compile(r"gemini-[12]\b")
# Beyond this a count is garbage, and a float no longer holds it.
_LARGEST = 2**53


def metering(reply: Mapping[str, Any], flavor: Flavor) -> dict[str, Any]:
    """What a stored reply keeps for `Tariff.bill_for`. Empty if the reply reports no tokens.

    `usage` holds the four buckets. The other keys are there only if they change the price: `counts` and `context`
    by genai-prices' names, `usd` if the provider states its own bill, and `others` for other models that took part.
    """
    reported = _mapping(reply.get("usageMetadata" if flavor == "gemini" else "usage"))
    counts = _counts(reply, flavor)
    if not counts:
        return {}
    others: list[dict[str, Any]] = []
    if flavor == "anthropic":
        counts, others = _by_iteration(counts, reported)
    elif flavor in ("chat", "responses"):
        _complete(counts, reported)
    counts.update(_searches(reply))
    found = _buckets(counts) | {"context": price_context(reply) | price_context(reported), "others": others}
    found = {key: value for key, value in found.items() if value}
    return found if (usd := _stated_usd(reported)) is None else found | {"usd": usd}


def price_context(body: Mapping[str, Any]) -> dict[str, str]:
    """The tier that a request asks for, or that a reply was served in."""
    tiers = {name: body[key].lower() for key, name in _PRICE_CONTEXT.items() if isinstance(body.get(key), str)}
    return {name: tier.removeprefix("on_demand_") for name, tier in tiers.items() if tier not in _STANDARD}


def _counts(reply: Mapping[str, Any], flavor: Flavor) -> Counter[str]:
    """Here `input_tokens` includes the cached ones. Empty if there are no tokens."""
    try:
        extracted = vars(_extractor(flavor).extract(reply)[1])
    except (ValueError, TypeError, AttributeError, ArithmeticError):
        return Counter()
    counts = +Counter({name: int(_number(count)) for name, count in extracted.items()})
    return counts if counts["input_tokens"] or counts["output_tokens"] else Counter()


def _buckets(counts: Counter[str]) -> dict[str, Any]:
    written, read = counts["cache_write_tokens"], counts["cache_read_tokens"]
    usage = Usage(max(0, counts["input_tokens"] - written - read), written, read, counts["output_tokens"])
    apart = {name: count for name, count in counts.items() if count and any(word in name for word in _PRICED_APART)}
    return {"usage": list(usage)} | ({"counts": apart} if apart else {})


def _complete(counts: Counter[str], reported: Mapping[str, Any]) -> None:
    """Adds what servers that imitate OpenAI report in their own ways."""
    for name, aliases in _CACHE_ALIASES.items():
        counts[name] = counts[name] or max(int(_number(reported.get(alias))) for alias in aliases)
    cached = counts["cache_write_tokens"] + counts["cache_read_tokens"]
    if cached > counts["input_tokens"]:
        # Then the prompt was counted without them, as Anthropic does.
        counts["input_tokens"] += cached
    # Gemini and xAI show thinking only in the total.
    rest = int(_number(reported.get("total_tokens"))) - counts["input_tokens"]
    counts["output_tokens"] = max(counts["output_tokens"], rest)


def _by_iteration(total: Counter[str], reported: Mapping[str, Any]) -> tuple[Counter[str], list[dict[str, Any]]]:
    """Anthropic's totals leave out compactions, and the calls to an advisor, which has a price of its own."""
    own, others = Counter(web_searches=total["web_searches"]), []
    for iteration in _mappings(reported.get("iterations")):
        counts = _counts({"usage": iteration}, "anthropic")
        if counts and iteration.get("type") != "message" and isinstance(iteration.get("model"), str):
            others.append({"model": iteration["model"]} | _buckets(counts))
        else:
            own.update(counts)
    # After a fallback, the totals are those of the model that took over.
    fell_back = others and any(each.get("type") == "fallback_message" for each in _mappings(reported["iterations"]))
    return own if fell_back else own | total, others


def _searches(reply: Mapping[str, Any]) -> dict[str, int]:
    """The searches that OpenAI and Google charge for. Neither counts them in its usage."""
    calls = [(item.get("type"), _mapping(item.get("action")).get("type")) for item in _mappings(reply.get("output"))]
    stated = _mapping(_mapping(reply.get("tool_usage")).get("web_search")).get("num_requests")
    web = int(_number(stated)) or sum(
        call in (("web_search_call", "search"), ("web_search_call", None)) for call in calls
    )
    for candidate in _mappings(reply.get("candidates")):
        queries = _mapping(candidate.get("groundingMetadata")).get("webSearchQueries")
        asked = len({str(query) for query in queries if query}) if isinstance(queries, list) else 0
        web += min(asked, 1) if _BILLED_BY_PROMPT.search(str(reply.get("modelVersion"))) else asked
    return {"web_searches": web, "storage_searches": sum(kind == "file_search_call" for kind, _ in calls)}


def _stated_usd(reported: Mapping[str, Any]) -> float | None:
    """OpenRouter's own bill, which knows the route and the plugins. With the user's key it holds only the fee."""
    cost = reported.get("cost")
    if not reported.keys() & {"is_byok", "cost_details"} or not (cost == 0 or _number(cost)):
        return None
    if not reported.get("is_byok"):
        return float(_number(cost))
    upstream = _number(_mapping(reported.get("cost_details")).get("upstream_inference_cost"))
    return float(_number(cost) + upstream) if upstream else None


def _number(value: Any) -> float:
    return value if type(value) in (int, float) and 0 < value < _LARGEST else 0


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _mappings(value: Any) -> list[Mapping[str, Any]]:
    return [item for item in value if isinstance(item, Mapping)] if isinstance(value, list) else []


@cache
def _extractor(flavor: Flavor) -> Any:
    from genai_prices.data_snapshot import get_snapshot

    provider_id, api_flavor = _EXTRACTORS[flavor]
    provider = next(provider for provider in get_snapshot().providers if provider.id == provider_id)
    return next(extractor for extractor in provider.extractors or () if extractor.api_flavor == api_flavor)
