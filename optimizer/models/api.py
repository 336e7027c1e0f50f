"""What the providers' HTTP APIs have in common, as a service."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import orjson

from optimizer.errors import InputError
from optimizer.models.calls import Bill, CallError, Fault, Service, Site, Usage
from optimizer.models.chat import Completion, Prompt
from optimizer.models.http_faults import network_error, status_error
from optimizer.models.prices import Tariff
from optimizer.spec.schema.model import ModelSpec
from optimizer.spec.variables import expand_text

# Providers add a preamble of their own for tools and output schemas.
_PREAMBLE_TOKENS = 1024
# Rounding up lets many calls share one cached price.
_TOKEN_STEP = 64


@dataclass(frozen=True)
class ModelApi(Service):
    tariff: Tariff
    base_url: str | None
    # As written: usually `${VAR}`, which each worker reads from its own environment.
    api_key: str | None = field(repr=False)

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

    def bill(self, value: Mapping[str, Any]) -> Bill:
        return self.tariff.bill(Usage(*value["usage"]))

    def worst_case(self, payload: Mapping[str, Any]) -> Bill:
        # No token is shorter than a byte.
        size = len(orjson.dumps(payload))
        size += _PREAMBLE_TOKENS * any(
            key in payload for key in ("tools", "output_config", "response_format")
        )
        output = payload.get("max_tokens") or payload.get("max_completion_tokens") or 0
        prompt = -(-size // _TOKEN_STEP) * _TOKEN_STEP
        return self.tariff.worst_case(prompt, output, cached=self.tariff.provider == "anthropic")

    def key(self, site: Site, variable: str) -> str | None:
        if self.api_key:
            key = expand_text(self.api_key, site.environment, f"api_key of {self.name}").strip()
        else:
            key = site.environment.get(variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"The key for {self.name} holds characters that no key has. Copy it again.")
        return key or None

    def missing_key(self, variable: str) -> InputError:
        return InputError(f"No key for {self.name}. Export {variable}, add it to .env, or set `api_key`.")


@dataclass
class SdkConnection:
    """Posts bodies that are already encoded, and keeps of each reply only what is used."""

    sdk: ModuleType
    client: Any
    path: str
    condense: Callable[[Any], dict[str, Any]]

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        try:
            body = await self.client.post(self.path, body=payload, cast_to=bytes)
        except self.sdk.APIStatusError as error:
            raise status_error(error.status_code, error.response.text, error.response.headers) from None
        except self.sdk.APIConnectionError as error:
            raise network_error(error) from None
        try:
            return self.condense(orjson.loads(body))
        except (ValueError, LookupError, TypeError, AttributeError):
            # A proxy's page, say. It may have been billed, like any answer that did not arrive.
            raise CallError(Fault.CUT, f"the reply is not a model's answer: {body[:200]!r}") from None

    async def aclose(self) -> None:
        await self.client.close()
