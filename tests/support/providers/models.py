"""What the server knows of each model. Prices are dollars for a million tokens, and owe nothing to the product."""

import re
from typing import NamedTuple


class Model(NamedTuple):
    input: float
    output: float
    cache_read: float = 0.0
    # Zero if the provider neither reports nor bills cache writes.
    cache_write: float = 0.0
    # It thinks unless it is told not to. OpenAI and Anthropic then refuse a temperature.
    reasons: bool = False
    tools_need_responses: bool = False
    max_output: int = 64_000

    def usd(self, usage):
        rates = (self.input, self.cache_write or self.input, self.cache_read or self.input, self.output)
        return sum(count * rate for count, rate in zip(usage, rates, strict=True)) / 1e6


MODELS = {
    "claude-haiku-4-5": Model(1, 5, 0.1, 1.25),
    "claude-sonnet-4-6": Model(3, 15, 0.3, 3.75),
    "claude-sonnet-5": Model(2, 10, 0.2, 2.5, reasons=True),
    "claude-opus-4-8": Model(5, 25, 0.5, 6.25, reasons=True),
    "gpt-4o": Model(2.5, 10, 1.25, max_output=16_384),
    "gpt-4o-mini": Model(0.15, 0.6, 0.075, max_output=16_384),
    "gpt-4.1-mini": Model(0.4, 1.6, 0.1, max_output=32_768),
    "gpt-5-mini": Model(0.25, 2, 0.025, reasons=True, max_output=128_000),
    "gpt-5.6-terra": Model(2, 12, 0.2, 2.5, reasons=True, tools_need_responses=True, max_output=128_000),
    "text-embedding-3-small": Model(0.02, 0),
    "text-embedding-3-large": Model(0.13, 0),
    "gemini-2.5-flash": Model(0.3, 2.5, 0.03, reasons=True, max_output=65_536),
    "gemini-3-flash-preview": Model(0.5, 3, 0.05, reasons=True, max_output=65_536),
    "deepseek-v3.2": Model(0.2288, 0.3432, reasons=True),
    "deepseek-reasoner": Model(0.55, 2.19, 0.14, reasons=True),
    # OpenRouter's spelling.
    "claude-haiku-4.5": Model(1, 5, 0.1, 1.25),
}
_VENDOR = re.compile(r"^(.*/|(global\.)?anthropic\.)")
_SNAPSHOT = re.compile(r"([-@]\d{4}-?\d\d-?\d\d)?(-v\d:\d)?$")


def find(name, models):
    """`models` may also map a name to another, as an Azure deployment does."""
    found = models.get(name) or models.get(_SNAPSHOT.sub("", _VENDOR.sub("", name)))
    return models[found] if isinstance(found, str) else found
