"""`provider: ollama`."""

from dataclasses import dataclass

from evaltune.models.chat_api import ChatApi


@dataclass(frozen=True)
class OllamaApi(ChatApi):
    pass
