"""A model on the user's own machine, whose server is slow and answers one call at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from evaltune.models.api import most_tokens
from evaltune.models.chat_api import ChatApi
from evaltune.models.own_servers import FEW_CALLS

# What a mid-sized model does in a second on a CPU.
_BYTES_READ, _TOKENS_WRITTEN = 100, 5


@dataclass(frozen=True)
class SlowApi(ChatApi):
    @property
    def max_in_flight(self) -> int:
        return FEW_CALLS

    def time_limit(self, payload: Mapping[str, Any]) -> float:
        most = most_tokens(payload)
        needed = FEW_CALLS * (most.input / _BYTES_READ + most.output / _TOKENS_WRITTEN)
        return max(self.timeout, needed) if self.patient else self.timeout
