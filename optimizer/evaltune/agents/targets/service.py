"""A target as a billed service, whichever way it is reached."""

from base64 import b64encode
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import orjson

from evaltune.agents.targets.cost_check import CostCheck
from evaltune.agents.targets.endpoint import Endpoint
from evaltune.agents.targets.non_answers import CASE_FIELDS, ReplyCheck
from evaltune.agents.targets.pricing import Pricing, recorded_calls
from evaltune.agents.targets.replies import read_usage
from evaltune.agents.targets.step_check import StepCheck
from evaltune.gateway.proxy.recorded_api import Address, RecordedApi
from evaltune.models.calls import Bill, BilledService, Call, Connection, MediaPath, NestedAnswer, Service, WorkerContext
from evaltune.models.json_text import MAX_DEPTH, is_storable
from evaltune.spec.cases import Case
from evaltune.spec.identity import digest
from evaltune.spec.paths import Location, value_at, with_value
from evaltune.user_code.service import PythonFunction


class Checks(NamedTuple):
    replies: ReplyCheck
    costs: CostCheck
    steps: StepCheck


@dataclass(frozen=True)
class Target(BilledService):
    """`inner` answers `{"reply": anything}`. That is stored whole, so that it serves any metrics."""

    pricing: Pricing
    version: str | None
    hook: Service | None
    record: bool | Literal["full"]
    # The settings to put back, as JSON.
    original: bytes = field(repr=False)
    # Each of the file's settings that holds a key: where it stands, its value, and that value with the key masked.
    keys: tuple[tuple[Location, str, str], ...] = field(default=(), repr=False)
    # Only the driver has them.
    checks: Checks | None = field(default=None, compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"checks": None}

    @property
    def has_nested_calls(self) -> bool:  # type: ignore[override]
        return bool(self.record)

    def check(self, payload: Mapping[str, Any], value: Mapping[str, Any], case: Case | None) -> None:
        assert self.checks
        self.checks.replies.check(payload, value, case)

    def answered(self, value: Mapping[str, Any]) -> None:
        assert self.checks
        self.checks.replies.answered(value)
        self.checks.costs.answered(self.name, self.pricing, value)
        self.checks.steps.answered(value)

    def is_bounded(self, value: Mapping[str, Any]) -> bool:
        assert self.checks
        return self.checks.costs.is_bounded(self.pricing, value)

    @property
    def identity(self) -> Any:
        return [self.inner.identity, self.version, self.hook and self.hook.identity, *filter(None, [self.record])]

    def identifying(self, payload: Mapping[str, Any]) -> Mapping[str, Any]:
        for location, value, masked in self.keys:
            # A tuned value may look like a key too, and must not share its answers with another.
            if value_at(payload, location, None) == value:
                payload = with_value(payload, location, masked)
        return payload

    async def with_media(self, payload: Mapping[str, Any], path_of: MediaPath) -> Mapping[str, Any]:
        files = []
        for each in payload.get("files", ()):
            path = await path_of(each["sha"], each["type"])
            remote = isinstance(self.inner, Endpoint)
            place = {"data": b64encode(path.read_bytes()).decode()} if remote else {"path": str(path)}
            files.append({"type": each["type"], **place})
        return {**payload, "files": files} if files else payload

    def model_at(self, address: Address) -> RecordedApi:
        assert self.checks
        self.checks.costs.require_price(model := self.pricing.model_at(address), self.pricing)
        return model

    def case_of(self, payload: Mapping[str, Any]) -> str:
        # A hook changes what stands behind an address, and no request shows that.
        return digest(
            self.version,
            self.identifying(payload) if self.hook else [payload[key] for key in CASE_FIELDS if key in payload],
        )

    def nested_answers(self, value: Mapping[str, Any]) -> Iterator[NestedAnswer]:
        for call in value.get("calls", ()):
            if "metering" in call:
                yield NestedAnswer(call["key"], self.pricing.model_of(call), call["metering"], "at_import" in call)

    async def open(self, context: WorkerContext) -> Connection:
        connection = await self.inner.open(context)
        if self.record:
            from evaltune.agents.targets.recorded import RecordedConnection

            hooked = isinstance(self.inner, PythonFunction)
            connection = await RecordedConnection.of(connection, context, hooked=hooked, whole=self.record == "full")
        return _UsageReader(connection, isinstance(self.inner, PythonFunction))

    def worst_case(self, payload: Mapping[str, Any]) -> Bill:
        return self.pricing.ceiling()

    def bill(self, value: Mapping[str, Any]) -> Bill:
        return self.pricing.bill(value)

    def billing_warning(self, value: Mapping[str, Any]) -> str | None:
        if recorded_calls(value) or not (value["model"] and value["tokens"]):
            return None
        if value["usd"] is not None or self.pricing.tariff_for(value):
            return None
        effect = "are missing from the dollars" if self.pricing.usd_max is None else "count at cost_max"
        return (
            f"{self.name} reports the model {value['model'][:80]!r}, for which no price is known, so those calls "
            f"{effect}. Give one under evaluations.optimizer.budget.prices."
        )

    def warnings(self, payload: Mapping[str, Any], value: Mapping[str, Any]) -> Mapping[str, str]:
        return self.checks.steps.replaced_models(value) if self.checks else {}

    def latency(self, value: Mapping[str, Any], measured: float) -> float:
        return value.get("seconds") or measured

    def deployment(self, payload: Mapping[str, Any] | None) -> Call | None:
        if self.hook is None:
            return None
        settings = orjson.loads(self.original) if payload is None else payload
        return Call(self.hook, {key: v for key, v in settings.items() if key not in (*CASE_FIELDS, "steps")}, "deploy")


@dataclass(frozen=True)
class _UsageReader:
    inner: Connection
    is_function: bool

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        sent = await self.inner.send(
            {key: v for key, v in payload.items() if key != "turns" or self.is_function}, attempt
        )
        usage = read_usage(sent["reply"], (payload["response_format"] or {}).get("properties", {}))
        if not is_storable(sent["reply"]):
            sent |= {"reply": None, "unreadable": f"it is nested more than {MAX_DEPTH} levels deep"}
        return {"read": [], "seconds": None, **sent, **usage, "turns": payload["turns"]}

    async def aclose(self) -> None:
        await self.inner.aclose()
