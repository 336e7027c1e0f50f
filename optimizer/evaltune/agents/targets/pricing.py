"""What a call of a target costs: what the gateway saw of it, or else what it reports, or else its ceiling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

from evaltune.gateway.proxy.recorded_api import Address, RecordedApi
from evaltune.models.calls import FREE, Bill, Usage
from evaltune.models.prices import Tariff, tariff_named

_OLLAMA_PORT = ":11434"


@dataclass(frozen=True)
class Pricing:
    # The ceilings of one case.
    usd_max: float | None
    tokens_max: int | None
    # The `model` block's, and those under `budget.prices`.
    tariff: Tariff | None
    listed: tuple[Tariff, ...]
    # Seconds that one of its model calls may take.
    timeout: float

    def bill(self, value: Mapping[str, Any]) -> Bill:
        """Beside its recorded calls, each of which has a charge of its own."""
        if not (calls := recorded_calls(value)):
            return self._whole_bill(value)
        # A program that states a ceiling, and its own price or more tokens, may also pay for what was not seen.
        has_ceiling = self.usd_max is not None or self.tokens_max is not None
        if not (has_ceiling or value["unseen"] or self.unpriced(value)):
            return Bill(calls=1)
        whole, seen = self._whole_bill(value), reduce(Bill.plus, map(self.bill_of, calls), FREE)
        hidden = value["unseen"] or (has_ceiling and sum(value.get("tokens") or ()) > seen.tokens)
        states_price = self.usd_max is not None and value.get("usd") is not None
        usd = max(0.0, whole.usd - seen.list_usd) if hidden or states_price or self.unpriced(value) else 0.0
        return Bill(1, Usage(input=max(0, whole.tokens - seen.tokens) if hidden else 0), usd, usd)

    def bill_of(self, call: Mapping[str, Any]) -> Bill:
        return self.model_of(call).bill(call.get("metering", {}))

    def model_of(self, call: Mapping[str, Any]) -> RecordedApi:
        return self.model_at(Address(*call["address"]))

    def model_at(self, address: Address) -> RecordedApi:
        return _model_at(self, address)

    def unpriced(self, value: Mapping[str, Any]) -> list[str]:
        """The recorded models that have no price."""
        return sorted({model.name for model in map(self.model_of, value.get("calls", ())) if not model.tariff})

    def reported(self, value: Mapping[str, Any]) -> Bill | None:
        """What the reply itself shows that it cost."""
        usage = Usage(*value.get("tokens") or ())
        if value.get("usd") is not None:
            return Bill(1, usage, value["usd"], value["usd"])
        tariff = value.get("tokens") and self.tariff_for(value)
        return tariff.bill(usage) if tariff else None

    def tariff_for(self, value: Mapping[str, Any]) -> Tariff | None:
        """None for a model that has no known price: the `model` block's may be far lower."""
        if value["model"]:
            return _tariff_named(self, value["model"])
        # Outside `usage`, a name that has no price may be the agent's own.
        beside = value.get("model_beside")
        return (_tariff_named(self, beside) if beside else None) or self.tariff

    def ceiling(self, turns: int = 1) -> Bill:
        usd = (self.usd_max or 0.0) / turns
        return Bill(1, Usage(input=(self.tokens_max or 0) // turns), usd, usd)

    def _whole_bill(self, value: Mapping[str, Any]) -> Bill:
        ceiling, tokens = self.ceiling(value.get("turns", 1)), value.get("tokens")
        usage = Usage(*tokens) if tokens else ceiling.usage
        if reported := self.reported(value):
            return reported._replace(usage=usage)
        # An unknown model costs the ceiling, unless its tokens show even at the `model` block's price that it is false.
        least = self.tariff.bill(usage).usd if self.tariff and tokens and ceiling.usd else 0
        return Bill(1, usage, max(ceiling.usd, least), max(ceiling.usd, least))


def recorded_calls(value: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    """Those of the case. What the program asks while it is imported serves all cases."""
    return [call for call in value.get("calls", ()) if "at_import" not in call]


@lru_cache(maxsize=1024)
def _tariff_named(pricing: Pricing, name: str) -> Tariff | None:
    return tariff_named(name, {tariff.model: tariff for tariff in (pricing.tariff, *pricing.listed) if tariff})


@lru_cache(maxsize=1024)
def _model_at(pricing: Pricing, address: Address) -> RecordedApi:
    """A model can have another price at each provider, and the host tells which this is."""
    tariff = _tariff_named(pricing, address.model)
    if not (tariff and tariff.own):
        # The name of an embedding model tells genai-prices nothing of its maker.
        maker = Tariff("google" if "gemini" in address.wire else "openai", address.model)
        there = [Tariff(provider, address.model) for provider in _providers_at(address.host)]
        tariff = next((each for each in (*there, tariff, maker) if each and each.known), None)
    return RecordedApi(pricing.timeout, address, tariff)


def _providers_at(host: str) -> list[str]:
    from genai_prices.data_snapshot import get_snapshot

    if host.endswith(_OLLAMA_PORT):
        return ["ollama"]
    try:
        return [get_snapshot().find_provider(None, None, f"https://{host}/").id]
    except LookupError:
        return []
