"""What tokens cost: the user's own prices, or else those of genai-prices."""

from dataclasses import dataclass
from functools import lru_cache

from optimizer.models.calls import Bill, Usage
from optimizer.spec.schema.search import Price

_PROVIDER_IDS = {"anthropic": "anthropic", "openai": "openai", "azure_openai": "azure"}
_SELF_HOSTED = ("local", "ollama")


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
        return float(genai_prices.calc_price(counted, model, provider_id=_PROVIDER_IDS[provider]).total_price)
    except LookupError:
        return None
