"""Where each provider is found, and what it needs."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import NamedTuple

from evaltune.errors import InputError
from evaltune.extras import install_advice
from evaltune.spec.schema.model import ModelSpec


class ProviderInfo(NamedTuple):
    # The module under `clients` that talks to it.
    client: str
    # Where its key is looked for if no `api_key` is written, in order.
    key_variables: tuple[str, ...] = ()
    url_variable: str = ""
    # The extra that it needs, and a module that shows that it is installed.
    extra: tuple[str, str] | None = None
    batches: bool = False
    # Whether it caches only a prefix that the request marks.
    marks_cache: bool = False
    # What tells accounts apart, where no key does.
    account_variables: tuple[str, ...] = ()


_GOOGLE = ("google", "google.genai")
PROVIDERS = {
    "anthropic": ProviderInfo(
        "anthropic", ("ANTHROPIC_API_KEY",), "ANTHROPIC_BASE_URL", batches=True, marks_cache=True
    ),
    "openai": ProviderInfo("openai", ("OPENAI_API_KEY",), "OPENAI_BASE_URL", batches=True),
    "azure_openai": ProviderInfo("openai", ("AZURE_OPENAI_API_KEY",)),
    "openrouter": ProviderInfo("openai", ("OPENROUTER_API_KEY",), marks_cache=True),
    "gemini": ProviderInfo("google", ("GEMINI_API_KEY", "GOOGLE_API_KEY"), "GOOGLE_GEMINI_BASE_URL", _GOOGLE),
    "vertex": ProviderInfo(
        "google",
        (),
        "GOOGLE_VERTEX_BASE_URL",
        _GOOGLE,
        account_variables=("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION"),
    ),
    "bedrock": ProviderInfo(
        "bedrock",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
        ("bedrock", "boto3"),
        marks_cache=True,
        account_variables=("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_REGION", "AWS_DEFAULT_REGION"),
    ),
    "ollama": ProviderInfo("ollama", ("OLLAMA_API_KEY",)),
    "local": ProviderInfo("openai"),
}

# Azure's portal shows a deployment's whole address. The v1 API takes the deployment as the model's name.
_AZURE_PATH = re.compile(r"/openai(/.*)?$")
_OLLAMA_URL = "http://localhost:11434"


def base_url(spec: ModelSpec, environment: Mapping[str, str]) -> str | None:
    """None stands for the provider's own."""
    url = (spec.endpoint or environment.get(PROVIDERS[spec.provider].url_variable, "")).rstrip("/")
    match spec.provider:
        case "azure_openai":
            return _AZURE_PATH.sub("", url) + "/openai/v1"
        case "ollama":
            return (url or _OLLAMA_URL).removesuffix("/v1") + "/v1"
        case "anthropic":
            return url.removesuffix("/v1") or None
        case "gemini" | "vertex":
            return re.sub(r"/v1(beta1?)?$", "", url) or None
    return url or None


def check_extra(provider: str) -> None:
    if not (needed := PROVIDERS[provider].extra):
        return
    extra, module = needed
    if not (find_spec(module.partition(".")[0]) and find_spec(module)):
        raise InputError(f"`provider: {provider}` needs the '{extra}' extra. {install_advice(extra)}")
