"""A small agent that can be pointed at each made-up account, and the behaviours of its model."""

import socket
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import yaml

import evaltune
from tests.support.providers.accounts import ACCOUNTS, DEPLOYMENTS, isolate
from tests.support.providers.exchange import Say
from tests.support.providers.models import MODELS, find
from tests.support.providers.server import ProviderServer

PIERS = {"Bergen": "Pier 3", "Oslo": "Pier 7", "Tromsø": "Pier 1"}
THINKING = "Is it Pier 9? No, the timetable will know."
TOOLS = """
def find_pier(town: str) -> str:
    return {"Bergen": "Pier 3", "Oslo": "Pier 7", "Tromsø": "Pier 1"}[town]

def is_open(pier: str) -> str:
    return f"{pier} is open"
"""
WITH_TOOLS = [
    {"type": "function", "name": name, "description": "Asks the harbour.", "file": "tools.py", "function": name}
    for name in ("find_pier", "is_open")
]
TEXT = {"type": "string"}
# genai-prices does not list these under the provider that the agent file names.
UNLISTED = ("deepseek-reasoner", "deepseek-v3.2")


def town_of(request):
    return request.input.split()[-1]


def right(request):
    return Say(PIERS[town_of(request)], THINKING)


def except_in_oslo(answer):
    return lambda request: answer if town_of(request) == "Oslo" else right(request)


def use_tools(request, finish=str):
    """Two calls at once, then a third that depends on them."""
    if not request.results:
        return Say(
            "Let me look.", THINKING, [("find_pier", {"town": town_of(request)}), ("is_open", {"pier": "Pier 9"})]
        )
    if len(request.results) == 2:
        return Say("", "Now to see if it is open.", [("is_open", {"pier": request.results[0]})])
    return Say(finish(request.results[2].removesuffix(" is open")), THINKING)


class Harbour:
    """An agent that names the pier for a town, at one provider."""

    def __init__(self, server, account):
        self.server, self.account = server, account
        # Laid over the account's `model` block.
        self.defaults = {}

    @property
    def traits(self):
        return find(self.account.block["name"], self.server.models)

    def write(self, *, truth=str, model=None, budget=None, cases=None, search=None, metrics=None, **top):
        model = self.account.model(self.server) | self.defaults | (model or {})
        listed = find(name := model["name"], self.server.models)
        price = {"input": listed.input, "output": listed.output, "cache_read": listed.cache_read or listed.input}
        price["cache_write"] = listed.cache_write or listed.input
        own = name in UNLISTED or not find(name, MODELS)
        budget = {"max_usd": 5, "prices": {name: price} if own else {}} | (budget or {})
        agent = {
            "name": "harbour",
            "model": model,
            "instructions": {"inline": "Name the pier."},
            "test_cases": cases
            or [{"input": f"To {town}", "ground_truth": truth(pier)} for town, pier in PIERS.items()],
            "evaluations": {
                "metrics": metrics or [{"type": "standard", "metric": "equality"}],
                "optimizer": {"budget": budget} | (search or {}),
            },
            "execution": {"max_outage": 5},
        }
        Path("tools.py").write_text(TOOLS)
        Path("agent.yaml").write_text(yaml.safe_dump(agent | top))
        return "agent.yaml"

    def evaluate(self, behaviour, **settings):
        """Every evaluation also has the server's own bill, in dollars and in each bucket of tokens."""
        self.server.handler = behaviour
        result = evaltune.evaluate(self.write(**settings), workers=0)
        assert result.usd == pytest.approx(self.server.usd)
        assert booked_tokens() == self.server.usage
        assert (result.unpriced, self.server.repeated()) == ([], 0)
        return result


def booked_tokens():
    (path,) = Path("results").rglob("ledger.sqlite")
    sums = "TOTAL(input), TOTAL(cache_write), TOTAL(cache_read), TOTAL(output)"
    with closing(sqlite3.connect(path)) as ledger:
        return ledger.execute(f"SELECT {sums} FROM charges WHERE state IN ('paid', 'open')").fetchone()


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@contextmanager
def open_harbour(name, monkeypatch, folder, kind=ProviderServer):
    """Fails if anything looks up another host than the server's."""

    def loopback_only(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            strangers.append(host)
            raise socket.gaierror(f"{host} is not this test's server")
        return look_up(host, *arguments, **options)

    strangers, look_up, account = [], socket.getaddrinfo, ACCOUNTS[name]
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    isolate(monkeypatch, folder)
    with kind(models=DEPLOYMENTS) as server:
        for variable, value in account.environment(server, folder).items():
            monkeypatch.setenv(variable, value)
        yield Harbour(server, account)
    assert not strangers
    assert {request.provider for request in server.requests} <= {account.served_by}


def leaks(secrets, *shown):
    """The files under `results`, and the other outputs, that hold one of the secrets."""
    outputs = {str(path): path.read_bytes() for path in Path("results").rglob("*") if path.is_file()}
    outputs |= {repr(each)[:80]: repr(each).encode() for each in shown}
    return [name for name, content in outputs.items() if any(secret.encode() in content for secret in secrets)]
