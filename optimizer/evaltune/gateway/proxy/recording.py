"""The model calls that the user's program makes while it answers one turn of one case."""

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
_NOT_METERING = ("body", "type", "said", "status")
_HTTP_ERROR = re.compile(r"HTTP (\d{3}): (.*)", re.DOTALL)
# For a conversation that the provider holds, and that began before this turn.
_UNKNOWN_HISTORY_TOKENS = 200_000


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
        self._calls: dict[tuple[str, int], dict[str, Any]] = {}
        # By request, the occurrences that the program has been given or is waiting for.
        self._taken: dict[str, set[int]] = defaultdict(set)

    @property
    def calls(self) -> list[dict[str, Any]]:
        """Copies, because a call that the program has not waited for may yet end."""
        return [dict(call) for call in self._calls.values()]

    async def answer(self, wire: WireFormat, destination: Destination, body: Body, *, at_import: bool) -> UpstreamReply:
        url = urlsplit(destination.url)
        try:
            request = with_settings(wire, url.path, body, self._steps)
            metered = wire.with_usage(request.body)
            payload, described = self._payload(wire, metered, destination), self._described(wire, request, destination)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            return refusal(400, f"this is not a request of the {wire.name} API ({type(error).__name__}: {error}).")
        destination = destination._replace(url=url._replace(path=request.path).geturl())
        address = Address(url.netloc.rpartition("@")[2], digest(request.path), described["model"], wire.name)
        name = digest(list(address), payload["id"], at_import)
        is_retry = destination.headers.get("x-stainless-retry-count", "0") != "0"
        with self._occurrence(name, is_retry=is_retry) as occurrence:
            call = described | {"address": list(address), "error": "the program did not wait for the answer"}
            self._calls[name, occurrence] = call | {"at_import": True} if at_import else call
            call, ticket = self._calls[name, occurrence], f"{id(self)}/{name}/{occurrence}"
            nested = NestedRequest(address, {**payload, "ticket": ticket}, request.step, occurrence, at_import)
            with self._upstream.holding(address, ticket, destination), self.stopwatch.waiting() as count:
                if not (answered := await self._ask(nested)):
                    return refusal(402, "the run has reached a cap, or is stopping.")
                reply, call["key"] = answered
                count(reply.seconds)
        text, *tool_calls = map(self._kept, reply.value.get("said") or [""])
        call |= {"reply": text, "tool_calls": tool_calls, "seconds": reply.seconds}
        call |= {"error": reply.failure and reply.failure.message}
        call["metering"] = {key: value for key, value in reply.value.items() if key not in _NOT_METERING}
        if reply.failure:
            return _failure(reply)
        text = reply.value["body"] if metered is request.body else wire.without_usage(reply.value["body"])
        return UpstreamReply(200, {"content-type": reply.value["type"]}, text.encode())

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

    def _payload(self, wire: WireFormat, body: Body, destination: Destination) -> dict[str, Any]:
        request = as_json(body)
        bound, limit = most_input(request), wire.limit(body)
        # The order of a schema's keys can change an answer, so they are not sorted.
        content = request.encode(errors="backslashreplace")
        return {
            "request": content.decode(),
            "id": digest(hashlib.sha256(content).hexdigest(), destination.fingerprint),
            "most_input": bound.tokens + self._history_tokens(body),
            "counts": bound.counts,
            "context": price_context(body),
            "choices": wire.choices(body) * wire.generates,
            "limit": limit,
            "own_limit": limit,
            "lowest_limit": wire.lowest_limit(body),
        }

    def _history_tokens(self, body: Body) -> int:
        """A request can name an earlier response in place of sending the conversation again."""
        if not body.get("previous_response_id"):
            return 0
        earlier = [sum(call.get("metering", {}).get("usage", ())) for call in self._calls.values()]
        return max(earlier, default=0) or _UNKNOWN_HISTORY_TOKENS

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
                "url": f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}",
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
