"""Chat Completions and Responses, as OpenAI, Azure, OpenRouter and servers that imitate them serve them."""

from collections.abc import Mapping
from typing import Any

import openai
from pydantic_ai.models import Model
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from evaltune.models.api import ModelApi
from evaltune.models.calls import Connection, WorkerContext
from evaltune.models.clients.client import NO_GUESSES, Client, Request, cache_settings
from evaltune.models.clients.openai_batches import OpenAiBatches
from evaltune.models.clients.openai_sdk import OWN_URLS, sdk_client
from evaltune.spec.schema.model import is_openai_reasoning


async def connect(api: ModelApi, context: WorkerContext) -> Connection:
    sdk = sdk_client(api, context)
    client = (OpenRouterClient if api.provider == "openrouter" else OpenAiClient)(api, sdk)
    return OpenAiBatches(client, sdk, openai)


class OpenAiClient(Client):
    def __init__(self, api: ModelApi, sdk: openai.AsyncOpenAI) -> None:
        super().__init__(api)
        self._sdk = sdk
        self._models: dict[tuple[str, str, bool], Model] = {}
        self._at_openai = api.provider == "openai" and api.base_url in (None, OWN_URLS["openai"])
        self._reasons = api.provider in ("openai", "azure_openai") and is_openai_reasoning(api.name)

    def options(self, payload: Mapping[str, Any]) -> dict[str, Any]:
        api = self.api
        # On Chat Completions, the newest models take tools only if they do not think.
        responses = not api.chat_first and (self._at_openai or (self._reasons and "tools" in payload))
        # Servers that only imitate OpenAI may ignore the newer key, and then nothing bounds the cost.
        newer = self._at_openai or self._reasons or api.provider == "azure_openai"
        return {
            "flavor": api.api or ("responses" if responses else "chat"),
            "limit": "max_completion_tokens" if newer else "max_tokens",
            "encrypted": not (self._at_openai and api.name.startswith(("gpt-3", "gpt-4"))),
        }

    def model(self, request: Request) -> Model:
        kind = flavor, limit, encrypted = request["flavor"], request["limit"], request["encrypted"]
        if kind not in self._models:
            profile = NO_GUESSES | {
                "openai_chat_supports_max_completion_tokens": limit != "max_tokens",
                "openai_supports_encrypted_reasoning_content": encrypted,
            }
            self._models[kind] = self._new_model(flavor, profile)
        return self._models[kind]

    def settings(self, request: Request) -> dict[str, Any]:
        settings = {"openai_reasoning_effort": request["effort"]} if "effort" in request else {}
        # The cases are not left with the provider. Reasoning comes back encrypted, and goes out with the next call.
        return settings | ({"openai_store": False} if request["flavor"] == "responses" else {})

    async def aclose(self) -> None:
        await self._sdk.close()

    def _new_model(self, flavor: str, profile: Any) -> Model:
        kind = OpenAIResponsesModel if flavor == "responses" else OpenAIChatModel
        return kind(self.api.name, provider=OpenAIProvider(openai_client=self._sdk), profile=profile)


class OpenRouterClient(OpenAiClient):
    def settings(self, request: Request) -> dict[str, Any]:
        if request["flavor"] == "responses":
            return super().settings(request)
        effort = {"openrouter_reasoning": {"effort": request["effort"]}} if "effort" in request else {}
        return cache_settings(request, "openrouter") | effort

    def _new_model(self, flavor: str, profile: Any) -> Model:
        from pydantic_ai.models.openrouter import OpenRouterModel
        from pydantic_ai.providers.openrouter import OpenRouterProvider

        # The library refuses a name without its maker, which a preset or a gateway's alias may have.
        if flavor == "responses" or "/" not in self.api.name:
            return super()._new_model(flavor, profile)
        return OpenRouterModel(self.api.name, provider=OpenRouterProvider(openai_client=self._sdk), profile=profile)
