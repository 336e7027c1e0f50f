"""The skill for coding agents: its manifests, and its commands in the order that it gives them."""

import json
import re
from functools import reduce
from pathlib import Path

import yaml

import evaltune
from tests.support.guide import ROOT, blocks, latest_run
from tests.support.judges import Judge, writer

SKILL = "plugin/skills/evaltune/SKILL.md"
TEXT = (ROOT / SKILL).read_text()
TYPED = {"CASES": "cases.csv", "TARGET": "app.py:answer", "SMALL_CAP": "0.2", "RUN_CAP": "1.6"}
APP = """\
from anthropic import Anthropic

def answer(question):
    asked = {"system": "Help the customer. Level 5", "messages": [{"role": "user", "content": question}]}
    return Anthropic().messages.create(model="claude-haiku-4-5", max_tokens=200, **asked).content[0].text
"""


def write_cases():
    rows = "".join(f"question {n},A long and helpful answer to question {n} [quality 9]\n" for n in range(30))
    Path("cases.csv").write_text(f"input,ground_truth\n{rows}")


def test_the_marketplace_leads_to_a_valid_skill():
    marketplace = json.loads((ROOT / ".claude-plugin/marketplace.json").read_text())
    [entry] = marketplace["plugins"]
    plugin = json.loads((ROOT / entry["source"] / ".claude-plugin/plugin.json").read_text())
    [skill] = (ROOT / entry["source"]).glob("skills/*/SKILL.md")
    front = yaml.safe_load(re.match(r"---\n(.*?)\n---\n", skill.read_text(), re.DOTALL)[1])

    assert (plugin["name"], plugin["version"]) == (entry["name"], evaltune.__version__)
    install = f"/plugin install {plugin['name']}@{marketplace['name']}"
    assert install in (ROOT / "docs/guides/coding-agents.md").read_text()
    assert front.keys() == {"name", "description", "compatibility"} and front["name"] == skill.parent.name
    assert len(front["description"]) <= 1024 and len(front["compatibility"]) <= 500


def test_its_commands_prove_a_gain_under_the_cap_and_leave_the_program_alone(reader, server, monkeypatch):
    others = {"critic": {"gradient": "Say more.", "done": False}, "applier": {"new_text": "Help the customer. Level 8"}}
    judge = Judge()
    server.handler = lambda r: others.get(r.role) or (writer if "haiku" in r.model else judge)(r)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-key")
    Path("app.py").write_text(APP)
    write_cases()
    agent = reader(SKILL, typed=TYPED, ray=False)

    agent.follow("Rules", "live in a program")
    [judged] = [yaml.safe_load(block.text) for block in blocks(SKILL) if block.language == "yaml"]
    file = yaml.safe_load(Path("agent.yaml").read_text())
    file["evaluations"] |= judged["evaluations"]
    del file["evaluations"]["allow_self_judge"]
    Path("agent.yaml").write_text(yaml.safe_dump(file))
    agent.follow("2.", "3.", "4.", "5.")

    summary = json.loads((latest_run() / "summary.json").read_text())
    assert summary["verdict"] == "improved" and summary["judges"]["quality"]["passed"]
    assert summary["caps"]["max_usd"] == 1.6 >= summary["usd"] > 0
    assert Path("app.py").read_text() == APP
    for field in re.findall(r"`([\w.]+)`(?=[^|\n]*\| [A-Z])", TEXT.partition("Report these fields")[2]):
        reduce(dict.__getitem__, field.split("."), summary)


def test_a_prompt_alone_gets_an_agent_file_for_nothing(reader, server):
    write_cases()

    reader(SKILL, typed=TYPED).follow("only a prompt")

    assert evaltune.load("agent.yaml").instructions and not server.requests


def test_each_command_that_can_spend_has_a_cap_and_none_applies():
    lines = [line for block in blocks(SKILL) if block.language == "sh" for line in block.text.splitlines()]
    paid = [line for line in lines if re.search(r"evaltune (run|eval|compare|calibrate)|--discover|--pilot", line)]

    assert paid and all("--max-usd" in line for line in paid)
    assert not any("apply" in line for line in lines)
