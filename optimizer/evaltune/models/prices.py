"""What tokens cost: the user's own prices, or else those of genai-prices."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from evaltune.models.calls import Bill, Usage
from evaltune.spec.schema.search import Price

# Where genai-prices has another name for a provider. With none, it goes by the model's name.
_PROVIDER_IDS = {"azure_openai": "azure", "bedrock": "aws", "vertex_ai": "google", "": None}
_SELF_HOSTED = ("local", "ollama", "ollama_chat")
_SNAPSHOT = re.compile(r"([-@]\d{4}-?\d\d-?\d\d|[-:]latest)$")


@dataclass(frozen=True)
class Tariff:
    provider: str
    model: str
    own: Price | None = None

    @property
    def known(self) -> bool:
        return self._usd(Usage(input=1)) is not None

    def bill(self, usage: Usage) -> Bill:
        usd = list_usd = self._usd(usage) or 0.0
        if usage.cache_read or usage.cache_write:
            list_usd = self._usd(Usage(input=sum(usage) - usage.output, output=usage.output)) or 0.0
        return Bill(1, usage, usd, list_usd)

    def worst_case(self, prompt_tokens: int, output_tokens: int, *, cached: bool) -> Bill:
        fresh = self.bill(Usage(input=prompt_tokens, output=output_tokens))
        if not cached:
            return fresh
        written = Usage(cache_write=prompt_tokens, output=output_tokens)
        return fresh._replace(usd=max(fresh.usd, self._usd(written) or 0.0))

    def _usd(self, usage: Usage) -> float | None:
        if price := self.own:
            write = price.input if price.cache_write is None else price.cache_write
            read = price.input if price.cache_read is None else price.cache_read
            rates = (price.input, write, read, price.output)
            return sum(tokens * rate for tokens, rate in zip(usage, rates, strict=True)) / 1e6
        return 0.0 if self.provider in _SELF_HOSTED else _listed_usd(self.provider, self.model, usage)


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
def _listed_usd(provider: str, model: str, usage: Usage) -> float | None:
    import genai_prices

    # Unlike the providers' own input count, this one includes the cached tokens.
    counted = genai_prices.Usage(
        input_tokens=sum(usage) - usage.output,
        cache_write_tokens=usage.cache_write or None,
        cache_read_tokens=usage.cache_read or None,
        output_tokens=usage.output,
    )
    try:
        provider_id = _PROVIDER_IDS.get(provider, provider)
        return float(genai_prices.calc_price(counted, model, provider_id=provider_id).total_price)
    except LookupError:
        return None
