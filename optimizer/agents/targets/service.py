"""A target as a billed service, whichever way it is reached."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson

from optimizer.agents.targets.replies import read_reply
from optimizer.models.calls import Bill, BilledService, Call, CallError, Connection, Fault, Service, Site, Usage
from optimizer.models.prices import Tariff

# What a payload holds beside the candidate's settings.
_OF_THE_CASE = ("input", "history", "turns")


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
        tariff = next((tariff for tariff in self.listed if tariff.model == value["model"]), self.tariff)
        return tariff.bill(usage) if tariff and value["tokens"] else None

    def ceiling(self, turns: int = 1) -> Bill:
        usd = (self.usd_max or 0.0) / turns
        return Bill(1, Usage(input=(self.tokens_max or 0) // turns), usd, usd)


@dataclass(frozen=True)
class Target(BilledService):
    """`inner` answers `{"reply": anything}`."""

    pricing: Pricing
    version: str | None
    # The fields of an answer that metrics name in a `response_path`.
    scored_fields: tuple[str, ...]
    hook: Service | None
    # The settings to put back, as JSON.
    original: bytes = field(repr=False)

    @property
    def identity(self) -> Any:
        return [self.inner.identity, self.version, self.scored_fields, self.hook and self.hook.identity]

    async def open(self, site: Site) -> Connection:
        return _Reading(await self.inner.open(site), self.scored_fields)

    def worst_case(self, payload: Mapping[str, Any]) -> Bill:
        return self.pricing.ceiling()

    def bill(self, value: Mapping[str, Any]) -> Bill:
        ceiling = self.pricing.ceiling(value["turns"])
        usage = Usage(*value["tokens"]) if value["tokens"] else ceiling.usage
        return (self.pricing.priced(value) or ceiling)._replace(usage=usage)

    def latency(self, value: Mapping[str, Any], measured: float) -> float:
        return value.get("seconds") or measured

    def deployment(self, payload: Mapping[str, Any] | None) -> Call | None:
        if self.hook is None:
            return None
        settings = orjson.loads(self.original) if payload is None else payload
        return Call(self.hook, {key: v for key, v in settings.items() if key not in _OF_THE_CASE}, "deploy")


@dataclass(frozen=True)
class _Reading:
    inner: Connection
    scored_fields: tuple[str, ...]

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        sent = await self.inner.send({key: v for key, v in payload.items() if key != "turns"}, attempt)
        described = (payload["response_format"] or {}).get("properties", {})
        try:
            value = read_reply(sent["reply"], {*described, *self.scored_fields})
        except ValueError as error:
            raise CallError(Fault.CRASH, f"its reply cannot be read: {error}") from None
        return value | {"turns": payload["turns"], "read": sent.get("read", []), "seconds": sent.get("seconds")}

    async def aclose(self) -> None:
        await self.inner.aclose()
