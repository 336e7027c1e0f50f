import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.router import router
from tests.support.server import ModelServer

_OUTSIDE_SETTINGS = ("ANTHROPIC_", "OPENAI_", "AZURE_OPENAI_", "OTEL_", "RAY_ADDRESS", "EVALTUNE_STORAGE")

# As the command does. With every SDK imported, the default spends much of a test looking for garbage.
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_folder_and_no_real_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(_OUTSIDE_SETTINGS)]:
        monkeypatch.delenv(name)
    # A test that forgets its endpoint must not reach a provider.
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9/v1")


@pytest.fixture
def server():
    """Serves the router until a test sets another `handler`."""
    with ModelServer(router) as running:
        yield running
