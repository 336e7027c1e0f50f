"""What the services of all providers have in common: an address, a key and a price."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from evaltune.errors import InputError
from evaltune.models.calls import BATCH_PRICE, BATCHED, UNMETERED, Bill, CallError, Fault, Service, Usage, WorkerContext
from evaltune.models.prices import Tariff
from evaltune.models.providers import PROVIDERS
from evaltune.spec.identity import digest
from evaltune.spec.variables import expand_text, without_secrets

# Providers add a preamble of their own for tools and output schemas.
_PREAMBLE_TOKENS = 1024
# Rounding up lets many calls share one cached price.
_TOKEN_STEP = 64
# So many replies that no model wrote, and never one that a model did, mean a wrong address.
_INVALID_REPLIES = 8


@dataclass(frozen=True)
class ModelApi(Service):
    tariff: Tariff
    base_url: str | None
    # As written: usually `${VAR}`, which each worker reads from its own environment.
    api_key: str | None = field(repr=False)
    # The agent file's folder. Two projects can name one model, each with its own key in its `.env`.
    root: Path
    # As written, like the key.
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    # An `extra_body` that holds a secret, as JSON. Payloads carry it with the secret masked.
    secret_body: bytes = field(default=b"", repr=False)
    # `api`, if it is written.
    api: str | None = None
    # Set by a written `endpoint`, which is spoken to with Chat Completions unless it asks for Responses.
    chat_first: bool = False

    billed = True
    portable = True

    @property
    def name(self) -> str:
        return self.tariff.model

    @property
    def provider(self) -> str:
        return self.tariff.provider

    @property
    def identity(self) -> Any:
        # A local model's server takes a new port each time.
        server = (self.provider, None if self.provider == "local" else self.base_url)
        # A header can choose a route or a beta feature.
        return (*server, digest(without_secrets({"headers": dict(self.headers)}))) if self.headers else server

    def bill(self, value: Mapping[str, Any]) -> Bill:
        bill = self.tariff.bill_for(value)
        return bill._replace(usd=BATCH_PRICE * bill.usd) if BATCHED in value else bill

    def billing_warning(self, value: Mapping[str, Any]) -> str | None:
        if UNMETERED not in value:
            return None
        return f"{self.name} reports no token usage, so its calls count at their worst case."

    def worst_case(self, payload: Mapping[str, Any]) -> Bill:
        most = most_tokens(payload)
        return self.tariff.worst_case(most.input, most.output)

    def extra_body(self, payload: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return orjson.loads(self.secret_body) if self.secret_body else payload.get("extra_body")

    def key(self, context: WorkerContext) -> str | None:
        if self.api_key:
            key = expand_text(self.api_key, context.environment, f"api_key of {self.name}").strip()
        else:
            found = (context.environment.get(name, "").strip() for name in PROVIDERS[self.provider].key_variables)
            key = next(filter(None, found), "")
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"The key for {self.name} holds characters that no key has. Copy it again.")
        return key or None

    async def check_key(self, context: WorkerContext) -> None:
        info = PROVIDERS[self.provider]
        expected = self.api_key or (info.key_variables and not (self.base_url or info.account_variables))
        if expected and self.provider != "local" and not self.key(context):
            # Only the SDK knows whether it has other credentials.
            await (await self.open(context)).aclose()

    def sole_key(self, context: WorkerContext) -> str | None:
        """For an SDK that would otherwise send any credentials that it finds, perhaps to someone else's endpoint."""
        if not (key := self.key(context)) and self.api_key:
            raise InputError(f"api_key of {self.name}: {self.api_key} is empty. Export the key, or put it in .env.")
        return key

    def missing_key(self) -> InputError:
        variable = PROVIDERS[self.provider].key_variables[0]
        return InputError(f"No key for {self.name}. Export {variable}, add it to .env, or set `api_key`.")

    def with_key_source(self, error: CallError) -> CallError:
        """Advice to check `api_key` is of no use where none is written."""
        if self.api_key or error.fault != Fault.FATAL:
            return error
        info = PROVIDERS[self.provider]
        sources = [*info.key_variables, *["the cloud's credentials"] * bool(info.account_variables)]
        advice = f"No `api_key` is written, so check {' or '.join(sources)}, in the environment and in .env."
        return CallError(error.fault, error.message.replace("Check `api_key`.", advice, 1))

    def request_headers(self, context: WorkerContext) -> dict[str, str]:
        headers = {}
        for name, written in self.headers:
            where = f"headers.{name} of {self.name}"
            headers[name] = expand_text(written, context.environment, where).strip()
            if re.search(r"[^\t -~]", headers[name]):
                raise InputError(f"{where} holds a line end or a character outside ASCII. Remove it.")
        return headers


def media_in(payload: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    return (each for message in payload.get("messages", ()) for each in message.get("media", ()))


def most_tokens(payload: Mapping[str, Any]) -> Usage:
    # No token is shorter than a byte.
    size = len(orjson.dumps(payload)) + _PREAMBLE_TOKENS * ("tools" in payload or "schema" in payload)
    size += sum(each["tokens"] for each in media_in(payload))
    return Usage(input=-(-size // _TOKEN_STEP) * _TOKEN_STEP, output=payload.get("max_tokens", 0))


def unmetered(payload: Mapping[str, Any]) -> dict[str, Any]:
    """For a reply that reports no tokens. Counted as nothing, it would slip under every cap."""
    return {"usage": list(most_tokens(payload)), UNMETERED: True}


@dataclass
class InvalidReplies:
    """Tells a stray page of a proxy's from an address where no model answers."""

    answered: bool = False
    _count: int = 0

    def error(self, body: bytes) -> CallError:
        self._count += 1
        message = f"the reply is not a model's answer: {body!r}"
        # It may have been billed, like any answer that did not arrive.
        if self.answered or self._count < _INVALID_REPLIES:
            return CallError(Fault.CUT, message)
        return CallError(Fault.FATAL, f"no model answers there. Check `endpoint`; {message}")
