"""The model calls that the user's program makes while it answers one turn of one case."""

import asyncio
import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from evaltune.gateway.proxy.recorded_api import Address
from evaltune.gateway.proxy.steps import StepRequest, Steps, nearest_step, with_settings
from evaltune.gateway.proxy.upstream import Destination, Upstream, UpstreamReply
from evaltune.gateway.stopwatch import Stopwatch
from evaltune.models.calls import Reply
from evaltune.models.usage import price_context
from evaltune.models.wire.bounds import most_input
from evaltune.models.wire.wire_format import Body, WireFormat, as_json
from evaltune.spec.identity import digest
from evaltune.spec.paths import value_at

# Of a stored reply, what is for the program and not for the bill.
_NOT_METERING = ("body", "type", "said", "status", "id")
_HTTP_ERROR = re.compile(r"HTTP (\d{3}): (.*)", re.DOTALL)
# A program that hangs up after its call was kept from the provider for this long might have had its answer in time.
_NOTICEABLE_SECONDS = 0.5


class _Conversation(NamedTuple):
    """One that the provider holds."""

    tokens: int
    step: str | None


_NEW = _Conversation(0, None)
# This turn has not seen its last reply.
_UNKNOWN = _Conversation(200_000, None)


class NestedRequest(NamedTuple):
    """What a worker asks of the driver. It is answered with the reply and its key, or None if the run is stopping."""

    address: Address
    payload: Mapping[str, Any]
    step: str | None
    # How many identical requests came before it in this turn. A program that asks five times wants five samples.
    occurrence: int
    at_import: bool


class Recording:
    def __init__(
        self,
        ask: Callable[[NestedRequest], Awaitable[tuple[Reply, str] | None]],
        upstream: Upstream,
        steps: Steps,
        base_urls: Mapping[str, str],
        environment: Mapping[str, str],
        *,
        hooked: bool,
        shortened: Callable[[str], str],
        whole: bool,
    ) -> None:
        """A `hooked` program says itself where each call was going. `whole` keeps more of each request."""
        self._ask, self._upstream, self._steps, self._whole = ask, upstream, steps, whole
        self._shortened, self._environment = shortened, environment
        self.base_urls, self.hooked, self.stopwatch = base_urls, hooked, Stopwatch()
        # Paths of calls that cost money, and that the gateway cannot meter.
        self.unseen: set[str] = set()
        # Whether, while it ran, a process that an ended case had started made a call.
        self.had_late_call = False
        self._calls: dict[tuple[str, int], dict[str, Any]] = {}
        # By request, the occurrences that the program has been given or is waiting for.
        self._taken: dict[str, set[int]] = defaultdict(set)
        # The calls that the program gave up on while the gateway held them back, and has not asked for again.
        self.given_up: set[str] = set()
        # By the id of its last reply.
        self._conversations: dict[str, _Conversation] = {}

    @property
    def calls(self) -> list[dict[str, Any]]:
        """Copies, because a call that the program has not waited for may yet end."""
        return [dict(call) for call in self._calls.values()]

    async def answer(self, wire: WireFormat, destination: Destination, body: Body, *, at_import: bool) -> UpstreamReply:
        url = urlsplit(destination.url)
        try:
            earlier = self._conversations.get(reply_id, _UNKNOWN) if (reply_id := wire.continued(body)) else _NEW
            request = with_settings(wire, url.path, body, self._steps, earlier.step)
            payload = self._payload(wire, request.body, destination, earlier.tokens)
            described = self._described(wire, request, destination)
            if (own_model := wire.model(url.path, body)) != described["model"]:
                described["own_model"] = own_model
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            return refusal(400, f"this is not a request of the {wire.name} API ({type(error).__name__}: {error}).")
        destination = destination._replace(url=url._replace(path=request.path).geturl())
        address = Address(url.netloc, digest(request.path), described["model"], wire.name)
        name = digest(list(address), payload["id"], at_import)
        is_retry = destination.headers.get("x-stainless-retry-count", "0") != "0"
        with self._occurrence(name, is_retry=is_retry) as occurrence:
            call = described | {"address": list(address), "error": "the program did not wait for the answer"}
            self._calls[name, occurrence] = call | {"at_import": True} if at_import else call
            call, ticket = self._calls[name, occurrence], f"{id(self)}/{name}/{occurrence}"
            nested = NestedRequest(address, {**payload, "ticket": ticket}, request.step, occurrence, at_import)
            if not (answered := await self._answered(nested, ticket, destination)):
                return refusal(402, "the run has reached a cap, or is stopping.")
        reply, call["key"] = answered
        if "id" in reply.value:
            self._conversations[reply.value["id"]] = _Conversation(sum(reply.value["usage"]), request.step)
        text, *tool_calls = map(self._kept, reply.value.get("said") or [""])
        call |= {"reply": text, "tool_calls": tool_calls, "seconds": reply.seconds}
        call |= {"error": reply.failure and reply.failure.message}
        call["metering"] = {key: value for key, value in reply.value.items() if key not in _NOT_METERING}
        if reply.failure:
            return _failure(reply)
        return UpstreamReply(200, {"content-type": reply.value["type"]}, reply.value["body"].encode())

    async def _answered(self, nested: NestedRequest, ticket: str, destination: Destination) -> tuple[Reply, str] | None:
        with self._upstream.holding(nested.address, ticket, destination) as held, self.stopwatch.waiting() as count:
            try:
                answered = await self._ask(nested)
            except asyncio.CancelledError:
                if held() > _NOTICEABLE_SECONDS:
                    self.given_up.add(ticket)
                raise
            self.given_up.discard(ticket)
            count(answered[0].seconds if answered else 0)
        return answered

    @contextmanager
    def _occurrence(self, name: str, *, is_retry: bool) -> Iterator[int]:
        """A request whose answer never reached the program gives its number to the next that is the same."""
        taken = self._taken[name]
        number = next(number for number in itertools.count() if number not in taken)
        if is_retry and number and (name, number) not in self._calls:
            # The SDK gave up on an attempt that was not seen to end.
            number -= 1
        taken.add(number)
        try:
            yield number
        except BaseException:
            taken.discard(number)
            raise

    def _payload(self, wire: WireFormat, body: Body, destination: Destination, held_tokens: int) -> dict[str, Any]:
        request = as_json(body)
        bound, limit = most_input(request), wire.limit(body)
        # The order of a schema's keys can change an answer, so they are not sorted.
        content = request.encode(errors="backslashreplace")
        return {
            "request": content.decode(),
            "id": digest(hashlib.sha256(content).hexdigest(), destination.fingerprint),
            "most_input": bound.tokens + held_tokens,
            "counts": bound.counts,
            "context": price_context(body),
            "choices": wire.choices(body) * wire.generates,
            "limit": limit,
            "own_limit": limit,
            "lowest_limit": wire.lowest_limit(body),
        }

    def _described(self, wire: WireFormat, request: StepRequest, destination: Destination) -> dict[str, Any]:
        body, prompt = request.body, request.prompt
        others = (text for text in wire.texts(body) if not (prompt and text.at == prompt.at))
        call: dict[str, Any] = {
            "name": request.step,
            "model": wire.model(request.path, body),
            "prompt": self._kept(prompt.text if prompt else ""),
            "input": self._kept("\n".join(f"{text.role}: {text.text}" for text in others)),
        }
        if prompt and self._steps and not request.step:
            call["nearest"] = nearest_step(wire.prompts(body), self._steps)
        if self._whole:
            url, temperature = urlsplit(destination.url), value_at(body, wire.temperature_at(body))
            call["request"] = {
                "prompts": [self._kept(text.text) for text in wire.prompts(body)],
                "roles": [text.role for text in wire.prompts(body)],
                "temperature": temperature,
                "url": f"{url.scheme}://{url.netloc}{url.path}",
                "api": wire.name,
                "variables": destination.key_variables(self._environment),
            }
        return call

    def _kept(self, text: str) -> str:
        return self._shortened(text.encode(errors="replace").decode())


def refusal(status: int, message: str) -> UpstreamReply:
    """In a shape that all the SDKs read, and do not retry."""
    error = {"type": "invalid_request_error", "code": status, "message": f"evaltune: {message}"}
    return _error(status, as_json({"type": "error", "error": error}))


def _failure(reply: Reply) -> UpstreamReply:
    assert reply.failure
    if "status" in reply.value:
        return _error(reply.value["status"], reply.value["body"])
    if found := _HTTP_ERROR.fullmatch(reply.failure.message):
        return _error(int(found[1]), found[2])
    return refusal(500, reply.failure.message)


def _error(status: int, body: str) -> UpstreamReply:
    return UpstreamReply(status, {"content-type": "application/json", "x-should-retry": "false"}, body.encode())
