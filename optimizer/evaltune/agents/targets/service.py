"""A target as a billed service, whichever way it is reached."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import orjson

from evaltune.agents.targets.non_answers import CASE_FIELDS, ReplyCheck
from evaltune.agents.targets.replies import read_usage
from evaltune.models.calls import Bill, BilledService, Call, Connection, Service, Usage, WorkerContext
from evaltune.models.json_text import MAX_DEPTH, is_storable
from evaltune.models.prices import Tariff, tariff_named
from evaltune.spec.cases import Case
from evaltune.spec.paths import Location, value_at, with_value


@dataclass(frozen=True)
class Pricing:
    # The ceilings of one case.
    usd_max: float | None
    tokens_max: int | None
    # The `model` block's, and those under `budget.prices`.
    tariff: Tariff | None
    listed: tuple[Tariff, ...]

    def priced(self, value: Mapping[str, Any]) -> Bill | None:
        """What the reply itself shows that it cost."""
        usage = Usage(*value["tokens"] or ())
        if value["usd"] is not None:
            return Bill(1, usage, value["usd"], value["usd"])
        tariff = value["tokens"] and self.tariff_for(value)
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


@lru_cache(maxsize=1024)
def _tariff_named(pricing: Pricing, name: str) -> Tariff | None:
    return tariff_named(name, {tariff.model: tariff for tariff in (pricing.tariff, *pricing.listed) if tariff})


@dataclass(frozen=True)
class Target(BilledService):
    """`inner` answers `{"reply": anything}`. That is stored whole, so that it serves any metrics."""

    pricing: Pricing
    version: str | None
    hook: Service | None
    # The settings to put back, as JSON.
    original: bytes = field(repr=False)
    # Each of the file's settings that holds a key: where it stands, its value, and that value with the key masked.
    keys: tuple[tuple[Location, str, str], ...] = field(default=(), repr=False)
    # Only the driver has one.
    reply_check: ReplyCheck | None = field(default=None, compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"reply_check": None}

    def check(self, payload: Mapping[str, Any], value: Mapping[str, Any], case: Case | None) -> None:
        assert self.reply_check
        self.reply_check.check(payload, value, case)

    def answered(self, value: Mapping[str, Any]) -> None:
        assert self.reply_check
        priced = self.pricing.usd_max is not None or self.pricing.priced(value) is not None
        self.reply_check.answered(self.name, value, priced=priced)

    @property
    def identity(self) -> Any:
        return [self.inner.identity, self.version, self.hook and self.hook.identity]

    def identifying(self, payload: Mapping[str, Any]) -> Mapping[str, Any]:
        for location, value, masked in self.keys:
            # A tuned value may look like a key too, and must not share its answers with another.
            if value_at(payload, location, None) == value:
                payload = with_value(payload, location, masked)
        return payload

    async def open(self, context: WorkerContext) -> Connection:
        return _UsageReader(await self.inner.open(context))

    def worst_case(self, payload: Mapping[str, Any]) -> Bill:
        return self.pricing.ceiling()

    def bill(self, value: Mapping[str, Any]) -> Bill:
        ceiling = self.pricing.ceiling(value["turns"])
        usage = Usage(*value["tokens"]) if value["tokens"] else ceiling.usage
        if priced := self.pricing.priced(value):
            return priced._replace(usage=usage)
        # An unknown model costs the ceiling, unless its tokens show even at the `model` block's price that it is false.
        least = self.pricing.tariff.bill(usage).usd if self.pricing.tariff and value["tokens"] and ceiling.usd else 0
        return Bill(1, usage, max(ceiling.usd, least), max(ceiling.usd, least))

    def billing_warning(self, value: Mapping[str, Any]) -> str | None:
        if not (value["model"] and value["tokens"]) or value["usd"] is not None or self.pricing.tariff_for(value):
            return None
        effect = "are missing from the dollars" if self.pricing.usd_max is None else "count at cost_max"
        return (
            f"{self.name} reports the model {value['model'][:80]!r}, for which no price is known, so those calls "
            f"{effect}. Give one under evaluations.optimizer.budget.prices."
        )

    def latency(self, value: Mapping[str, Any], measured: float) -> float:
        return value.get("seconds") or measured

    def deployment(self, payload: Mapping[str, Any] | None) -> Call | None:
        if self.hook is None:
            return None
        settings = orjson.loads(self.original) if payload is None else payload
        return Call(self.hook, {key: v for key, v in settings.items() if key not in CASE_FIELDS}, "deploy")


@dataclass(frozen=True)
class _UsageReader:
    inner: Connection

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        sent = await self.inner.send({key: v for key, v in payload.items() if key != "turns"}, attempt)
        usage = read_usage(sent["reply"], (payload["response_format"] or {}).get("properties", {}))
        if not is_storable(sent["reply"]):
            sent |= {"reply": None, "unreadable": f"it is nested more than {MAX_DEPTH} levels deep"}
        return {"read": [], "seconds": None, **sent, **usage, "turns": payload["turns"]}

    async def aclose(self) -> None:
        await self.inner.aclose()
