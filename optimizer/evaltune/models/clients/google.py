"""The Gemini API, and Vertex AI with Gemini or Claude."""

import asyncio
from typing import Any

import google.auth
import openai
from google import genai
from google.auth.exceptions import GoogleAuthError
from google.genai.types import HttpOptions, HttpRetryOptions
from pydantic_ai.models import Model
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.google_cloud import GoogleCloudProvider

from evaltune.errors import InputError
from evaltune.models.api import ModelApi
from evaltune.models.calls import Connection, WorkerContext
from evaltune.models.clients.client import NO_GUESSES, Client, Request
from evaltune.models.clients.connection import ChatConnection
from evaltune.models.clients.exchange import http_client

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


async def connect(api: ModelApi, context: WorkerContext) -> Connection:
    key, on_vertex = api.sole_key(context), api.provider == "vertex"
    if not (key or on_vertex):
        raise api.missing_key()
    if on_vertex and (api.api or ("messages" if api.name.startswith("claude") else None)):
        return ChatConnection(await _claude(api, context, key))
    account = {"api_key": key} if key else await asyncio.to_thread(_cloud_account, api, context)
    # OpenAI's SDK brings the aiohttp transport for the HTTP library that all three use.
    http = http_client(openai)
    options = HttpOptions(
        base_url=api.base_url,
        api_version="v1beta1" if on_vertex else "v1beta",
        headers=api.request_headers(context),
        httpx_async_client=http,
        retry_options=HttpRetryOptions(attempts=1),
    )
    return ChatConnection(GoogleClient(api, genai.Client(vertexai=on_vertex, http_options=options, **account), http))


async def _claude(api: ModelApi, context: WorkerContext, token: str | None) -> Client:
    from anthropic import AsyncAnthropicVertex

    from evaltune.models.clients.anthropic import AnthropicClient, sdk_options

    account = await asyncio.to_thread(_cloud_account, api, context, token)
    options = sdk_options(api, context)
    options["base_url"] = api.base_url and f"{api.base_url}/v1"
    sdk = AsyncAnthropicVertex(
        project_id=account["project"],
        region=account["location"],
        credentials=account["credentials"],
        access_token=token,
        **options,
    )
    return AnthropicClient(api, sdk)


def _cloud_account(api: ModelApi, context: WorkerContext, token: str | None = None) -> dict[str, Any]:
    """Google's libraries read only the process's own variables, and not `.env`."""
    variables, credentials, project = context.environment, None, None
    try:
        if not token and (path := variables.get("GOOGLE_APPLICATION_CREDENTIALS")):
            found = context.folders.get(str(api.root), api.root) / path
            load: Any = google.auth.load_credentials_from_file
            credentials, project = load(str(found) if found.exists() else path, scopes=_SCOPES)
        elif not token:
            credentials, project = google.auth.default(scopes=_SCOPES)
    except GoogleAuthError as error:
        raise InputError(
            f"No Google Cloud credentials for {api.name}. Run `gcloud auth application-default login`, "
            f"set GOOGLE_APPLICATION_CREDENTIALS, or set `api_key`. {error}"
        ) from None
    if not (project := variables.get("GOOGLE_CLOUD_PROJECT") or project):
        raise InputError(f"No Google Cloud project for {api.name}. Export GOOGLE_CLOUD_PROJECT, or add it to .env.")
    location = variables.get("GOOGLE_CLOUD_LOCATION") or "global"
    return {"credentials": credentials, "project": project, "location": location}


class GoogleClient(Client):
    flavor = "gemini"

    def __init__(self, api: ModelApi, sdk: genai.Client, http: Any) -> None:
        super().__init__(api)
        provider = GoogleCloudProvider(client=sdk) if sdk.vertexai else GoogleProvider(client=sdk)
        profile: Any = NO_GUESSES | {"supports_thinking": True}
        self._http, self._model = http, GoogleModel(api.name, provider=provider, profile=profile)
        self._ignores_sampling = (provider.model_profile(api.name) or {}).get("google_ignores_sampling_params")

    def model(self, request: Request) -> Model:
        return self._model

    def settings(self, request: Request) -> dict[str, Any]:
        if "effort" not in request:
            return {}
        return {"thinking": request["effort"] != "none" and request["effort"]}

    def warnings(self, request: Request) -> dict[str, str]:
        sent = (name for name in ("temperature", "top_p") if self._ignores_sampling and name in request)
        return {
            name: f"Google says that {self.api.name} ignores {name}. Set or tune `effort` instead."
            for name in sent
            if name not in request.get("droppable", ()) or request["droppable"][name]
        }

    async def aclose(self) -> None:
        await self._http.aclose()
