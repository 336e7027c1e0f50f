from contextlib import ExitStack

import pytest

from tests.support.providers import ProviderServer
from tests.support.providers.harbour import open_harbour


@pytest.fixture
def at(monkeypatch, tmp_path):
    """Opens the harbour's agent at the account of that name."""
    with ExitStack() as stack:
        yield lambda name, kind=ProviderServer: stack.enter_context(open_harbour(name, monkeypatch, tmp_path, kind))
