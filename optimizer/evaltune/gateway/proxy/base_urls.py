"""The variables from which the providers' SDKs take their address."""

from collections.abc import Mapping
from typing import NamedTuple


class _Sdk(NamedTuple):
    default: str
    keys: tuple[str, ...]
    # The SDK's own variable, and then those that frameworks and other clouds use in its place.
    variables: tuple[str, ...]


_SDKS = (
    _Sdk(
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        ("OPENAI_BASE_URL", "OPENAI_API_BASE", "AZURE_OPENAI_ENDPOINT"),
    ),
    _Sdk(
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"),
    ),
    _Sdk(
        "https://generativelanguage.googleapis.com",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        ("GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL"),
    ),
)


def base_urls(environment: Mapping[str, str]) -> dict[str, str]:
    """By variable, where a program with this environment sends its calls.

    With no key and no address here, the program finds both elsewhere, and a variable of ours would hide its address.
    """
    found: dict[str, str] = {}
    for sdk in _SDKS:
        named = {name: url.rstrip("/") for name in sdk.variables if (url := environment.get(name, "").strip())}
        found |= named or ({sdk.variables[0]: sdk.default} if any(map(environment.get, sdk.keys)) else {})
    return found


def joined(base: str, rest: str) -> str:
    """Some frameworks take Anthropic's variable to end in /v1, as their own default does."""
    return f"{base}/v1{rest}" if base == _SDKS[1].default and rest.startswith("/messages") else base + rest


def no_proxy(environment: Mapping[str, str]) -> dict[str, str]:
    """Keeps calls to the gateway, and the keys in them, from going to a company's HTTP proxy."""
    if not any(environment.get(name) for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy")):
        return {}
    hosts = ",".join(filter(None, [environment.get("no_proxy") or environment.get("NO_PROXY"), "127.0.0.1"]))
    return {"NO_PROXY": hosts, "no_proxy": hosts}
