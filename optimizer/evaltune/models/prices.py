"""What tokens cost: the user's own prices, or else those of genai-prices."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from evaltune.models.calls import Bill, Usage
from evaltune.spec.schema.search import Price

# Where genai-prices has another name for a provider. With none, it goes by the model's name.
_PROVIDER_IDS = {"azure_openai": "azure", "bedrock": "aws", "": None}
_PROVIDER_IDS |= dict.fromkeys(("gemini", "vertex", "vertex_ai"), "google")
_SELF_HOSTED = ("local", "ollama", "ollama_chat")
_OLLAMA_CLOUD = re.compile(r":(.+-)?cloud$", re.IGNORECASE)
_OLLAMA_HOST = re.compile(r"https?://([\w-]+\.)*ollama\.com(?![\w.-])", re.IGNORECASE)
_SNAPSHOT = re.compile(r"([-@]\d{4}-?\d\d-?\d\d|[-:]latest)$")

# The counts that have a price of their own, such as audio tokens, and the service tier. Both by genai-prices' names.
Details = tuple[tuple[tuple[str, int], ...], tuple[tuple[str, str], ...]]


@dataclass(frozen=True)
class Tariff:
    provider: str
    model: str
    own: Price | None = None
    # The provider and model under which the price list has it, if those are others.
    listed: tuple[str, str] | None = None

    @property
    def known(self) -> bool:
        return self._usd(Usage(input=1)) is not None

    @property
    def is_free(self) -> bool:
        """Whether the user's own machine runs it, with no price given."""
        return self.provider in _SELF_HOSTED and not (self.own or self.listed or _OLLAMA_CLOUD.search(self.model))

    def as_listed(self, url: str | None) -> "Tariff":
        """For a model behind another's API: priced as that of the provider at `url`, or else as its maker's."""
        if self.provider in _SELF_HOSTED:
            # Ollama's cloud does not charge what a model's maker does.
            return replace(self, listed=(self.provider, self.model)) if _OLLAMA_HOST.match(url or "") else self
        from genai_prices.data_snapshot import get_snapshot

        hosts = (provider.id for provider in get_snapshot().providers if re.match(provider.api_pattern, url or ""))
        found = next((tariff for host in hosts if (tariff := Tariff(host, self.model)).known), None)
        found = found or tariff_named(self.model, {})
        return replace(self, listed=(found.provider, found.model)) if found else self

    def charges_for(self, key: str, value: str) -> bool:
        """Whether it knows the price of a dearer tier. The user's own price is taken to be that."""
        if self.own or self.provider in _SELF_HOSTED:
            return True
        return self.worst_case(1000, 1000, {key: value}).usd > self.worst_case(1000, 1000).usd

    def bill(self, usage: Usage, details: Details = ((), ())) -> Bill:
        usd = list_usd = self._usd(usage, details) or 0.0
        if usage.cache_read or usage.cache_write:
            uncached = tuple(count for count in details[0] if not count[0].startswith("cache_"))
            fresh = Usage(input=sum(usage) - usage.output, output=usage.output)
            list_usd = self._usd(fresh, (uncached, details[1])) or 0.0
        return Bill(1, usage, usd, list_usd)

    def bill_for(self, metering: Mapping[str, Any]) -> Bill:
        """For what `usage.metering` has read."""
        counts, context = metering.get("counts", {}), metering.get("context", {})
        bill = self.bill(Usage(*metering["usage"]), (tuple(counts.items()), tuple(context.items())))
        for other in metering.get("others", ()):
            listed = Tariff(self.provider, other["model"])
            bill = bill.plus((listed if listed.known else self).bill_for(other))._replace(calls=1)
        if (stated := metering.get("usd")) is not None:
            return bill._replace(usd=stated, list_usd=max(0.0, stated + bill.list_usd - bill.usd))
        return bill

    def worst_case(self, prompt_tokens: int, output_tokens: int, context: Mapping[str, str] | None = None) -> Bill:
        """The whole prompt may be written to the cache, for an hour if `context` has `ttl: 1h`."""
        tier = tuple(item for item in (context or {}).items() if item[0] != "ttl")
        counts = (("cache_write_1h_tokens", prompt_tokens),) * ((context or {}).get("ttl") == "1h")
        fresh = self.bill(Usage(input=prompt_tokens, output=output_tokens), ((), tier))
        written = self._usd(Usage(cache_write=prompt_tokens, output=output_tokens), (counts, tier))
        return fresh._replace(usd=max(fresh.usd, written or 0.0))

    def _usd(self, usage: Usage, details: Details = ((), ())) -> float | None:
        if price := self.own:
            write = price.input if price.cache_write is None else price.cache_write
            read = price.input if price.cache_read is None else price.cache_read
            rates = (price.input, write, read, price.output)
            return sum(tokens * rate for tokens, rate in zip(usage, rates, strict=True)) / 1e6
        if self.provider in _SELF_HOSTED:
            return 0.0 if self.is_free else None
        return _listed_usd(*self.listed or (self.provider, self.model), usage, details)


def tariff_named(name: str, own: Mapping[str, Tariff]) -> Tariff | None:
    """For a model as a reply names it, such as `openai/gpt-4o-2024-08-06`. The user's `own` tariffs come first."""
    mine = {spelling: tariff for key, tariff in own.items() for spelling in _spellings(key)}
    mine |= {key.lower(): tariff for key, tariff in own.items()}
    if found := next((mine[spelling] for spelling in _spellings(name) if spelling in mine), None):
        return found
    provider, _, rest = name.lower().partition("/")
    listed = [Tariff(provider, rest), Tariff("openrouter", name)] if rest else []
    listed += [Tariff(provider, spelling) for provider in ("", "bedrock") for spelling in _spellings(name)]
    return next((tariff for tariff in listed if tariff.known), None)


def _spellings(name: str) -> Iterator[str]:
    """From the most exact to the least: without a snapshot's date, and without the provider."""
    for spelling in (name.lower(), name.lower().rpartition("/")[2]):
        yield spelling
        yield _SNAPSHOT.sub("", spelling)


@lru_cache(maxsize=65536)
def _listed_usd(provider: str, model: str, usage: Usage, details: Details) -> float | None:
    import genai_prices

    # Unlike the providers' own input count, this one includes the cached tokens.
    counted = genai_prices.Usage(
        input_tokens=sum(usage) - usage.output,
        cache_write_tokens=usage.cache_write or None,
        cache_read_tokens=usage.cache_read or None,
        output_tokens=usage.output,
        **dict(details[0]),
    )
    try:
        provider_id = _PROVIDER_IDS.get(provider, provider)
        price = genai_prices.calc_price(counted, model, provider_id=provider_id, price_context=dict(details[1]))
        return float(price.total_price)
    except LookupError:
        return None
    except ValueError:
        # The counts contradict each other, or do not say which of them were cached. The reply is paid for all the same.
        if usage.cache_read or usage.cache_write:
            return _listed_usd(provider, model, Usage(input=sum(usage) - usage.output, output=usage.output), details)
        return _listed_usd(provider, model, usage, ((), details[1])) if details[0] else None
