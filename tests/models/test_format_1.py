"""`format_1_results` is what the release that wrote format 1 left after `eval` on each of `AGENTS`."""

import json
import shutil
from pathlib import Path

import evaltune
from tests.support.providers import KEY, ProviderServer, Say
from tests.support.providers.accounts import ACCOUNTS
from tests.support.providers.harbour import PIERS, WITH_TOOLS, Harbour, use_tools

# The server's address is part of an answer's key.
ADDRESS = {"host": "127.0.0.78", "port": 47124}
AGENTS = {"anthropic": ("claude-sonnet-5", "claude-opus-4-8"), "openai-chat": ("gpt-4o", "gpt-5-mini")}


def behaviour(request):
    if not request.tools:
        return {"reason": "It does.", "score": 10}
    say = use_tools(request, lambda pier: json.dumps({"answer": pier}))
    return say if request.api == "anthropic" else Say(say.text, tools=say.tools)


def write(server, account):
    agent, judge = (ACCOUNTS[account].model(server) | {"name": name} for name in AGENTS[account])
    return Harbour(server, ACCOUNTS[account]).write(
        model=agent,
        tools=WITH_TOOLS,
        response_format={"type": "string", "enum": list(PIERS.values())},
        instructions={"inline": "Name the pier. " * 200},
        demos=[{"input": "To Bodø", "output": "Pier 1"}],
        metrics=[{"type": "geval", "name": "pier", "criteria": "It names a pier.", "model": judge}],
    )


def test_its_tool_loops_thinking_schemas_demos_and_verdicts_are_not_paid_for_again(monkeypatch):
    shutil.copytree(Path(__file__).with_name("format_1_results"), "results")
    with ProviderServer(behaviour, **ADDRESS) as server:
        for account in AGENTS:
            monkeypatch.setenv(ACCOUNTS[account].variable, KEY)
            assert evaltune.evaluate(write(server, account), workers=0).loss == 0
    assert not server.requests
