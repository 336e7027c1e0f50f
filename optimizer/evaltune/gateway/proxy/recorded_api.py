"""One model at one address, as the user's program calls it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from evaltune.gateway.proxy.upstream import Upstream
from evaltune.models.calls import FREE, UNMETERED, Bill, CallError, Connection, Fault, Service, Usage, WorkerContext
from evaltune.models.http_faults import status_error
from evaltune.models.own_servers import server_notes
from evaltune.models.prices import Tariff
from evaltune.models.wire import FORMATS
from evaltune.models.wire.wire_format import Body, WireFormat, as_json
from evaltune.spec.paths import Location, value_at, with_value

# In a stored reply: the limit, set by the gateway and not by the program, at which it was cut off.
CUT_AT = "cut_at"
# What a request with no limit on its output is first given, when a cap needs one. Every model takes it.
FIRST_LIMIT = 4096
_UNEXPECTED_SHAPE = (LookupError, TypeError, AttributeError)


class Address(NamedTuple):
    host: str
    # A hash, because a path can hold a key.
    path: str
    model: str
    wire: str


@dataclass(frozen=True)
class RecordedApi(Service):
    """A payload has the `request`, its hash as `id`, and what `Recording` has worked out about its size."""

    address: Address
    tariff: Tariff | None

    billed = True
    is_nested = True

    @property
    def portable(self) -> bool:  # type: ignore[override]
        # A name that has no price may be the user's own agent behind a provider's API, and that can change.
        return self.tariff is not None

    @property
    def deterministic(self) -> bool:  # type: ignore[override]
        return not FORMATS[self.address.wire].generates

    @property
    def name(self) -> str:
        return self.address.model

    @property
    def identity(self) -> Any:
        return list(self.address)

    def identifying(self, payload: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"id": payload["id"]}

    def worst_case(self, payload: Mapping[str, Any]) -> Bill:
        prompt, output = payload["most_input"], payload["choices"] * (payload["limit"] or FIRST_LIMIT)
        fresh = {"usage": Usage(input=prompt, output=output), "context": payload["context"]}
        written = {**fresh, "usage": Usage(cache_write=prompt, output=output), "counts": payload["counts"]}
        return max(self.bill(fresh), self.bill(written), key=lambda bill: bill.usd)

    def bill(self, value: Mapping[str, Any]) -> Bill:
        """It is no call of its own to `max_calls`, which counts the target's."""
        if "usage" not in value:
            return FREE
        return (self.tariff.bill_for(value) if self.tariff else Bill(usage=Usage(*value["usage"])))._replace(calls=0)

    def billing_warning(self, value: Mapping[str, Any]) -> str | None:
        unmetered = UNMETERED in value
        return f"{self.name} reports no token usage, so its calls count at their worst case." if unmetered else None

    def warnings(self, payload: Mapping[str, Any], value: Mapping[str, Any]) -> Mapping[str, str]:
        return dict(value.get("warnings", {}))

    async def open(self, context: WorkerContext) -> Connection:
        return _Forwarder(self.address, FORMATS[self.address.wire], Upstream.of(context))


@dataclass
class _Forwarder:
    address: Address
    wire: WireFormat
    upstream: Upstream
    # Chat Completions has two keys for the limit. Set once a server has asked for the newer one.
    _wants_newer_key: bool = field(default=False, init=False)

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        if not (destination := self.upstream.destination(self.address, payload["ticket"])):
            raise CallError(Fault.UNAVAILABLE, "the worker that had this call's key was lost")
        request, lowered = payload["request"], payload["limit"] != payload["own_limit"]
        if lowered:
            request = as_json(self._limited(json.loads(request), payload["limit"]))
        reply = await self.upstream.send("POST", destination, request.encode(errors="backslashreplace"))
        text = reply.body.decode(errors="replace")
        if reply.status != 200:
            if lowered and "max_completion_tokens" in text and "max_completion_tokens" not in request:
                self._wants_newer_key = True
                raise CallError(Fault.UNAVAILABLE, "it takes max_completion_tokens, not max_tokens")
            raise self._refusal(reply.status, destination.without_keys(text), reply.headers, request)
        try:
            whole = self.wire.parsed(text)
            if error := self.wire.error(whole):
                raise CallError(Fault.ERROR_REPLY, f"HTTP 500: {as_json({'error': error})}")
        except (ValueError, *_UNEXPECTED_SHAPE):
            raise CallError(Fault.CUT, f"the reply is not a whole answer: {text[-200:]!r}") from None
        value = {"body": text, "type": reply.headers.get("content-type", "application/json")}
        return value | self._read(whole, payload, lowered=lowered) | server_notes(whole, self._texts(request))

    async def aclose(self) -> None:
        """The worker closes the session that all forwarders share."""

    def _texts(self, request: str) -> Iterator[str]:
        yield from (text.text for text in self.wire.texts(json.loads(request)) if text.at)

    def _read(self, reply: Body, payload: Mapping[str, Any], *, lowered: bool) -> dict[str, Any]:
        # Counted as nothing, a reply without usage would slip under every cap.
        most = Usage(input=payload["most_input"], output=payload["choices"] * (payload["limit"] or FIRST_LIMIT))
        value = self.wire.metering(reply) or {"usage": list(most), UNMETERED: True}
        # Whatever its shape, it was paid for, and it is for the program to judge.
        with suppress(*_UNEXPECTED_SHAPE):
            said = self.wire.said(reply)
            value["said"] = [text.encode(errors="replace").decode() for text in (said.text, *said.tool_calls)]
            if said.cut_off:
                value[CUT_AT if lowered else "cut_off"] = payload["limit"] or True
        return value

    def _limited(self, body: Body, limit: int) -> Body:
        keys = self.wire.limit_keys(body)
        written: list[Location] = [at for at in keys if value_at(body, at)]
        # Servers that only imitate OpenAI may ignore its newer key, and then nothing bounds the cost.
        for at in written or [keys[-1 if self._wants_newer_key or self._is_openai else 0]]:
            body = with_value(body, at, limit)
        return body

    @cached_property
    def _is_openai(self) -> bool:
        return self.address.host.endswith(("openai.com", "azure.com"))

    def _refusal(self, status: int, text: str, headers: Mapping[str, str], request: str) -> CallError:
        error = status_error(status, text, headers, sent=request)
        if error.fault == Fault.REJECTED:
            # The program gets it as it came, and may have a way to go on.
            return CallError(error.fault, error.message, value={"status": status, "body": text})
        if error.fault == Fault.FATAL and status in (401, 403, 404):
            what = "the model's name and the address" if status == 404 else "the key"
            refused = f"{self.address.host} refused a call of your program. Check {what} that it uses."
            return CallError(error.fault, f"{refused} HTTP {status}: {text}")
        return error
