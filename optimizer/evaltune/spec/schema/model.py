"""A `model` block: the agent's, a judge's or the proposer's."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from evaltune.spec.schema.base import Block

Provider = Literal[
    "anthropic", "openai", "azure_openai", "gemini", "vertex", "bedrock", "openrouter", "ollama", "local"
]

# Models whose makers say that they take no `temperature` and `top_p`. Any other is asked.
_CLAUDE_WITHOUT_SAMPLING = re.compile(r"claude-(opus|sonnet|haiku|fable|mythos)-(4[-.][78]|5)(?!\d)")
_OPENAI_WITHOUT_SAMPLING = re.compile(r"(o[134]|gpt-5)(-mini|-nano|-pro)?(-\d{4}-\d\d-\d\d)?")
_CLAUDE_THINKING = re.compile(r"claude-[a-z]+-(4[-.][7-9]|[5-9])(?!\d)")
_OPENAI_REASONING = re.compile(r"o\d|gpt-([5-9]|\d\d(?!-turbo))")
_GEMINI_THINKING = re.compile(r"gemini-(2\.5|[3-9])")
_THINKING_BUDGET = re.compile(r"'(?:budget_tokens|thinking_?budget)': (\d+)", re.IGNORECASE)
_APIS = dict.fromkeys(("openai", "azure_openai", "openrouter"), ("chat", "responses")) | {"vertex": ("messages",)}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
# What `extra_body` cannot hold, without case and underscores, and why.
_NOT_EXTRA = {
    "Use `max_tokens`, from which the price of a call is reserved": (
        "maxtokens maxcompletiontokens maxoutputtokens maxnewtokens numpredict npredict"
    ),
    "It is billed beyond what is reserved for one answer": (
        "n bestof candidatecount prediction plugins websearchoptions searchparameters mcpservers container"
        " contextmanagement compaction"
    ),
    "It would send the call to a model whose price was not reserved. Use `name`": "model models fallbacks route",
    "Use the block's own key for it": "temperature topp",
    "evaltune writes that part of the request": (
        "messages input contents prompt system instructions systeminstruction tools cachedcontent conversation"
        " previousresponseid stream background"
    ),
}
# The blocks in which providers keep such keys.
_SETTING_BLOCKS = ("generationconfig", "inferenceconfig", "additionalmodelrequestfields", "options", "toolconfig")


class ModelSpec(Block):
    provider: Provider
    name: str = Field(min_length=1)
    temperature: float = Field(0.3, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    max_tokens: int = Field(1000, ge=1)
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    endpoint: str | None = None
    api: Literal["chat", "responses", "messages"] | None = None
    api_key: str | None = Field(None, repr=False)
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    extra_body: dict[str, Any] = Field(default_factory=dict, repr=False)
    api_version: str | None = None
    auth_provider: Literal["api_key", "oauth_token", "custom", "bedrock", "vertex", "foundry"] | None = None

    def __hash__(self) -> int:
        """Pydantic's own would fail on `headers` and `extra_body`."""
        return hash((self.provider, self.name))

    @property
    def is_claude(self) -> bool:
        return self.provider == "anthropic" or (self.provider in ("bedrock", "vertex") and "claude" in self.name)

    @property
    def is_at_openai(self) -> bool:
        return self.provider == "openai" and not self.endpoint

    @property
    def thinking_budget(self) -> int:
        """The tokens that `extra_body` sets aside for thinking, which count against `max_tokens`."""
        return max(map(int, _THINKING_BUDGET.findall(str(self.extra_body))), default=0)

    @property
    def refuses_sampling(self) -> bool:
        """Whether it is known to take no `temperature` and `top_p`. Only a maker's own names say so."""
        if self.is_claude:
            return bool(_CLAUDE_WITHOUT_SAMPLING.search(self.name))
        return self.is_at_openai and bool(_OPENAI_WITHOUT_SAMPLING.fullmatch(self.name))

    @property
    def likely_thinks(self) -> bool:
        """A guess from its name. It may choose a first try, and nothing else."""
        if self.provider in ("ollama", "local"):
            return False
        if self.provider in ("openai", "azure_openai"):
            return is_openai_reasoning(self.name)
        name = self.name.rpartition("/")[2]
        return bool(_CLAUDE_THINKING.search(name) or is_openai_reasoning(name) or _GEMINI_THINKING.match(name))

    def with_defaults(self, **values: Any) -> Self:
        """With these values for the keys that the user did not write. They still count as not written."""
        return self.overruled(**{key: value for key, value in values.items() if key not in self.model_fields_set})

    def overruled(self, **values: Any) -> Self:
        """With these values, which count as not written."""
        written = self.model_fields_set - values.keys()
        copy = self.model_copy(update=values)
        copy.model_fields_set.intersection_update(written)
        return copy

    @model_validator(mode="after")
    def _check_provider(self) -> Self:
        if self.provider == "azure_openai" and not self.endpoint:
            raise ValueError("azure_openai needs `endpoint`, such as https://NAME.openai.azure.com.")
        if self.endpoint and not self.endpoint.startswith(("http://", "https://")):
            raise ValueError("`endpoint` must start with http:// or https://.")
        if re.match(r"https?://[^/]*@", self.endpoint or ""):
            raise ValueError("`endpoint` cannot hold a user or a password. Remove them, and use `api_key`.")
        if self.auth_provider in ("bedrock", "vertex", "foundry"):
            fix = f"Write `provider: {self.auth_provider}` instead."
            if self.auth_provider == "foundry":
                fix = "Remove it, and give Foundry's address as `endpoint` and its key as `api_key`."
            raise ValueError(f"auth_provider '{self.auth_provider}' is not supported. {fix}")
        if self.is_claude and not self.refuses_sampling and self.temperature > 1:
            raise ValueError(f"Anthropic takes a `temperature` from 0 to 1, not {self.temperature}.")
        if self.api and self.api not in (apis := _APIS.get(self.provider, ())):
            fix = f"Use {' or '.join(apis)}." if apis else "Remove it."
            raise ValueError(f"provider {self.provider} has no `api: {self.api}`. {fix}")
        return self

    @model_validator(mode="after")
    def _check_additions(self) -> Self:
        if not all(map(_HEADER_NAME.fullmatch, self.headers)):
            raise ValueError("`headers` has a name with a space, a colon or the like. Write `Name: value` lines.")
        for path, key in _setting_keys(self.extra_body, "extra_body"):
            if why := next((why for why, keys in _NOT_EXTRA.items() if key in keys.split()), None):
                raise ValueError(f"{path} cannot be set. {why}.")
        return self


def is_openai_reasoning(name: str) -> bool:
    return bool(_OPENAI_REASONING.match(name))


def _setting_keys(block: Mapping[str, Any], path: str) -> Iterator[tuple[str, str]]:
    for key, value in block.items():
        plain = str(key).lower().replace("_", "")
        yield f"{path}.{key}", plain
        if plain in _SETTING_BLOCKS:
            if not isinstance(value, Mapping):
                raise ValueError(f"{path}.{key} must be a block of `key: value` lines.")
            yield from _setting_keys(value, f"{path}.{key}")
