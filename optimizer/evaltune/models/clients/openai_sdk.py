"""OpenAI's SDK, pointed at any provider that speaks its API."""

import openai

from evaltune.models.api import ModelApi
from evaltune.models.calls import WorkerContext
from evaltune.models.clients.exchange import http_client

OWN_URLS = {
    "openai": "https://api.openai.com/v1",
    "openrouter": "https://openrouter.ai/api/v1",
    "gemini": "https://generativelanguage.googleapis.com",
}


def sdk_client(api: ModelApi, context: WorkerContext) -> openai.AsyncOpenAI:
    key = api.key(context)
    if key is None and (api.base_url is None or (api.provider == "azure_openai" and not api.headers)):
        raise api.missing_key()
    return openai.AsyncOpenAI(
        # The SDK insists on a key, which a server of one's own may not want.
        api_key=key or "none",
        base_url=(api.base_url or OWN_URLS[api.provider]) + "/v1beta/openai" * (api.provider == "gemini"),
        default_headers=api.request_headers(context),
        max_retries=0,
        timeout=None,
        http_client=http_client(openai),
    )
