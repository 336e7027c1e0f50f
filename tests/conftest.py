import gc
import os
import shlex
from contextlib import ExitStack
from itertools import chain, groupby, islice

import certifi
import pytest
from hypothesis import HealthCheck, settings

from tests.support import fork_server
from tests.support.router import router
from tests.support.server import ModelServer

_OUTSIDE_SETTINGS = ("ANTHROPIC_", "OPENAI_", "AZURE_OPENAI_", "OTEL_", "RAY_ADDRESS", "EVALTUNE_STORAGE")
_LONG_WAITS = ("cluster", "deploy", "guides", "rollouts", "storage", "telemetry")

# As the command does. With every SDK imported, the default spends much of a test looking for garbage.
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

if fork_server.STARTUP not in (_path := os.environ.get("PYTHONPATH", "")):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_path, fork_server.STARTUP]))


def pytest_configure(config):
    for name in [name for name in os.environ if name.startswith(_OUTSIDE_SETTINGS)]:
        del os.environ[name]
    # A test that forgets its endpoint must not reach a provider.
    os.environ |= {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9", "OPENAI_BASE_URL": "http://127.0.0.1:9/v1"}
    # Where nothing is compiled yet and nothing may be, every process would compile the SDKs anew, for 10 s or more.
    if not os.path.exists(pytest.__cached__):
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # The workers of xdist share their controller's server.
    if not hasattr(config, "workerinput"):
        stack = ExitStack()
        config.add_cleanup(stack.close)
        os.environ[fork_server.ADDRESS] = stack.enter_context(fork_server.running())


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    for spec in specs:
        spec.python = shlex.join(fork_server.client())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make is no garbage, so the collector need not search it, now or later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    """Each worker begins with some of the files that wait for long, so that none is left for the end."""
    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    files = [list(tests) for _, tests in groupby(items, lambda item: item.path)]
    long = [tests for tests in files if tests[0].path.parent.name in _LONG_WAITS]
    rest = chain.from_iterable(tests for tests in files if tests not in long)
    ordered = []
    for worker in range(workers):
        # xdist gives each worker the next tests in this order, in equal shares.
        share = (len(items) - len(ordered)) // (workers - worker)
        first = list(chain.from_iterable(long[worker::workers]))
        ordered += [*first, *islice(rest, max(share - len(first), 0))]
    items[:] = [*ordered, *rest]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def _one_certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("trusted") / "one.pem"
    path.write_text("".join(certifi.contents().partition("-----END CERTIFICATE-----\n")[:2]))
    return path


@pytest.fixture(autouse=True)
def few_certificates(_one_certificate, monkeypatch):
    """Loading the usual ones takes 40 ms in every HTTP client, and no server on loopback needs them."""
    monkeypatch.setenv("SSL_CERT_FILE", str(_one_certificate))
    for name in ("REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cold(monkeypatch):
    """Commands and Ray's workers start as a user's do, and not as forks of a warm process."""
    monkeypatch.delenv(fork_server.ADDRESS)


@pytest.fixture
def server():
    """Serves the router until a test sets another `handler`."""
    with ModelServer(router) as running:
        yield running
