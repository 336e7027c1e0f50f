"""A `model` block: the agent's, a judge's or the proposer's."""

import re
from typing import Literal, Self

from pydantic import Field, model_validator

from evaltune.spec.schema.base import Block

Provider = Literal["anthropic", "openai", "azure_openai", "ollama", "local"]

_CLAUDE_WITH_SAMPLING = re.compile(r"claude-(3|instant|2|[a-z]+-4(-[0-6])?(-\d{8}|-latest|@\d+)?$)")
_OPENAI_REASONING = re.compile(r"o\d|gpt-([5-9]|\d\d(?!-turbo))")


class ModelSpec(Block):
    provider: Provider
    name: str = Field(min_length=1)
    temperature: float = Field(0.3, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    max_tokens: int = Field(1000, ge=1)
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    endpoint: str | None = None
    api_key: str | None = Field(None, repr=False)
    api_version: str | None = None
    auth_provider: Literal["api_key", "oauth_token", "custom", "bedrock", "vertex", "foundry"] | None = None

    @property
    def takes_sampling(self) -> bool:
        """Whether the model accepts `temperature` and `top_p`."""
        if self.provider == "anthropic":
            return not self.name.startswith("claude-") or bool(_CLAUDE_WITH_SAMPLING.match(self.name))
        return self.provider in ("ollama", "local") or not _OPENAI_REASONING.match(self.name)

    @model_validator(mode="after")
    def _check_provider(self) -> Self:
        if self.provider == "azure_openai" and not self.endpoint:
            raise ValueError("azure_openai needs `endpoint`, such as https://NAME.openai.azure.com.")
        if self.endpoint and not self.endpoint.startswith(("http://", "https://")):
            raise ValueError("`endpoint` must start with http:// or https://.")
        if re.match(r"https?://[^/]*@", self.endpoint or ""):
            raise ValueError("`endpoint` cannot hold a user or a password. Remove them, and use `api_key`.")
        if self.auth_provider in ("bedrock", "vertex", "foundry"):
            raise ValueError(
                f"auth_provider '{self.auth_provider}' is not supported. "
                "Use api_key, or call that service from a `target`."
            )
        if self.provider == "anthropic" and self.takes_sampling and self.temperature > 1:
            raise ValueError(f"Anthropic takes a `temperature` from 0 to 1, not {self.temperature}.")
        return self
