"""What differs between providers, once pydantic-ai has done its part."""

import warnings
from collections.abc import Mapping
from typing import Any

from pydantic_ai.models import Model

from evaltune.models.api import ModelApi
from evaltune.models.usage import Flavor

# A payload as it is sent: without what the provider has refused, and with the keys of `Client.options`.
Request = Mapping[str, Any]

# The library would drop settings, lower limits, refuse requests and change text, each by a guess from the
# model's name. Here the provider decides.
NO_GUESSES: dict[str, Any] = {
    "supports_tools": True,
    "supports_json_schema_output": True,
    "supports_image_output": False,
    "native_output_requires_schema_in_instructions": False,
    "may_tokenize_special_tokens_in_content": False,
    "deprecation": None,
    # Unused, and a lookup would load the price list.
    "context_window": None,
    # `without_thinking` does this for all providers, and only at the start of a reply.
    "thinking_tags": ("<\0think>", "</\0think>"),
    "anthropic_disallows_sampling_settings": False,
    "anthropic_disallows_temperature_with_top_p": False,
    "anthropic_restricts_sampling_with_thinking": False,
    "anthropic_enforces_strict_schema_limits": False,
    "anthropic_max_output_tokens": None,
    "bedrock_disallows_sampling_settings": False,
    "google_ignores_sampling_params": False,
    "google_supports_tool_combination": True,
    "openai_supports_reasoning": False,
    "openai_unsupported_model_settings": (),
    "openai_chat_function_tools_require_reasoning_off": False,
    "openai_responses_requires_streaming": False,
}
# Later versions of Anthropic's API refuse `temperature` and `top_p` on every model.
SAMPLING_VERSION = {"anthropic-version": "2023-06-01"}

warnings.filterwarnings("ignore", module="pydantic_ai")


class Client:
    flavor: Flavor
    # Whether the API enforces only schemas whose objects list all their keys.
    closes_objects = False

    def __init__(self, api: ModelApi) -> None:
        self.api = api

    def options(self, payload: Mapping[str, Any]) -> dict[str, Any]:
        """How to send it, until a refusal shows a better way."""
        return {"flavor": self.flavor}

    def model(self, request: Request) -> Model:
        raise NotImplementedError

    def settings(self, request: Request) -> dict[str, Any]:
        """The library's settings for `effort` and the cache."""
        raise NotImplementedError

    def warnings(self, request: Request) -> dict[str, str]:
        return {}

    async def aclose(self) -> None:
        raise NotImplementedError


def cache_settings(request: Request, provider: str) -> dict[str, Any]:
    """Marks a shared prefix that has no demos. The library's own choice would cache each question instead."""
    if request.get("cached") != 0:
        return {}
    return {f"{provider}_cache_{'instructions' if 'system' in request else 'tool_definitions'}": True}
