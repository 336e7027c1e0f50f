import pytest

from tests.support.guide import Reader
from tests.support.starter_model import starter_model


@pytest.fixture
def reader(server, monkeypatch):
    """Gives a page's reader, whose providers are the simulated model."""
    server.handler = starter_model
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    return lambda page, **options: Reader(page, monkeypatch, **{"typed": {"YOUR_KEY": "made-up-key"}} | options)
