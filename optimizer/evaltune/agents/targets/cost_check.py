"""Stops a run whose caps or goal need a target's cost, when that cost cannot be known."""

from collections.abc import Mapping
from typing import Any

from evaltune.agents.targets.pricing import Pricing, recorded_calls
from evaltune.errors import InputError
from evaltune.gateway.proxy.recorded_api import RecordedApi
from evaltune.models.catalog import Catalog

# A rule or a cache can answer a case with no model call. So many in a row mean that the calls are not seen.
_MOST_ANSWERS_WITHOUT_CALLS = 5
_NOT_SEEN = "evaltune sees no model call of it (docs/own-agent.md says which it can see)"


class UnseenCallsError(InputError):
    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


class UnknownPriceError(InputError):
    def __init__(self, message: str, model: str = "") -> None:
        super().__init__(message)
        self.model = model


class CostCheck:
    """Of one agent file's target, on the driver."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._source = catalog, catalog.file.source
        self._caps = catalog.file.spec.evaluations.optimizer.budget.caps
        self._has_seen_calls, self._answers_without_calls = False, 0
        # An answer had no price: one that may just have needed no model, or one that is known to have cost something.
        self._maybe_unpriced = self._unpriced = False

    def require_ceilings(self, pricing: Pricing, why: str = "") -> None:
        for cap, ceiling, key, example in (
            ("max_usd", pricing.usd_max, "cost_max", 0.02),
            ("max_tokens", pricing.tokens_max, "tokens_max", 8000),
        ):
            if cap in self._caps and ceiling is None:
                raise UnseenCallsError(
                    f"{self._source}: target.{key}: {why and f'{why}, so '}{cap} can hold only if the most that one "
                    f"case can use is known. State it under `target`, as `{key}: {example}`, or cap max_calls instead.",
                    why,
                )

    def require_price(self, model: RecordedApi, pricing: Pricing) -> None:
        """Before a call. Where no cap is at stake, the program's answer may yet state its price."""
        if not model.tariff and pricing.usd_max is None and "max_usd" in self._caps:
            raise self._unknown_price(model)

    def is_bounded(self, pricing: Pricing, value: Mapping[str, Any]) -> bool:
        """Whether calls may go side by side without putting a cap at risk."""
        ceilings = {"max_usd": pricing.usd_max, "max_tokens": pricing.tokens_max}
        stated = all(ceiling is not None for cap, ceiling in ceilings.items() if cap in self._caps)
        return stated or self._has_seen_calls or bool(recorded_calls(value))

    def answered(self, name: str, pricing: Pricing, value: Mapping[str, Any]) -> None:
        self._has_seen_calls |= (seen := bool(recorded_calls(value)))
        self._answers_without_calls += not seen
        priced = pricing.usd_max is not None or pricing.reported(value) is not None
        if why := self._why_hidden(value, seen=seen):
            self.require_ceilings(pricing, why)
            if not priced and self._catalog.needs_prices:
                raise InputError(
                    f"{self._source}: target: costs are to be compared, and its reply has no price. Return "
                    "`usage: {usd: ...}`, or token counts together with a `model` block that has a price."
                )
            self._unpriced |= not priced
        if not priced and self._catalog.needs_prices:
            for model in map(pricing.model_of, value.get("calls", ())):
                if not model.tariff:
                    raise self._unknown_price(model)
        self._maybe_unpriced |= not priced
        unpriced = self._catalog.unpriced
        unpriced.update(() if priced else pricing.unpriced(value))
        if self._unpriced or (self._maybe_unpriced and not self._has_seen_calls):
            unpriced.add(name)
        else:
            unpriced.discard(name)

    def _unknown_price(self, model: RecordedApi) -> UnknownPriceError:
        return UnknownPriceError(
            f"{self._source}: your program calls '{model.name}' at {model.address.host}, for which no price is "
            "known, so dollars cannot be counted. Give one under evaluations.optimizer.budget.prices, in dollars "
            f"for a million tokens:\n  prices: {{{model.name}: {{input: 1.0, output: 5.0}}}}",
            model.name,
        )

    def _why_hidden(self, value: Mapping[str, Any], *, seen: bool) -> str | None:
        """Set if this answer has cost something that the gateway did not see."""
        if unseen := value.get("unseen"):
            return f"your program makes paid calls that evaltune cannot meter (to …{unseen[0][:80]})"
        if seen:
            return None
        reports_usage = value["usd"] or any(value["tokens"] or ())
        suspect = value.get("made_requests", True) or self._answers_without_calls >= _MOST_ANSWERS_WITHOUT_CALLS
        return _NOT_SEEN if reports_usage or (suspect and not self._has_seen_calls) else None
