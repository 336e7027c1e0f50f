"""Each guide, followed from its first block to its last, ends as it promises."""

import json
import runpy
from pathlib import Path

import evaltune
from tests.support.guide import latest_run
from tests.support.starter_model import RULES, TRUTHS


def summary():
    return json.loads((latest_run() / "summary.json").read_text())


def test_tune_a_prompt(reader):
    reader("docs/guides/tune-a-prompt.md", ray=False).follow()

    assert summary()["verdict"] == "improved"
    assert RULES["sales"] in evaltune.load("agent.yaml").instructions
    assert RULES["sales"] not in Path("agent.yaml.bak").read_text()


def test_tune_your_own_agent(reader, server, monkeypatch):
    guide = reader("docs/guides/tune-your-own-agent.md")
    guide.follow("1.")
    written = Path("app.py").read_text()

    guide.follow("2.", "3.")
    assert summary()["verdict"] == "improved" and Path("app.py").read_text() == written

    guide.follow("4.")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    ticket, queue = next(iter(TRUTHS.items()))
    assert runpy.run_path("app.py")["answer"](ticket) == queue
    assert server.requests[-1].system == summary()["patch"]["steps.route.instructions"]
    assert Path("app.py.bak").read_text() == written


def test_move_to_a_cheaper_model(reader):
    reader("docs/guides/move-to-a-cheaper-model.md", ray=False).follow()

    moved = evaltune.load("cheaper.yaml")
    assert summary()["verdict"] == "improved"
    assert moved.model["name"] == "claude-haiku-4-5" and RULES["sales"] in moved.instructions


def test_the_readmes_first_screen(reader):
    reader("docs/guides/tune-your-own-agent.md").follow("1.")

    reader("README.md", ray=False).follow("evaltune")

    assert RULES["sales"] in Path("app.py").read_text()
