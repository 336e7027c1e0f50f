"""A model block that reaches the provider as the user's program does."""

import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from evaltune.agents.answer import Step
from evaltune.spec.variables import escape

_PATH = re.compile(
    r"/v1/messages|/openai/deployments/(?P<deployment>[^/]+)/chat/completions|/chat/completions|/responses"
    r"|/v1\w*/(?:projects/(?P<project>[^/]+)/locations/[^/]+/publishers/\w+/)?models/[^/]+"
)
_PROVIDERS = {"anthropic": "anthropic", "chat": "openai", "responses": "openai", "gemini": "gemini"}
# By the address that needs no `endpoint`: the provider, and the usual variable of its key.
_HOSTED = {
    "https://api.anthropic.com": ("anthropic", "ANTHROPIC_API_KEY"),
    "https://api.openai.com/v1": ("openai", "OPENAI_API_KEY"),
    "https://generativelanguage.googleapis.com": ("gemini", "GEMINI_API_KEY"),
    "https://openrouter.ai/api/v1": ("openrouter", "OPENROUTER_API_KEY"),
}
_OWN_VARIABLE = "PROPOSER_API_KEY"


class ModelBlock(NamedTuple):
    settings: dict[str, Any]
    # Set if the program's key is in no variable: the one that the block names for it.
    missing_key: str | None


def model_block(calls: Sequence[Step], environment: Mapping[str, str]) -> ModelBlock:
    """For the dearest model that the program called, which is likely to be its best."""
    usable = [call for call in calls if call.request and call.request["api"] in _PROVIDERS]
    call = max(usable, key=lambda call: (not call.error, call.usd / max(1, call.tokens)))
    request = call.request or {}
    path = [*_PATH.finditer(request["url"])][-1:]
    base, parts = (request["url"][: path[0].start()], path[0].groupdict()) if path else (request["url"], {})
    if parts.get("project"):
        # It finds the project and the credentials as Google's SDK does.
        own = {} if base.endswith(".googleapis.com") else {"endpoint": _written(base, "vertex", environment)}
        return ModelBlock({"provider": "vertex", "name": call.model, **own}, None)
    provider, usual = _HOSTED.get(base, (_PROVIDERS[request["api"]], _OWN_VARIABLE))
    block = {"provider": provider, "name": parts.get("deployment") or call.model}
    endpoint = _written(base, provider, environment)
    if parts.get("deployment"):
        block |= {"provider": "azure_openai", "endpoint": endpoint}
    elif provider == "gemini" and not (find_spec("google") and find_spec("google.genai")):
        # Gemini also speaks Chat Completions, which needs no extra.
        block |= {"provider": "openai", "endpoint": f"{endpoint}/v1beta/openai"}
    elif base not in _HOSTED:
        block |= {"endpoint": endpoint} | ({"api": "responses"} if request["api"] == "responses" else {})
    # Only the variable whose value the program sent there: no other key may go to that address.
    if request["variables"] is None:
        return ModelBlock(block | {"api_key": "none"}, None)
    name = min(
        request["variables"], key=lambda name: (name != usual, not name.endswith("API_KEY"), name), default=usual
    )
    return ModelBlock(block | {"api_key": f"${{{name}}}"}, None if name in environment else name)


def _written(url: str, provider: str, environment: Mapping[str, str]) -> str:
    """As the variable that holds it, if one does, so that the proposer moves with the program."""
    names = [name for name, value in environment.items() if value.rstrip("/") == url and name.isidentifier()]
    # One gateway may serve several providers, each under a variable of its own.
    name = min(names, key=lambda name: (provider not in name.lower(), name), default=None)
    return f"${{{name}}}" if name else escape(url)
