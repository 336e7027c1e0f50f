"""Sends a payload through pydantic-ai's direct model API, and reads what came back."""

from collections.abc import Iterator, Mapping
from typing import Any

import orjson
from pydantic_ai.direct import model_request
from pydantic_ai.messages import ModelResponse

from evaltune.models import own_servers
from evaltune.models.api import InvalidReplies, unmetered
from evaltune.models.calls import CallError, Fault
from evaltune.models.clients import odd_replies
from evaltune.models.clients.client import Client, Request
from evaltune.models.clients.exchange import CURRENT, Exchange
from evaltune.models.clients.messages import messages_of, parameters_of, value_of
from evaltune.models.clients.refusals import Lessons, adapted, lesson_from, with_advice
from evaltune.models.http_faults import credentials_error
from evaltune.models.usage import metering

_SETTINGS = ("max_tokens", "temperature", "top_p")


class ChatConnection:
    def __init__(self, client: Client) -> None:
        self.client = client
        # What this model has refused so far.
        self.lessons: Lessons = {}
        self._invalid = InvalidReplies()

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        request, exchange, response = await self.exchange(payload, self.lessons)
        value = await self.read(request, exchange.reply or b"", response)
        reply = orjson.loads(exchange.reply or b"{}")
        own_servers.check_tools(reply, request)
        value |= own_servers.server_notes(reply, _texts(request))
        notes = request["warnings"] | self.client.warnings(request) | value.get("warnings", {})
        return ({} if "usage" in value else unmetered(payload)) | value | ({"warnings": notes} if notes else {})

    async def aclose(self) -> None:
        await self.client.aclose()

    async def exchange(
        self, payload: Mapping[str, Any], known: Lessons, *, dry: bool = False
    ) -> tuple[Request, Exchange, ModelResponse | Exception]:
        """Tries another request after each refusal that shows a way. Refusals cost nothing."""
        guessed: Lessons = {}
        refused: list[tuple[Request, CallError]] = []
        while True:
            request = adapted(payload, self.client, {**known, **guessed})
            for earlier, first_error in refused:
                if earlier == request:
                    raise self.client.api.with_key_source(with_advice(first_error, request))
            exchange = Exchange(self.client.api.extra_body(payload), dry)
            response = await self._call_library(request, exchange)
            if not (error := exchange.error if exchange.request else _unsent_error(response, request)):
                # A full context is that one prompt's problem.
                if guessed and not dry and not any("context" in each.message for _, each in refused):
                    self.lessons = {**self.lessons, **guessed}
                return request, exchange, response
            refused.append((request, error))
            guessed = {**guessed, **lesson_from(error, request, self.client)}

    async def read(self, request: Request, body: bytes, response: ModelResponse | Exception | None) -> dict[str, Any]:
        """The value to store. With no `response`, the library has not seen the reply yet."""
        try:
            reply = orjson.loads(body)
        except orjson.JSONDecodeError:
            reply = None
        if not isinstance(reply, dict):
            raise self._invalid.error(body)
        used = metering(reply, request["flavor"])
        if failure := odd_replies.failure_in(reply):
            if not used:
                raise odd_replies.unbilled_error(failure)
            # The driver books its price, and asks again.
            return {"parts": [], "stop": "error", "detail": str(failure), "tokens": sum(used["usage"]), **used}
        response = response or await self._call_library(request, Exchange(reply=body))
        if isinstance(response, Exception) and (repaired := odd_replies.repaired_chat(reply)):
            response = await self._call_library(request, Exchange(reply=repaired))
        if isinstance(response, Exception):
            value = odd_replies.salvaged(reply, request["flavor"], f"its reply cannot be read ({response})"[:300])
        else:
            value = value_of(response, len(request["messages"]))
        if not (used or value["parts"] or value["stop"] in ("length", "refusal") or reply.get("choices")):
            raise self._invalid.error(body)
        self._invalid.answered = True
        if used and used["usage"][3] > odd_replies.visible_tokens(reply):
            value["thought"] = True
        return value | used

    async def _call_library(self, request: Request, exchange: Exchange) -> ModelResponse | Exception:
        model = self.client.model(request)
        settings: Any = {name: request[name] for name in _SETTINGS if name in request} | self.client.settings(request)
        token = CURRENT.set(exchange)
        try:
            return await model_request(
                model,
                messages_of(request, model),
                model_settings=settings,
                model_request_parameters=parameters_of(request),
                instrument=False,
            )
        except Exception as error:
            return error
        finally:
            CURRENT.reset(token)


def _texts(request: Request) -> Iterator[str]:
    yield request.get("system", "")
    for message in request["messages"]:
        yield from (holder["content"] for holder in message.get("results", [message]) if "content" in holder)


def _unsent_error(error: Any, request: Request) -> CallError:
    """The library or the SDK gave up before anything was sent."""
    # If the schema may be why, the message names it, and the next try shows it in the prompt.
    what = "this request and its schema" if "schema" in request else "this request"
    return credentials_error(error) or CallError(Fault.REJECTED, f"{what} cannot be sent: {error}")
