"""One model at one address, as the user's program calls it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evaltune.gateway.proxy.upstream import Destination, Upstream, UpstreamReply
from evaltune.models.calls import FREE, UNMETERED, Bill, CallError, Connection, Fault, Service, Usage, WorkerContext
from evaltune.models.http_faults import status_error
from evaltune.models.own_servers import server_notes
from evaltune.models.prices import Tariff
from evaltune.models.wire import FORMATS
from evaltune.models.wire.wire_format import Body, WireFormat, as_json
from evaltune.spec.paths import value_at, with_value

# In a stored reply: the limit, set by the gateway and not by the program, at which it was cut off.
CUT_AT = "cut_at"
# What a request with no limit on its output is first given, when a cap needs one. Every model takes it.
FIRST_LIMIT = 4096
# Keys that the gateway may add to a request of Chat Completions, and on which servers differ.
_NEWER_LIMIT, _STREAM_OPTIONS = "max_completion_tokens", "stream_options"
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
    # Which of those keys the server has complained of: it wants the first, or does not take the second.
    _complaints: set[str] = field(default_factory=set, init=False)

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        with self.upstream.sending(self.address, payload["ticket"]) as destination:
            while True:
                request, guesses = self._request(payload)
                reply = await self.upstream.send("POST", destination, request.encode(errors="backslashreplace"))
                wrong = {key for key in guesses if reply.status in (400, 422) and key.encode() in reply.body}
                if not wrong:
                    return self._value(reply, destination, payload, strips_usage=_STREAM_OPTIONS in guesses)
                self._complaints |= wrong

    async def aclose(self) -> None:
        """The worker closes the session that all forwarders share."""

    def _request(self, payload: Mapping[str, Any]) -> tuple[str, set[str]]:
        """As it is sent, and the complaints that would change it."""
        request, lowered, guesses = payload["request"], payload["limit"] != payload["own_limit"], set[str]()
        if not (lowered or '"stream": true' in request):
            return request, guesses
        body: Body = json.loads(request)
        if lowered:
            keys = self.wire.limit_keys(body)
            if not (places := [at for at in keys if value_at(body, at)]):
                # Some servers ignore the newer key, and then nothing bounds the cost. Those that want it say so.
                places = [keys[-1 if _NEWER_LIMIT in self._complaints else 0]]
                guesses |= {_NEWER_LIMIT} - self._complaints
            for at in places:
                body = with_value(body, at, payload["limit"])
        if _STREAM_OPTIONS not in self._complaints and (metered := self.wire.with_usage(body)) is not body:
            return as_json(metered), {*guesses, _STREAM_OPTIONS}
        return as_json(body), guesses

    def _value(
        self, reply: UpstreamReply, destination: Destination, payload: Mapping[str, Any], *, strips_usage: bool
    ) -> dict[str, Any]:
        text = reply.body.decode(errors="replace")
        if reply.status != 200:
            raise self._refusal(reply.status, destination.without_keys(text), reply.headers, payload["request"])
        try:
            whole = self.wire.parsed(text)
            if error := self.wire.error(whole):
                raise CallError(Fault.ERROR_REPLY, destination.without_keys(f"HTTP 500: {as_json({'error': error})}"))
        except (ValueError, *_UNEXPECTED_SHAPE):
            end = destination.without_keys(text)[-200:]
            raise CallError(Fault.CUT, f"the reply is not a whole answer: {end!r}") from None
        body = self.wire.without_usage(text) if strips_usage else text
        value = {"body": body, "type": reply.headers.get("content-type", "application/json")}
        return value | self._read(whole, payload) | server_notes(whole, self._texts(payload["request"]))

    def _texts(self, request: str) -> Iterator[str]:
        yield from (text.text for text in self.wire.texts(json.loads(request)) if text.at)

    def _read(self, reply: Body, payload: Mapping[str, Any]) -> dict[str, Any]:
        # Counted as nothing, a reply without usage would slip under every cap.
        most = Usage(input=payload["most_input"], output=payload["choices"] * (payload["limit"] or FIRST_LIMIT))
        value = self.wire.metering(reply) or {"usage": list(most), UNMETERED: True}
        if isinstance(reply.get("id"), str):
            value["id"] = reply["id"]
        # Whatever its shape, it was paid for, and it is for the program to judge.
        with suppress(*_UNEXPECTED_SHAPE):
            said = self.wire.said(reply)
            value["said"] = [text.encode(errors="replace").decode() for text in (said.text, *said.tool_calls)]
            if said.cut_off:
                limit, written = payload["limit"], Usage(*value["usage"]).output
                # Far below the limit, it was the server's own that cut it off, and more room would not help.
                ours = limit != payload["own_limit"] and not (limit >= FIRST_LIMIT and 0 < written <= limit // 2)
                value[CUT_AT if ours else "cut_off"] = limit or True
        return value

    def _refusal(self, status: int, text: str, headers: Mapping[str, str], request: str) -> CallError:
        error = status_error(status, text, headers, sent=request)
        # A conversation whose start was replayed may have expired, or have been continued by another candidate.
        if error.fault == Fault.REJECTED or (status in (404, 409) and self.wire.continued(json.loads(request))):
            # The program gets it as it came, and may have a way to go on.
            return CallError(Fault.REJECTED, error.message, value={"status": status, "body": text})
        if error.fault == Fault.FATAL and status in (401, 403, 404):
            what = "the model's name and the address" if status == 404 else "the key"
            refused = f"{self.address.host} refused a call of your program. Check {what} that it uses."
            return CallError(error.fault, f"{refused} HTTP {status}: {text}")
        return error
