"""What the providers' HTTP APIs have in common, as a service."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import orjson

from evaltune.errors import InputError
from evaltune.models.calls import BATCH_PRICE, BATCHED, UNMETERED, Bill, CallError, Fault, Service, Usage, WorkerContext
from evaltune.models.chat import Completion, Prompt
from evaltune.models.http_faults import network_error, status_error
from evaltune.models.prices import Tariff
from evaltune.spec.schema.model import ModelSpec
from evaltune.spec.variables import expand_text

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

    billed = True
    portable = True

    @property
    def name(self) -> str:
        return self.tariff.model

    @property
    def identity(self) -> Any:
        # A local model's server takes a new port each time.
        return (self.tariff.provider, None if self.tariff.provider == "local" else self.base_url)

    def encode(self, model: ModelSpec, prompt: Prompt) -> dict[str, Any]:
        raise NotImplementedError

    def decode(self, value: Mapping[str, Any]) -> Completion:
        raise NotImplementedError

    def tool_texts(self, payload: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        """Each tool result in a request, after its tool's name."""
        return iter(())

    def bill(self, value: Mapping[str, Any]) -> Bill:
        bill = self.tariff.bill(Usage(*value["usage"]))
        return bill._replace(usd=BATCH_PRICE * bill.usd) if BATCHED in value else bill

    def billing_warning(self, value: Mapping[str, Any]) -> str | None:
        if UNMETERED not in value:
            return None
        return f"{self.name} reports no token usage, so its calls count at their worst case."

    def worst_case(self, payload: Mapping[str, Any]) -> Bill:
        most = most_tokens(payload)
        return self.tariff.worst_case(most.input, most.output)

    def tool_results(self, payload: Mapping[str, Any], value: Mapping[str, Any]) -> Mapping[str, Bill]:
        """Providers count a prompt as a whole, so it is shared out by size."""
        if "tools" not in payload:
            return {}
        sizes: Counter[str] = Counter()
        for tool, text in self.tool_texts(payload):
            sizes[tool] += len(orjson.dumps(text))
        whole, prompt = len(orjson.dumps(payload)), value["usage"][:3]
        return {
            tool: self.bill({**value, "usage": [round(tokens * size / whole) for tokens in prompt]})
            for tool, size in sizes.items()
        }

    def key(self, context: WorkerContext, variable: str) -> str | None:
        if self.api_key:
            key = expand_text(self.api_key, context.environment, f"api_key of {self.name}").strip()
        else:
            key = context.environment.get(variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"The key for {self.name} holds characters that no key has. Copy it again.")
        return key or None

    def missing_key(self, variable: str) -> InputError:
        return InputError(f"No key for {self.name}. Export {variable}, add it to .env, or set `api_key`.")


def most_tokens(payload: Mapping[str, Any]) -> Usage:
    # No token is shorter than a byte.
    size = len(orjson.dumps(payload))
    if "tools" in payload or "output_config" in payload or "response_format" in payload:
        size += _PREAMBLE_TOKENS
    output = payload.get("max_tokens") or payload.get("max_completion_tokens") or 0
    return Usage(input=-(-size // _TOKEN_STEP) * _TOKEN_STEP, output=output)


@dataclass
class SdkConnection:
    """Posts bodies that are already encoded, and keeps of each reply only what is used."""

    sdk: ModuleType
    client: Any
    path: str
    condense: Callable[[Any], dict[str, Any]]
    _answered: bool = False
    _invalid_replies: int = 0

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        with self.faults(payload):
            body = await self.client.post(self.path, body=payload, cast_to=bytes)
        try:
            value = self.condense(orjson.loads(body))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._invalid(body) from None
        self._answered = True
        if not any(value.get("usage", [True])):
            # Counted as nothing, it would slip under every cap.
            value |= {"usage": list(most_tokens(payload)), UNMETERED: True}
        return value

    @contextmanager
    def faults(self, payload: Mapping[str, Any]) -> Iterator[None]:
        try:
            yield
        except self.sdk.APIStatusError as error:
            response, sent = error.response, orjson.dumps(payload).decode()
            raise status_error(error.status_code, response.text, response.headers, sent=sent) from None
        except self.sdk.APIConnectionError as error:
            raise network_error(error) from None

    def _invalid(self, body: bytes) -> CallError:
        """A proxy's page, say. It may have been billed, like any answer that did not arrive."""
        self._invalid_replies += 1
        message = f"the reply is not a model's answer: {body!r}"
        if self._answered or self._invalid_replies < _INVALID_REPLIES:
            return CallError(Fault.CUT, message)
        return CallError(Fault.FATAL, f"no model answers there. Check `endpoint`; {message}")

    async def aclose(self) -> None:
        await self.client.close()
