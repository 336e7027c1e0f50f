"""`provider: ollama`."""

from dataclasses import dataclass

from evaltune.models.slow_api import SlowApi


@dataclass(frozen=True)
class OllamaApi(SlowApi):
    schema_disables_tools = True
