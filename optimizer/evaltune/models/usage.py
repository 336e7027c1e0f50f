"""What a provider's reply says that it used, read with the extractors of genai-prices."""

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
_PRICE_CONTEXT = ("service_tier", "speed")
_STANDARD = (None, "default", "standard", "auto")


def metering(reply: Mapping[str, Any], flavor: Flavor) -> dict[str, Any]:
    """What a stored reply keeps for `Tariff.bill_for`. Empty if the reply reports no tokens.

    `usage` holds the four buckets. `counts` and `context` are there only if they can change the price.
    """
    try:
        counts = {name: count for name, count in vars(_extractor(flavor).extract(reply)[1]).items() if count}
    except (ValueError, TypeError):
        return {}
    reported = reply.get("usage") or {}
    prompt, output = counts.get("input_tokens", 0), counts.get("output_tokens", 0)
    if flavor != "embeddings":
        # Some servers that imitate OpenAI show thinking only in the total.
        output = max(output, (reported.get("total_tokens") or 0) - prompt)
    written, read = counts.get("cache_write_tokens", 0), counts.get("cache_read_tokens", 0)
    usage = Usage(max(0, prompt - written - read), written, read, output)
    apart = {name: count for name, count in counts.items() if any(word in name for word in _PRICED_APART)}
    found = {"usage": list(usage), "counts": apart, "context": price_context(reply) | price_context(reported)}
    return {key: value for key, value in found.items() if value} if any(usage) else {}


def price_context(body: Mapping[str, Any]) -> dict[str, str]:
    """The tier that a request asks for, or that a reply was served in."""
    return {key: str(body[key]) for key in _PRICE_CONTEXT if body.get(key) not in _STANDARD}


@cache
def _extractor(flavor: Flavor) -> Any:
    from genai_prices.data_snapshot import get_snapshot

    provider_id, api_flavor = _EXTRACTORS[flavor]
    provider = next(provider for provider in get_snapshot().providers if provider.id == provider_id)
    return next(extractor for extractor in provider.extractors or () if extractor.api_flavor == api_flavor)
