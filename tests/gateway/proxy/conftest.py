import pytest

from tests.support.pipeline import models
from tests.support.providers import KEY, ProviderServer


@pytest.fixture
def server(monkeypatch):
    with ProviderServer(models) as running:
        for name, provider in (("OPENAI", "openai"), ("ANTHROPIC", "anthropic")):
            monkeypatch.setenv(f"{name}_BASE_URL", running.endpoint(provider))
            monkeypatch.setenv(f"{name}_API_KEY", KEY)
        yield running
