"""Anthropic's Messages API, at Anthropic or on Vertex AI."""

from typing import Any

import anthropic
from pydantic_ai.models import Model
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from evaltune.models.api import ModelApi
from evaltune.models.calls import Connection, WorkerContext
from evaltune.models.clients.anthropic_batches import AnthropicBatches
from evaltune.models.clients.client import NO_GUESSES, SAMPLING_VERSION, Client, Request, cache_settings
from evaltune.models.clients.exchange import http_client


async def connect(api: ModelApi, context: WorkerContext) -> Connection:
    key = api.sole_key(context)
    sdk = anthropic.AsyncAnthropic(
        api_key=key,
        auth_token=None if key else context.environment.get("ANTHROPIC_AUTH_TOKEN"),
        **sdk_options(api, context),
    )
    # A gateway may take its key in a header of its own.
    if not (sdk.api_key or sdk.auth_token or sdk.credentials or (api.base_url and api.headers)):
        await sdk.close()
        raise api.missing_key()
    if not (sdk.auth_token or sdk.credentials):
        sdk.api_key = sdk.api_key or "none"
    return AnthropicBatches(AnthropicClient(api, sdk), sdk, anthropic)


def sdk_options(api: ModelApi, context: WorkerContext) -> dict[str, Any]:
    return {
        "base_url": api.base_url,
        "default_headers": api.request_headers(context),
        "max_retries": 0,
        "timeout": None,
        "open_telemetry": False,
        "http_client": http_client(anthropic),
    }


class AnthropicClient(Client):
    flavor = "anthropic"
    closes_objects = True

    def __init__(self, api: ModelApi, sdk: Any) -> None:
        super().__init__(api)
        profile: Any = NO_GUESSES
        self._sdk = sdk
        self._model = AnthropicModel(api.name, provider=AnthropicProvider(anthropic_client=sdk), profile=profile)

    def model(self, request: Request) -> Model:
        return self._model

    def settings(self, request: Request) -> dict[str, Any]:
        settings = cache_settings(request, "anthropic")
        if "effort" in request:
            settings["anthropic_effort"] = request["effort"]
        if "temperature" in request or "top_p" in request:
            settings["extra_headers"] = dict(SAMPLING_VERSION)
        return settings

    async def aclose(self) -> None:
        await self._sdk.close()
